"""A micro-batch's share of its update's loss, put together from the algorithm's parts."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from rollgrove.algorithms.importance import bounded, importance_ratios
from rollgrove.algorithms.losses import cispo_loss, clipped_policy_loss, gspo_loss, kl_estimate
from rollgrove.config import Config
from rollgrove.learner.custom import OwnLoss


def policy_objective(
    config: Config, own: OwnLoss | None, kl_coef: float, known: Mapping[str, Tensor], lengths: Sequence[int]
) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss, and sums for the metrics. `known` has the batch's columns, `logprobs`, and perhaps `entropy`."""
    algorithm, logprobs = config.algorithm, known["logprobs"]
    old = known["sampler_logprobs" if config.importance == "bypass" else "old_logprobs"]
    inputs, clips = (logprobs, old, known["advantages"]), (algorithm.clip_low, algorithm.clip_high)
    if own is not None:
        losses, clipped = own(*inputs, lengths), torch.zeros_like(logprobs)
    elif algorithm.loss == "gspo":
        losses, clipped = gspo_loss(*inputs, *clips, lengths)
    elif algorithm.loss == "cispo":
        losses, clipped = cispo_loss(*inputs, *clips)
    else:
        losses, clipped = clipped_policy_loss(*inputs, *clips, algorithm.dual_clip)
    sums = {"clipped": clipped.sum(), "tokens": torch.tensor(len(losses))}

    if (importance := config.importance) in ("truncate", "mask"):
        by_sequence = lengths if algorithm.importance_level == "sequence" else None
        ratios = importance_ratios(known["old_logprobs"], known["sampler_logprobs"], by_sequence)
        weights, outside = bounded(ratios, importance, algorithm.importance_min, algorithm.importance_max)
        losses = losses * weights
        sums |= {"importance": weights.sum(), "outside": outside.sum(), "largest_ratio": ratios.max()}
    if algorithm.kl_coef and algorithm.kl_in == "loss":
        kl = kl_estimate(algorithm.kl_estimator, logprobs, known["reference_logprobs"], old)
        losses = losses + kl_coef * kl
        sums["kl"] = kl.detach().sum()
    if algorithm.entropy_coef:
        losses = losses - algorithm.entropy_coef * known["entropy"]
        sums["entropy"] = known["entropy"].detach().sum()
    loss = (losses * known["weights"]).sum()
    return loss, sums | {"loss": loss.detach()}
