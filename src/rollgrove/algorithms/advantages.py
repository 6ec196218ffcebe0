"""How much better a sample, or a token, did than expected."""

import statistics
from collections.abc import Sequence

import numpy as np

from rollgrove.types import Floats


def centred(rewards: Sequence[float]) -> list[float]:
    # Exact zeros let the learner skip the group; a mean summed in floats need not equal equal rewards.
    mean = statistics.mean(rewards)
    return [reward - mean for reward in rewards]


def spread(rewards: Sequence[float], eps: float = 1e-6) -> float:
    """The standard deviation with divisor n − 1, kept from 0."""
    return (statistics.stdev(rewards) if len(rewards) > 1 else 0.0) + eps


def grpo(rewards: Sequence[float], scale: float | None = None, eps: float = 1e-6) -> list[float]:
    """(R − mean) / scale, which by default is the group's own spread."""
    scale = scale or spread(rewards, eps)
    return [difference / scale for difference in centred(rewards)]


def rloo(rewards: Sequence[float]) -> list[float]:
    """R minus the mean of the others."""
    return [difference * len(rewards) / max(1, len(rewards) - 1) for difference in centred(rewards)]


def reward_to_go(token_rewards: Floats, gamma: float = 1.0) -> Floats:
    totals, later = [], 0.0
    for reward in token_rewards[::-1].tolist():
        totals.append(later := reward + gamma * later)
    return np.array(totals[::-1])


def gae(token_rewards: Floats, values: Floats, gamma: float, lam: float) -> Floats:
    """The value after the last token is 0."""
    return reward_to_go(token_rewards + gamma * np.append(values[1:], 0.0) - values, gamma * lam)


def whitened(samples: Sequence[Floats]) -> list[Floats]:
    """To mean 0 and variance 1 over all their tokens together."""
    tokens = np.concatenate(samples)
    if tokens.min() == tokens.max():
        return [np.zeros_like(sample) for sample in samples]
    mean, scale = tokens.mean(), np.sqrt(tokens.var(ddof=1) + 1e-8)
    return [(sample - mean) / scale for sample in samples]
