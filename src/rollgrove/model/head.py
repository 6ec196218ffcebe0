"""From hidden states to log-probs, a chunk of logits at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollgrove.model.forest import Indices
from rollgrove.model.linear import packed, product

CHUNK_LOGITS = {"cpu": 2**23, "cuda": 2**27}


@dataclass(frozen=True)
class Head:
    """The output layer, with the scaling or capping that some families apply after it."""

    weight: Tensor
    bias: Tensor | None
    scale: float
    softcap: float | None
    dtype: torch.dtype

    def frozen(self) -> "Head":
        """Cast once, for many calls that need no gradient."""
        bias = None if self.bias is None else self.bias.detach().to(self.dtype)
        return replace(self, weight=self.weight.detach().to(self.dtype), bias=bias)

    def for_sampling(self) -> "Head":
        head = self.frozen()
        return replace(head, weight=packed(head.weight))

    def logits(self, hidden: Tensor) -> Tensor:
        """In fp32, from a frozen head."""
        logits = product(hidden.detach().to(self.dtype), self.weight, self.bias).float()
        if self.scale != 1:
            logits *= self.scale
        return logits if self.softcap is None else logits.div_(self.softcap).tanh_().mul_(self.softcap)

    def logprobs(self, hidden: Tensor, places: Indices, targets: Indices, temperature: float, entropy: bool) -> Tensor:
        """The log-prob of `targets[i]` after `hidden[places[i]]`. A place with several targets is computed once.

        With `entropy` there is a second row: that of the distribution at each place.
        """
        distinct, rows = np.unique(places, return_inverse=True)
        hidden = hidden.index_select(0, torch.from_numpy(distinct).to(hidden.device))
        arguments = hidden, self.weight, self.bias, self, rows, targets, temperature, entropy
        terms: Tensor = _ChunkedLogprobs.apply(*arguments)  # type: ignore[no-untyped-call]
        return terms if entropy else terms[0]


def _chunks(head: Head, size: int, rows: Indices, targets: Indices) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Slices of the hidden states, each with its pairs: their numbers, their rows in the slice, and their targets."""
    device = head.weight.device
    step = max(1, CHUNK_LOGITS[device.type] // head.weight.shape[0])
    for start in range(0, size, step):
        pairs = np.flatnonzero((start <= rows) & (rows < start + step))
        numbers, local, tokens = torch.from_numpy(np.stack([pairs, rows[pairs] - start, targets[pairs]])).to(device)
        yield slice(start, start + step), numbers, local, tokens


class _ChunkedLogprobs(torch.autograd.Function):
    """Keeps no logits. The backward pass computes each chunk again, and sums the weight's gradient in one buffer."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        head: Head,
        rows: Indices,
        targets: Indices,
        temperature: float,
        entropy: bool,
    ) -> Tensor:
        ctx.save_for_backward(hidden)
        ctx.arguments = head, rows, targets, temperature
        head = head.frozen()
        terms = hidden.new_empty(1 + entropy, len(rows), dtype=torch.float32)
        for chunk, pairs, local, tokens in _chunks(head, len(hidden), rows, targets):
            logits = head.logits(hidden[chunk]).div_(temperature)
            terms[0, pairs] = torch.log_softmax(logits, -1, out=logits)[local, tokens]
            if entropy:
                terms[1, pairs] = torch.special.entr(logits.exp_(), out=logits).sum(-1)[local]
            del logits  # or two chunks would be held at once
        return terms

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (hidden,) = ctx.saved_tensors
        head, rows, targets, temperature = ctx.arguments
        _, needs_weight, needs_bias, *_ = ctx.needs_input_grad
        grad_hidden = torch.empty_like(hidden)
        grad_weight = torch.zeros_like(head.weight) if needs_weight else None
        grad_bias = torch.zeros_like(head.bias) if needs_bias else None
        grad = grad * (head.scale / temperature)
        head = head.frozen()
        for chunk, pairs, local, tokens in _chunks(head, len(hidden), rows, targets):
            logits = head.logits(hidden[chunk])
            slope = None if head.softcap is None else 1 - (logits / head.softcap) ** 2
            totals = grad.new_zeros(len(grad), len(logits)).index_add_(1, local, grad[:, pairs])[..., None]
            grad_logits = torch.softmax(logits.div_(temperature), -1, out=logits)
            # d log p(target) / d logits = onehot(target) − p, and d H / d logits = −p log p − p H
            if len(grad) == 1:
                grad_logits.mul_(-totals[0])
            else:
                surprise = torch.special.entr(grad_logits)
                grad_logits.mul_(-totals[0] - totals[1] * surprise.sum(-1, keepdim=True)).addcmul_(surprise, totals[1])
                del surprise
            flat = local * grad_logits.shape[1] + tokens
            grad_logits.view(-1).index_add_(0, flat, grad[0, pairs])
            grad_logits = (grad_logits if slope is None else grad_logits.mul_(slope)).to(head.dtype)
            grad_hidden[chunk] = product(grad_logits, head.weight.T)
            if grad_weight is not None and grad_weight.dtype == head.dtype:
                grad_weight.addmm_(grad_logits.T, hidden[chunk].to(head.dtype))
            elif grad_weight is not None:
                grad_weight += grad_logits.T @ hidden[chunk].to(head.dtype)
            if grad_bias is not None:
                grad_bias += grad_logits.sum(0, dtype=grad_bias.dtype)
            del logits, slope, grad_logits
        return grad_hidden, grad_weight, grad_bias, None, None, None, None, None
