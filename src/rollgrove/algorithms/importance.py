"""Importance weights, which correct for samples from an older model version or from another inference engine.

This is decoupled PPO. The clip keeps the update near the policy at the start of the step (the old policy). The
importance weights correct for the difference between that policy and the one that generated the samples.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from rollgrove.algorithms.ratios import ratios_from


def importance_ratios(old_logprobs: Tensor, sampler_logprobs: Tensor, lengths: Sequence[int] | None) -> Tensor:
    """Return old probability / sampler's probability for each token. All tensors are [tokens].

    If the samples' `lengths` are given, the ratios are sequence-level: each token gets the product over its sample.
    """
    log_ratios = old_logprobs - sampler_logprobs
    if lengths is not None:
        log_ratios = torch.cat([sample.sum().expand_as(sample) for sample in log_ratios.split(list(lengths))])
    return ratios_from(log_ratios)


def bound_importance_weights(ratios: Tensor, mode: str, low: float, high: float) -> tuple[Tensor, Tensor]:
    """Return the weights, and a mask of the ratios that were out of bounds. All tensors are [tokens].

    The mode `truncate` clamps such a ratio to the bound, and `mask` sets its weight to 0.
    """
    out_of_bounds = (ratios < low) | (ratios > high)
    if mode == "truncate":
        return ratios.clamp(low, high), out_of_bounds
    return ratios.masked_fill(out_of_bounds, 0), out_of_bounds
