"""A linear layer with one matrix for each expert. `products.py` explains rows and `ends`."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from rollgrove.model.experts.products import GroupedProducts
from rollgrove.model.gradients import gradient_in_place
from rollgrove.model.quantized import QuantizedWeight

Layout = Literal["out_in", "in_out", "lora_a", "lora_b"]
"""The shape in which a weight stores its matrices.

`out_in` is [experts, out, in], and `in_out` is [experts, in, out]. `peft` stores LoRA's A as [experts × rank, in], and
its B as [out, rank × experts].
"""


def as_matrices(weight: Tensor, layout: Layout, num_experts: int) -> Tensor:
    """Return a view of `weight` as [experts, out, in]."""
    if layout == "lora_a":
        return torch.unflatten(weight, 0, (num_experts, -1))
    if layout == "lora_b":
        return torch.unflatten(weight, 1, (-1, num_experts)).permute(2, 0, 1)
    return weight.mT if layout == "in_out" else weight


class GroupedLinear(nn.Module):
    """A layer that computes in the dtype of its inputs. The gradient of an fp32 weight is never rounded to bf16."""

    def __init__(self, weight: nn.Parameter | QuantizedWeight, layout: Layout, num_experts: int) -> None:
        super().__init__()
        self.weight = weight
        self.layout = layout
        self.num_experts = num_experts
        self.products = GroupedProducts()
        self.weight_copy: Tensor | None = None
        """The matrices in bf16, once `refresh` has made them. Until then each product rounds the weight as it reads."""

    def forward(self, inputs: Tensor, ends: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return self.products.matmul(inputs, self.matrices(inputs.dtype), ends)
        weight = self.weight if isinstance(self.weight, Tensor) else None
        return _GroupedProduct.apply(inputs, weight, ends, self)  # type: ignore[no-untyped-call,no-any-return]

    def matrices(self, dtype: torch.dtype) -> Tensor:
        """Return what a product in `dtype` reads, as [experts, out, in]."""
        if self.weight_copy is not None and self.weight_copy.dtype == dtype:
            return self.weight_copy
        weight = self.weight.detach() if isinstance(self.weight, Tensor) else self.weight.dequantized(dtype)
        return as_matrices(weight, self.layout, self.num_experts)

    @torch.no_grad()
    def refresh(self) -> None:
        """Make the bf16 copy equal to the fp32 weight, in place. Only the first call allocates."""
        if isinstance(self.weight, QuantizedWeight) or self.weight.dtype == torch.bfloat16:
            return
        master = as_matrices(self.weight, self.layout, self.num_experts)
        if self.weight_copy is None:
            self.weight_copy = master.new_empty(master.shape, dtype=torch.bfloat16)
        self.weight_copy.copy_(master)


class _GroupedProduct(torch.autograd.Function):
    """The backward pass asks the layer for its matrices again. Saving them would hold every layer's 4-bit weights."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor | None, ends: Tensor, layer: GroupedLinear) -> Tensor:
        is_trained = weight is not None and weight.requires_grad
        ctx.save_for_backward(inputs if is_trained else None, ends)
        ctx.layer = layer
        ctx.grad_buffer = None if weight is None else gradient_in_place(weight)
        return layer.products.matmul(inputs, layer.matrices(inputs.dtype), ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, ends = ctx.saved_tensors
        layer = ctx.layer
        needs_inputs, needs_weight, *_ = ctx.needs_input_grad
        grad_inputs = None
        grad_weight = None
        if needs_inputs:
            grad_inputs = layer.products.matmul(grad, layer.matrices(grad.dtype).mT, ends)
        if needs_weight:
            total = ctx.grad_buffer
            if total is None:
                total = grad_weight = torch.zeros_like(layer.weight)
            layer.products.add_gradient(as_matrices(total, layer.layout, layer.num_experts), grad, inputs, ends)
        return grad_inputs, grad_weight, None, None
