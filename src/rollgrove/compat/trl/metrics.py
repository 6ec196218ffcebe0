"""The metrics of a training step or an evaluation, under TRL's names."""

import statistics
from collections.abc import Sequence

from rollgrove.orchestrator.metrics import mean
from rollgrove.types import Group, Metrics

RUN_METRIC_PREFIX = "eval/trl/"
"""The prefix that replaces `eval_` when the run logs the metric that `metric_for_best_model` names."""

# TRL's name of each metric, and rollgrove's name of it. `logprob_gap` is the mean absolute difference between the
# log-probs that the inference engine and the trained model give to the same tokens.
_UPDATE_METRICS = {
    "loss": "loss",
    "grad_norm": "grad_norm",
    "learning_rate": "lr",
    "kl": "kl",
    "entropy": "entropy",
    "clip_ratio/region_mean": "clip_fraction",
    "sampling/importance_sampling_ratio/mean": "importance/mean",
    "sampling/sampling_logp_difference/mean": "logprob_gap",
}


def update_metrics(record: Metrics) -> Metrics:
    """Return the loss and optimizer metrics of a step's metrics record."""
    return {trl_name: record[name] for trl_name, name in _UPDATE_METRICS.items() if name in record}


def sample_metrics(groups: Sequence[Group], reward_names: Sequence[str]) -> Metrics:
    """Return the metrics of completion lengths, tool calls and rewards."""
    completions = [completion for group in groups for completion in group.trajectories]
    lengths = [completion.num_sampled_tokens for completion in completions]
    terminated_lengths = [
        completion.num_sampled_tokens for completion in completions if completion.finish_reason != "length"
    ]
    metrics: Metrics = {}
    for name, values in (("length", lengths), ("terminated_length", terminated_lengths or [0])):
        metrics[f"completions/mean_{name}"] = statistics.fmean(values)
        metrics[f"completions/min_{name}"] = float(min(values))
        metrics[f"completions/max_{name}"] = float(max(values))
    metrics["completions/clipped_ratio"] = mean(completion.finish_reason == "length" for completion in completions)

    episodes = [completion.episode for completion in completions if completion.episode]
    if episodes:
        num_calls = sum(episode.tool_calls for episode in episodes)
        metrics["tools/call_frequency"] = num_calls / len(episodes)
        metrics["tools/failure_frequency"] = sum(episode.tool_errors for episode in episodes) / max(1, num_calls)

    scores = [score for group in groups for score in group.scores]
    for name in reward_names:
        function_scores = [score.fields.get(name) for score in scores]
        metrics[f"rewards/{name}/mean"] = mean(function_scores)
        metrics[f"rewards/{name}/std"] = _std(function_scores)
    rewards = [score.reward for score in scores]
    metrics["reward"] = mean(rewards)
    metrics["reward_std"] = _std(rewards)
    metrics["frac_reward_zero_std"] = mean(not group.rewards_differ() for group in groups)
    return metrics


def count_tokens(groups: Sequence[Group]) -> int:
    """Return the number of prompt and completion tokens. As in TRL, a prompt counts once for each completion."""
    return sum(
        len(completion.prompt_tokens(group.prompt)) + completion.num_sampled_tokens
        for group in groups
        for completion in group.trajectories
    )


def _std(values: Sequence[float | None]) -> float | None:
    """Return the sample standard deviation of the values that are not None, or None if there are fewer than two."""
    numbers = [value for value in values if value is not None]
    return statistics.stdev(numbers) if len(numbers) > 1 else None
