"""GDPO (group reward-decoupled normalization policy optimization): normalize each reward on its own, and then sum.

GRPO normalizes the sum, so the reward that varies most hides the others.
"""

from collections.abc import Sequence

import numpy as np

from rollgrove.algorithms.advantages.common import standard_deviation, subtract_mean, whiten
from rollgrove.algorithms.registry import RewardedSample, TokenTargets, register_advantage
from rollgrove.config.algorithm import AlgorithmConfig
from rollgrove.types import Floats


@register_advantage("gdpo")
def gdpo(config: AlgorithmConfig, groups: Sequence[Sequence[RewardedSample]]) -> list[TokenTargets]:
    """Scale the sums to variance 1 over the step's samples, as TRL does. Their mean is 0 already."""
    sums = [total for group in groups for total in _normalized_sums(config, group)]
    scale = standard_deviation(sums) + config.advantage_eps
    return [TokenTargets(advantages / scale) for advantages in _on_each_token(sums, groups)]


@register_advantage("gdpo_whitened")
def gdpo_whitened(config: AlgorithmConfig, groups: Sequence[Sequence[RewardedSample]]) -> list[TokenTargets]:
    """Whiten the sums over the step's tokens, as verl does."""
    sums = [total for group in groups for total in _normalized_sums(config, group)]
    return [TokenTargets(advantages) for advantages in whiten(_on_each_token(sums, groups))]


def _normalized_sums(config: AlgorithmConfig, group: Sequence[RewardedSample]) -> list[float]:
    """Return each sample's weighted sum of normalized rewards. A reward is normalized over the samples that have it."""
    sums = [0.0] * len(group)
    for name in dict.fromkeys(name for sample in group for name in sample.parts):
        parts = {index: sample.parts[name] for index, sample in enumerate(group) if name in sample.parts}
        values = [part.value for part in parts.values()]
        scale = 1.0
        if config.advantage_scale == "group":
            scale = standard_deviation(values) + config.advantage_eps
        for (index, part), difference in zip(parts.items(), subtract_mean(values), strict=True):
            sums[index] += part.weight * difference / scale
    return sums


def _on_each_token(values: Sequence[float], groups: Sequence[Sequence[RewardedSample]]) -> list[Floats]:
    samples = [sample for group in groups for sample in group]
    return [np.full(len(sample.token_rewards), value) for sample, value in zip(samples, values, strict=True)]
