"""Sequence rejection: a sample that is too far from the policy that sampled it gets no policy loss.

Each decision depends on one sample alone, and a rejected sample stays in the loss's divisor. So the gradient does not
depend on which samples share a micro-batch or a rank.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from rollgrove.algorithms.kl import kl_estimate
from rollgrove.config.algorithm import AlgorithmConfig, Estimator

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
        # This is KL(sampler || learner), so the learner takes the place of the reference model.
        token_kls = kl_estimate(cast(Estimator, estimator), sampler_logprobs, old_logprobs, sampler_logprobs)
        kls = _per_sample(reduction, token_kls, lengths)
        judged = torch.ones_like(kls, dtype=torch.bool)

    out_of_bounds = (kls < (config.reject_below or -torch.inf)) | (kls > (config.reject_above or torch.inf))
    return Rejection(judged, judged & out_of_bounds)


def _per_sample(reduction: str, values: Tensor, lengths: Sequence[int]) -> Tensor:
    return torch.stack([_REDUCTIONS[reduction](sample) for sample in values.split(list(lengths))])
