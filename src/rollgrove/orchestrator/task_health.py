"""The health checks that look at one task: its lengths, episodes, rewards and votes."""

from collections.abc import Iterator, Sequence

from rollgrove.episodes.truncation import truncation_warnings
from rollgrove.orchestrator.constant_rewards import ConstantRewards
from rollgrove.orchestrator.metrics import lacks_response
from rollgrove.orchestrator.reward_causes import explain_unfinished_thinking
from rollgrove.orchestrator.warning_times import (
    PERSISTENT_STEPS,
    REPEAT_EVERY_STEPS,
    HealthWarning,
    is_first_in_block,
    is_warning_due,
    metric_above,
)
from rollgrove.types import Group, JsonRecord
from rollgrove.utils.text import excerpt

# The number of consecutive steps without a signal before that is reported.
_NO_SIGNAL_STEPS = 5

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


class TaskHealth:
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
        if is_warning_due(records, _all_tool_calls_failed, min_steps=PERSISTENT_STEPS):
            turns = (turn for group in groups for trajectory in group.trajectories for turn in trajectory.turns)
            tool_result = next((turn["content"] for turn in turns if turn["role"] == "tool"), "")
            message = (
                f"for {PERSISTENT_STEPS} steps every tool call has failed. "
                f"The result of one call was {excerpt(tool_result, 300)}."
            )
            yield "tool_errors", message

        truncation_is_rewarded = metric_above("episode/cut_off_advantage", _MAX_TRUNCATED_ADVANTAGE)
        if is_warning_due(records, truncation_is_rewarded, min_steps=PERSISTENT_STEPS):
            message = (
                f"for {PERSISTENT_STEPS} steps, episodes that ran into a length limit have had higher rewards than "
                "the others, so the model is learning to run into it. If turns have a cost, add a reward that "
                "penalises finish_reason 'length'."
            )
            yield "cut_off_pays", message

        if is_first_in_block(records, metric_above("length/unfinished_thinking", _MAX_UNFINISHED_FRACTION)):
            message = (
                f"{records[-1]['length/unfinished_thinking']:.0%} of the completions have no response, because their "
                "thinking never ended. The built-in graders give them 0. "
                f"{explain_unfinished_thinking(self._config, groups)}"
            )
            yield "unfinished_thinking", message

        if self._config.algorithm.mask_truncated:
            is_mostly_truncated = metric_above("length/truncated", _MAX_MASKED_FRACTION)
            if is_warning_due(records, is_mostly_truncated, min_steps=PERSISTENT_STEPS):
                message = (
                    f"{records[-1]['length/truncated']:.0%} of the completions reach rollout.max_new_tokens, and "
                    "algorithm.mask_truncated leaves them out, so little or nothing is trained. Raise the limit."
                )
                yield "masked", message

    def _reward_warnings(self, records: Sequence[JsonRecord], groups: Sequence[Group]) -> Iterator[HealthWarning]:
        record = records[-1]
        if is_warning_due(records, metric_above("reward/failed", 0)):
            error = next(score.error for group in groups for score in group.all_scores if score.error)
            result = "were left out of this step" if self._config.algorithm.trains_on_rewards else "have no reward"
            yield "reward_failed", f"{record['reward/failed']} samples {result}. {error}"

        if is_warning_due(records, _has_no_signal, min_steps=_NO_SIGNAL_STEPS):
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

        if is_warning_due(records, metric_above("resample/unfilled", _MAX_UNFILLED_FRACTION)):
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
    """Yield a warning if TTRL seems to collapse, at most once in each block of `REPEAT_EVERY_STEPS` steps."""
    fraction = _overturned_vote_fraction(records)
    if fraction < _COLLAPSE_FRACTION:
        return
    earlier_steps_in_block = (records[-1]["step"] - 1) % REPEAT_EVERY_STEPS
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


def _all_tool_calls_failed(record: JsonRecord) -> bool:
    tool_calls = record.get("episode/tool_calls", 0)
    return bool(tool_calls > 0 and record["episode/tool_errors"] == tool_calls)


def _has_no_signal(record: JsonRecord) -> bool:
    return record.get("reward/no_signal") == 1
