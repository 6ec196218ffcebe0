"""A critic's value head: the linear layer with one output that takes the place of the LM head."""

import re

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from rollgrove.errors import InputError
from rollgrove.model.loading.source import ModelSource
from rollgrove.model.loading.weight_files import find_weight_files, map_tensors
from rollgrove.model.vision.tower import output_layer, set_output_layer

_CLASSIFIERS = ("ForSequenceClassification", "ForTokenClassification")
# The head of a classifier, as the decoder families name it.
_SCORE_HEAD_KEY = re.compile(r"(?:score|classifier)\.(weight|bias)")


def is_classifier(config: PreTrainedConfig) -> bool:
    """Return whether the model was saved with a score head, as a reward model is, instead of an LM head."""
    return any(name.endswith(_CLASSIFIERS) for name in config.architectures or ())


def add_value_head(model: PreTrainedModel) -> dict[str, Tensor]:
    """Replace the LM head by an uninitialized value head, in place. Return its weight and bias by their names."""
    head = nn.utils.skip_init(nn.Linear, output_layer(model).weight.shape[1], 1, device=model.device)
    set_output_layer(model, head)
    return {name: weight for name, weight in model.named_parameters() if weight is head.weight or weight is head.bias}


def read_score_head(source: ModelSource, *, download: bool) -> dict[str, Tensor]:
    """Return a classifier's `weight` [1, hidden size], and its `bias` [1] if it has one.

    Without `download`, the result is empty for a model whose files are not on this machine.
    """
    files = find_weight_files(source.path, download=download)
    if not (files or download):
        return {}
    head = {}
    for file in files:
        for key, tensor in map_tensors(file).items():
            match = _SCORE_HEAD_KEY.fullmatch(key)
            if match:
                head[match[1]] = tensor

    hidden_size = output_layer(source.meta_model).weight.shape[1]
    if "weight" not in head or head["weight"].shape != (1, hidden_size):
        raise InputError(
            f"critic.path is {source.path}, but its files have no score head that is one linear layer with one output "
            "(score.weight or classifier.weight). Use a reward model that has one, or a causal language model."
        )
    return head
