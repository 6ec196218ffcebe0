"""Which groups carry a learning signal: their rewards give an advantage other than 0 to a sample that is trained.

The KL term and the entropy bonus don't count, because they teach nothing about the reward.
"""

from collections.abc import Sequence

import numpy as np

from rollgrove.algorithms.algorithm import Algorithm
from rollgrove.algorithms.registry import RewardedSample
from rollgrove.algorithms.reward_parts import group_reward_parts
from rollgrove.config.algorithm import AlgorithmConfig
from rollgrove.types import Group, Score, Trajectory


def compares_across_groups(algorithm: Algorithm) -> bool:
    """Return whether a reward is compared with those of the whole step, and not with a baseline of its own prompt."""
    return algorithm.config.advantage == "reinforce_pp" or bool(algorithm.advantage.columns)


def find_signals(groups: Sequence[Group], algorithm: Algorithm) -> list[bool]:
    """Return, for each group, whether it carries a signal."""
    config = algorithm.config
    rewards = {reward for group in groups for reward in group.rewards if reward is not None}
    signals = []
    for group in groups:
        if is_filtered_out(group, config):
            signals.append(False)
        elif compares_across_groups(algorithm):
            signals.append(len(rewards) > 1 and any(_is_trained(each, config) for each, _ in _rewarded(group)))
        else:
            signals.append(_has_advantage(group, algorithm))
    return signals


def is_filtered_out(group: Group, config: AlgorithmConfig) -> bool:
    """Return whether dynamic sampling would replace the group."""
    return config.max_resamples > 0 and not group.rewards_differ(config.resample_by)


def _has_advantage(group: Group, algorithm: Algorithm) -> bool:
    """Run the estimator on this group alone. With others, whitening would shift even the advantages that are all 0."""
    rewarded = _rewarded(group)
    greedy_reward = group.greedy[1].reward if group.greedy else 0.0
    if not rewarded or greedy_reward is None:
        return False

    samples = []
    all_parts = group_reward_parts([score for _, score in rewarded], algorithm.config)
    for (trajectory, score), parts in zip(rewarded, all_parts, strict=True):
        assert score.reward is not None
        token_rewards = np.zeros(trajectory.num_sampled_tokens)
        token_rewards[-1:] = score.reward
        samples.append(RewardedSample(score.reward, token_rewards, greedy_reward, columns={}, parts=parts))
    all_targets = algorithm.advantage.function(algorithm.config, [samples])
    return any(
        targets.advantages.any() and _is_trained(trajectory, algorithm.config)
        for (trajectory, _), targets in zip(rewarded, all_targets, strict=True)
    )


def _rewarded(group: Group) -> list[tuple[Trajectory, Score]]:
    pairs = zip(group.trajectories, group.scores, strict=True)
    return [(trajectory, score) for trajectory, score in pairs if score.reward is not None]


def _is_trained(trajectory: Trajectory, config: AlgorithmConfig) -> bool:
    is_masked = config.mask_truncated and trajectory.finish_reason == "length"
    return any(trajectory.loss_mask) and not is_masked
