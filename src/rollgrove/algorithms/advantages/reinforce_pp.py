"""REINFORCE++, with and without a group baseline. Both whiten the advantages over the whole step."""

from collections.abc import Sequence

from rollgrove.algorithms.advantages.common import per_group, reward_to_go, subtract_mean, whiten
from rollgrove.algorithms.registry import RewardedSample, TokenTargets, register_advantage
from rollgrove.config.algorithm import AlgorithmConfig


@register_advantage("reinforce_pp")
def reinforce_pp(config: AlgorithmConfig, groups: Sequence[Sequence[RewardedSample]]) -> list[TokenTargets]:
    """Return each token's whitened, discounted reward-to-go."""
    returns = [reward_to_go(sample.token_rewards, config.gamma) for group in groups for sample in group]
    return [TokenTargets(advantages) for advantages in whiten(returns)]


@register_advantage("reinforce_pp_baseline")
def reinforce_pp_baseline(config: AlgorithmConfig, groups: Sequence[Sequence[RewardedSample]]) -> list[TokenTargets]:
    """Return the whitened difference between the reward and the group's mean reward."""
    differences = per_group(groups, lambda rewards, lengths: subtract_mean(rewards))
    return [TokenTargets(advantages) for advantages in whiten(differences)]
