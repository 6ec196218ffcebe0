"""The content of summary.json: the totals of a run, and what ended it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from signal import SIGINT, Signals
from traceback import format_exception
from typing import Any, Self

from rollgrove.config.tasks import task_metric_prefix
from rollgrove.errors import Interrupted
from rollgrove.runs.parent import Parent
from rollgrove.utils.redaction import Redactor, without_credentials
from rollgrove.utils.runtime import StopRequested


@dataclass(frozen=True)
class EarlyEnd:
    """The error or the signal that ended a run, and where. The fields are keys of summary.json."""

    stopped_at_step: int | None = None
    """The step that was running. Before a run's first step, it is the number of steps that were already finished."""
    phase: str | None = None
    error: str | None = None
    traceback: str | None = None
    signal: str | None = None

    def caused_by(self, error: BaseException, redact: Redactor) -> Self:
        """Return a copy that has the same step and phase, and `error` as its cause."""
        if isinstance(error, StopRequested | KeyboardInterrupt):
            signum = error.signum if isinstance(error, StopRequested | Interrupted) else SIGINT
            return replace(self, error=None, traceback=None, signal=Signals(signum).name)
        message = f"{type(error).__name__}: {error}".removesuffix(": ")
        traceback = "".join(format_exception(error))
        return replace(
            self,
            error=without_credentials(redact(message)),
            traceback=without_credentials(redact(traceback)),
            signal=None,
        )


def summarise_run(
    history: Sequence[Mapping[str, Any]],
    steps: int,
    stop_reason: str,
    parent: Parent | None = None,
    tasks: Sequence[str] = (),
) -> dict[str, Any]:
    """Return the totals of a run. `history` is the run's metrics records, and `steps` is its last step.

    The totals of a branch leave out the steps of its `parent`, and "before" is where it has branched off.
    """
    start = parent.step if parent else 0
    own_records = [record for record in history if parent is None or record["step"] > start]

    def total(*keys: str) -> Any:
        return sum(record.get(key) or 0 for record in own_records for key in keys)

    def metric_at(step: int, key: str) -> Any:
        return next((record.get(key) for record in history if record["step"] == step), None)

    # If the eval data or settings changed on a resume, the first score can't be compared with the last one.
    is_comparable = metric_at(steps, "eval/test_id") in (None, metric_at(start, "eval/test_id"))

    def eval_scores(task: str | None) -> dict[str, Any]:
        scores = {}
        for measure in ("reward", "loss"):
            key = f"{task_metric_prefix(task)}eval/{measure}"
            scores[f"eval_{measure}_before"] = metric_at(start, key) if is_comparable else None
            scores[f"eval_{measure}_after"] = metric_at(steps, key)
        return scores

    return {
        "steps": steps,
        "stop_reason": stop_reason,
        "parent": {"path": parent.path, "step": parent.step} if parent else None,
        "prompt_visits": total("prompts"),  # the uses of prompts in training: a prompt counts once per epoch
        "samples": total("samples/generated"),
        "tokens_generated": total("tokens/generated"),
        "tokens_trained": total("tokens/trained"),
        "updates": total("updates/applied"),
        "failed_rewards": total("reward/failed"),
        "seconds": total("time/step", "time/eval"),
        "train_reward_before": metric_at(start + 1, "reward/mean"),
        "train_reward_after": metric_at(steps, "reward/mean"),
        **eval_scores(None),
        "tasks": {
            task: {"prompt_visits": total(f"{task_metric_prefix(task)}prompts"), **eval_scores(task)} for task in tasks
        },
    }
