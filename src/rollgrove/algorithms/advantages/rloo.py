"""RLOO (REINFORCE leave-one-out)."""

from collections.abc import Sequence

from rollgrove.algorithms.advantages.common import per_group, subtract_mean
from rollgrove.algorithms.registry import RewardedSample, TokenTargets, register_advantage
from rollgrove.config.algorithm import AlgorithmConfig


@register_advantage("rloo")
def rloo(config: AlgorithmConfig, groups: Sequence[Sequence[RewardedSample]]) -> list[TokenTargets]:
    """Return the reward minus the mean reward of the other samples in the group."""

    def group_advantages(rewards: list[float], lengths: list[int]) -> list[float]:
        return [difference * len(rewards) / max(1, len(rewards) - 1) for difference in subtract_mean(rewards)]

    return [TokenTargets(advantages) for advantages in per_group(groups, group_advantages)]
