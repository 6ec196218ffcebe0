"""ReMax: REINFORCE with the greedy completion of the same prompt as the baseline."""

from collections.abc import Sequence

from rollgrove.algorithms.advantages.common import reward_to_go
from rollgrove.algorithms.registry import RewardedSample, TokenTargets, register_advantage
from rollgrove.config.algorithm import AlgorithmConfig


@register_advantage("remax")
def remax(config: AlgorithmConfig, groups: Sequence[Sequence[RewardedSample]]) -> list[TokenTargets]:
    """Return each token's reward-to-go minus the reward of the greedy completion."""
    samples = [sample for group in groups for sample in group]
    return [TokenTargets(reward_to_go(sample.token_rewards) - sample.greedy_reward) for sample in samples]
