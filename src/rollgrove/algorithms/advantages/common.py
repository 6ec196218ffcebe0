"""Formulas that several advantage estimators share."""

import statistics
from collections.abc import Callable, Sequence

import numpy as np

from rollgrove.algorithms.registry import RewardedSample
from rollgrove.types import Floats


def per_group(
    groups: Sequence[Sequence[RewardedSample]], estimate: Callable[[list[float], list[int]], Sequence[float]]
) -> list[Floats]:
    """Call `estimate(rewards, lengths)` for each group, and repeat each sample's advantage over its tokens."""
    advantages = []
    for group in groups:
        lengths = [len(sample.token_rewards) for sample in group]
        group_advantages = estimate([sample.reward for sample in group], lengths)
        for length, advantage in zip(lengths, group_advantages, strict=True):
            advantages.append(np.full(length, float(advantage)))
    return advantages


def subtract_mean(rewards: Sequence[float]) -> list[float]:
    # statistics.mean is exact, so equal rewards give advantages of exactly 0, and the learner can skip the group.
    mean = statistics.mean(rewards)
    return [reward - mean for reward in rewards]


def standard_deviation(rewards: Sequence[float]) -> float:
    """Return the standard deviation with divisor n − 1, or 0 for a single reward."""
    return statistics.stdev(rewards) if len(rewards) > 1 else 0.0


def reward_to_go(token_rewards: Floats, gamma: float = 1.0) -> Floats:
    """Return, for each token, the discounted sum of its reward and all later ones."""
    totals = []
    total = 0.0
    for reward in token_rewards[::-1].tolist():
        total = reward + gamma * total
        totals.append(total)
    return np.array(totals[::-1])


def whiten(advantages: Sequence[Floats]) -> list[Floats]:
    """Scale the advantages to mean 0 and variance 1, over the tokens of all samples together."""
    tokens = np.concatenate(advantages)
    if not len(tokens) or tokens.min() == tokens.max():
        return [np.zeros_like(sample) for sample in advantages]
    mean = tokens.mean()
    std = np.sqrt(tokens.var(ddof=1) + 1e-8)
    return [(sample - mean) / std for sample in advantages]
