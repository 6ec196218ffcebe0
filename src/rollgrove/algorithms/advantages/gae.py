"""GAE (generalized advantage estimation), which PPO computes from its critic's values."""

from collections.abc import Sequence

import numpy as np

from rollgrove.algorithms.advantages.common import reward_to_go, whiten
from rollgrove.algorithms.registry import RewardedSample, TokenTargets, register_advantage
from rollgrove.config.algorithm import AlgorithmConfig


@register_advantage("gae", columns=["values"])
def gae(config: AlgorithmConfig, groups: Sequence[Sequence[RewardedSample]]) -> list[TokenTargets]:
    """Return the whitened advantages, and the returns for the critic. The value after a sample's last token is 0."""
    advantages = []
    returns = []
    for group in groups:
        for sample in group:
            values = sample.columns["values"]
            next_values = np.append(values[1:], 0.0)
            td_errors = sample.token_rewards + config.gamma * next_values - values
            sample_advantages = reward_to_go(td_errors, config.gamma * config.lam)
            advantages.append(sample_advantages)
            returns.append(sample_advantages + values)
    return [TokenTargets(*targets) for targets in zip(whiten(advantages), returns, strict=True)]
