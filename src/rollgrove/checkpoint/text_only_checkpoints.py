"""Reading a checkpoint that the first release saved from a wrapper's text-only class, as one of the wrapper.

A wrapper holds a language model and a vision or audio tower. Such a checkpoint has other weight names, and its
fingerprints (a few values of each weight, in the model's order) have no values of the tower.
"""

from collections.abc import Iterable

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rollgrove.model.loading.text_only_names import Renaming
from rollgrove.model.weights import fingerprint


def find_renaming(keys: Iterable[str], model: PreTrainedModel) -> Renaming:
    """Return the renaming that a checkpoint with these keys needs. It is empty for one of the model's own class."""
    names = (key.removeprefix("weight/") for key in keys if key.startswith("weight/"))
    return Renaming.for_names(names, model)


def rename_key(key: str, renaming: Renaming) -> str:
    """Rename the weight in a key such as `exp_avg/critic/model.norm.weight`."""
    kind, slash, name = key.rpartition("/")
    return kind + slash + renaming(name)


def fingerprint_size(shape: torch.Size) -> int:
    return len(fingerprint([torch.zeros(1).expand(shape.numel())]))


def fingerprint_with_towers(saved: Tensor, loaded: Tensor, model: PreTrainedModel, renaming: Renaming) -> Tensor:
    """Return a saved fingerprint, completed by the towers' values in `loaded`, which is a fingerprint of `model`.

    A fingerprint that does not fit the model is returned as it is.
    """
    was_saved = torch.cat(
        [
            torch.full([fingerprint_size(weight.shape)], renaming.saved_name(name) is not None)
            for name, weight in model.named_parameters()
        ]
    )
    return loaded.masked_scatter(was_saved, saved) if was_saved.sum() == len(saved) else saved
