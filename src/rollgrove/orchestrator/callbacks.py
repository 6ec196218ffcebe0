"""Callbacks, through which other code follows a run and asks it to save, evaluate or stop."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from rollgrove.errors import InputError
from rollgrove.model.weights import WeightSource
from rollgrove.runs.folder import Checkpoint
from rollgrove.types import Group, Metrics
from rollgrove.utils.runtime import on_callers_thread
from rollgrove.utils.text import excerpt


class TrainerCallback:
    """The base class of callbacks. Its methods do nothing.

    The methods run on the event loop, so a subclass must pass blocking work to `on_callers_thread`, which runs it on
    the thread that started the run.
    """

    how_to_resume: str | None = None
    """The instruction that is printed after a failure, if the usual `rollgrove train RUN` would be wrong."""
    schedules_evaluations = False
    """Whether `should_evaluate` takes the place of `eval.every`."""

    async def on_train_begin(self, finished_steps: int, learner: WeightSource) -> None:
        """Handle the start of training. This is called again after each restart of the learner."""

    async def on_step_begin(self, step: int) -> None:
        """Handle the start of a step. Steps are numbered from 1."""

    async def on_step_end(self, record: Metrics, groups: Sequence[Group]) -> None:
        """Handle the end of a step, after its weight sync and before its checkpoint and evaluation."""

    async def on_save(self, checkpoint: Checkpoint) -> None:
        """Handle a checkpoint that has just been written."""

    async def on_evaluate(self, metrics: Metrics, groups: Sequence[Group]) -> None:
        """Handle the results of an evaluation."""

    async def on_log(self, record: Metrics) -> None:
        """Handle the step's complete metrics record, as it is written to metrics.jsonl."""

    @property
    def extra_eval_metrics(self) -> Metrics:
        """Metrics to log with the latest evaluation, for `checkpoint.keep_best`. Before the first, each is None."""
        return {}

    @property
    def should_save(self) -> bool:
        """Whether to save a checkpoint now. The loop reads this and the two properties below after each step."""
        return False

    @property
    def should_evaluate(self) -> bool:
        return False

    @property
    def should_stop(self) -> bool:
        return False


MetricsCallback = Callable[[dict[str, Any]], Any]


class FunctionCallback(TrainerCallback):
    """The adapter for the `callback` function of `rollgrove.train`, which gets each step's metrics record."""

    def __init__(self, callback: MetricsCallback) -> None:
        try:
            inspect.signature(callback).bind({})
        except ValueError:  # Some built-in functions have no signature to inspect.
            pass
        except TypeError:
            raise InputError(
                f"callback is {excerpt(callback)}, but should be a function of one argument, a step's metrics."
            ) from None
        self._callback = callback
        self._stop_requested = False

    async def on_log(self, record: Metrics) -> None:
        if not record["step"]:  # Step 0 is the evaluation before training.
            return
        result = await on_callers_thread(self._callback, dict(record))
        if inspect.isawaitable(result):
            result = await result
        if getattr(result, "ndim", None) == 0:  # a NumPy or torch scalar
            result = result.item()
        # Other truthy values don't stop the run: `lambda record: file.write(...)` returns a number by accident.
        self._stop_requested = result is True

    @property
    def should_stop(self) -> bool:
        return self._stop_requested
