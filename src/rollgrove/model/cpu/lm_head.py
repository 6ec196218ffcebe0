"""The LM head on a CPU. It computes logits a chunk at a time, and can get log-probs and gradients from one pass.

Targets are the tokens whose log-probs are needed. A row is one hidden state, or the logits that it gives.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollgrove.model.attention.prefix_tree import Indices
from rollgrove.model.cpu.linear import linear
from rollgrove.model.gradients import gradient_in_place
from rollgrove.model.lm_head import LMHead, TokenGradFn, chunk_rows


@dataclass(frozen=True)
class CpuLMHead(LMHead):
    def logits(self, hidden: Tensor) -> Tensor:
        return self.scaled_and_capped(linear(hidden.detach().to(self.dtype), self.weight, self.bias).float())

    def logprobs(
        self,
        hidden: Tensor,
        hidden_indices: Indices,
        targets: Indices,
        temperature: float,
        entropy: bool,
        token_grad_fn: TokenGradFn | None,
    ) -> Tensor:
        # The last token of a shared prefix predicts several targets. Its logits are computed only once.
        distinct_indices, target_rows = np.unique(hidden_indices, return_inverse=True)
        hidden = hidden.index_select(0, torch.from_numpy(distinct_indices))
        logits_pass = _LogitsPass(self, target_rows, targets, temperature, entropy)
        outputs: Tensor = _ChunkedLogprobs.apply(hidden, self.weight, self.bias, logits_pass, token_grad_fn)  # type: ignore[no-untyped-call]
        return outputs if entropy else outputs[0]


@dataclass
class _Gradients:
    """The gradients of the head's inputs, which are summed over the chunks."""

    hidden: Tensor
    weight: Tensor | None
    bias: Tensor | None
    included_output_grad: Tensor
    """[1 or 2, targets]: the per-token output gradients that these sums already include."""


class _Chunk(NamedTuple):
    """A slice of the hidden states, and the targets that they predict. Each tensor is [targets of the chunk]."""

    rows: slice
    target_indices: Tensor
    target_rows: Tensor
    """The row within the chunk that predicts each target."""
    target_tokens: Tensor


@dataclass(frozen=True)
class _LogitsPass:
    """A single pass over all chunks of logits."""

    head: LMHead
    target_rows: Indices
    """[targets]: the row of the hidden states that predicts each target."""
    targets: Indices
    temperature: float
    entropy: bool

    @property
    def _output_shape(self) -> tuple[int, int]:
        return (2 if self.entropy else 1), len(self.targets)

    def zero_gradients(self, hidden: Tensor, needs_weight: bool, needs_bias: bool) -> _Gradients:
        weight_grad = None
        if needs_weight:
            weight_grad = gradient_in_place(self.head.weight)
            if weight_grad is None:
                weight_grad = torch.zeros_like(self.head.weight)
        bias_grad = None
        if needs_bias and self.head.bias is not None:
            bias_grad = torch.zeros_like(self.head.bias)
        output_grad = hidden.new_zeros(self._output_shape, dtype=torch.float32)
        return _Gradients(torch.zeros_like(hidden), weight_grad, bias_grad, output_grad)

    def run(
        self, hidden: Tensor, token_grad_fn: TokenGradFn | None = None, gradients: _Gradients | None = None
    ) -> Tensor:
        """Return the log-probs and entropies as [1 or 2, targets]. With `token_grad_fn`, also add to `gradients`."""
        head = self.head.frozen()
        outputs = hidden.new_empty(self._output_shape, dtype=torch.float32)
        for chunk in self._chunks(len(hidden)):
            logits = head.logits(hidden[chunk.rows])
            softcap_derivative = None
            if head.softcap is not None and gradients is not None:
                softcap_derivative = 1 - (logits / head.softcap) ** 2
            if self.temperature != 1:
                logits.div_(self.temperature)

            # The log-prob is taken relative to the likeliest token, since the target's probability may underflow.
            below_best = logits[chunk.target_rows, chunk.target_tokens] - logits.amax(-1)[chunk.target_rows]
            probs = torch.softmax(logits, -1, out=logits)
            outputs[0, chunk.target_indices] = below_best + probs.amax(-1).log()[chunk.target_rows]
            entropy_terms = None
            if self.entropy:
                entropy_terms = torch.special.entr(probs)
                outputs[1, chunk.target_indices] = entropy_terms.sum(-1)[chunk.target_rows]

            if token_grad_fn and gradients:
                output_grad = token_grad_fn(chunk.target_indices, outputs[:, chunk.target_indices])
                gradients.included_output_grad[:, chunk.target_indices] += output_grad
                output_grad = output_grad * (head.scale / self.temperature)
                logits_grad = _logits_gradient(probs, entropy_terms, output_grad, chunk)
                if softcap_derivative is not None:
                    logits_grad.mul_(softcap_derivative)
                _add_gradients(gradients, head, chunk.rows, hidden[chunk.rows], logits_grad.to(head.dtype))
                del logits_grad
            del logits, probs, entropy_terms, softcap_derivative  # otherwise two chunks would be in memory at once
        return outputs

    def _chunks(self, num_rows: int) -> Iterator[_Chunk]:
        size = chunk_rows(self.head.weight.shape[0], self.head.weight.device)
        for start in range(0, num_rows, size):
            indices = np.flatnonzero((start <= self.target_rows) & (self.target_rows < start + size))
            table = torch.from_numpy(np.stack([indices, self.target_rows[indices] - start, self.targets[indices]]))
            yield _Chunk(slice(start, start + size), table[0], table[1], table[2])


def _logits_gradient(probs: Tensor, entropy_terms: Tensor | None, output_grad: Tensor, chunk: _Chunk) -> Tensor:
    """Return the gradient of the logits [rows, vocabulary], written over `probs`.

    d log p(target) / d logits = onehot(target) − p, and d entropy / d logits = −p log p − p × entropy.
    """
    row_grad = output_grad.new_zeros(len(output_grad), len(probs)).index_add_(1, chunk.target_rows, output_grad)
    row_grad = row_grad[..., None]
    if entropy_terms is None:
        probs.mul_(-row_grad[0])
    else:
        probs.mul_(-row_grad[0] - row_grad[1] * entropy_terms.sum(-1, keepdim=True))
        probs.addcmul_(entropy_terms, row_grad[1])
    flat_targets = chunk.target_rows * probs.shape[1] + chunk.target_tokens
    return probs.view(-1).index_add_(0, flat_targets, output_grad[0]).view_as(probs)


def _add_gradients(gradients: _Gradients, head: LMHead, rows: slice, hidden: Tensor, logits_grad: Tensor) -> None:
    gradients.hidden[rows] += linear(logits_grad, head.weight.T)
    if gradients.weight is not None and gradients.weight.dtype == head.dtype:
        gradients.weight.addmm_(logits_grad.T, hidden.to(head.dtype))
    elif gradients.weight is not None:
        gradients.weight += logits_grad.T @ hidden.to(head.dtype)
    if gradients.bias is not None:
        gradients.bias += logits_grad.sum(0, dtype=gradients.bias.dtype)


class _ChunkedLogprobs(torch.autograd.Function):
    """Log-probs from hidden states, without keeping any logits for the backward pass.

    With a `token_grad_fn`, the forward pass already computes the gradients. The backward pass compares the true output
    gradient with what `token_grad_fn` gave, and computes the logits again only if there is a difference to add.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        logits_pass: _LogitsPass,
        token_grad_fn: TokenGradFn | None,
    ) -> Tensor:
        ctx.save_for_backward(hidden)
        ctx.logits_pass = logits_pass
        ctx.gradients = logits_pass.zero_gradients(hidden, *ctx.needs_input_grad[1:3]) if token_grad_fn else None
        return logits_pass.run(hidden, token_grad_fn, ctx.gradients)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        (hidden,) = ctx.saved_tensors
        logits_pass: _LogitsPass = ctx.logits_pass
        gradients = ctx.gradients or logits_pass.zero_gradients(hidden, *ctx.needs_input_grad[1:3])
        ctx.gradients = None
        missing_grad = output_grad - gradients.included_output_grad
        if missing_grad.any():
            logits_pass.run(hidden, lambda target_indices, _: missing_grad[:, target_indices], gradients)
        is_added_in_place = gradients.weight is gradient_in_place(logits_pass.head.weight)
        return gradients.hidden, None if is_added_in_place else gradients.weight, gradients.bias, None, None
