"""The one place that sends a run's metrics, samples and warnings to the run folder, the console and the trackers."""

import asyncio
import contextlib
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any, Self

from rollgrove.config import Config
from rollgrove.errors import InputError, RunError
from rollgrove.monitor.best_summary import summarise_best
from rollgrove.monitor.console import Console
from rollgrove.monitor.report.groups import read_samples
from rollgrove.monitor.report.page import remove_report, write_report
from rollgrove.monitor.summary import EarlyEnd, summarise_run
from rollgrove.monitor.thumbnails import save_thumbnails
from rollgrove.monitor.trackers.relay import Trackers
from rollgrove.runs.best import read_intact_best
from rollgrove.runs.folder import Checkpoint, RunFolder
from rollgrove.runs.parent import read_parent
from rollgrove.runs.prompt_scores import PromptScores, prompt_scores_path, write_prompt_scores
from rollgrove.runs.samples import DecodeFn
from rollgrove.runs.stage import read_stage
from rollgrove.types import Group, Metrics
from rollgrove.utils.images import ImageFile
from rollgrove.utils.logs import LogFile, log_phase
from rollgrove.utils.redaction import Redactor, without_credentials
from rollgrove.utils.runtime import StopRequested
from rollgrove.utils.saved_images import saved_digests
from rollgrove.utils.text import error_summary

logger = logging.getLogger(__name__)


class RunLogger:
    """The recorder of a run. One instance lasts through all restarts of the training workers.

    It is an async context manager. On exit, it records any error, closes the trackers and writes the HTML report.
    `decode` returns the text of token ids, so that samples can have the prompt as the model saw it. `how_to_resume` is
    the report's advice, if starting the run again with the same output would not resume it.
    """

    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        console: Console,
        log_file: LogFile,
        decode: DecodeFn,
        how_to_resume: str | None = None,
    ) -> None:
        self._config = config
        self._folder = folder
        self._console = console
        self._log_file = log_file
        self._decode = decode
        self._parent = read_parent(folder.read_run_info())
        self._stage = read_stage(folder.read_run_info())
        self._resume_advice = {"how_to_resume": how_to_resume} if how_to_resume else {}
        self.history: list[dict[str, Any]] = []
        """The metrics records of all finished steps, including those from before a resume."""
        self.summary: dict[str, Any] = {}
        self.stored_plan: Mapping[str, Any] = {}
        """The description of the run that `begin` has written to run.json."""
        self._example_groups: Sequence[Group] = ()
        self._trackers: Trackers | None = None
        self._running_step = 0
        self._early_end: EarlyEnd | None = None

    @contextlib.contextmanager
    def recording_failures(self, plan: Mapping[str, Any]) -> Iterator[None]:
        """Record what `__aexit__` can't: a failure or a signal before `begin`, and an immediate exit after it.

        `plan` is written to run.json if the folder has no steps yet.
        """
        try:
            yield
        except BaseException as error:
            if self._trackers is None:
                with contextlib.suppress(InputError, RunError):  # A full disk must not hide the original error.
                    self._end_before_begin(error, plan)
            elif not self.summary:
                self.end_early(error)
            raise

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _error_type: object, error: BaseException | None, _traceback: object) -> None:
        if self._trackers is None:  # The run ended before `begin`.
            return
        if isinstance(error, Exception):
            self.end_early(error)
        self._trackers.update_history(self.history)
        self._trackers.end(failed=error is not None and not isinstance(error, StopRequested))
        if isinstance(error, asyncio.CancelledError):  # The user has asked for an immediate exit.
            return

        self._console.phase("closing the logs")
        with log_phase(logger, "closing the trackers"):
            await asyncio.to_thread(self._trackers.wait)
        await asyncio.to_thread(self._write_report)

    def begin(self, plan: Mapping[str, Any], checkpoint: Checkpoint | None) -> None:
        """Write the config and `plan`, and discard the metrics, samples and warnings from after `checkpoint`.

        `plan` is the description of the run that run.json stores, with counts such as the number of steps.
        """
        self._folder.begin(self._config, {**plan, **self._resume_advice}, checkpoint)
        self.stored_plan = plan
        # A new folder gets its log only now. With a log but no run.json, the next run would refuse to use the folder.
        self._log_file.open(self._folder.logs)
        remove_report(self._folder.report)  # An old report would say that the run has ended.
        self.history = self._folder.history()
        self.summary = {}
        self._running_step = checkpoint.step if checkpoint else 0
        self._early_end = None
        if self._trackers is None:
            self._trackers = Trackers(self._config, self._folder, resumes=checkpoint is not None)

    def begin_step(self, step: int) -> None:
        self._running_step = step

    @property
    def last_record(self) -> dict[str, Any]:
        """The latest metrics record, or an empty dict if there is none."""
        return self.history[-1] if self.history else {}

    @property
    def own_history(self) -> list[dict[str, Any]]:
        """The records without those that a branch has from its parent, whose rewards and settings may be others."""
        if self._parent is None:
            return self.history
        return [record for record in self.history if record["step"] > self._parent.step]

    def log_samples(self, kind: str, step: int, groups: Sequence[Group]) -> None:
        """Save a step's samples. `kind` is the name of their folder: `rollouts` or `eval`."""
        self._folder.log_samples(kind, step, groups, self._config.log.rollout_mb, self._decode)
        self._save_thumbnails(kind, step, groups)
        self._example_groups = groups[:3]

    def _save_thumbnails(self, kind: str, step: int, groups: Sequence[Group]) -> None:
        """Save the thumbnails of those groups that `log.rollout_mb` has let into the step's file."""
        images: dict[str, ImageFile] = {}
        for group in groups:
            for trajectory in group.trajectories:
                for branch in trajectory.branches:
                    images |= {image.file.digest: image.file for image in branch.images(group.prompt)}
        if not images:
            return
        lines = read_samples(self._folder.samples_path(kind, step))
        saved = {digest for line in lines if line for digest in saved_digests(line)}
        save_thumbnails(self._folder.path, (image for digest, image in images.items() if digest in saved))

    def log_prompt_scores(self, step: int, scores: PromptScores) -> None:
        write_prompt_scores(prompt_scores_path(self._folder.path, step), scores)

    def warn(self, step: int, warnings: Iterable[tuple[str, str]]) -> None:
        """Print warnings, and append them to warnings.jsonl. Each is a pair of its kind and its message."""
        for kind, text in warnings:
            message = without_credentials(self._folder.redact(text))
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
        rule = self._config.checkpoint.best_metric
        best = read_intact_best(self._folder.path)
        if rule and (best is None or best.rule != rule):
            message = f"checkpoint.keep_best has selected no step, because no saved step has a value of {rule.name}."
            self.warn(steps, [("no_best", message)])
        self._write_summary(steps, stop_reason, EarlyEnd())

    def end_early(self, error: BaseException) -> None:
        """Write summary.json for a run that an error or a signal ends.

        A later call updates the error and the checkpoint. It keeps the step and the phase of the first call.
        """
        earlier = self._early_end
        position = earlier or EarlyEnd(self._running_step, self._console.current_phase)
        self._early_end = position.caused_by(error, Redactor(self._config.flat()))
        stop_reason = "interrupted" if self._early_end.signal else "failed"
        if earlier is None:
            cause = self._early_end.signal or type(error).__name__
            logger.info("%s ends the run at step %d, with stop reason %s", cause, self._running_step, stop_reason)
        with contextlib.suppress(RunError):  # A full disk must not hide the original error.
            self._write_summary(self._latest_checkpoint_step() or 0, stop_reason, self._early_end)

    def print_summary(self) -> None:
        folder = self._folder
        export_path = folder.model if folder.model.exists() else folder.adapter
        self._console.print_summary(self.summary, self._example_groups, folder.warnings(), export_path, folder.report)

    def _end_before_begin(self, error: BaseException, plan: Mapping[str, Any]) -> None:
        """Write the summary and the report of a run that ended while it was loading. Its earlier steps are kept."""
        folder = self._folder
        # Refused input creates no folder. Neither it nor a signal turns a finished run into an unfinished one.
        if isinstance(error, InputError) and not folder.has_run:
            return
        if isinstance(error, InputError | StopRequested | KeyboardInterrupt) and folder.is_finished():
            return

        self.history = folder.history(skip_damaged=True)
        self._running_step = plan["resumes_after_step"] or 0
        if not self.history and not self._running_step:
            folder.begin(self._config, plan, checkpoint=None)
            self._log_file.open(folder.logs)
        self.end_early(error)
        self._write_report()

    def _latest_checkpoint_step(self) -> int | None:
        if self._trackers is None:  # Until `begin` sets them aside, the newest checkpoints may be damaged ones.
            return self._running_step or None
        return max((step for step, _ in self._folder.list_steps("checkpoints")), default=None)

    def _write_summary(self, steps: int, stop_reason: str, early_end: EarlyEnd) -> None:
        tasks = [task.name for task in self._config.tasks]
        self.summary = summarise_run(self.history, steps, stop_reason, self._parent, tasks)
        self.summary |= {"checkpoint_step": self._latest_checkpoint_step(), **asdict(early_end)}
        self.summary["stage"] = self._stage.as_json() if self._stage else None
        parent_step = self._parent.step if self._parent else 0
        self.summary["best"] = summarise_best(read_intact_best(self._folder.path), self.history, parent_step)
        self._folder.write_summary(self.summary)

    def _write_report(self) -> None:
        try:
            self._report_tracker_problems()
            with log_phase(logger, "writing the report"):
                # The run has saved or verified its checkpoint itself, and after a signal it has no time to read it.
                write_report([self._folder.path], self._folder.report, verify_checkpoints=False)
        except Exception as error:  # This must neither fail a finished run nor hide the error of a failed one.
            self._console.warn(f"report.html was not written ({error_summary(error)}).")

    def _report_tracker_problems(self) -> None:
        if self._trackers:
            for problem in self._trackers.problems():
                self.warn_now("tracker", problem)
