"""Faster fp32 linear layers on a CPU, which also write to and read from the activation cache.

That cache holds the layers' outputs from sampling, for the learner to reuse. The layers are swapped into a view: a
second module tree that shares the model's weights.

A matmul with few input rows (tokens) goes to our C kernel. A larger one goes to oneDNN if the processor has AVX-512,
because MKL, torch's default, leaves AVX-512 unused on AMD processors. Both libraries ship with torch. The choice is
never based on a timing, so that a resumed run on the same machine rounds as it did before.
"""

from typing import Any

import torch
from torch import Tensor, nn

from rollgrove.model.activation_checkpointing import checkpoint_layers, saved_across_recompute
from rollgrove.model.cpu import kernels
from rollgrove.model.cpu.activation_cache import CacheReader, CacheWriter, current_pass
from rollgrove.model.cpu.heap import trim_if_fragmented
from rollgrove.model.gradients import gradient_in_place

# Whether large matmuls go to oneDNN.
ONEDNN = torch.backends.cpu.get_cpu_capability() == "AVX512" and hasattr(torch.ops.mkldnn, "_linear_pointwise")
# For a weight with fewer elements than this, the overhead of this module is more than it saves.
MIN_WEIGHTS = 2**16
_MAX_KERNEL_ROWS = 256


def _can_speed_up(weight: Tensor) -> bool:
    on_cpu = weight.is_cpu or weight.is_meta  # a sharded model is set up before it has weights
    return on_cpu and weight.dtype == torch.float32 and weight.numel() >= MIN_WEIGHTS


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `inputs @ weight.T + bias`, by the fastest method. It does not support autograd."""
    if _can_speed_up(weight):
        has_few_rows = inputs.numel() <= _MAX_KERNEL_ROWS * weight.shape[1]
        if has_few_rows and kernels.supports_tensor(weight):
            output = kernels.matmul(inputs, weight)
            return output if bias is None else output.add_(bias)
        if ONEDNN:
            return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")  # type: ignore[no-any-return]
    return nn.functional.linear(inputs, weight, bias)


def _linear_saved_across_recompute(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, token_indices: Tensor | None = None
) -> Tensor:
    """Return `linear` of `inputs` [1, tokens, features], or only of the tokens at `token_indices`.

    Selective activation checkpointing keeps the result, so it is not computed again for the backward pass.
    """

    def compute() -> tuple[Tensor]:
        selected = inputs if token_indices is None else inputs.index_select(1, token_indices)
        return (linear(selected, weight, bias),)

    return saved_across_recompute(compute)[0]


class _LinearFunction(torch.autograd.Function):
    """`linear` with a backward pass. The forward pass takes what it can from the activation cache."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        # Accumulating straight into `weight.grad` needs `addmm_`, which would bypass oneDNN.
        ctx.grad_buffer = None if ONEDNN else gradient_in_place(weight)

        reader = current_pass.get()
        if not isinstance(reader, CacheReader) or weight.data_ptr() not in reader.outputs:
            return _linear_saved_across_recompute(inputs, weight, bias)

        output = reader.outputs[weight.data_ptr()].index_select(0, reader.rows)[None]
        if len(reader.missing_indices):
            computed = _linear_saved_across_recompute(inputs, weight, bias, reader.missing_indices)
            output.index_copy_(1, reader.missing_indices, computed)
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        needs_inputs_grad, needs_weight_grad, needs_bias_grad = ctx.needs_input_grad
        flat_grad = output_grad.reshape(-1, output_grad.shape[-1])
        flat_inputs = inputs.reshape(-1, inputs.shape[-1]).contiguous()

        if needs_weight_grad and ctx.grad_buffer is not None:
            ctx.grad_buffer.addmm_(flat_grad.T, flat_inputs)
        inputs_grad = None
        if needs_inputs_grad:
            inputs_grad = linear(output_grad, weight.T)
        weight_grad = None
        if needs_weight_grad and ctx.grad_buffer is None:
            weight_grad = linear(flat_grad.T, flat_inputs.T)
        bias_grad = None
        if needs_bias_grad:
            bias_grad = flat_grad.sum(0)
        return inputs_grad, weight_grad, bias_grad


class FastLinear(nn.Linear):
    """A replacement for an `nn.Linear` in a view of a model. It shares that layer's parameters."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer.in_features, layer.out_features, bias=False, device="meta")
        self.weight = layer.weight
        self.bias = layer.bias

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if torch.is_grad_enabled():
            return _LinearFunction.apply(input, weight, self.bias)  # type: ignore[no-untyped-call,no-any-return]
        output = linear(input, weight, self.bias)
        writer = current_pass.get()
        if isinstance(writer, CacheWriter):
            writer.write(weight, output)
        return output


class _EmbeddingFunction(torch.autograd.Function):
    """An embedding lookup whose backward pass adds straight to `grad_buffer`, the weight's `.grad`."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, grad_buffer: Tensor, padding_idx: int) -> Tensor:
        ctx.tokens = tokens.flatten()
        ctx.grad_buffer = grad_buffer
        ctx.padding_idx = padding_idx
        return nn.functional.embedding(tokens, weight)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[None, ...]:
        padding_mask = (ctx.tokens != ctx.padding_idx)[:, None]  # 0 for the padding token, which gets no gradient
        ctx.grad_buffer.index_add_(0, ctx.tokens, output_grad.flatten(0, -2) * padding_mask)
        return None, None, None, None


class _FastEmbedding(nn.Embedding):
    """An `nn.Embedding` that avoids the temporary [vocabulary, hidden size] gradient of torch's backward pass."""

    def __init__(self, layer: nn.Embedding) -> None:
        super().__init__(layer.num_embeddings, layer.embedding_dim, layer.padding_idx, device="meta")
        self.weight = layer.weight

    def forward(self, input: Tensor) -> Tensor:
        grad_buffer = gradient_in_place(self.weight)
        if grad_buffer is None:
            return super().forward(input)
        padding_idx = -1 if self.padding_idx is None else self.padding_idx
        return _EmbeddingFunction.apply(input, self.weight, grad_buffer, padding_idx)  # type: ignore[no-untyped-call,no-any-return]


def tune_for_training(view: nn.Module) -> None:
    """Swap in the fast layers, and turn on selective activation checkpointing.

    Only the outputs of matmuls and of attention are kept for the backward pass. The norms and gates between them are
    quick to recompute, and hold two fifths of the activations' memory.
    """
    speed_up_linear_layers(view)
    if any(isinstance(module, FastLinear) for module in view.modules()):
        checkpoint_layers(view, trim_if_fragmented, selective=True)
        for name, child in view.named_children():
            if type(child) is nn.Embedding and child.max_norm is None and not child._forward_hooks:
                view.add_module(name, _FastEmbedding(child))


def speed_up_linear_layers(view: nn.Module) -> None:
    """Replace each large `nn.Linear` by a `FastLinear`. A layer with hooks stays, since the hooks would be lost."""
    for name, child in view.named_children():
        if name.startswith("lora_"):  # cheap to recompute, and keeping its outputs would double the memory
            continue
        if type(child) is not nn.Linear:
            speed_up_linear_layers(child)
        elif _can_speed_up(child.weight) and not (child._forward_hooks or child._forward_pre_hooks):
            view.add_module(name, FastLinear(child))
