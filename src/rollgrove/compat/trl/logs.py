"""A step's or an evaluation's samples, under TRL's metric names."""

import statistics
from collections.abc import Sequence

from rollgrove.orchestrator.metrics import mean
from rollgrove.types import Group, Metrics

_RENAMED = {
    "loss": "loss",
    "grad_norm": "grad_norm",
    "learning_rate": "lr",
    "kl": "kl",
    "entropy": "entropy",
    "clip_ratio/region_mean": "clip_fraction",
    "sampling/importance_sampling_ratio/mean": "importance/mean",
    "sampling/sampling_logp_difference/mean": "logprob_gap",
}


def of_update(line: Metrics) -> Metrics:
    return {theirs: line[ours] for theirs, ours in _RENAMED.items() if ours in line}


def of_samples(groups: Sequence[Group], functions: Sequence[str]) -> Metrics:
    completions = [completion for group in groups for completion in group.trajectories]
    scores = [score for group in groups for score in group.scores]
    lengths = {
        "length": [sum(completion.loss_mask) for completion in completions],
        "terminated_length": [
            sum(completion.loss_mask) for completion in completions if completion.finish_reason != "length"
        ]
        or [0],
    }
    logs: Metrics = {
        f"completions/{name}_{kind}": float(summary(values))
        for kind, values in lengths.items()
        for name, summary in (("mean", statistics.fmean), ("min", min), ("max", max))
    }
    logs["completions/clipped_ratio"] = mean(completion.finish_reason == "length" for completion in completions)
    if episodes := [completion.episode for completion in completions if completion.episode]:
        calls = sum(each.tool_calls for each in episodes)
        logs["tools/call_frequency"] = calls / len(episodes)
        logs["tools/failure_frequency"] = sum(each.tool_errors for each in episodes) / max(1, calls)
    for name in functions:
        values = [score.fields.get(name) for score in scores]
        logs |= {f"rewards/{name}/mean": mean(values), f"rewards/{name}/std": _spread(values)}
    rewards = [score.reward for score in scores]
    flat = mean(not group.has_signal() for group in groups)
    return logs | {"reward": mean(rewards), "reward_std": _spread(rewards), "frac_reward_zero_std": flat}


def tokens_seen(groups: Sequence[Group]) -> int:
    return sum(
        len(completion.prompt_tokens(group.prompt)) + sum(completion.loss_mask)
        for group in groups
        for completion in group.trajectories
    )


def _spread(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.stdev(known) if len(known) > 1 else None
