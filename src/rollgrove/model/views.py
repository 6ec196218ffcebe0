"""Second module trees over a model's weights, which we can configure while the model itself stays as it is."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D


def model_view(model: PreTrainedModel, attention: str) -> PreTrainedModel:
    """The very same parameters, without dropout, and with the given attention function."""
    twin = _rebuilt(model, {id(parameter): parameter for parameter in model.parameters()})
    twin.config._attn_implementation = attention
    if getattr(twin.config, "_experts_implementation", None) == "auto":
        # On a GPU it would switch, by the size of the batch, to a method that rounds differently and copies weights.
        twin.config._experts_implementation = "grouped_mm"
    return twin


def frozen_view(model: PreTrainedModel, dtype: torch.dtype, *, detached: bool) -> PreTrainedModel:
    """For passes without a gradient. What autocast would cast on every call is cast here once.

    The other weights are shared with `model`, unless `detached` asks for a copy that training leaves alone.
    """
    dtypes = sampling_dtypes(model, dtype)
    return with_weights(model, lambda name, weight: weight.detach().to(dtypes[name], copy=detached), trainable=False)


def sampling_dtypes(model: PreTrainedModel, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """For each weight, the precision that a pass under autocast reads of it."""
    modules = list(model.modules())
    cast = {id(module.weight) for module in modules if isinstance(module, nn.Linear | Conv1D)}
    cast -= {id(module.weight) for module in modules if isinstance(module, nn.Embedding)}
    return {name: dtype if id(weight) in cast else weight.dtype for name, weight in model.named_parameters()}


def with_weights(model: PreTrainedModel, new: Callable[[str, Tensor], Tensor], *, trainable: bool) -> PreTrainedModel:
    """A twin that has `new(name, weight)` for each weight. Frozen weights stay frozen, and tied ones tied."""
    weights = model.named_parameters()
    return _rebuilt(model, {id(w): nn.Parameter(new(name, w), trainable and w.requires_grad) for name, w in weights})


def _rebuilt(model: PreTrainedModel, parameters: dict[int, Any]) -> PreTrainedModel:
    twin = copy.deepcopy(model, memo=parameters | {id(buffer): buffer for buffer in model.buffers()})
    twin.eval()
    return twin
