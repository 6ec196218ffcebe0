"""The bridge between rollouts and the learner: it turns scored groups into training samples with advantages.

A column is an array with one value for each trained token, such as `old_logprobs` or `advantages`. `compute` runs a
blocking function outside the event loop.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rollgrove.algorithms.algorithm import Algorithm
from rollgrove.algorithms.assign_advantages import ScoredSample, assign_advantages
from rollgrove.algorithms.reward_parts import group_reward_parts
from rollgrove.learner.routing import with_shared_routing
from rollgrove.types import Group, Learner, Metrics, Prompt, StepParams, TrainSample, Trajectory
from rollgrove.utils.routing import join_spans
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
        trainable = [scored for group in scored_groups for scored in group if scored.num_trained_tokens]
        samples = [branch for scored in trainable for branch in scored.branches]

        if self.algorithm.advantage_columns:
            await self.learner.compute_columns(samples, self.algorithm.advantage_columns)
        advantage_metrics = await self.compute(assign_advantages, scored_groups, self.algorithm, step_params.kl_coef)

        update_of_group = [number for number, update in enumerate(updates) for _ in update]
        samples_by_update: list[list[TrainSample]] = [[] for _ in updates]
        for scored in trainable:
            group_index, trajectory_index = scored.branches[0].episode_id
            group = groups[group_index]
            group.advantages[trajectory_index] = float(scored.column("advantages").mean())
            is_truncated = group.trajectories[trajectory_index].finish_reason == "length"
            if not (self.algorithm.config.mask_truncated and is_truncated):
                samples_by_update[update_of_group[group_index]] += scored.branches

        if logprob_check_group:
            check_samples = with_shared_routing(train_samples_of(logprob_check_group))
        else:
            check_samples = _branch_samples(groups[0], 0, 0)
        check_samples = [sample for sample in check_samples if sample.num_trained_tokens]
        return await self.learner.train(samples_by_update, step_params, check_samples) | advantage_metrics

    def _scored_samples(self, groups: Sequence[Group]) -> list[list[ScoredSample]]:
        samples = [sample for index, group in enumerate(groups) for sample in train_samples_of(group, index)]
        branches: list[list[list[TrainSample]]] = [[[] for _ in group.trajectories] for group in groups]
        for sample in with_shared_routing(samples):
            group_index, trajectory_index = sample.episode_id
            branches[group_index][trajectory_index].append(sample)
        return list(map(self._scored_samples_of, groups, branches))

    def _scored_samples_of(self, group: Group, all_branches: list[list[TrainSample]]) -> list[ScoredSample]:
        """Return the group's samples that take part in the advantage estimate."""
        config = self.algorithm.config
        if not config.trains_on_rewards:
            return [ScoredSample(branches, reward=0.0, greedy_reward=0.0) for branches in all_branches]
        greedy_reward = group.greedy[1].reward if group.greedy else 0.0
        if greedy_reward is None:
            return []

        all_parts = group_reward_parts(group.scores, config)
        scored = [
            ScoredSample(branches, reward, greedy_reward, parts)
            for branches, reward, parts in zip(all_branches, group.rewards, all_parts, strict=True)
            if reward is not None
        ]
        # A sample with no token to train still counts in a group baseline, but a critic can't estimate it.
        return [each for each in scored if each.num_trained_tokens or not config.has_critic]


def train_samples_of(group: Group, group_index: int = 0) -> list[TrainSample]:
    """Return one sample for each branch of each trajectory of the group, with the column `sampler_logprobs`."""
    return [sample for index in range(len(group.trajectories)) for sample in _branch_samples(group, group_index, index)]


def _branch_samples(group: Group, group_index: int, trajectory_index: int) -> list[TrainSample]:
    branches = group.trajectories[trajectory_index].branches
    return [_train_sample(group.prompt, branch, (group_index, trajectory_index)) for branch in branches]


def _train_sample(prompt: Prompt, branch: Trajectory, episode_id: tuple[int, int]) -> TrainSample:
    prompt_tokens = branch.prompt_tokens(prompt)
    is_sampled = np.array(branch.loss_mask, np.bool_)
    return TrainSample(
        tokens=np.array([*prompt_tokens, *branch.tokens], np.int64),
        loss_mask=np.concatenate([np.zeros(len(prompt_tokens), np.bool_), is_sampled]),
        columns={"sampler_logprobs": np.array(branch.logprobs, np.float64)[is_sampled]},
        weight_version=branch.versions[0] if branch.versions else None,
        episode_id=episode_id,
        task=prompt.task,
        images=branch.images(prompt),
        routing=join_spans(branch.routing, len(prompt_tokens) + len(branch.tokens) - 1),
    )
