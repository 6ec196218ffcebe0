"""What a model's weight files have besides the values of its class: their own weight names, and further weights.

Both are kept when the trained model is saved, so that it can take the place of the published one.
"""

import copy
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from rollgrove.model.loading.adapter_files import find_file
from rollgrove.model.loading.dequantization import Quantization, quantization_in
from rollgrove.model.loading.model_class import is_wrapper
from rollgrove.model.loading.text_only_names import Renaming
from rollgrove.model.loading.weight_files import WeightFiles, find_weight_files

# Older files have these buffers, which today's classes compute themselves.
_COMPUTED_BUFFER = re.compile(r"(inv_freq|position_ids|attn\.bias|attention\.bias|masked_bias|causal_mask)$")


@dataclass(frozen=True)
class StoredLayout:
    """The layout of a model's files. The default is the layout that transformers chooses for the class."""

    conversions: list[Any] | None = None
    """The ways in which transformers renames and fuses the weights of these files when it loads them."""
    unused_weights: Mapping[str, Tensor] = field(default_factory=dict)
    """The weights that the class leaves out on purpose, by their keys in the files. They are memory-mapped.

    An example is the layer for multi-token prediction (MTP). The config names it, and vLLM drafts tokens with it.
    """

    def for_saving(self, model: PreTrainedModel) -> PreTrainedModel:
        """Return the model as an object whose weights transformers saves under the names in these files."""
        if self.conversions is None:
            return model
        model = copy.copy(model)
        model._weight_conversions = self.conversions  # type: ignore[assignment]
        return model


def read_stored_layout(model: PreTrainedModel, path: str | None) -> StoredLayout:
    """Return the layout of the files at `path`, if they are on this machine and were saved from the model's class."""
    declared_unused = model._keys_to_ignore_on_load_unexpected or ()
    if not (path and (is_wrapper(model) or declared_unused)):
        return StoredLayout()
    entries = read_config_entries(path)
    paths = find_weight_files(path, download=False)
    if not paths or type(model).__name__ not in (entries.get("architectures") or ()):
        return StoredLayout()

    def is_kept(name: str) -> bool:
        return any(re.search(pattern, name) for pattern in declared_unused) and not _COMPUTED_BUFFER.search(name)

    files = WeightFiles(paths, model)
    # transformers dequantizes only what it loads. And an MTP layer may be numbered as the one after the last layer.
    can_keep_unused = quantization_in(entries) is None and _has_same_depth(model, entries)
    return StoredLayout(files.used_conversions, files.read_unused(is_kept) if can_keep_unused else {})


def _has_same_depth(model: PreTrainedModel, entries: Mapping[str, Any]) -> bool:
    num_layers = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    return bool((entries.get("text_config") or entries).get("num_hidden_layers", num_layers) == num_layers)


def read_config_entries(path: str) -> dict[str, Any]:
    """Return the content of a model's config.json. It is empty if that file is not on this machine."""
    if not path or not find_file(path, "config.json", download=False):
        return {}
    try:
        return PreTrainedConfig.get_config_dict(path, local_files_only=True)[0]
    except OSError:
        return {}


def quantization_of_files(path: str) -> Quantization | None:
    find_file(path, "config.json")  # downloads it, if the model is on the hub
    return quantization_in(read_config_entries(path))


def lacks_towers(wrapper: PreTrainedModel, path: str) -> bool:
    """Return whether the files at `path` are on this machine, and have only the weights of the language model."""
    paths = find_weight_files(path, download=False)
    renaming = Renaming.into_wrapper(wrapper)
    return bool(paths) and all(renaming.saved_name(name) for name in WeightFiles(paths, wrapper).names)
