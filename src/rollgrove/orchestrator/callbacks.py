"""How other code follows a run, and asks it to save, evaluate or stop."""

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
    """This one does nothing. The loop awaits each method, so blocking work belongs in `on_callers_thread`."""

    how_to_resume: str | None = None

    async def on_train_begin(self, done: int, learner: WeightSource) -> None:
        """Training goes on after step `done`. This comes again if the learner is restarted."""

    async def on_step_begin(self, step: int) -> None: ...

    async def on_step_end(self, record: Metrics, groups: Sequence[Group]) -> None: ...

    async def on_save(self, checkpoint: Checkpoint) -> None: ...

    async def on_evaluate(self, metrics: Metrics, groups: Sequence[Group]) -> None: ...

    async def on_log(self, record: Metrics) -> None:
        """The step's line, as metrics.jsonl has it."""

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
    """The `callback` of `rollgrove.train`."""

    def __init__(self, callback: MetricsCallback) -> None:
        try:
            inspect.signature(callback).bind({})
        except ValueError:  # a built-in function may not tell its parameters
            pass
        except TypeError:
            raise InputError(
                f"callback is {excerpt(callback)}, but should be a function of one argument, a step's metrics."
            ) from None
        self._callback, self._stops = callback, False

    async def on_log(self, record: Metrics) -> None:
        if record["step"]:
            result = await on_callers_thread(self._callback, dict(record))
            result = await result if inspect.isawaitable(result) else result
            # Only True, also NumPy's or torch's: a callback that ends in file.write() means nothing by its result.
            self._stops = (result.item() if getattr(result, "ndim", None) == 0 else result) is True

    @property
    def should_stop(self) -> bool:
        return self._stops
