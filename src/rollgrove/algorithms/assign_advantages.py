"""Computing the advantage of each token from the rewards of a step.

This runs once for the whole step, before the samples are split into updates, ranks and micro-batches. No such split
can therefore change an advantage.

A column is an array with one value for each trained token, such as `old_logprobs` or `advantages`.
"""

import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from rollgrove.algorithms.algorithm import Algorithm
from rollgrove.algorithms.kl import kl_estimate
from rollgrove.algorithms.registry import RewardedSample
from rollgrove.algorithms.reward_parts import RewardPart
from rollgrove.types import Column, Floats, Metrics, TrainSample


class ScoredSample(NamedTuple):
    """A trajectory's training samples, with the rewards that their advantages are computed from."""

    branches: Sequence[TrainSample]
    """One sample, unless an agent's conversation has forked. An estimator sees their tokens as one sequence."""
    reward: float
    greedy_reward: float
    parts: Mapping[str, RewardPart] = {}

    @property
    def num_trained_tokens(self) -> int:
        return sum(branch.num_trained_tokens for branch in self.branches)

    def column(self, name: Column) -> Floats:
        # The learner computes no columns for a sample with no token to train.
        return np.concatenate([branch.columns.get(name, np.zeros(0)) for branch in self.branches])

    def set_column(self, name: Column, values: Floats) -> None:
        start = 0
        for branch in self.branches:
            stop = start + branch.num_trained_tokens
            branch.columns[name] = values[start:stop]
            start = stop


def assign_advantages(groups: Sequence[Sequence[ScoredSample]], algorithm: Algorithm, kl_coef: float) -> Metrics:
    """Add the column `advantages` to each sample, and `returns` if there is a critic. Return metrics about them.

    The samples must have `algorithm.advantage_columns`. A sample with no token to train counts in its group's
    baseline, but gets no column.
    """
    scored_samples = [scored for group in groups for scored in group]
    samples = [branch for scored in scored_samples for branch in scored.branches]
    if not samples:
        return {}

    mean_kls = []
    rewarded_groups = []
    for group in filter(None, groups):
        rewarded_group = []
        for scored in group:
            kl = np.zeros(scored.num_trained_tokens)
            if algorithm.has_kl_in_reward and len(kl):
                kl = _token_kl(scored, algorithm)
                mean_kls.append(float(kl.mean()))
            rewarded_group.append(_with_penalties(scored, kl_coef * kl, algorithm))
        rewarded_groups.append(rewarded_group)

    all_targets = algorithm.advantage.function(algorithm.config, rewarded_groups)
    for scored, targets in zip(scored_samples, all_targets, strict=True):
        if len(targets.advantages):
            scored.set_column("advantages", targets.advantages)
        if targets.returns is not None:
            scored.set_column("returns", targets.returns)

    metrics: Metrics = {}
    if mean_kls:
        metrics["kl"] = statistics.fmean(mean_kls)
    if algorithm.teacher_weight:
        metrics["teacher/kl"] = _add_teacher_term(samples, algorithm.teacher_weight, algorithm.teacher_clip)
    if algorithm.config.has_critic:
        metrics |= _critic_metrics(samples)
    return metrics


def _add_teacher_term(samples: Sequence[TrainSample], weight: float, clip: float) -> float | None:
    """Add the term of on-policy distillation to the advantages. Return the mean KL(student || teacher) per token.

    The term is a constant in the policy loss. As a loss of its own, its gradient would not depend on the teacher.
    """
    total = 0.0
    num_tokens = 0
    for sample in samples:
        if sample.num_trained_tokens:
            log_ratios = sample.columns["teacher_logprobs"] - sample.columns["old_logprobs"]
            sample.columns["advantages"] = sample.columns["advantages"] + weight * log_ratios.clip(-clip, clip)
            total -= float(log_ratios.sum())
            num_tokens += len(log_ratios)
    return total / num_tokens if num_tokens else None


def _token_kl(scored: ScoredSample, algorithm: Algorithm) -> Floats:
    logprobs = torch.from_numpy(scored.column("old_logprobs"))
    reference_logprobs = torch.from_numpy(scored.column("reference_logprobs"))
    return kl_estimate(algorithm.config.kl_estimator, logprobs, reference_logprobs, logprobs).numpy()


def _with_penalties(scored: ScoredSample, penalties: Floats, algorithm: Algorithm) -> RewardedSample:
    token_rewards = -penalties
    token_rewards[-1:] += scored.reward
    return RewardedSample(
        reward=scored.reward - float(penalties.sum()),
        token_rewards=token_rewards,
        greedy_reward=scored.greedy_reward,
        columns={name: scored.column(name) for name in algorithm.advantage.columns},
        parts=scored.parts,
    )


def _critic_metrics(samples: Sequence[TrainSample]) -> Metrics:
    values = np.concatenate([sample.columns["values"] for sample in samples])
    returns = np.concatenate([sample.columns["returns"] for sample in samples])
    explained_variance = None
    if returns.var() > 1e-12:
        explained_variance = float(1 - (returns - values).var() / returns.var())
    return {"critic/value": float(values.mean()), "critic/explained_variance": explained_variance}
