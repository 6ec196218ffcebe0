"""Correcting for samples that other weights drew, or another engine.

This is decoupled PPO: the clip keeps the update near the weights that the step began with, and these weights carry
the loss over from the distribution that was sampled.
"""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from rollgrove.algorithms.losses import MAX_LOG_RATIO


def importance_ratios(old_logprobs: Tensor, sampler_logprobs: Tensor, lengths: Sequence[int] | None) -> Tensor:
    """For each token. With the samples' `lengths`, each has the product over its sample."""
    log_ratios = old_logprobs - sampler_logprobs
    if lengths is not None:
        log_ratios = torch.cat([part.sum().expand_as(part) for part in log_ratios.split(list(lengths))])
    return log_ratios.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def bound_importance_weights(
    ratios: Tensor, how: Literal["truncate", "mask"], low: float, high: float
) -> tuple[Tensor, Tensor]:
    """The weights, and which ratios were out of bounds."""
    outside = (ratios < low) | (ratios > high)
    return ratios.clamp(low, high) if how == "truncate" else ratios.masked_fill(outside, 0), outside
