"""From hidden states to log-probs, a chunk of logits at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollgrove.model.attention.prefix_tree import Indices
from rollgrove.model.cpu.linear import gradient_in_place, linear

CHUNK_LOGITS = {"cpu": 2**23, "cuda": 2**27}

TokenGradFn = Callable[[Tensor, Tensor], Tensor]
"""From the numbers of some targets and their terms, to the gradient that the loss is going to have for those terms."""


def chunk_rows(vocabulary: int, device: torch.device) -> int:
    """How many rows of logits are held at a time."""
    rows = max(1, CHUNK_LOGITS[device.type] // vocabulary)
    return rows - rows % 16 if rows > 16 else rows  # products work on whole vectors of rows


@dataclass(frozen=True)
class LMHead:
    """The output layer, with the scaling or capping that some families apply after it."""

    weight: Tensor
    bias: Tensor | None
    scale: float
    softcap: float | None
    dtype: torch.dtype

    def frozen(self) -> "LMHead":
        """Cast once, for many calls that need no gradient."""
        bias = None if self.bias is None else self.bias.detach().to(self.dtype)
        return replace(self, weight=self.weight.detach().to(self.dtype), bias=bias)

    def logits(self, hidden: Tensor) -> Tensor:
        """In fp32, from a frozen head."""
        return self.scaled_and_capped(linear(hidden.detach().to(self.dtype), self.weight, self.bias).float())

    def scaled_and_capped(self, logits: Tensor) -> Tensor:
        """Apply the family's scale and soft cap to the output layer's result, in place."""
        if self.scale != 1:
            logits *= self.scale
        return logits if self.softcap is None else logits.div_(self.softcap).tanh_().mul_(self.softcap)

    def logprobs(
        self,
        hidden: Tensor,
        places: Indices,
        targets: Indices,
        temperature: float,
        entropy: bool,
        token_grad_fn: TokenGradFn | None,
    ) -> Tensor:
        """The log-prob of `targets[i]` after `hidden[places[i]]`. A place with several targets is computed once.

        With `entropy` there is a second row of terms: that of the distribution at each place.
        """
        distinct, rows = np.unique(places, return_inverse=True)
        hidden = hidden.index_select(0, torch.from_numpy(distinct).to(hidden.device))
        sweep = _Sweep(self, rows, targets, temperature, entropy)
        terms: Tensor = _ChunkedLogprobs.apply(hidden, self.weight, self.bias, sweep, token_grad_fn)  # type: ignore[no-untyped-call]
        return terms if entropy else terms[0]


@dataclass
class _Gradients:
    hidden: Tensor
    weight: Tensor | None
    bias: Tensor | None
    token_grad_fn: Tensor
    """Those that they are of."""


@dataclass(frozen=True)
class _Sweep:
    """A pass over all chunks of logits."""

    head: LMHead
    rows: Indices
    targets: Indices
    temperature: float
    entropy: bool

    def zeros(self, hidden: Tensor, needs_weight: bool, needs_bias: bool) -> _Gradients:
        weight, bias = self.head.weight, self.head.bias
        total = gradient_in_place(weight) if needs_weight else None
        return _Gradients(
            torch.zeros_like(hidden),
            torch.zeros_like(weight) if needs_weight and total is None else total,
            torch.zeros_like(bias) if needs_bias and bias is not None else None,
            hidden.new_zeros(1 + self.entropy, len(self.rows), dtype=torch.float32),
        )

    def run(self, hidden: Tensor, token_grad_fn: TokenGradFn | None = None, sums: _Gradients | None = None) -> Tensor:
        """The terms. With `slopes`, their gradients are added to `sums`."""
        head, terms = self.head.frozen(), hidden.new_empty(1 + self.entropy, len(self.rows), dtype=torch.float32)
        for chunk, pairs, local, tokens in self._chunks(len(hidden)):
            logits = head.logits(hidden[chunk])
            bend = None if head.softcap is None or sums is None else 1 - (logits / head.softcap) ** 2
            logits = logits if self.temperature == 1 else logits.div_(self.temperature)
            # Through the likeliest token, since the target's own probability may be too small for a float.
            below_best = logits[local, tokens] - logits.amax(-1)[local]
            probs = torch.softmax(logits, -1, out=logits)
            terms[0, pairs] = below_best + probs.amax(-1).log()[local]
            entropy_terms = torch.special.entr(probs) if self.entropy else None
            if entropy_terms is not None:
                terms[1, pairs] = entropy_terms.sum(-1)[local]
            if token_grad_fn and sums:
                sums.token_grad_fn[:, pairs] += (grad := token_grad_fn(pairs, terms[:, pairs]))
                grad = _to_logits(probs, entropy_terms, grad * (head.scale / self.temperature), local, tokens)
                _add(sums, head, chunk, hidden[chunk], (grad if bend is None else grad.mul_(bend)).to(head.dtype))
                del grad
            del logits, probs, entropy_terms, bend  # or two chunks would be held at once
        return terms

    def _chunks(self, size: int) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
        """Slices of the hidden states, each with its targets: their numbers, their rows in the slice, their tokens."""
        device, rows = self.head.weight.device, self.rows
        step = chunk_rows(self.head.weight.shape[0], device)
        for start in range(0, size, step):
            pairs = np.flatnonzero((start <= rows) & (rows < start + step))
            table = torch.from_numpy(np.stack([pairs, rows[pairs] - start, self.targets[pairs]])).to(device)
            yield slice(start, start + step), table[0], table[1], table[2]


def _to_logits(probs: Tensor, entropy_terms: Tensor | None, grad: Tensor, local: Tensor, tokens: Tensor) -> Tensor:
    """In the place of `probs`. d log p(target) / d logits = onehot(target) − p, and d H / d logits = −p log p − p H."""
    totals = grad.new_zeros(len(grad), len(probs)).index_add_(1, local, grad)[..., None]
    if entropy_terms is None:
        probs.mul_(-totals[0])
    else:
        probs.mul_(-totals[0] - totals[1] * entropy_terms.sum(-1, keepdim=True)).addcmul_(entropy_terms, totals[1])
    return probs.view(-1).index_add_(0, local * probs.shape[1] + tokens, grad[0]).view_as(probs)


def _add(sums: _Gradients, head: LMHead, chunk: slice, hidden: Tensor, grad_logits: Tensor) -> None:
    sums.hidden[chunk] += linear(grad_logits, head.weight.T)
    if sums.weight is not None and sums.weight.dtype == head.dtype:
        sums.weight.addmm_(grad_logits.T, hidden.to(head.dtype))
    elif sums.weight is not None:
        sums.weight += grad_logits.T @ hidden.to(head.dtype)
    if sums.bias is not None:
        sums.bias += grad_logits.sum(0, dtype=sums.bias.dtype)


class _ChunkedLogprobs(torch.autograd.Function):
    """Keeps no logits. Given the slopes, one sweep does both passes; the backward pass sweeps for what they missed."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, sweep: _Sweep, token_grad_fn: TokenGradFn | None
    ) -> Tensor:
        ctx.save_for_backward(hidden)
        ctx.sweep, ctx.sums = sweep, sweep.zeros(hidden, *ctx.needs_input_grad[1:3]) if token_grad_fn else None
        return sweep.run(hidden, token_grad_fn, ctx.sums)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (hidden,), sweep = ctx.saved_tensors, ctx.sweep
        sums, ctx.sums = ctx.sums or sweep.zeros(hidden, *ctx.needs_input_grad[1:3]), None
        if (missed := grad - sums.token_grad_fn).any():
            sweep.run(hidden, lambda pairs, _: missed[:, pairs], sums)
        in_place = sums.weight is gradient_in_place(sweep.head.weight)
        return sums.hidden, None if in_place else sums.weight, sums.bias, None, None
