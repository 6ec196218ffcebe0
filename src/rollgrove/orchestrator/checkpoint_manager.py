"""Saving checkpoints and exporting the final model. Only weights that have passed the health checks are saved.

The health checks (health.py) run after each step, and stop a run whose log-probs or gradients are wrong.
"""

import logging
import shlex
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollgrove.config import FROM_PYTHON, Config
from rollgrove.errors import Diverged, RanksLost, RunError
from rollgrove.monitor.console import Console
from rollgrove.orchestrator.callbacks import TrainerCallback
from rollgrove.runs import files
from rollgrove.runs.best import SAVED_AS_BEST
from rollgrove.runs.folder import RunFolder
from rollgrove.types import Learner, Metrics
from rollgrove.utils.logs import log_phase
from rollgrove.utils.redaction import without_secrets

logger = logging.getLogger(__name__)


@dataclass
class CheckpointManager:
    """The part of the loop that tracks whether the current weights may be saved, and saves them."""

    learner: Learner
    get_loop_state: Callable[[int], Mapping[str, Any]]
    """A function that returns what the checkpoint of a step stores in addition to the learner's state."""
    config: Config
    folder: RunFolder
    console: Console
    callback: TrainerCallback

    _unsaved_step: tuple[int, Metrics] | None = None
    """The step that produced the current weights, and its metrics. None if it is already saved or is not checked."""
    _last_save_time: float = field(default_factory=time.monotonic)
    _has_warned_about_models: bool = False

    @property
    def unsaved_step(self) -> int | None:
        """The step that `save` would save, if any."""
        return self._unsaved_step[0] if self._unsaved_step else None

    @property
    def seconds_since_save(self) -> float:
        return time.monotonic() - self._last_save_time

    def mark_weights_changed(self) -> None:
        """Record that the learner has new weights, which must not be saved until they are checked."""
        self._unsaved_step = None

    def mark_step_checked(self, step: int, record: Metrics) -> None:
        """Record that the current weights, the result of `step`, have passed the health checks."""
        self._unsaved_step = (step, record)

    async def save(self, *, only_as_best: bool = False) -> None:
        """Save a checkpoint of the current weights. Do nothing if they are already saved or are not checked.

        With `only_as_best`, it neither replaces nor delays one of the regular checkpoints.
        """
        if self._unsaved_step is None:
            return
        step, record = self._unsaved_step
        self._unsaved_step = None
        state = dict(self.get_loop_state(step))
        keep = self.config.checkpoint.keep
        if only_as_best:
            state[SAVED_AS_BEST] = str(self.config.checkpoint.best_metric)
            keep = None

        self.console.phase("saving")
        with log_phase(logger, f"step {step}: saving"):
            checkpoint = await self.folder.save_checkpoint(step, record, state, self.learner.save, keep)
            await self.add_models(step)
            await self.callback.on_save(checkpoint)
        if not only_as_best:
            self._last_save_time = time.monotonic()

    async def add_models(self, step: int) -> None:
        """Write the folders of `checkpoint.save_model` that the checkpoint of `step`, the current weights, lacks.

        They come after the checkpoint is complete, so a failed export or a kill does not cost the step.
        """
        if not self.config.checkpoint.save_model:
            return
        path = dict(self.folder.list_steps("checkpoints")).get(step)
        if path is None:
            return
        files.remove_temporaries(path)
        warnings = []
        for export_format in self.learner.export_formats:
            if not (path / export_format).exists():
                with files.new_folder(path / export_format) as folder:
                    warnings += await self.learner.export(export_format, folder, is_final=False)
        if warnings and not self._has_warned_about_models:  # Each later checkpoint would repeat them.
            self._has_warned_about_models = True
            for warning in dict.fromkeys(warnings):
                self.console.warn(f"{path}: {warning}")

    async def save_after_error(self, error: Exception) -> None:
        """Save the last finished step, if the learner still has exactly its weights and they have not diverged."""
        if self.learner.is_intact and not isinstance(error, Diverged):
            try:
                await self.save()
            except RunError as save_error:
                self.console.warn(str(save_error))

        # The newest one was verified at the start, or has been saved since. A stopping run has no time to read it.
        checkpoints = self.folder.list_steps("checkpoints")
        if checkpoints and not isinstance(error, RanksLost):  # After a lost rank, the run restarts by itself.
            step, _ = checkpoints[-1]
            self.console.note(f"Step {step} is saved. To resume: {self._how_to_resume()}")

    async def export(self) -> list[tuple[str, str]]:
        """Write the final model, the LoRA adapter, or both. Return the kind and the message of each warning."""
        warnings = []

        async def write(export_format: str, folder: Path) -> None:
            warnings.extend(await self.learner.export(export_format, folder))

        self.console.phase("writing the model")
        with log_phase(logger, "export"):
            await self.folder.save_exports(self.learner.export_formats, write)
        return [("export", message) for message in dict.fromkeys(warnings)]

    def _how_to_resume(self) -> str:
        if self.callback.how_to_resume:
            return self.callback.how_to_resume
        # The saved config has neither Python objects nor secrets, so it can't resume a run that needs them.
        settings = self.config.flat()
        if FROM_PYTHON in str(settings) or without_secrets(settings) != settings:
            return f"start it in the same way, with output={self.folder.path}"
        return f"rollgrove train {shlex.quote(str(self.folder.path))}"
