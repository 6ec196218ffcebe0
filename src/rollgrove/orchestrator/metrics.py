"""The metrics of a step's rollouts, and its timings. docs/runs.md describes each metric."""

import math
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from rollgrove.config import Config
from rollgrove.orchestrator.by_task import groups_by_task, with_task_prefix
from rollgrove.types import Episode, Group, Metrics, RolloutBatch, Trajectory, Vote


def mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the values that are not None, or None if there are no such values."""
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def batch_metrics(step: int, batch: RolloutBatch, config: Config) -> Metrics:
    """Return the metrics of a step's batch, and of each task in it. The batch must have been trained."""
    metrics_of = _demonstration_metrics if config.is_sft else partial(_rollout_metrics, step, config=config)
    metrics = metrics_of(batch)
    replaced = groups_by_task(batch.replaced)
    for task, groups in groups_by_task(batch.groups).items():
        if task is not None:
            metrics |= with_task_prefix(task, metrics_of(RolloutBatch(groups, replaced.get(task, []))))
    return metrics


def _demonstration_metrics(batch: RolloutBatch) -> Metrics:
    """Return the metrics of an SFT batch. A row's length is the number of its trained tokens."""
    lengths = [sum(sum(trajectory.loss_mask) for trajectory in group.trajectories) for group in batch.groups]
    return {"prompts": len(batch.groups), "length/mean": mean(lengths), "length/max": max(lengths)}


def _rollout_metrics(step: int, batch: RolloutBatch, config: Config) -> Metrics:
    """Return the metrics of sampled groups, which have their advantages.

    Rewards and lengths include the groups that dynamic sampling filtered out. The remaining groups alone would be a
    biased sample, which does not show the model's progress.
    """
    groups = [*batch.groups, *batch.replaced]
    trajectories = _all_trajectories(groups)
    # The log-prob and weight version of each token that the policy sampled. Tool results, for example, are left out.
    sampled_tokens = [
        (logprob, version)
        for trajectory in trajectories
        for branch in trajectory.branches
        for logprob, version, is_sampled in zip(branch.logprobs, branch.versions, branch.loss_mask, strict=True)
        if is_sampled
    ]
    current_version = step - 1  # a weight version is the number of finished training steps

    # TTRL samples more completions for its votes than it keeps in the groups, and ReMax adds a greedy one to each.
    votes = [group.vote for group in groups if group.vote]
    greedy_baselines = [group.greedy for group in groups if group.greedy]
    num_samples = sum(len(vote.sample_answers) for vote in votes) or len(trajectories)
    num_tokens = sum(vote.tokens for vote in votes) or len(sampled_tokens)
    num_greedy_tokens = sum(trajectory.num_sampled_tokens for trajectory, _ in greedy_baselines)

    metrics: Metrics = {
        **_training_reward_metrics(batch, config),
        **length_metrics(groups, "length"),
        **episode_metrics(groups, "episode"),
        "entropy": mean([-logprob for logprob, _ in sampled_tokens if not math.isnan(logprob)]),
        "staleness/max": max((current_version - version for _, version in sampled_tokens), default=0),
        "staleness/mean": mean([current_version - version for _, version in sampled_tokens]),
        "prompts": len(batch.groups),
        "samples/scored": len(trajectories) + len(greedy_baselines),
        "samples/generated": num_samples + len(greedy_baselines),
        "tokens/generated": num_tokens + num_greedy_tokens,
    }
    if greedy_baselines:
        metrics["reward/greedy"] = mean(score.reward for _, score in greedy_baselines)
    # This is computed in every run, because `rewards_differ` raises if `resample_by` names a field that no score has.
    unfilled_fraction = mean([not group.rewards_differ(config.algorithm.resample_by) for group in batch.groups])
    if config.algorithm.max_resamples:
        metrics["resample/drawn"] = len(batch.replaced)
        metrics["resample/unfilled"] = unfilled_fraction
    if votes:
        metrics |= vote_metrics(votes)
    return metrics


def _training_reward_metrics(batch: RolloutBatch, config: Config) -> Metrics:
    groups = [*batch.groups, *batch.replaced]
    functions_by_task = {task: config.for_task(task).reward.functions for task in groups_by_task(groups)}
    groups = [group for group in groups if functions_by_task[group.prompt.task]]  # Distillation needs none.
    if not groups:
        return {}
    rewards = [reward for group in groups for reward in group.rewards if reward is not None]
    metrics: Metrics = {"reward/mean": mean(rewards), "reward/std": statistics.pstdev(rewards) if rewards else None}
    if config.algorithm.trains_on_rewards:
        all_rewards_equal = len(set(rewards)) < 2 and not config.algorithm.normalizes_by_reward
        # The teacher's term gives every sample an advantage, which says nothing about the rewards.
        looks_at_rewards = config.teacher is not None and config.algorithm.compares_samples
        has_signal = [group.rewards_differ() if looks_at_rewards else any(group.advantages) for group in batch.groups]
        metrics["reward/no_signal"] = mean([all_rewards_equal or not signal for signal in has_signal])
    metrics |= reward_metrics(groups, "reward")
    if len(functions_by_task) == 1 and len(functions_by_task[groups[0].prompt.task]) > 1:
        metrics |= variation_metrics(groups)
    return metrics


def reward_metrics(groups: Sequence[Group], prefix: str) -> Metrics:
    """Return the numbers of samples without a reward, and the mean of each reward function and its numeric fields.

    `unjudged` counts the samples for which every reward function returned None.
    """
    scores = [score for group in groups for score in group.all_scores]
    return {
        f"{prefix}/failed": sum(score.error is not None for score in scores),
        f"{prefix}/timed_out": sum(score.timed_out for score in scores),
        f"{prefix}/unjudged": sum(score.reward is None and score.error is None for score in scores),
        **{f"{prefix}/parts/{name}": value for name, value in part_means(groups).items()},
    }


def part_means(groups: Sequence[Group]) -> Metrics:
    """Return the mean of each reward function, and of each numeric field that it has returned."""
    values_by_field = defaultdict(list)
    for group in groups:
        for score in group.scores:
            for name, value in score.fields.items():
                if isinstance(value, float):
                    values_by_field[name].append(value)
    return {name: mean(values) for name, values in values_by_field.items()}


def variation_metrics(groups: Sequence[Group]) -> Metrics:
    """Return, for each reward function, the fraction of the groups that it has scored in which its scores differ.

    With one sample for each prompt, the whole step counts as one group.
    """
    scores_by_group = [group.all_scores for group in groups]
    if all(len(scores) == 1 for scores in scores_by_group):
        scores_by_group = [[scores[0] for scores in scores_by_group]]

    # A sample on which a function has failed has no fields. Any other has the score of every function.
    fields = next((score.fields for scores in scores_by_group for score in scores if score.fields), {})
    functions = [name for name in fields if not any(name.startswith(f"{other}/") for other in fields)]
    metrics: Metrics = {}
    for name in functions:
        values_by_group = [{score.fields.get(name) for score in scores if score.fields} for scores in scores_by_group]
        # Next to a score, a None is as good as a 0: it adds nothing to the total.
        differs = [len({value or 0 for value in values}) > 1 for values in values_by_group if values - {None}]
        metrics[f"reward/varies/{name}"] = mean(differs)
    return metrics


def lacks_response(trajectory: Trajectory) -> bool:
    """Return whether the completion has no response because its thinking never ended."""
    return trajectory.parts is not None and trajectory.parts.is_unfinished and not trajectory.response


def length_metrics(groups: Sequence[Group], prefix: str) -> Metrics:
    """Return the mean and maximum length in tokens, and the fractions that hit the limit or end while thinking."""
    trajectories = _all_trajectories(groups)
    lengths = [len(trajectory.completion_tokens) for trajectory in trajectories]
    metrics: Metrics = {
        f"{prefix}/mean": mean(lengths),
        f"{prefix}/max": max(lengths),
        f"{prefix}/truncated": mean([trajectory.finish_reason == "length" for trajectory in trajectories]),
    }
    if any(trajectory.parts for trajectory in trajectories):
        metrics[f"{prefix}/unfinished_thinking"] = mean(map(lacks_response, trajectories))
    return metrics


def episode_metrics(groups: Sequence[Group], prefix: str) -> Metrics:
    """Return the metrics of multi-turn episodes. In a single-turn run, the result is empty."""
    trajectories = _all_trajectories(groups)
    episodes = [trajectory.episode for trajectory in trajectories if trajectory.episode]
    if not episodes:
        return {}

    metrics: Metrics = {
        f"{prefix}/turns": mean(map(_count_turns, episodes)),
        f"{prefix}/out_of_turns": mean([trajectory.finish_reason == "turns" for trajectory in trajectories]),
        f"{prefix}/tool_calls": sum(episode.tool_calls for episode in episodes),
        f"{prefix}/tool_errors": sum(episode.tool_errors for episode in episodes),
        f"{prefix}/truncated_observations": sum(episode.truncated_observations for episode in episodes),
        f"{prefix}/failed": sum(episode.error is not None for episode in episodes),
    }
    agent_episodes = [episode for episode in episodes if episode.by_agent]
    if agent_episodes:
        metrics[f"{prefix}/forks"] = mean(len(episode.forks) for episode in agent_episodes)
        metrics[f"{prefix}/penalized"] = sum(episode.exception_reward is not None for episode in agent_episodes)

    advantages = [advantage for group in groups for advantage in group.advantages]
    truncated_advantage = mean(
        advantage
        for trajectory, advantage in zip(trajectories, advantages, strict=True)
        if trajectory.finish_reason == "length"
    )
    if truncated_advantage is not None:
        metrics[f"{prefix}/cut_off_advantage"] = truncated_advantage
    return metrics


def _count_turns(episode: Episode) -> int:
    if episode.num_turns is not None:
        return episode.num_turns
    return sum(turn["role"] == "assistant" for turn in episode.turns)


def vote_metrics(votes: Sequence[Vote]) -> Metrics:
    """Return the TTRL metrics. A `Vote` is one prompt's majority vote, and its metrics are averaged over prompts."""
    names = dict.fromkeys(name for vote in votes for name in vote.metrics)
    wins_by_answer = Counter(vote.answer for vote in votes if vote.answer is not None)
    return {
        **{f"ttrl/{name}": mean(vote.metrics.get(name) for vote in votes) for name in names},
        # The number of prompts that have an earlier vote to compare with.
        "ttrl/revisited": sum(vote.metrics["vote_moved"] is not None for vote in votes),
        "ttrl/same_answer": max(wins_by_answer.values(), default=0) / len(votes),
    }


class StepTimer:
    """A stopwatch for the phases of one step, which gives the `time/` metrics. It starts when it is created."""

    def __init__(self, get_sampler_idle_seconds: Callable[[], float]) -> None:
        """Start the timer. `get_sampler_idle_seconds` returns a running total."""
        self._get_sampler_idle_seconds = get_sampler_idle_seconds
        self._idle_seconds_at_start = get_sampler_idle_seconds()
        self._lap_start = time.perf_counter()
        self._laps: dict[str, float] = {}

    def lap(self, name: str) -> None:
        """Record the time since the previous lap as `time/<name>`."""
        now = time.perf_counter()
        self._laps[f"time/{name}"] = now - self._lap_start
        self._lap_start = now

    def metrics(self, num_tokens: float | None) -> Metrics:
        step_seconds = sum(self._laps.values())
        return {
            "time/step": step_seconds,
            **self._laps,
            "time/sampler_idle": self._get_sampler_idle_seconds() - self._idle_seconds_at_start,
            "time/tokens_per_s": (num_tokens or 0) / step_seconds,
        }

    def sft_metrics(self, num_trained_tokens: float | None) -> Metrics:
        """Return the timings of a step in which nothing is sampled or synced."""
        metrics = self.metrics(num_trained_tokens)
        return {name: metrics[name] for name in ("time/step", "time/learn", "time/tokens_per_s")}


def _all_trajectories(groups: Sequence[Group]) -> list[Trajectory]:
    return [trajectory for group in groups for trajectory in group.trajectories]
