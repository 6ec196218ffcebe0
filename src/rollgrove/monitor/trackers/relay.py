"""Relaying a run's metrics records to its trackers.

Each tracker has its own thread, so a tracker that fails or hangs can't stop or slow the run.
"""

import contextlib
import logging
import queue
import secrets
import threading
import time
from collections.abc import Iterator, Sequence

from rollgrove.config import Config
from rollgrove.monitor.plotted_metrics import plotted_metrics
from rollgrove.monitor.trackers.backends import BACKENDS, Backend, TrackedRun
from rollgrove.runs import files
from rollgrove.runs.folder import RunFolder
from rollgrove.types import JsonRecord
from rollgrove.utils.redaction import without_secrets
from rollgrove.utils.text import error_summary

logger = logging.getLogger(__name__)

FORMAT = 1
RETRY_SECONDS = 60.0
TIMEOUT_SECONDS = 60.0
"""The time after which a call to a tracker counts as stuck. The user gets a warning, and the run stops waiting."""

_RUN_ID_FILE = "trackers.json"
_POLL_SECONDS = 0.1


class Trackers:
    """The trackers of a run. Of its methods, only `wait` can block the caller."""

    def __init__(self, config: Config, folder: RunFolder, resumes: bool) -> None:
        self._problems: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._workers: list[_TrackerWorker] = []
        if not resumes:  # a run that starts from the beginning is a new run in the trackers too
            files.remove(folder.path / _RUN_ID_FILE)
        if config.log.trackers:
            settings = without_secrets(config.flat())
            run = TrackedRun(
                id=_read_or_create_run_id(folder),
                name=config.log.name or folder.path.name,
                project=config.log.project,
                settings=settings,
                folder=folder.path,
            )
            self._workers = [_TrackerWorker(name, run, self._problems) for name in dict.fromkeys(config.log.trackers)]

    def update_history(self, history: Sequence[JsonRecord]) -> None:
        """Pass on all metrics records of the run so far. Each tracker logs the steps that it does not have yet."""
        for worker in self._workers:
            worker.update_history(tuple(history))

    def end(self, failed: bool) -> None:
        """Tell each tracker to log the remaining steps, and then to close its run."""
        for worker in self._workers:
            worker.end(failed)

    def wait(self) -> None:
        """Block until each tracker has closed or is stuck."""
        for worker in self._workers:
            worker.wait()

    def problems(self) -> Iterator[str]:
        """Yield the warnings that have come up since the last call."""
        while not self._problems.empty():
            yield self._problems.get()


class _TrackerWorker:
    """The thread of one tracker. After a failure, it opens the tracker again and logs the steps that were missed."""

    def __init__(self, name: str, run: TrackedRun, problems: queue.SimpleQueue[str]) -> None:
        self._name = name
        self._run = run
        self._problems = problems
        self._history: Sequence[JsonRecord] = ()
        self._run_failed = False
        self._busy_since: float | None = None
        """The start time of the current call to the tracker's library, or None while the thread is idle."""
        self._has_warned = False
        """True from a warning until the tracker logs a step again, so that one outage gives one warning."""
        self._wake_up = threading.Event()
        self._run_ended = threading.Event()
        self._thread = threading.Thread(target=self._run_with_retries, name=f"rollgrove-{name}", daemon=True)
        self._thread.start()

    def update_history(self, history: Sequence[JsonRecord]) -> None:
        self._history = history
        self._wake_up.set()
        if self._is_stuck():
            self._warn_stuck()

    def end(self, failed: bool) -> None:
        self._run_failed = failed
        self._run_ended.set()
        self._wake_up.set()

    def wait(self) -> None:
        logger.info("waiting for the tracker %s to close", self._name)
        started = time.monotonic()
        while self._thread.is_alive() and not self._is_stuck():
            self._thread.join(_POLL_SECONDS)
        if self._thread.is_alive():
            logger.info("stopped waiting for the tracker %s after %.1f s", self._name, time.monotonic() - started)
            self._warn_stuck()
        else:
            logger.info("waited %.1f s for the tracker %s", time.monotonic() - started, self._name)

    def _run_with_retries(self) -> None:
        """Try the tracker until it closes normally. One last attempt starts after the run has ended."""
        attempt = 1
        while True:
            is_last_attempt = self._run_ended.is_set()
            if self._try_tracker(attempt):
                return
            self._busy_since = None
            if is_last_attempt:
                return
            logger.info("retrying the tracker %s in %g s, or when the run ends", self._name, RETRY_SECONDS)
            self._run_ended.wait(RETRY_SECONDS)
            attempt += 1

    def _try_tracker(self, attempt: int) -> bool:
        """Open the tracker, log until the run ends, and close it. Return whether all of that succeeded."""
        backend = None
        try:
            logger.info("opening the tracker %s (attempt %d)", self._name, attempt)
            started = time.monotonic()
            self._busy_since = started
            backend = BACKENDS[self._name](self._run)
            logger.info("opened the tracker %s in %.1f s", self._name, time.monotonic() - started)
            self._log_until_run_ends(backend)
            backend.close(self._run_failed)
        except BaseException as error:  # a tracker library may raise anything, even SystemExit
            # Log only the type: the message can hold a URL with credentials. The warning is redacted later.
            logger.info("the tracker %s failed with %s (attempt %d)", self._name, type(error).__name__, attempt)
            self._warn_once(f"has failed ({error_summary(error)})")
            if backend:
                with contextlib.suppress(BaseException):
                    backend.close(True)
            return False
        return True

    def _log_until_run_ends(self, backend: Backend) -> None:
        next_step = backend.next_step
        while True:
            # Read the flag before the history, so that the last pass is sure to see the final records.
            self._wake_up.clear()
            has_ended = self._run_ended.is_set()
            first_step = next_step
            for record in self._history:
                if record["step"] >= next_step:
                    self._busy_since = time.monotonic()
                    backend.log(record["step"], plotted_metrics(record))
                    logger.debug("sent step %s to the tracker %s", record["step"], self._name)
                    next_step = record["step"] + 1
            if next_step != first_step:
                self._has_warned = False

            if has_ended:
                self._busy_since = time.monotonic()  # closing the tracker comes next, and may hang too
                return
            self._busy_since = None
            self._wake_up.wait()

    def _is_stuck(self) -> bool:
        busy_since = self._busy_since  # read it once, since the tracker's thread may reset it
        return busy_since is not None and time.monotonic() - busy_since > TIMEOUT_SECONDS

    def _warn_stuck(self) -> None:
        self._warn_once(f"has not responded for {TIMEOUT_SECONDS:g} s")

    def _warn_once(self, problem: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._problems.put(
                f"the tracker {self._name} {problem}. Training is not affected, and metrics.jsonl has every step. The "
                "tracker gets the missing steps once it works again, or when you run the same command again."
            )


def _read_or_create_run_id(folder: RunFolder) -> str:
    """Return the run's id in the trackers. It is saved in the run folder, so that a resumed run keeps it."""
    path = folder.path / _RUN_ID_FILE
    if not path.exists():
        files.write_text(path, files.to_json({"format": FORMAT, "id": secrets.token_hex(8)}))
    return str(files.read_json(path, FORMAT)["id"])
