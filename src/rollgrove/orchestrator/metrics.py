"""A step's samples, and a whole run, as numbers."""

import math
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from rollgrove.config import Config
from rollgrove.types import Group, Metrics, RolloutBatch, Vote


def mean(values: Iterable[float | None]) -> float | None:
    """Of those that are there."""
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def reward_metrics(groups: Sequence[Group], prefix: str) -> Metrics:
    """Failures, and the mean of each function's score and of its numeric fields."""
    scores = [score for group in groups for score in group.all_scores]
    fields = defaultdict(list)
    for score in (score for group in groups for score in group.scores):
        for name, value in score.fields.items():
            if isinstance(value, float):
                fields[name].append(value)
    return {
        f"{prefix}/failed": sum(score.error is not None for score in scores),
        f"{prefix}/timed_out": sum(score.timed_out for score in scores),
        f"{prefix}/unjudged": sum(score.reward is None and score.error is None for score in scores),
        **{f"{prefix}/parts/{name}": mean(values) for name, values in fields.items()},
    }


def length_metrics(groups: Sequence[Group], prefix: str) -> Metrics:
    completions = [completion for group in groups for completion in group.trajectories]
    return {
        f"{prefix}/mean": mean([len(completion.tokens) for completion in completions]),
        f"{prefix}/max": max(len(completion.tokens) for completion in completions),
        f"{prefix}/truncated": mean([completion.finish_reason == "length" for completion in completions]),
    }


def episode_metrics(groups: Sequence[Group], prefix: str) -> Metrics:
    completions = [completion for group in groups for completion in group.trajectories]
    if not (episodes := [completion.episode for completion in completions if completion.episode]):
        return {}
    advantages = (advantage for group in groups for advantage in group.advantages)
    cut_off = [
        each for completion, each in zip(completions, advantages, strict=True) if completion.finish_reason == "length"
    ]
    return {
        f"{prefix}/turns": mean([sum(turn["role"] == "assistant" for turn in each.turns) for each in episodes]),
        f"{prefix}/out_of_turns": mean([completion.finish_reason == "turns" for completion in completions]),
        f"{prefix}/tool_calls": sum(each.tool_calls for each in episodes),
        f"{prefix}/tool_errors": sum(each.tool_errors for each in episodes),
        f"{prefix}/failed": sum(each.error is not None for each in episodes),
        **({f"{prefix}/cut_off_advantage": advantage} if (advantage := mean(cut_off)) is not None else {}),
    }


def batch_metrics(step: int, batch: RolloutBatch, config: Config) -> Metrics:
    """Rewards and lengths are of all that was drawn: those that dynamic sampling keeps would say nothing."""
    groups = [*batch.groups, *batch.replaced]
    rewards = [reward for group in groups for reward in group.rewards if reward is not None]
    completions = [completion for group in groups for completion in group.trajectories]
    greedy = [group.greedy for group in groups if group.greedy]
    votes = [group.vote for group in groups if group.vote]
    chosen = [
        (logprob, version)
        for completion in completions
        for logprob, version, own in zip(completion.logprobs, completion.versions, completion.loss_mask, strict=True)
        if own
    ]
    resampled = {
        "resample/drawn": len(batch.replaced),
        "resample/unfilled": mean([not group.has_signal(config.algorithm.resample_by) for group in batch.groups]),
    }
    return {
        "reward/mean": mean(rewards),
        "reward/std": statistics.pstdev(rewards) if rewards else None,
        "reward/no_signal": mean([len(set(rewards)) < 2 or not any(group.advantages) for group in batch.groups]),
        **reward_metrics(groups, "reward"),
        **length_metrics(groups, "length"),
        **episode_metrics(groups, "episode"),
        "entropy": mean([-logprob for logprob, _ in chosen if not math.isnan(logprob)]),
        "staleness/max": max((step - 1 - version for _, version in chosen), default=0),
        "staleness/mean": mean([step - 1 - version for _, version in chosen]),
        "prompts": len(batch.groups),
        "samples/scored": len(completions) + len(greedy),
        "samples/generated": (sum(len(vote.ballots) for vote in votes) or len(completions)) + len(greedy),
        "tokens/generated": (sum(vote.tokens for vote in votes) or len(chosen))
        + sum(sum(completion.loss_mask) for completion, _ in greedy),
        **({"reward/greedy": mean(score.reward for _, score in greedy)} if greedy else {}),
        **(resampled if config.algorithm.max_resamples else {}),
        **(vote_metrics(votes) if votes else {}),
    }


class StepTimer:
    def __init__(self, sampler_idle: Callable[[], float]) -> None:
        """`sampler_idle` is a running total."""
        self._sampler_idle, self._idle_before = sampler_idle, sampler_idle()
        self._since, self._laps = time.perf_counter(), dict[str, float]()

    def lap(self, name: str) -> None:
        now = time.perf_counter()
        self._laps[f"time/{name}"], self._since = now - self._since, now

    def metrics(self, tokens: float | None) -> Metrics:
        total, idle = sum(self._laps.values()), self._sampler_idle() - self._idle_before
        return {"time/step": total, **self._laps, "time/sampler_idle": idle, "time/tokens_per_s": (tokens or 0) / total}


def vote_metrics(votes: Sequence[Vote]) -> Metrics:
    """Each prompt's own figures, averaged over those that have them."""
    names = dict.fromkeys(name for vote in votes for name in vote.metrics)
    winners = Counter(vote.answer for vote in votes if vote.answer is not None)
    return {
        **{f"ttrl/{name}": mean(vote.metrics.get(name) for vote in votes) for name in names},
        "ttrl/revisited": sum(vote.metrics["vote_moved"] is not None for vote in votes),
        "ttrl/same_answer": max(winners.values(), default=0) / len(votes),
    }
