"""Handing a run's lines to trackers, each on a thread of its own, so that none can stop or slow the run."""

import contextlib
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

FORMAT = 1
RETRY_SECONDS = 60.0
PATIENCE_SECONDS = 60.0
"""For a tracker that makes no progress, before it is reported, and before the end of a run leaves it behind."""


class Trackers:
    def __init__(self, config: Config, folder: RunFolder, resumes: bool) -> None:
        self._problems: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._relays: list[_Relay] = []
        if not resumes:
            files.remove(folder.path / "trackers.json")
        if (log := config.log).trackers:
            settings = without_secrets(config.flat())
            run = TrackedRun(_run_id(folder), log.name or folder.path.name, log.project, settings, folder.path)
            self._relays = [_Relay(name, run, self._problems) for name in dict.fromkeys(log.trackers)]

    def offer(self, history: Sequence[JsonRecord]) -> None:
        """All of the run's lines so far. Each tracker takes those that it lacks."""
        for relay in self._relays:
            relay.offer(tuple(history))

    def end(self, failed: bool) -> None:
        for relay in self._relays:
            relay.end(failed)

    def wait(self) -> None:
        """Until each has closed, or is stuck."""
        for relay in self._relays:
            relay.wait()

    def problems(self) -> Iterator[str]:
        while not self._problems.empty():
            yield self._problems.get()


class _Relay:
    def __init__(self, name: str, run: TrackedRun, problems: queue.SimpleQueue[str]) -> None:
        self._name, self._run, self._problems = name, run, problems
        self._history: Sequence[JsonRecord] = ()
        self._failed: bool | None = None
        """Set once the run has ended."""
        self._busy_since: float | None = None
        self._reported = False
        self._news, self._ended = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._serve, name=f"rollgrove-{name}", daemon=True)
        self._thread.start()

    def offer(self, history: Sequence[JsonRecord]) -> None:
        self._history = history
        self._news.set()
        if self._is_stuck():
            self._report(f"has not answered for {PATIENCE_SECONDS:g} s")

    def end(self, failed: bool) -> None:
        self._failed = failed
        self._ended.set()
        self._news.set()

    def wait(self) -> None:
        while self._thread.is_alive() and not self._is_stuck():
            self._thread.join(0.1)
        if self._thread.is_alive():
            self._report(f"has not answered for {PATIENCE_SECONDS:g} s")

    def _serve(self) -> None:
        while True:
            backend, last_try = None, self._ended.is_set()
            try:
                self._busy_since = time.monotonic()
                self._follow(backend := BACKENDS[self._name](self._run))
                backend.close(bool(self._failed))
                return
            except BaseException as error:  # whatever a library does, sys.exit included
                self._report(f"has failed ({error_summary(error)})")
                with contextlib.suppress(BaseException):
                    backend.close(True) if backend else None
            self._busy_since = None
            if last_try:
                return
            self._ended.wait(RETRY_SECONDS)

    def _follow(self, backend: Backend) -> None:
        step = backend.next_step
        while True:
            self._news.clear()
            first, ended = step, self._ended.is_set()
            for line in (line for line in self._history if line["step"] >= step):
                self._busy_since = time.monotonic()
                backend.log(line["step"], plotted_metrics(line))
                step = line["step"] + 1
            self._reported &= step == first
            self._busy_since = time.monotonic() if ended else None
            if ended:
                return
            self._news.wait()

    def _is_stuck(self) -> bool:
        return (since := self._busy_since) is not None and time.monotonic() - since > PATIENCE_SECONDS

    def _report(self, what: str) -> None:
        if not self._reported:
            self._reported = True
            self._problems.put(
                f"the tracker {self._name} {what}. Training is not affected, and metrics.jsonl has every step. The "
                "tracker gets those that it lacks once it works again, or when the same command is run again."
            )


def _run_id(folder: RunFolder) -> str:
    if not (path := folder.path / "trackers.json").exists():
        files.write_text(path, files.to_json({"format": FORMAT, "id": secrets.token_hex(8)}))
    return str(files.read_json(path, FORMAT)["id"])
