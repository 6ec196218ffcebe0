"""Second module trees over a model's weights, which we can configure while the model itself stays as it is."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts, noop_context_fn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D


def view(model: PreTrainedModel, attention: str) -> PreTrainedModel:
    """The very same parameters, without dropout, and with the given attention function."""
    twin = _rebuilt(model, {id(parameter): parameter for parameter in model.parameters()})
    twin.config._attn_implementation = attention
    return twin


def frozen_view(model: PreTrainedModel, dtype: torch.dtype, *, detached: bool) -> PreTrainedModel:
    """For passes without a gradient. What autocast would cast on every call is cast here once.

    The other weights are shared with `model`, unless `detached` asks for a copy that training leaves alone.
    """
    modules = list(model.modules())
    cast = {id(module.weight) for module in modules if isinstance(module, nn.Linear | Conv1D)}
    cast -= {id(module.weight) for module in modules if isinstance(module, nn.Embedding)}
    weights = {id(p): p.detach().to(dtype if id(p) in cast else p.dtype, copy=detached) for p in model.parameters()}
    return _rebuilt(model, {key: nn.Parameter(weight, requires_grad=False) for key, weight in weights.items()})


def _rebuilt(model: PreTrainedModel, parameters: dict[int, Any]) -> PreTrainedModel:
    twin = copy.deepcopy(model, memo=parameters)
    twin.eval()
    return twin


def recompute_activations(model: nn.Module, keep: Sequence[Any] = ()) -> int:
    """Checkpoint each decoder layer of a view, and return how many there are. Results of the `keep` operators stay.

    The switch in `transformers` works only in training mode, which would also turn dropout on.
    """
    layers = 0
    for name, child in model.named_children():
        if isinstance(child, GradientCheckpointingLayer | _Recomputed):
            model.add_module(name, _Recomputed(child.layer if isinstance(child, _Recomputed) else child, keep))
            layers += 1
        else:
            layers += recompute_activations(child, keep)
    return layers


class _Recomputed(nn.Module):
    def __init__(self, layer: nn.Module, keep: Sequence[Any]) -> None:
        super().__init__()
        self.layer = layer
        # A closure, since views get copied and operators can't be.
        self.contexts = (lambda: create_selective_checkpoint_contexts(list(keep))) if keep else noop_context_fn

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.layer(*args, **kwargs)
        return checkpoint(self.layer, *args, use_reentrant=False, context_fn=self.contexts, **kwargs)

    def __getattr__(self, name: str) -> Tensor | nn.Module:
        # Models read attributes of their layers, such as the kind of attention.
        if name == "layer" or name.startswith("__"):
            return super().__getattr__(name)
        value: Tensor | nn.Module = getattr(self.layer, name)
        return value
