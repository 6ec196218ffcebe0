"""The one place that sends a run's metrics, samples and warnings to the run folder, the console and the trackers."""

import asyncio
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from rollgrove.config import Config
from rollgrove.monitor.console import Console
from rollgrove.monitor.report.page import remove_report, write_report
from rollgrove.monitor.summary import summarise_run
from rollgrove.monitor.trackers.relay import Trackers
from rollgrove.runs.folder import Checkpoint, RunFolder
from rollgrove.types import Group, Metrics
from rollgrove.utils.logs import LogFile, log_phase
from rollgrove.utils.runtime import StopRequested
from rollgrove.utils.text import error_summary

logger = logging.getLogger(__name__)


class RunLogger:
    """The recorder of a run. One instance lasts through all restarts of the training workers.

    It is an async context manager. On exit, it closes the trackers and writes the HTML report.
    """

    def __init__(self, config: Config, folder: RunFolder, console: Console, log_file: LogFile) -> None:
        self._config = config
        self._folder = folder
        self._console = console
        self._log_file = log_file
        self.history: list[dict[str, Any]] = []
        """The metrics records of all finished steps, including those from before a resume."""
        self.summary: dict[str, Any] = {}
        self._example_groups: Sequence[Group] = ()
        self._trackers: Trackers | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _error_type: object, error: BaseException | None, _traceback: object) -> None:
        if self._trackers is None:  # The run ended before `begin`.
            return
        self._trackers.update_history(self.history)
        self._trackers.end(failed=error is not None and not isinstance(error, StopRequested))
        if isinstance(error, asyncio.CancelledError):  # The user has asked for an immediate exit.
            return

        self._console.phase("closing the logs")
        with log_phase(logger, "closing the trackers"):
            await asyncio.to_thread(self._trackers.wait)
        try:
            self._report_tracker_problems()
            with log_phase(logger, "writing the report"):
                await asyncio.to_thread(write_report, [self._folder.path], self._folder.report)
        except Exception as report_error:  # This must neither fail a finished run nor hide the error of a failed one.
            self._console.warn(f"report.html was not written ({error_summary(report_error)}).")

    def begin(self, plan: Mapping[str, Any], checkpoint: Checkpoint | None) -> None:
        """Write the config and `plan`, and discard the metrics, samples and warnings from after `checkpoint`.

        `plan` is the description of the run that run.json stores, with counts such as the number of steps.
        """
        self._folder.begin(self._config, plan, checkpoint)
        # A new folder gets its log only now. With a log but no run.json, the next run would refuse to use the folder.
        self._log_file.open(self._folder.logs)
        remove_report(self._folder.report)  # An old report would say that the run has ended.
        self.history = self._folder.history()
        if self._trackers is None:
            self._trackers = Trackers(self._config, self._folder, resumes=checkpoint is not None)

    @property
    def last_record(self) -> dict[str, Any]:
        """The latest metrics record, or an empty dict if there is none."""
        return self.history[-1] if self.history else {}

    def log_samples(self, kind: str, step: int, groups: Sequence[Group]) -> None:
        """Save a step's samples. `kind` is the name of their folder: `rollouts` or `eval`."""
        self._folder.log_samples(kind, step, groups, self._config.log.rollout_mb)
        self._example_groups = groups[:3]

    def warn(self, step: int, warnings: Iterable[tuple[str, str]]) -> None:
        """Print warnings, and append them to warnings.jsonl. Each is a pair of its kind and its message."""
        for kind, text in warnings:
            message = self._folder.redact(text)
            self._folder.log_warning(step, kind, message)
            self._console.warn(f"step {step}: {message}")

    def warn_now(self, kind: str, message: str) -> None:
        """Report a warning that belongs to no step. It is stored under the last finished step."""
        self.warn(self.last_record.get("step", 0), [(kind, message)])

    def worker_lost(self, message: str) -> None:
        self.warn_now("worker_lost", message)

    def out_of_memory(self, message: str) -> None:
        self.warn_now("out_of_memory", message)

    def log_metrics(self, record: Metrics) -> None:
        """Write a step's metrics record to metrics.jsonl, the console and the trackers."""
        if self.last_record.get("step") == record["step"]:
            # A resumed run has added an evaluation to the last step.
            self.history[-1] = record
            self._folder.rewrite_metrics(self.history)
        else:
            self.history.append(record)
            self._folder.log_metrics(record)
        self._console.print_step(record)
        if self._trackers:
            self._trackers.update_history(self.history)
        self._report_tracker_problems()

    def end(self, steps: int, stop_reason: str) -> None:
        """Write summary.json for a run that has ended after `steps` steps."""
        logger.info("the run ends at step %d, with stop reason %s", steps, stop_reason)
        self.summary = summarise_run(self.history, steps, stop_reason)
        self._folder.write_summary(self.summary)

    def print_summary(self) -> None:
        folder = self._folder
        export_path = folder.model if folder.model.exists() else folder.adapter
        self._console.print_summary(self.summary, self._example_groups, folder.warnings(), export_path, folder.report)

    def _report_tracker_problems(self) -> None:
        if self._trackers:
            for problem in self._trackers.problems():
                self.warn_now("tracker", problem)
