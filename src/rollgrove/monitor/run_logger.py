"""What a run tells of itself: in its folder, on the console, to trackers, and in its report."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from rollgrove.config import Config
from rollgrove.monitor.console import Console
from rollgrove.monitor.report.page import remove_report, write_report
from rollgrove.monitor.summary import summarise_run
from rollgrove.monitor.trackers.relay import Trackers
from rollgrove.runs.folder import Checkpoint, RunFolder
from rollgrove.types import Group, Metrics
from rollgrove.utils.runtime import StopRequested
from rollgrove.utils.text import error_summary


class RunLogger:
    """It lasts through restarts of the learner. Leaving it closes the trackers, and writes the report."""

    def __init__(self, config: Config, folder: RunFolder, console: Console) -> None:
        self._config, self._folder, self._console = config, folder, console
        self.history: list[dict[str, Any]] = []
        self.summary: dict[str, Any] = {}
        self._examples: Sequence[Group] = ()
        self._trackers: Trackers | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._trackers is None:  # nothing has begun
            return
        self._trackers.offer(self.history)
        self._trackers.end(failed=error is not None and not isinstance(error, StopRequested))
        if isinstance(error, asyncio.CancelledError):  # the user won't wait
            return
        self._console.phase("closing the logs")
        await asyncio.to_thread(self._trackers.wait)
        try:
            self._warn_of_trackers()
            await asyncio.to_thread(write_report, [self._folder.path], self._folder.report)
        except Exception as failure:  # it must neither fail a finished run nor hide why one has failed
            self._console.warn(f"report.html was not written ({error_summary(failure)}).")

    def begin(self, plan: Mapping[str, Any], checkpoint: Checkpoint | None) -> None:
        self._folder.begin(self._config, plan, checkpoint)
        remove_report(self._folder.report)  # it would say that the run has ended
        self.history = self._folder.history()
        self._trackers = self._trackers or Trackers(self._config, self._folder, resumes=checkpoint is not None)

    @property
    def last_record(self) -> dict[str, Any]:
        return self.history[-1] if self.history else {}

    def log_samples(self, kind: str, step: int, groups: Sequence[Group]) -> None:
        self._folder.log_samples(kind, step, groups, self._config.log.rollout_mb)
        self._examples = groups[:3]

    def warn(self, step: int, warnings: Iterable[tuple[str, str]]) -> None:
        for kind, text in warnings:
            self._folder.log_warning(step, kind, message := self._folder.redact(text))
            self._console.warn(f"step {step}: {message}")

    def warn_now(self, kind: str, message: str) -> None:
        """For a warning that belongs to no step. It is filed under the last finished one."""
        self.warn(self.last_record.get("step", 0), [(kind, message)])

    def worker_lost(self, message: str) -> None:
        self.warn_now("worker_lost", message)

    def out_of_memory(self, message: str) -> None:
        self.warn_now("out_of_memory", message)

    def log_metrics(self, record: Metrics) -> None:
        """A step's line. That of the last step is replaced, when a resumed run adds its evaluation."""
        again = self.last_record.get("step") == record["step"]
        self.history[len(self.history) - again :] = [record]
        self._folder.rewrite_metrics(self.history) if again else self._folder.log_metrics(record)
        self._console.step(record)
        if self._trackers:
            self._trackers.offer(self.history)
        self._warn_of_trackers()

    def end(self, steps: int, stop_reason: str) -> None:
        self.summary = summarise_run(self.history, steps, stop_reason)
        self._folder.write_summary(self.summary)

    def show_result(self) -> None:
        folder = self._folder
        product = folder.model if folder.model.exists() else folder.adapter
        self._console.finish(self.summary, self._examples, folder.warnings(), product, folder.report)

    def _warn_of_trackers(self) -> None:
        problems = self._trackers.problems() if self._trackers else ()
        self.warn(self.last_record.get("step", 0), (("tracker", problem) for problem in problems))
