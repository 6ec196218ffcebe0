"""Health checks: errors and warnings about a run that trains wrongly.

The checks keep no state. They read the run's metrics records, so a resumed run gives the same warnings.

`logprob_gap` is the metric for the mean absolute difference between the sampler's and the learner's log-probs of the
same tokens. A large gap means a wrong sampler or weight sync.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from rollgrove.config import Config
from rollgrove.config.tasks import about_task
from rollgrove.episodes.truncation import truncation_warnings
from rollgrove.errors import RunError
from rollgrove.orchestrator.by_task import groups_by_task, records_of_task
from rollgrove.orchestrator.constant_rewards import ConstantRewards
from rollgrove.orchestrator.metrics import lacks_response
from rollgrove.orchestrator.reward_causes import explain_unfinished_thinking
from rollgrove.types import Group, JsonRecord
from rollgrove.utils.text import excerpt

HealthWarning = tuple[str, str]
"""A warning's kind, which is stored in warnings.jsonl, and its message."""

# For each precision: the largest `logprob_gap` that rounding explains, and the gap above which there must be a fault.
_LOGPROB_GAP_LIMITS = {"fp32": (1e-3, 0.05), "bf16": (0.05, 0.3)}

# The number of consecutive steps for which a problem must last before it is reported.
_NOT_FINITE_STEPS = 3
_NO_SIGNAL_STEPS = 5
_PERSISTENT_STEPS = 3
# While a problem lasts, its warning is repeated at this interval.
_REPEAT_EVERY_STEPS = 50

_NOT_FINITE_ADVICE = "Try model.precision=fp32, or start again with a lower train.lr."

_MAX_OUT_OF_BOUNDS_FRACTION = 0.3  # of the importance weights
_MAX_REJECTED_FRACTION = 0.5  # of the samples that sequence rejection judges
_MAX_MASKED_FRACTION = 0.9  # of the completions, which `algorithm.mask_truncated` leaves out
_MAX_UNFINISHED_FRACTION = 0.3  # of the completions, which end before their thinking does
_MAX_TRUNCATED_ADVANTAGE = 0.1  # the mean advantage of the episodes that reached a length limit
_MAX_UNFILLED_FRACTION = 0.5  # of a step's groups, for which dynamic sampling found no replacement

# TTRL collapses when the samples come to agree on wrong answers. The sign of it is an overturned vote: a large majority
# now gives another answer than the prompt's first majority vote chose. It is measured on at least this many repeated
# prompts. With the built-in config ttrl-arithmetic, runs that kept their accuracy stayed below this fraction of
# overturned votes, and collapsed runs exceeded it.
_COLLAPSE_MIN_PROMPTS = 24
_COLLAPSE_FRACTION = 0.2


def logprob_gap_limits(config: Config, precision: str) -> tuple[float, float]:
    """Return the `logprob_gap` above which a run warns, and the one above which it stops."""
    warning_gap, default_max_gap = _LOGPROB_GAP_LIMITS[precision]
    return warning_gap, config.train.max_logprob_gap or default_max_gap


class HealthMonitor:
    """The checks after each step. In every method, `records` is the run's metrics so far, ending with this step's."""

    def __init__(self, config: Config, precision: str, constant_rewards: Mapping[str | None, ConstantRewards]) -> None:
        """`constant_rewards` has the check of each task, by its name."""
        self._tasks = {task: _TaskHealth(check) for task, check in constant_rewards.items()}
        self._precision = precision
        self._warning_gap, self._max_gap = logprob_gap_limits(config, precision)

    def check(self, records: Sequence[JsonRecord]) -> None:
        """Raise RunError if the result of this step must not be saved."""
        step = records[-1]["step"]
        gap = records[-1].get("logprob_gap")  # SFT has none.
        if gap is not None and not gap <= self._max_gap:  # Unlike `gap > max_gap`, this is also true for NaN.
            raise RunError(
                f"in step {step} the sampler's and the learner's log-probs differ by {gap:.3g} on average, above "
                f"train.max_logprob_gap ({self._max_gap:g}). {self._explain_logprob_gap()} This step was not saved."
            )
        if _count_consecutive_steps(records, _has_no_finite_gradient) >= _NOT_FINITE_STEPS:
            raise RunError(
                f"no gradient has been finite for {_NOT_FINITE_STEPS} steps, up to step {step}, so nothing is being "
                f"learned. {_NOT_FINITE_ADVICE}"
            )

    def warnings(self, records: Sequence[JsonRecord], groups: Sequence[Group]) -> Iterator[HealthWarning]:
        """Yield the warnings for this step. `groups` has all groups that it sampled, trained or not."""
        yield from self._gradient_warnings(records)
        for task, of_task in groups_by_task(groups).items():
            for kind, message in self._tasks[task].warnings(records_of_task(records, task), of_task):
                yield kind, about_task(task, message)

    def evaluation_warnings(self, metrics: JsonRecord, groups: Sequence[Group]) -> Iterator[HealthWarning]:
        if _is_not_finite(metrics.get("eval/loss")):
            yield "not_finite", f"the held-out loss is {metrics['eval/loss']}. {_NOT_FINITE_ADVICE}"
        for task, of_task in groups_by_task(groups).items():
            for kind, message in self._tasks[task].evaluation_warnings(of_task):
                yield kind, about_task(task, message)

    def _gradient_warnings(self, records: Sequence[JsonRecord]) -> Iterator[HealthWarning]:
        record = records[-1]
        if _is_warning_due(records, _metric_above("logprob_gap", self._warning_gap)):
            message = (
                f"the sampler's and the learner's log-probs differ by {record['logprob_gap']:.2g} on average, more "
                f"than rounding in {self._precision} explains. {self._explain_logprob_gap()}"
            )
            yield "logprob_gap", message

        if record["updates/not_finite"]:
            message = f"{record['updates/not_finite']} of this step's gradients were not finite, and not applied."
            yield "not_finite", message
        elif _is_not_finite(record.get("loss")):
            yield "not_finite", f"this step's loss is {record['loss']}. {_NOT_FINITE_ADVICE}"

        is_off_policy = _metric_above("importance/out_of_bounds", _MAX_OUT_OF_BOUNDS_FRACTION)
        if _is_warning_due(records, is_off_policy, min_steps=_PERSISTENT_STEPS):
            message = (
                f"{record['importance/out_of_bounds']:.0%} of the importance weights are out of bounds, so the samples "
                "are far off-policy. Lower rollout.max_staleness or train.lr."
            )
            yield "importance", message

        if _is_warning_due(records, _metric_above("reject_fraction", _MAX_REJECTED_FRACTION), _PERSISTENT_STEPS):
            message = (
                f"sequence rejection drops {record['reject_fraction']:.0%} of the samples that it judges, so they are "
                "not trained. Widen algorithm.reject_above and algorithm.reject_below, or lower rollout.max_staleness "
                "or train.lr."
            )
            yield "rejected", message

    def _explain_logprob_gap(self) -> str:
        advice = "Possible causes are"
        if self._precision != "fp32":
            advice = "Try model.precision=fp32. Other possible causes are"
        return (
            "The two should compute the same distribution. As they don't, the gradient is not that of the policy that "
            f"was sampled. {advice} a model whose output is random or depends on the rest of its batch, and code that "
            "changes the weights during the run."
        )


class _TaskHealth:
    """The checks of one task's samples. Its `records` have the task's metrics, under their usual names."""

    def __init__(self, constant_rewards: ConstantRewards) -> None:
        self._config = constant_rewards.plan.config
        self._constant_rewards = constant_rewards

    def warnings(self, records: Sequence[JsonRecord], groups: Sequence[Group]) -> Iterator[HealthWarning]:
        yield from self._trajectory_warnings(records, groups)
        yield from truncation_warnings(records, self._config.episode)
        yield from self._reward_warnings(records, groups)
        yield from _ttrl_warnings(records)

    def evaluation_warnings(self, groups: Sequence[Group]) -> Iterator[HealthWarning]:
        """Yield a warning if a reward function failed during an evaluation, or if many samples have no response."""
        errors = [score.error for group in groups for score in group.scores if score.error]
        if errors:
            yield "eval_failed", f"{len(errors)} eval samples are left out of the score, which may bias it. {errors[0]}"

        trajectories = [trajectory for group in groups for trajectory in group.trajectories]
        fraction = sum(map(lacks_response, trajectories)) / len(trajectories)
        if fraction > _MAX_UNFINISHED_FRACTION:
            message = (
                f"{fraction:.0%} of the eval samples have no response, because their thinking never ended. The "
                f"built-in graders count them as wrong. {explain_unfinished_thinking(self._config, groups)}"
            )
            yield "eval_unfinished_thinking", message

    def _trajectory_warnings(self, records: Sequence[JsonRecord], groups: Sequence[Group]) -> Iterator[HealthWarning]:
        if _is_warning_due(records, _all_tool_calls_failed, min_steps=_PERSISTENT_STEPS):
            turns = (turn for group in groups for trajectory in group.trajectories for turn in trajectory.turns)
            tool_result = next((turn["content"] for turn in turns if turn["role"] == "tool"), "")
            message = (
                f"for {_PERSISTENT_STEPS} steps every tool call has failed. "
                f"The result of one call was {excerpt(tool_result, 300)}."
            )
            yield "tool_errors", message

        truncation_is_rewarded = _metric_above("episode/cut_off_advantage", _MAX_TRUNCATED_ADVANTAGE)
        if _is_warning_due(records, truncation_is_rewarded, min_steps=_PERSISTENT_STEPS):
            message = (
                f"for {_PERSISTENT_STEPS} steps, episodes that ran into a length limit have had higher rewards than "
                "the others, so the model is learning to run into it. If turns have a cost, add a reward that "
                "penalises finish_reason 'length'."
            )
            yield "cut_off_pays", message

        if _is_first_in_block(records, _metric_above("length/unfinished_thinking", _MAX_UNFINISHED_FRACTION)):
            message = (
                f"{records[-1]['length/unfinished_thinking']:.0%} of the completions have no response, because their "
                "thinking never ended. The built-in graders give them 0. "
                f"{explain_unfinished_thinking(self._config, groups)}"
            )
            yield "unfinished_thinking", message

        if self._config.algorithm.mask_truncated:
            is_mostly_truncated = _metric_above("length/truncated", _MAX_MASKED_FRACTION)
            if _is_warning_due(records, is_mostly_truncated, min_steps=_PERSISTENT_STEPS):
                message = (
                    f"{records[-1]['length/truncated']:.0%} of the completions reach rollout.max_new_tokens, and "
                    "algorithm.mask_truncated leaves them out, so little or nothing is trained. Raise the limit."
                )
                yield "masked", message

    def _reward_warnings(self, records: Sequence[JsonRecord], groups: Sequence[Group]) -> Iterator[HealthWarning]:
        record = records[-1]
        if _is_warning_due(records, _metric_above("reward/failed", 0)):
            error = next(score.error for group in groups for score in group.all_scores if score.error)
            result = "were left out of this step" if self._config.algorithm.trains_on_rewards else "have no reward"
            yield "reward_failed", f"{record['reward/failed']} samples {result}. {error}"

        if _is_warning_due(records, _has_no_signal, min_steps=_NO_SIGNAL_STEPS):
            result = "every advantage is 0 and the model learns nothing"
            if self._config.teacher:
                result = "the model learns only from the teacher"
            message = (
                f"for at least {_NO_SIGNAL_STEPS} steps all samples of each prompt have had the same reward, so "
                f"{result}. {self._explain_equal_rewards(record, groups)}"
            )
            yield "no_signal", message
        elif self._config.algorithm.trains_on_rewards:  # The warning above already explains each reward function.
            for message in self._constant_rewards.warnings(records, groups):
                yield "constant_reward", message

        if _is_warning_due(records, _metric_above("resample/unfilled", _MAX_UNFILLED_FRACTION)):
            without_signal = [group for group in groups if not group.rewards_differ(self._config.algorithm.resample_by)]
            message = (
                f"dynamic sampling drew all {len(groups)} groups that algorithm.max_resamples allows, and only "
                f"{len(groups) - len(without_signal)} had rewards that differ. The step trains on those. "
                f"{self._explain_equal_rewards(record, without_signal)}"
            )
            yield "resample", message

    def _explain_equal_rewards(self, record: JsonRecord, groups: Sequence[Group]) -> str:
        """Return the likely reason why the rewards within each group are equal, followed by a few example samples."""
        if record.get("ttrl/no_winner") == 1:
            cause = (
                "No completion has an answer that ttrl.extractor can read. Ask for its format in data.prompt_template."
            )
        elif record["reward/mean"] is None:
            cause = "No sample got a reward: the reward functions return None or fail."
        else:
            cause = self._constant_rewards.explain_all(groups)
        examples = [
            f"\n  {excerpt(group.prompt.text, 80)} -> {excerpt(group.trajectories[0].text, 160)}: {group.rewards[0]}"
            for group in groups[:3]
        ]
        return cause + "".join(examples)


def _ttrl_warnings(records: Sequence[JsonRecord]) -> Iterator[HealthWarning]:
    """Yield a warning if TTRL seems to collapse, at most once in each block of `_REPEAT_EVERY_STEPS` steps."""
    fraction = _overturned_vote_fraction(records)
    if fraction < _COLLAPSE_FRACTION:
        return
    earlier_steps_in_block = (records[-1]["step"] - 1) % _REPEAT_EVERY_STEPS
    for end in range(len(records) - earlier_steps_in_block, len(records)):
        if _overturned_vote_fraction(records[:end]) >= _COLLAPSE_FRACTION:
            return
    message = (
        f"TTRL may be collapsing: on {fraction:.0%} of the recent prompts that it has seen before, a large majority of "
        "samples now gives another answer than the first vote chose. The reward measures only agreement, so it rises "
        "even if those answers are wrong. Read some completions in rollouts/. If they are wrong, start again with a "
        "lower train.lr or with algorithm.kl_coef."
    )
    yield "ttrl_collapse", message


def _overturned_vote_fraction(records: Sequence[JsonRecord]) -> float:
    """Return the fraction of repeated prompts on which a large majority now disagrees with the prompt's first vote.

    It uses as many of the latest steps as it needs to count `_COLLAPSE_MIN_PROMPTS` prompts, and is 0 with fewer.
    """
    num_repeated = 0.0
    num_overturned = 0.0
    for record in reversed(records):
        if "ttrl/revisited" not in record:
            break
        num_repeated += record["ttrl/revisited"]
        num_overturned += record["ttrl/revisited"] * (record["ttrl/vote_overturned"] or 0)
        if num_repeated >= _COLLAPSE_MIN_PROMPTS:
            return float(num_overturned / num_repeated)
    return 0.0


def _metric_above(name: str, threshold: float) -> Callable[[JsonRecord], bool]:
    """Return a condition that is true for a record in which this metric exists and is above the threshold."""
    return lambda record: (record.get(name) or 0) > threshold


def _is_not_finite(value: float | None) -> bool:
    return value is not None and not math.isfinite(value)


def _has_no_finite_gradient(record: JsonRecord) -> bool:
    return bool(record.get("updates/applied") == 0 and record["updates/not_finite"] > 0)


def _all_tool_calls_failed(record: JsonRecord) -> bool:
    tool_calls = record.get("episode/tool_calls", 0)
    return bool(tool_calls > 0 and record["episode/tool_errors"] == tool_calls)


def _has_no_signal(record: JsonRecord) -> bool:
    return record.get("reward/no_signal") == 1


def _count_consecutive_steps(records: Sequence[JsonRecord], condition: Callable[[JsonRecord], bool]) -> int:
    """Return the number of consecutive records, counted back from the last one, that meet the condition."""
    for count, record in enumerate(reversed(records)):
        if not condition(record):
            return count
    return len(records)


def _is_warning_due(records: Sequence[JsonRecord], condition: Callable[[JsonRecord], bool], min_steps: int = 1) -> bool:
    """Return True when the condition has held for `min_steps` consecutive steps, and then at regular intervals."""
    num_steps = _count_consecutive_steps(records, condition)
    return num_steps >= min_steps and (num_steps - min_steps) % _REPEAT_EVERY_STEPS == 0


def _is_first_in_block(records: Sequence[JsonRecord], condition: Callable[[JsonRecord], bool]) -> bool:
    """Return True in the first step that meets the condition, in each block of `_REPEAT_EVERY_STEPS` steps.

    This suits a metric that moves around its threshold, for which `_is_warning_due` would warn at every crossing.
    """
    steps_in_block = (records[-1]["step"] - 1) % _REPEAT_EVERY_STEPS + 1
    *earlier, latest = records[-steps_in_block:]
    return condition(latest) and not any(map(condition, earlier))
