"""The bridge between rollouts and the learner: it turns scored groups into training samples with advantages.

A column is an array with one value for each trained token, such as `old_logprobs` or `advantages`. `compute` runs a
blocking function outside the event loop.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rollgrove.algorithms.algorithm import Algorithm
from rollgrove.algorithms.assign_advantages import ScoredSample, assign_advantages
from rollgrove.algorithms.reward_parts import reward_parts
from rollgrove.types import Group, Learner, Metrics, StepParams, TrainSample
from rollgrove.utils.runtime import ComputeFn


@dataclass(frozen=True)
class GroupTrainer:
    learner: Learner
    algorithm: Algorithm
    compute: ComputeFn

    async def train(
        self, updates: Sequence[Sequence[Group]], step_params: StepParams, logprob_check_group: Group | None = None
    ) -> Metrics:
        """Run one training step. `updates` has the groups of each optimizer update. Also sets `Group.advantages`.

        `logprob_check_group` is not trained. It is only used to compare the sampler's log-probs with the learner's.
        """
        groups = [group for update in updates for group in update]
        scored_groups = await self.compute(self._scored_samples, groups)
        samples = [scored.sample for group in scored_groups for scored in group if scored.sample.num_trained_tokens]

        if self.algorithm.advantage_columns:
            await self.learner.compute_columns(samples, self.algorithm.advantage_columns)
        advantage_metrics = await self.compute(assign_advantages, scored_groups, self.algorithm, step_params.kl_coef)

        update_of_group = [number for number, update in enumerate(updates) for _ in update]
        samples_by_update: list[list[TrainSample]] = [[] for _ in updates]
        for sample in samples:
            group_index, trajectory_index = sample.episode_id
            group = groups[group_index]
            group.advantages[trajectory_index] = float(sample.columns["advantages"].mean())
            is_truncated = group.trajectories[trajectory_index].finish_reason == "length"
            if not (self.algorithm.config.mask_truncated and is_truncated):
                samples_by_update[update_of_group[group_index]].append(sample)

        if logprob_check_group:
            check_samples = train_samples_of(logprob_check_group)
        else:
            check_samples = [_train_sample(groups[0], 0, 0)]
        check_samples = [sample for sample in check_samples if sample.num_trained_tokens]
        return await self.learner.train(samples_by_update, step_params, check_samples) | advantage_metrics

    def _scored_samples(self, groups: Sequence[Group]) -> list[list[ScoredSample]]:
        """Return, for each group, the samples that take part in the advantage estimate."""
        config = self.algorithm.config
        scored_groups = []
        for group_index, group in enumerate(groups):
            greedy_reward = group.greedy[1].reward if group.greedy else 0.0
            scored = []
            for sample, score in zip(train_samples_of(group, group_index), group.scores, strict=True):
                if not config.trains_on_rewards:
                    scored.append(ScoredSample(sample, reward=0.0, greedy_reward=0.0))
                    continue
                if score.reward is None or greedy_reward is None:
                    continue
                # A sample with no token to train still counts in a group baseline, but a critic can't estimate it.
                if sample.num_trained_tokens or not config.has_critic:
                    scored.append(ScoredSample(sample, score.reward, greedy_reward, reward_parts(score, config)))
            scored_groups.append(scored)
        return scored_groups


def train_samples_of(group: Group, group_index: int = 0) -> list[TrainSample]:
    """Return one sample for each trajectory of the group, with the column `sampler_logprobs`."""
    return [_train_sample(group, group_index, index) for index in range(len(group.trajectories))]


def _train_sample(group: Group, group_index: int, trajectory_index: int) -> TrainSample:
    trajectory = group.trajectories[trajectory_index]
    prompt_tokens = trajectory.prompt_tokens(group.prompt)
    is_sampled = np.array(trajectory.loss_mask, np.bool_)
    return TrainSample(
        tokens=np.array([*prompt_tokens, *trajectory.tokens], np.int64),
        loss_mask=np.concatenate([np.zeros(len(prompt_tokens), np.bool_), is_sampled]),
        columns={"sampler_logprobs": np.array(trajectory.logprobs, np.float64)[is_sampled]},
        weight_version=trajectory.versions[0] if trajectory.versions else None,
        episode_id=(group_index, trajectory_index),
        task=group.prompt.task,
    )
