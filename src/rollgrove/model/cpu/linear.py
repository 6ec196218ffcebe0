"""fp32 linear layers on a CPU.

Products of few rows go to our kernel. Others go to torch's default, except that MKL leaves AVX-512 unused on AMD
processors, and oneDNN, which also ships with torch, does not. The choice depends on the machine alone, never on a
timing, so that a resumed run rounds as before.
"""

from typing import Any

import torch
from torch import Tensor, nn

from rollgrove.model.activation_checkpointing import checkpoint_layers, saved_across_recompute
from rollgrove.model.cpu import activation_cache, kernels
from rollgrove.model.cpu.heap import trim_if_fragmented
from rollgrove.model.gradients import gradient_in_place

ONEDNN = torch.backends.cpu.get_cpu_capability() == "AVX512" and hasattr(torch.ops.mkldnn, "_linear_pointwise")
# For smaller weights, all this costs more than it saves.
MIN_WEIGHTS = 2**16
_FEW_ROWS = 256


def accelerated(weight: Tensor) -> bool:
    on_cpu = weight.is_cpu or weight.is_meta  # a sharded model is put together before it has weights
    return on_cpu and weight.dtype == torch.float32 and weight.numel() >= MIN_WEIGHTS


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """inputs @ weight.T + bias, where no gradient is needed."""
    if accelerated(weight) and inputs.numel() <= _FEW_ROWS * weight.shape[1] and kernels.can_read(weight):
        output = kernels.product(inputs, weight)
        return output if bias is None else output.add_(bias)
    if ONEDNN and accelerated(weight):
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")  # type: ignore[no-any-return]
    return nn.functional.linear(inputs, weight, bias)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.total = None if ONEDNN else gradient_in_place(weight)
        playback = activation_cache.running.get()
        if (
            not isinstance(playback, activation_cache.Playback)
            or (known := playback.results.get(weight.data_ptr())) is None
        ):
            return saved_across_recompute(lambda: (linear(inputs, weight, bias),))[0]
        output = known.index_select(0, playback.rows)[None]
        if len(missing := playback.missing):
            output.index_copy_(
                1, missing, *saved_across_recompute(lambda: (linear(inputs.index_select(1, missing), weight, bias),))
            )
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), (needs_inputs, needs_weight, needs_bias) = ctx.saved_tensors, ctx.needs_input_grad
        rows, inputs = grad.reshape(-1, grad.shape[-1]), inputs.reshape(-1, inputs.shape[-1]).contiguous()
        if needs_weight and ctx.total is not None:
            ctx.total.addmm_(rows.T, inputs)
        return (
            linear(grad, weight.T) if needs_inputs else None,
            linear(rows.T, inputs.T) if needs_weight and ctx.total is None else None,
            rows.sum(0) if needs_bias else None,
        )


class FastLinear(nn.Linear):
    """Takes the place of `layer` in a view, with the same parameters."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer.in_features, layer.out_features, bias=False, device="meta")
        self.weight, self.bias = layer.weight, layer.bias

    def forward(self, input: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            return _Product.apply(input, self.weight, self.bias)  # type: ignore[no-untyped-call,no-any-return]
        output = linear(input, weight := self.weight, self.bias)
        if isinstance(recording := activation_cache.running.get(), activation_cache.Recording):
            recording.keep(weight, output)
        return output


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, total: Tensor, padding: int) -> Tensor:
        ctx.arguments = tokens.flatten(), total, padding
        return nn.functional.embedding(tokens, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        tokens, total, padding = ctx.arguments
        total.index_add_(0, tokens, grad.flatten(0, -2) * (tokens != padding)[:, None])
        return None, None, None, None


class _FastEmbedding(nn.Embedding):
    """The usual one writes a whole table of gradients for a few of its rows."""

    def __init__(self, layer: nn.Embedding) -> None:
        super().__init__(layer.num_embeddings, layer.embedding_dim, layer.padding_idx, device="meta")
        self.weight = layer.weight

    def forward(self, input: Tensor) -> Tensor:
        if (total := gradient_in_place(self.weight)) is None:
            return super().forward(input)
        padding = -1 if self.padding_idx is None else self.padding_idx
        return _Lookup.apply(input, self.weight, total, padding)  # type: ignore[no-untyped-call,no-any-return]


def tune_for_training(view: nn.Module) -> None:
    """Keep only products and attention for the backward pass.

    The norms and gates between them are quick to compute again, and hold two fifths of the activations' memory.
    """
    speed_up_linear_layers(view)
    if any(isinstance(module, FastLinear) for module in view.modules()):
        checkpoint_layers(view, trim_if_fragmented, selective=True)
        for name, child in view.named_children():
            if type(child) is nn.Embedding and child.max_norm is None and not child._forward_hooks:
                view.add_module(name, _FastEmbedding(child))


def speed_up_linear_layers(view: nn.Module) -> None:
    for name, child in view.named_children():
        if name.startswith("lora_"):  # little to compute, and as much again to keep
            continue
        if type(child) is not nn.Linear:
            speed_up_linear_layers(child)
        elif accelerated(child.weight) and not (child._forward_hooks or child._forward_pre_hooks):
            view.add_module(name, FastLinear(child))
