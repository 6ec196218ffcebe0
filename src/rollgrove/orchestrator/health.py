"""Health checks: errors and warnings about a run that trains wrongly.

The checks keep no state. They read the run's metrics records, so a resumed run gives the same warnings.

`logprob_gap` is the metric for the mean absolute difference between the sampler's and the learner's log-probs of the
same tokens. A large gap means a wrong sampler or weight sync.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

from rollgrove.config import Config
from rollgrove.config.tasks import about_task
from rollgrove.errors import RunError
from rollgrove.orchestrator.by_task import groups_by_task, records_of_task
from rollgrove.orchestrator.constant_rewards import ConstantRewards
from rollgrove.orchestrator.task_health import TaskHealth
from rollgrove.orchestrator.warning_times import (
    PERSISTENT_STEPS,
    HealthWarning,
    count_consecutive_steps,
    is_warning_due,
    metric_above,
)
from rollgrove.types import Group, JsonRecord

# For each precision: the largest `logprob_gap` that rounding explains, and the gap above which there must be a fault.
_LOGPROB_GAP_LIMITS = {"fp32": (1e-3, 0.05), "bf16": (0.05, 0.3)}

# The number of consecutive steps without a finite gradient after which the run stops.
_NOT_FINITE_STEPS = 3
_MAX_OUT_OF_BOUNDS_FRACTION = 0.3  # of the importance weights
_MAX_REJECTED_FRACTION = 0.5  # of the samples that sequence rejection judges

_NOT_FINITE_ADVICE = "Try model.precision=fp32, or start again with a lower train.lr."


def logprob_gap_limits(config: Config, precision: str) -> tuple[float, float]:
    """Return the `logprob_gap` above which a run warns, and the one above which it stops."""
    warning_gap, default_max_gap = _LOGPROB_GAP_LIMITS[precision]
    return warning_gap, config.train.max_logprob_gap or default_max_gap


class HealthMonitor:
    """The checks after each step. In every method, `records` is the run's metrics so far, ending with this step's."""

    def __init__(self, config: Config, precision: str, constant_rewards: Mapping[str | None, ConstantRewards]) -> None:
        """`constant_rewards` has the check of each task, by its name."""
        self._tasks = {task: TaskHealth(check) for task, check in constant_rewards.items()}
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
        if count_consecutive_steps(records, _has_no_finite_gradient) >= _NOT_FINITE_STEPS:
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
        if is_warning_due(records, metric_above("logprob_gap", self._warning_gap)):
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

        is_off_policy = metric_above("importance/out_of_bounds", _MAX_OUT_OF_BOUNDS_FRACTION)
        if is_warning_due(records, is_off_policy, min_steps=PERSISTENT_STEPS):
            message = (
                f"{record['importance/out_of_bounds']:.0%} of the importance weights are out of bounds, so the samples "
                "are far off-policy. Lower rollout.max_staleness or train.lr."
            )
            yield "importance", message

        if is_warning_due(records, metric_above("reject_fraction", _MAX_REJECTED_FRACTION), PERSISTENT_STEPS):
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


def _is_not_finite(value: float | None) -> bool:
    return value is not None and not math.isfinite(value)


def _has_no_finite_gradient(record: JsonRecord) -> bool:
    return bool(record.get("updates/applied") == 0 and record["updates/not_finite"] > 0)
