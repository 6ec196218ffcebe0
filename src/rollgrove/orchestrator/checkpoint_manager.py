"""Which weights may be saved, and saving them."""

import shlex
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rollgrove.config import FROM_PYTHON, Config
from rollgrove.errors import Diverged, RanksLost, RunError
from rollgrove.monitor.console import Console
from rollgrove.orchestrator.callbacks import TrainerCallback
from rollgrove.runs.folder import RunFolder
from rollgrove.types import Learner, Metrics
from rollgrove.utils.redaction import without_secrets


@dataclass
class CheckpointManager:
    learner: Learner
    state: Callable[[int], Mapping[str, Any]]
    """What else has to be remembered after a step."""
    config: Config
    folder: RunFolder
    console: Console
    callback: TrainerCallback

    _unsaved: tuple[int, Metrics] | None = None
    """The last step that passed its checks, if no checkpoint has it and the learner has finished none since."""
    _saved_at: float = field(default_factory=time.monotonic)

    @property
    def seconds_unsaved(self) -> float:
        return time.monotonic() - self._saved_at

    def mark_weights_changed(self) -> None:
        self._unsaved = None

    def mark_step_checked(self, step: int, record: Metrics) -> None:
        """The present weights, those of `step`, have passed their checks."""
        self._unsaved = step, record

    async def save(self) -> None:
        if self._unsaved is not None:
            (step, record), self._unsaved = self._unsaved, None
            self.console.phase("saving")
            state, keep = self.state(step), self.config.checkpoint.keep
            await self.callback.on_save(await self.folder.save_checkpoint(step, record, state, self.learner.save, keep))
            self._saved_at = time.monotonic()

    async def save_after_error(self, error: Exception) -> int:
        """Keep the last finished step, if the weights are still its result and are sound. Returns the last saved."""
        if self.learner.is_intact and not isinstance(error, Diverged):
            try:
                await self.save()
            except RunError as failure:
                self.console.warn(str(failure))
        saved = self.folder.latest_checkpoint()
        if saved and not isinstance(error, RanksLost):
            self.console.note(f"Step {saved.step} is saved. To resume: {self._how_to_resume()}")
        return saved.step if saved else 0

    async def export(self) -> None:
        self.console.phase("writing the model")
        await self.folder.save_exports(self.learner.export_formats, self.learner.export)

    def _how_to_resume(self) -> str:
        if self.callback.how_to_resume:
            return self.callback.how_to_resume
        if FROM_PYTHON in str(settings := self.config.flat()) or without_secrets(settings) != settings:
            return f"start it in the same way, with output={self.folder.path}"
        return f"rollgrove train {shlex.quote(str(self.folder.path))}"
