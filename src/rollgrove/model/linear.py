"""fp32 matrix products on an x86 CPU, through oneDNN.

torch sends them to MKL, which leaves AVX-512 unused on AMD processors and repacks the weight on every call. oneDNN
ships with torch, and is its compiler's own choice for linear layers. The choice depends on the machine alone, never
on a timing, so that a resumed run rounds as before.
"""

import platform
from typing import Any

import torch
from torch import Tensor, nn

from rollgrove.model.views import recompute_activations

_AVAILABLE = (
    platform.machine() == "x86_64"
    and torch.backends.mkldnn.is_available()
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
# For smaller weights, setting oneDNN up costs more than it saves.
MIN_WEIGHTS = 2**16
_DECODE_ROWS = 32


def accelerated(weight: Tensor) -> bool:
    on_cpu = weight.is_cpu or weight.is_meta  # a sharded model is put together before it has weights
    return _AVAILABLE and on_cpu and weight.dtype == torch.float32 and weight.numel() >= MIN_WEIGHTS


def product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """inputs @ weight.T + bias, where no gradient is needed."""
    if not (weight.is_mkldnn or accelerated(weight)):
        return nn.functional.linear(inputs, weight, bias)
    output: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return output


def packed(weight: Tensor) -> Tensor:
    """A copy in the layout that `product` reads fastest. That pays off over many products of a few rows."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _DECODE_ROWS) if accelerated(weight) else weight


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return product(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), (needs_inputs, needs_weight, needs_bias) = ctx.saved_tensors, ctx.needs_input_grad
        rows = grad.reshape(-1, grad.shape[-1])
        return (
            product(grad, weight.T) if needs_inputs else None,
            product(rows.T, inputs.reshape(len(rows), -1).contiguous().T) if needs_weight else None,
            rows.sum(0) if needs_bias else None,
        )


class FastLinear(nn.Linear):
    """Takes the place of `layer` in a view, with the same parameters."""

    def __init__(self, layer: nn.Linear, *, pack: bool) -> None:
        super().__init__(layer.in_features, layer.out_features, bias=False, device="meta")
        self.weight, self.bias = layer.weight, layer.bias
        self._packed = packed(layer.weight) if pack else None

    def forward(self, input: Tensor) -> Tensor:
        if self._packed is not None:
            return product(input, self._packed, self.bias)
        output: Tensor = _Product.apply(input, self.weight, self.bias)  # type: ignore[no-untyped-call]
        return output


def tune_for_training(view: nn.Module) -> None:
    """Use oneDNN, and keep only products and attention for the backward pass.

    The norms and gates between them are quick to compute again, and hold two fifths of the activations' memory.
    """
    speed_up_linear_layers(view, pack=False)
    if any(isinstance(module, FastLinear) for module in view.modules()):
        attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        recompute_activations(view, keep=[torch.ops.mkldnn._linear_pointwise.default, attention.default])


def speed_up_linear_layers(view: nn.Module, *, pack: bool) -> None:
    """With `pack` the layers give no gradient, and keep the weights as they are now."""
    for name, child in view.named_children():
        if type(child) in (nn.Linear, FastLinear) and isinstance(child, nn.Linear):
            if accelerated(child.weight) and not (child._forward_hooks or child._forward_pre_hooks):
                view.add_module(name, FastLinear(child, pack=pack))
        else:
            speed_up_linear_layers(child, pack=pack)
