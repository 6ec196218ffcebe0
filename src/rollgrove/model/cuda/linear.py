"""Linear layers that compute with a bf16 copy of their fp32 master weight.

Autocast would cast every weight in every pass, keep the cast for the backward pass, and round the gradient to bf16.
Here there is one copy, which is refreshed in place after each update. The learner and the sampler read the same one,
and a CUDA graph that was captured with it sees the updated weights.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rollgrove.model.experts.linear import GroupedLinear
from rollgrove.model.gradients import gradient_in_place


def matmul_fp32(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """Return `left @ right` in fp32. The result of bf16 inputs is never rounded to bf16."""
    if left.dtype == torch.float32:
        return torch.mm(left, right, out=out)
    if out is None:
        return torch.mm(left, right, out_dtype=torch.float32)
    return torch.mm(left, right, out_dtype=torch.float32, out=out)


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left @ right` to the fp32 `total`, without a temporary of its size."""
    if left.dtype == torch.float32:
        total.addmm_(left, right)
    else:
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)


class MixedPrecisionLinear(nn.Module):
    """A replacement for an `nn.Linear` or a GPT-2 `Conv1D`, with the same parameters.

    Until `refresh_copies` has given it a copy, it casts its weight in each pass. That is what a rank of a sharded model
    does, where the whole weight exists only during the pass.
    """

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.weight: nn.Parameter = layer.weight  # type: ignore[assignment]
        self.bias: nn.Parameter | None = layer.bias  # type: ignore[assignment]
        self.is_transposed = isinstance(layer, Conv1D)
        self.weight_copy: Tensor | None = None
        self.bias_copy: Tensor | None = None

    def forward(self, inputs: Tensor) -> Tensor:
        if not torch.is_autocast_enabled(inputs.device.type):  # some models keep a layer in fp32, such as a router
            weight = self.weight.T if self.is_transposed else self.weight
            return nn.functional.linear(inputs, weight, self.bias)
        inputs = inputs.to(torch.bfloat16)
        if not torch.is_grad_enabled():
            return nn.functional.linear(inputs, self.bf16_weight(), self.bf16_bias())
        return _MixedPrecisionProduct.apply(inputs, self.weight, self.bias, self)  # type: ignore[no-untyped-call,no-any-return]

    def bf16_weight(self) -> Tensor:
        """Return the weight in bf16, as [outputs, inputs]."""
        weight = self.weight_copy
        if weight is None:
            weight = self.weight.detach().to(torch.bfloat16)
        return weight.T if self.is_transposed else weight

    def bf16_bias(self) -> Tensor | None:
        if self.bias is None or self.bias_copy is not None:
            return self.bias_copy
        return self.bias.detach().to(torch.bfloat16)

    @torch.no_grad()
    def refresh(self) -> None:
        self.weight_copy = _refreshed(self.weight_copy, self.weight)
        if self.bias is not None:
            self.bias_copy = _refreshed(self.bias_copy, self.bias)


def _refreshed(copy: Tensor | None, master: Tensor) -> Tensor | None:
    """Return a bf16 copy of `master`. An existing `copy` is overwritten in place."""
    if master.dtype == torch.bfloat16:  # a frozen weight, or a sampler's own, needs no copy
        return None
    if copy is None:
        return master.to(torch.bfloat16)
    return copy.copy_(master)


class _MixedPrecisionProduct(torch.autograd.Function):
    """A bf16 linear layer whose weight gradient is computed in fp32, and added to `weight.grad` in place if it can."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, layer: MixedPrecisionLinear) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None)
        ctx.layer = layer
        ctx.grad_buffer = gradient_in_place(weight)
        return nn.functional.linear(inputs, layer.bf16_weight(), layer.bf16_bias())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (inputs,) = ctx.saved_tensors
        needs_inputs, needs_weight, needs_bias, _ = ctx.needs_input_grad
        grad_rows = grad.reshape(-1, grad.shape[-1])
        grad_inputs = None
        grad_weight = None
        grad_bias = None
        if needs_inputs:
            grad_inputs = (grad_rows @ ctx.layer.bf16_weight()).view(*grad.shape[:-1], -1)
        if needs_weight:
            input_rows = inputs.reshape(-1, inputs.shape[-1])
            factors = (input_rows.T, grad_rows) if ctx.layer.is_transposed else (grad_rows.T, input_rows)
            if ctx.grad_buffer is None:
                grad_weight = matmul_fp32(*factors)
            else:
                add_matmul(ctx.grad_buffer, *factors)
        if needs_bias:
            grad_bias = grad_rows.sum(0, dtype=torch.float32)
        return grad_inputs, grad_weight, grad_bias, None


class LoraLinear(nn.Module):
    """A replacement for peft's LoRA layer, which would convert its input to fp32 and back, and keep a copy of it."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.base_layer = layer.base_layer
        self.down = layer.lora_A["default"]
        self.up = layer.lora_B["default"]
        self.scaling = layer.scaling["default"]

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(torch.bfloat16)
        outputs: Tensor = self.base_layer(inputs)
        low_rank = self.down(inputs)
        if not torch.is_inference_mode_enabled():
            return torch.add(outputs, self.up(low_rank), alpha=self.scaling)
        # Kernel launches limit the speed of sampling, so one kernel does both the second product and the sum.
        outputs.view(-1, outputs.shape[-1]).addmm_(low_rank.flatten(0, -2), self.up.bf16_weight().T, alpha=self.scaling)
        return outputs


class ParallelLinears(nn.Module):
    """Linear layers that read the same input, such as the query, key and value projections.

    Kernel launches limit the speed of a decode step, so sampling computes these layers as one product where it can.
    """

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self._joined: tuple[Tensor, Tensor | None, list[int]] | None = None

    def forward(self, inputs: Tensor) -> Sequence[Tensor]:
        # Only the sampler uses the joined weight. The learner's passes must round alike with and without a gradient.
        if self._joined is not None and torch.is_inference_mode_enabled():
            weight, bias, sizes = self._joined
            return torch.split(nn.functional.linear(inputs, weight, bias), sizes, -1)
        return [layer(inputs) for layer in self.layers]

    @torch.no_grad()
    def join(self) -> None:
        """Put the layers' bf16 weights side by side in one tensor. Their copies become slices of it."""
        layers = [layer for layer in self.layers if isinstance(layer, MixedPrecisionLinear)]
        biases: list[Tensor] = [layer.bias for layer in layers if layer.bias is not None]
        if self._joined is not None or len(layers) != len(self.layers) or len(biases) not in (0, len(layers)):
            return
        sizes = [len(layer.weight) for layer in layers]
        weight = torch.cat([layer.bf16_weight() for layer in layers])
        for layer, rows in zip(layers, weight.split(sizes), strict=True):
            if layer.weight.dtype == torch.bfloat16:
                layer.weight.data = rows
            else:
                layer.weight_copy = rows
        bias = None
        if biases:
            bias = torch.cat(biases).to(torch.bfloat16)
            for layer, values in zip(layers, bias.split(sizes), strict=True):
                layer.bias_copy = values
        self._joined = weight, bias, sizes


def use_mixed_precision(module: nn.Module) -> None:
    """Replace the linear layers in place, in a view (a second module tree that shares the model's weights)."""
    for name, child in module.named_children():
        if has_hooks(child):
            continue
        if type(child) in (nn.Linear, Conv1D):
            module.add_module(name, MixedPrecisionLinear(child))
            continue
        if hasattr(child, "lora_A") and not child.lora_variant:
            child = LoraLinear(child)
            module.add_module(name, child)
        use_mixed_precision(child)


def refresh_copies(model: nn.Module) -> None:
    """Make every bf16 copy equal to its master weight. Only the first call allocates."""
    modules = list(model.modules())
    has_bf16_layers = any(isinstance(module, MixedPrecisionLinear) for module in modules)
    has_lora = any(hasattr(module, "base_layer") or hasattr(module, "lora_up") for module in modules)
    # Under LoRA the frozen weights are shared with other module trees, so they must stay where they are.
    if not has_lora:
        for module in modules:
            if isinstance(module, ParallelLinears):
                module.join()
    for module in modules:
        if isinstance(module, MixedPrecisionLinear) or (has_bf16_layers and isinstance(module, GroupedLinear)):
            module.refresh()


def has_hooks(module: nn.Module) -> bool:
    """A module with hooks is never replaced, since its replacement would not call them."""
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)
