"""No advantage from rewards: SFT needs none, and distillation alone has only the teacher's term."""

from collections.abc import Sequence

import numpy as np

from rollgrove.algorithms.registry import RewardedSample, TokenTargets, register_advantage
from rollgrove.config.algorithm import AlgorithmConfig


@register_advantage("none")
def no_advantage(config: AlgorithmConfig, groups: Sequence[Sequence[RewardedSample]]) -> list[TokenTargets]:
    return [TokenTargets(np.zeros_like(sample.token_rewards)) for group in groups for sample in group]
