"""Signs that a run trains wrongly, in words. They are read from the metrics, so a resumed run sees the same."""

from collections.abc import Callable, Iterator, Sequence

from rollgrove.config import Config
from rollgrove.errors import RunError
from rollgrove.types import Group, JsonRecord
from rollgrove.utils.text import excerpt

# The gap that rounding explains, and the one that nothing but a fault does.
_GAP_LIMITS = {"fp32": (1e-3, 0.05), "bf16": (0.05, 0.3)}
_NOT_FINITE_STEPS = 3
_NO_SIGNAL_STEPS = 5
_OUT_OF_BOUNDS_SHARE = 0.3
_MASKED_SHARE = 0.9
_REPEAT_EVERY = 50
# On ttrl-arithmetic, runs that kept their accuracy stayed below this share, and collapsed ones passed it.
_COLLAPSE_SHARE, _COLLAPSE_REVISITS = 0.2, 24


def logprob_gap_limits(config: Config, precision: str) -> tuple[float, float]:
    """The `logprob_gap` above which a run warns, and that above which it stops."""
    usual, gross = _GAP_LIMITS[precision]
    return usual, config.train.max_logprob_gap or gross


class HealthMonitor:
    def __init__(self, config: Config, precision: str) -> None:
        self._config, self._precision = config, precision
        self._usual_gap, self._max_gap = logprob_gap_limits(config, precision)

    def check(self, records: Sequence[JsonRecord]) -> None:
        """Stop the run if the step of the last line must not be kept."""
        step, gap = records[-1]["step"], records[-1]["logprob_gap"]
        if gap is not None and not gap <= self._max_gap:
            raise RunError(
                f"in step {step} the sampler's and the learner's log-probs differ by {gap:.3g} on average, above "
                f"train.max_logprob_gap ({self._max_gap:g}). {self._gap_diagnosis()} This step was not saved."
            )
        if (
            _streak(records, lambda record: record.get("updates/applied") == 0 < record["updates/not_finite"])
            >= _NOT_FINITE_STEPS
        ):
            raise RunError(
                f"no gradient has been finite for {_NOT_FINITE_STEPS} steps, up to step {step}, so nothing is being "
                "learned. Try model.precision=fp32, or start again with a lower train.lr."
            )

    def warnings(self, records: Sequence[JsonRecord], groups: Sequence[Group]) -> Iterator[tuple[str, str]]:
        """Kinds and messages for the step of the last line, whose samples are `groups`."""
        record = records[-1]
        if _begins(records, lambda record: (record.get("logprob_gap") or 0) > self._usual_gap):
            yield (
                "logprob_gap",
                f"the sampler's and the learner's log-probs differ by {record['logprob_gap']:.2g} on average, more than "
                f"{self._precision} explains. {self._gap_diagnosis()}",
            )
        if record["updates/not_finite"]:
            yield (
                "not_finite",
                f"{record['updates/not_finite']} of this step's gradients were not finite, and not applied.",
            )
        if _begins(
            records, lambda record: (record.get("importance/out_of_bounds") or 0) > _OUT_OF_BOUNDS_SHARE, after=3
        ):
            yield (
                "importance",
                f"{record['importance/out_of_bounds']:.0%} of the importance weights are out of bounds, so the samples "
                "are far from the policy that is trained. Lower rollout.max_staleness or train.lr.",
            )
        if _begins(
            records, lambda record: 0 < record.get("episode/tool_calls", 0) == record["episode/tool_errors"], after=3
        ):
            turns = (turn for group in groups for completion in group.trajectories for turn in completion.turns)
            said = next((turn["content"] for turn in turns if turn["role"] == "tool"), "")
            yield "tool_errors", f"for 3 steps every tool call has failed. One was answered {excerpt(said, 300)}."
        if _begins(records, lambda record: record.get("episode/cut_off_advantage", 0) > 0.1, after=3):
            yield (
                "cut_off_pays",
                "for 3 steps, episodes that ran into a length limit have done better than the others, so the model is "
                "learning to run into it. If turns have a cost, add a reward that penalises finish_reason 'length'.",
            )
        masks = self._config.algorithm.mask_truncated
        if masks and _begins(records, lambda record: record.get("length/truncated", 0) > _MASKED_SHARE, after=3):
            yield (
                "masked",
                f"{record['length/truncated']:.0%} of the replies reach rollout.max_new_tokens, and "
                "algorithm.mask_truncated leaves them out, so little or nothing is trained. Raise the limit.",
            )
        if _begins(records, lambda record: bool(record.get("reward/failed"))):
            error = next(score.error for group in groups for score in group.all_scores if score.error)
            yield "reward_failed", f"{record['reward/failed']} samples were left out of this step. {error}"
        if _begins(records, lambda record: record.get("reward/no_signal") == 1, after=_NO_SIGNAL_STEPS):
            steps = f"for at least {_NO_SIGNAL_STEPS} steps all samples of each prompt have had the same reward"
            yield "no_signal", f"{steps}, which teaches nothing. {self._no_signal(record, groups)}"
        if _begins(records, lambda record: record.get("resample/unfilled", 0) > 0.5):
            flat = [group for group in groups if not group.has_signal(self._config.algorithm.resample_by)]
            yield (
                "resample",
                f"dynamic sampling drew all {len(groups)} groups that algorithm.max_resamples allows, and only "
                f"{len(groups) - len(flat)} had rewards that differ. The step trains on those. "
                + self._no_signal(record, flat),
            )
        earlier = range(len(records) - (record["step"] - 1) % _REPEAT_EVERY, len(records))
        if (share := _overturned(records)) >= _COLLAPSE_SHARE and all(
            _overturned(records[:n]) < _COLLAPSE_SHARE for n in earlier
        ):
            yield (
                "ttrl_collapse",
                f"TTRL may be collapsing: on {share:.0%} of the prompts it has just revisited, the model now firmly "
                "agrees on another answer than it first voted for. The reward measures only agreement, so it rises "
                "even if those answers are wrong. Read some replies in rollouts/; if they are, start again with a "
                "lower train.lr or with algorithm.kl_coef.",
            )

    def evaluation_warnings(self, groups: Sequence[Group]) -> Iterator[tuple[str, str]]:
        if errors := [score.error for group in groups for score in group.scores if score.error]:
            yield (
                "eval_failed",
                f"{len(errors)} held-out samples are left out of the score, and may bias it. {errors[0]}",
            )

    def _gap_diagnosis(self) -> str:
        advice = "Try model.precision=fp32. " if self._precision != "fp32" else ""
        return (
            "They should compute the same distribution, so the gradient is not that of the policy which was sampled. "
            f"{advice}Otherwise suspect a model whose output depends on the rest of its batch, or on chance, or code "
            "that changes the weights during the run."
        )

    def _no_signal(self, record: JsonRecord, groups: Sequence[Group]) -> str:
        if record.get("ttrl/no_winner") == 1:
            cause = "No reply has an answer that ttrl.extractor can read. Ask for its format in data.prompt_template."
        elif record["reward/mean"] is None:
            cause = "No sample got a reward: the functions return None or fail."
        elif all(len({completion.text for completion in group.trajectories}) == 1 for group in groups):
            cause = "The samples of a prompt are all the same: the task is learned, or rollout.temperature is too low."
        elif record["length/truncated"] > 0.5:
            limit = self._config.rollout.max_new_tokens
            cause = f"Most replies are cut off at rollout.max_new_tokens ({limit}), perhaps before their answer."
        elif record["reward/mean"] > 0:
            cause = "The task may be too easy, or the reward may not depend on the reply."
        else:
            cause = "The task may be too hard, or the reward may expect a format that the prompt doesn't ask for."
        samples = [
            f"\n  {excerpt(group.prompt.text, 80)} -> {excerpt(group.trajectories[0].text, 160)}: {group.rewards[0]}"
            for group in groups[:3]
        ]
        return cause + "".join(samples)


def _overturned(records: Sequence[JsonRecord]) -> float:
    """The share of overturned votes, over as many of the latest steps as it takes to tell."""
    revisits = overturned = 0.0
    for record in reversed(records):
        if "ttrl/revisited" not in record:
            break
        revisits += record["ttrl/revisited"]
        overturned += record["ttrl/revisited"] * (record["ttrl/vote_overturned"] or 0)
        if revisits >= _COLLAPSE_REVISITS:
            return float(overturned / revisits)
    return 0.0


def _streak(records: Sequence[JsonRecord], holds: Callable[[JsonRecord], bool]) -> int:
    return next((length for length, record in enumerate(reversed(records)) if not holds(record)), len(records))


def _begins(records: Sequence[JsonRecord], holds: Callable[[JsonRecord], bool], after: int = 1) -> bool:
    """Whether it has now held for `after` steps running. While it goes on, this is true again once in a while."""
    streak = _streak(records, holds)
    return streak >= after and (streak - after) % _REPEAT_EVERY == 0
