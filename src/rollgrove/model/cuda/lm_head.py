"""The LM head on a GPU: fp32 logits, a chunk at a time, without ever making the CPU wait for the GPU."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rollgrove.model.attention.prefix_tree import Indices
from rollgrove.model.cuda.inputs import LogitTransform
from rollgrove.model.cuda.linear import add_matmul, matmul_fp32
from rollgrove.model.cuda.operators import Operators
from rollgrove.model.gradients import gradient_in_place
from rollgrove.model.lm_head import LMHead, TokenGradFn, chunk_rows
from rollgrove.model.upload import upload


@dataclass(frozen=True)
class CudaLMHead(LMHead):
    """An LM head that multiplies in the precision of the computation, and returns fp32 logits."""

    compute_weight: Tensor
    """[vocabulary, hidden size]: `weight` in the precision of the computation."""
    operators: Operators

    def logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        """Return the logits, [rows, vocabulary] in fp32, without a gradient."""
        return self.scaled_and_capped(self.linear(hidden, out))

    def linear(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        """Apply the output layer alone, and return fp32. Rounding to bf16 would double the error of the log-probs."""
        logits = matmul_fp32(hidden.detach().to(self.dtype), self.compute_weight.T, out)
        if self.bias is not None:
            logits.add_(self.bias.detach())
        return logits

    def logprobs(
        self,
        hidden: Tensor,
        hidden_indices: Indices,
        targets: Indices,
        temperature: float,
        entropy: bool,
        token_grad_fn: TokenGradFn | None,
    ) -> Tensor:
        """See `LMHead.logprobs`. `token_grad_fn` is not used, because verifying its result would make the host wait."""
        transform = LogitTransform(self.scale, self.softcap, temperature)
        indices = upload(hidden_indices, hidden.device), upload(targets, hidden.device)
        terms: Tensor = _ChunkedLogprobs.apply(hidden, self.weight, self.bias, *indices, self, transform)  # type: ignore[no-untyped-call]
        return terms if entropy else terms[0]


def _chunks(targets: Tensor, head: CudaLMHead) -> Iterator[slice]:
    step = chunk_rows(len(head.compute_weight), targets.device)
    return (slice(start, start + step) for start in range(0, len(targets), step))


class _ChunkedLogprobs(torch.autograd.Function):
    """Log-probs and entropies as [2, targets]. No logits are saved: the backward pass computes them again."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        hidden_indices: Tensor,
        targets: Tensor,
        head: CudaLMHead,
        transform: LogitTransform,
    ) -> Tensor:
        parts = [
            head.operators.token_logprobs(head.linear(hidden[hidden_indices[chunk]]), targets[chunk], transform)
            for chunk in _chunks(targets, head)
        ]
        statistics = torch.cat(parts, 1)
        ctx.save_for_backward(hidden, hidden_indices, targets, statistics)
        ctx.head = head
        ctx.transform = transform
        ctx.grad_buffer = gradient_in_place(weight)
        return statistics[:2].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, hidden_indices, targets, statistics = ctx.saved_tensors
        head: CudaLMHead = ctx.head
        _, needs_weight, needs_bias, *_ = ctx.needs_input_grad
        grad_hidden = hidden.new_zeros(hidden.shape, dtype=torch.float32)
        grad_weight = ctx.grad_buffer
        if needs_weight and grad_weight is None:
            grad_weight = grad_hidden.new_zeros(head.compute_weight.shape)
        grad_bias = grad_hidden.new_zeros(len(head.compute_weight)) if needs_bias else None
        for chunk in _chunks(targets, head):
            states = hidden[hidden_indices[chunk]].to(head.dtype)
            grad_logits = head.operators.logits_gradient(
                head.linear(states), targets[chunk], ctx.transform, statistics[:, chunk], grad[:, chunk], head.dtype
            )
            grad_hidden.index_add_(0, hidden_indices[chunk], matmul_fp32(grad_logits, head.compute_weight))
            if needs_weight:
                add_matmul(grad_weight, grad_logits.T, states)
            if grad_bias is not None:
                grad_bias += grad_logits.sum(0, dtype=torch.float32)
            del grad_logits  # otherwise two chunks would be held at once
        returned_weight = grad_weight if ctx.grad_buffer is None else None
        return grad_hidden.to(hidden.dtype), returned_weight, grad_bias, None, None, None, None
