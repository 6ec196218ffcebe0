"""The LM head, which turns hidden states into logits and log-probs. Each device has its own subclass."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from rollgrove.model.attention.prefix_tree import Indices
from rollgrove.model.device import device_tuning

TokenGradFn = Callable[[Tensor, Tensor], Tensor]
"""A function `(target indices [n], outputs [1 or 2, n])` that returns the loss's gradient for those outputs.

Targets are the tokens whose log-probs are needed. The outputs are those log-probs, and the entropies if asked for.
"""

_SIMD_ROWS = 16
# Most multimodal wrappers, such as Gemma 3's, apply no soft cap to the logits, whatever their text config says.
_WRAPPERS_THAT_CAP_LOGITS = {"gemma3n", "gemma4", "gemma4_unified"}


def logit_softcap(config: PreTrainedConfig) -> float | None:
    """Return the soft cap that the model's own forward pass applies to its logits, or None."""
    if config.model_type in _WRAPPERS_THAT_CAP_LOGITS:
        config = config.get_text_config()
    return getattr(config, "final_logit_softcapping", None)


def chunk_rows(vocabulary: int, device: torch.device) -> int:
    """Return how many rows of logits (one row for each token) are held in memory at one time."""
    rows = max(1, device_tuning(device).logits_per_chunk // vocabulary)
    if rows > _SIMD_ROWS:  # matrix multiplication is fastest when the rows fill whole SIMD vectors
        rows -= rows % _SIMD_ROWS
    return rows


@dataclass(frozen=True)
class LMHead:
    """The output layer, with the scale or soft cap that some model families apply after it."""

    weight: Tensor
    """[vocabulary, hidden size]"""
    bias: Tensor | None
    scale: float
    softcap: float | None
    dtype: torch.dtype

    def frozen(self) -> Self:
        """Return the head cast to `dtype` once, for many calls that need no gradient."""
        bias = None if self.bias is None else self.bias.detach().to(self.dtype)
        return replace(self, weight=self.weight.detach().to(self.dtype), bias=bias)

    def logits(self, hidden: Tensor) -> Tensor:
        """Return fp32 logits [rows, vocabulary] for `hidden` [rows, hidden size]. The head must be frozen."""
        logits = nn.functional.linear(hidden.detach().to(self.dtype), self.weight, self.bias)
        return self.scaled_and_capped(logits.float())

    def scaled_and_capped(self, logits: Tensor) -> Tensor:
        """Apply the family's scale and soft cap to the output layer's result, in place."""
        if self.scale != 1:
            logits *= self.scale
        if self.softcap is not None:
            logits.div_(self.softcap).tanh_().mul_(self.softcap)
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
        """Return the log-prob of each `targets[i]` after `hidden[hidden_indices[i]]`, as [targets].

        With `entropy` the result is [2, targets], and its second row has the entropies. The logits are computed a chunk
        at a time and are not kept, since all of them together would be the largest tensor of a step.
        """
        raise NotImplementedError
