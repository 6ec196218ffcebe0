"""Sequence rejection: a sample that is too far from the policy that sampled it gets no policy loss.

Each decision depends on one sample alone, and a rejected sample stays in the loss's divisor. So the gradient does not
depend on which samples share a micro-batch or a rank.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rollgrove.algorithms.ratios import ratios_from
from rollgrove.config.algorithm import AlgorithmConfig

_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {"mean": torch.mean, "sum": torch.sum, "max": torch.amax}


class Rejection(NamedTuple):
    """The decisions for a micro-batch. Both tensors are boolean, and are [samples]."""

    judged: Tensor
    """The samples that the rule applies to."""
    rejected: Tensor

    def token_mask(self, lengths: Sequence[int]) -> Tensor:
        """Return [tokens], which is true in the rejected samples."""
        return torch.cat([rejected.expand(length) for rejected, length in zip(self.rejected, lengths, strict=True)])


def reject_sequences(
    config: AlgorithmConfig,
    logprobs: Tensor,
    lengths: Sequence[int],
    old_logprobs: Tensor,
    sampler_logprobs: Tensor,
    advantages: Tensor,
) -> Rejection:
    """Compare each sample's KL estimate with `reject_below` and `reject_above`. All arguments' tensors are [tokens]."""
    if config.reject_by == "opsm":
        kls = _per_sample("mean", sampler_logprobs - logprobs.detach(), lengths)
        judged = _per_sample("mean", advantages, lengths) < 0
    else:
        reduction, estimator = config.reject_by.split("_")
        kls = _per_sample(reduction, _token_kls(estimator, old_logprobs - sampler_logprobs), lengths)
        judged = torch.ones_like(kls, dtype=torch.bool)

    out_of_bounds = (kls < (config.reject_below or -torch.inf)) | (kls > (config.reject_above or torch.inf))
    return Rejection(judged, judged & out_of_bounds)


def _token_kls(estimator: str, log_ratios: Tensor) -> Tensor:
    """Return each token's estimate of KL(sampler || learner), given log(learner's probability / sampler's)."""
    if estimator == "k1":
        return -log_ratios
    if estimator == "k2":
        return log_ratios.square() / 2
    return ratios_from(log_ratios) - 1 - log_ratios


def _per_sample(reduction: str, values: Tensor, lengths: Sequence[int]) -> Tensor:
    return torch.stack([_REDUCTIONS[reduction](sample) for sample in values.split(list(lengths))])
