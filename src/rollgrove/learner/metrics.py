"""The learner's metrics of one step, combined from the sums that each rank reports.

`logprob_gap` is the metric for the mean absolute difference between the sampler's and the learner's log-probs of the
same tokens.
"""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rollgrove.config import Config
from rollgrove.config.tasks import task_metric_prefix
from rollgrove.learner.batching import StepBatch
from rollgrove.types import Metrics, StepParams

_RL_METRICS = ("logprob_gap", "clip_fraction", "samples/skipped")


class TaskLoss(NamedTuple):
    """The sum of the negative log-probs of some tokens of one task."""

    task: str | None
    total: float
    tokens: int


@dataclass(frozen=True)
class RankMetrics:
    """The measurements of one rank in one step."""

    sums: dict[str, float]
    """Sums over the rank's tokens.

    `gap/N` is the sum of absolute log-prob differences in token set N, and `compared/N` is the size of that set. Set 0
    has all on-policy tokens. The others are subsets that are also checked on their own (see `Policy.training_pass`).
    """
    max_importance_ratio: float
    grad_norms: list[float]
    """The policy's gradient norm in each update, before clipping. It is the same on all ranks."""
    critic_grad_norms: list[float]
    task_losses: Sequence[TaskLoss] = ()
    """Under SFT, the loss of each sample."""


def learner_metrics(config: Config, step: StepBatch, step_params: StepParams, ranks: Sequence[RankMetrics]) -> Metrics:
    sums: Counter[str] = Counter()
    for rank in ranks:
        sums.update(rank.sums)
    grad_norms = ranks[0].grad_norms
    critic_grad_norms = ranks[0].critic_grad_norms
    num_trained_tokens = int(sums["tokens"])

    def token_mean(name: str) -> float | None:
        return sums[name] / num_trained_tokens if num_trained_tokens else None

    metrics: Metrics = {
        "loss": sums["loss"] / len(grad_norms) if grad_norms else None,
        "grad_norm": _mean_of_finite(grad_norms),
        "logprob_gap": _largest_logprob_gap(sums),
        "clip_fraction": sums["clipped"] / max(1, step.num_tokens * config.train.passes),
        "updates/applied": sum(math.isfinite(norm) for norm in grad_norms),
        "updates/not_finite": sum(not math.isfinite(norm) for norm in grad_norms + critic_grad_norms),
        "samples/skipped": step.num_skipped,
        "tokens/trained": num_trained_tokens,
    }
    if config.is_sft:
        for name in _RL_METRICS:
            del metrics[name]
        metrics |= _cross_entropy_metrics([loss for rank in ranks for loss in rank.task_losses])
    if sums["routing/compared"]:
        metrics["routing/mismatch"] = sums["routing/different"] / sums["routing/compared"]
    if config.train.routing_replay and sums["compared/0"]:
        metrics["routing/replayed_logprob_gap"] = sums["gap/0"] / sums["compared/0"]
    if config.algorithm.kl_coef:
        metrics["kl"] = token_mean("kl")
        metrics["kl_coef"] = step_params.kl_coef
    if config.algorithm.entropy_coef and num_trained_tokens:
        metrics["entropy"] = token_mean("entropy")
    if critic_grad_norms:
        metrics["critic/loss"] = sums["critic_loss"] / len(critic_grad_norms)
        metrics["critic/grad_norm"] = _mean_of_finite(critic_grad_norms)
    if config.importance in ("truncate", "mask"):
        metrics["importance/mean"] = token_mean("importance")
        metrics["importance/max"] = max(rank.max_importance_ratio for rank in ranks) if num_trained_tokens else None
        metrics["importance/out_of_bounds"] = token_mean("out_of_bounds")
    if config.algorithm.rejects_sequences:
        metrics["reject_fraction"] = sums["rejected"] / sums["judged"] if sums["judged"] else None
    return metrics


def _cross_entropy_metrics(losses: Sequence[TaskLoss]) -> Metrics:
    """Return the mean loss of the step's tokens, and of each task's. A mean of the updates would favor short ones."""
    losses_by_prefix = {"": list(losses)}
    for loss in losses:
        if loss.task is not None:
            losses_by_prefix.setdefault(task_metric_prefix(loss.task), []).append(loss)
    return {
        f"{prefix}loss": sum(loss.total for loss in part) / sum(loss.tokens for loss in part)
        for prefix, part in losses_by_prefix.items()
    }


def _largest_logprob_gap(sums: Counter[str]) -> float | None:
    """Return the largest mean gap among the sets of tokens that were compared with the sampler."""
    gaps = []
    for key, count in sums.items():
        if key.startswith("compared/") and count:
            gaps.append(sums[key.replace("compared/", "gap/")] / count)
    return float(np.max(gaps)) if gaps else None  # unlike max(), np.max never drops a NaN


def _mean_of_finite(values: Sequence[float]) -> float | None:
    finite = [value for value in values if math.isfinite(value)]
    return statistics.fmean(finite) if finite else None
