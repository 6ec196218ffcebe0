"""Views of a model. A view is a second module tree, which can share the model's weights.

A view can get another attention function or faster layers, while the model itself stays as it is.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from rollgrove.model.experts.grouped import group_experts
from rollgrove.model.experts.linear import GroupedLinear
from rollgrove.model.experts.stock import expert_weights


def model_view(model: PreTrainedModel, attention: str) -> PreTrainedModel:
    """Return a view with the same parameter objects, without dropout, and with this `attn_implementation`.

    Fused experts run through grouped products, on the fallback path too.
    """
    view = _copy_modules(model, {id(parameter): parameter for parameter in model.parameters()})
    view.config._attn_implementation = attention
    if getattr(view.config, "_experts_implementation", None) == "auto":
        # On a GPU, "auto" switches by batch size to an MoE method that rounds differently and copies weights.
        view.config._experts_implementation = "grouped_mm"
    group_experts(view)
    return view


def frozen_view(model: PreTrainedModel, dtype: torch.dtype, *, detached: bool) -> PreTrainedModel:
    """Return a view for passes without gradients. The weights that autocast would cast on every call are cast once.

    The other weights are shared with `model`, unless `detached` asks for a copy that training doesn't change.
    """
    dtypes = sampling_dtypes(model, dtype)
    return with_weights(model, lambda name, weight: weight.detach().to(dtypes[name], copy=detached), trainable=False)


def sampling_dtypes(model: PreTrainedModel, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """Return the dtype in which a forward pass under autocast to `dtype` reads each weight."""
    modules = list(model.modules())
    cast_ids = {id(module.weight) for module in modules if isinstance(module, nn.Linear | Conv1D | GroupedLinear)}
    cast_ids |= {id(weight) for weight in expert_weights(model).values()}
    # An LM head that is tied to the embedding is also read in full precision.
    cast_ids -= {id(module.weight) for module in modules if isinstance(module, nn.Embedding)}
    return {name: dtype if id(weight) in cast_ids else weight.dtype for name, weight in model.named_parameters()}


def with_weights(
    model: PreTrainedModel, new_weight: Callable[[str, Tensor], Tensor], *, trainable: bool
) -> PreTrainedModel:
    """Return a view in which each weight is replaced by `new_weight(name, weight)`.

    Tied weights stay tied. Frozen weights stay frozen, and without `trainable` all weights are frozen.
    """
    parameters = {
        id(weight): nn.Parameter(new_weight(name, weight), requires_grad=trainable and weight.requires_grad)
        for name, weight in model.named_parameters()
    }
    return _copy_modules(model, parameters)


def _copy_modules(model: PreTrainedModel, parameters: dict[int, Any]) -> PreTrainedModel:
    """Return a copy in eval mode that shares the buffers. `parameters` maps each parameter's id to its replacement."""
    # deepcopy takes any object whose id is in `memo` from there, instead of copying it.
    memo = parameters | {id(buffer): buffer for buffer in model.buffers()}
    # Each module has about ten empty dictionaries for hooks. Copying them with deepcopy would take most of the time.
    for module in model.modules():
        for value in vars(module).values():
            if type(value) in (OrderedDict, dict, set) and not value:
                memo[id(value)] = type(value)()
    view = copy.deepcopy(model, memo)
    view.eval()
    return view
