"""GRPO's advantage: the reward relative to the other samples of the same prompt."""

from collections.abc import Sequence

from rollgrove.algorithms.advantages.common import per_group, standard_deviation, subtract_mean
from rollgrove.algorithms.registry import RewardedSample, TokenTargets, register_advantage
from rollgrove.config.algorithm import AlgorithmConfig


@register_advantage("grpo")
def grpo(config: AlgorithmConfig, groups: Sequence[Sequence[RewardedSample]]) -> list[TokenTargets]:
    """Return (reward − group mean) / scale. `algorithm.advantage_scale` says whose standard deviation is the scale."""
    batch_std = standard_deviation([sample.reward for group in groups for sample in group])

    def group_advantages(rewards: list[float], lengths: list[int]) -> list[float]:
        scale = 1.0
        if config.advantage_scale == "group":
            scale = standard_deviation(rewards) + config.advantage_eps
        elif config.advantage_scale == "batch":
            scale = batch_std + config.advantage_eps
        return [difference / scale for difference in subtract_mean(rewards)]

    return [TokenTargets(advantages) for advantages in per_group(groups, group_advantages)]
