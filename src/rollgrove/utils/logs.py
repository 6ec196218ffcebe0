"""The logging set-up: the log file in the run folder, and the output of `--verbose`.

Every module logs to `logging.getLogger(__name__)`, a child of the `rollgrove` logger. The file needs INFO records even
if the calling program has asked only for warnings. Lowering the level of the `rollgrove` logger would flood that
program's handlers, because a record that has passed its own logger's level goes to the handlers of all parent loggers.

So, while one of our handlers is in use, a `_Router` receives all records. It gives them to our handlers, and passes on
to the program's handlers only those that the program's own settings would have let through. Afterwards the
`rollgrove` logger is restored. The root logger is never changed.

Loggers belong to the whole process. If two runs overlap on different threads, each file gets the records of both.
"""

import contextlib
import logging
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from rollgrove.utils.redaction import Redactor, without_url_credentials
from rollgrove.utils.text import escape_control_characters

LOG_FILE_NAME = "rollgrove.log"

_FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"
# The most records that are kept in memory until the file is opened. Above this number, the oldest are dropped.
_MAX_BUFFERED_RECORDS = 10_000

_package_logger = logging.getLogger("rollgrove")
_setup_lock = threading.RLock()
_active_handlers: list[logging.Handler] = []
_active_redactors: list[Redactor] = []


@contextlib.contextmanager
def log_phase(logger: logging.Logger, name: str) -> Iterator[None]:
    """Log the start of a block and its end, with the duration. The last line of a log then names the running phase."""
    logger.info("%s started", name)
    start_time = time.perf_counter()
    try:
        yield
    except BaseException as error:
        logger.info("%s ended by %s after %.2f s", name, type(error).__name__, time.perf_counter() - start_time)
        raise
    logger.info("%s finished in %.2f s", name, time.perf_counter() - start_time)


@contextlib.contextmanager
def hide_secrets_in_logs(redactor: Redactor) -> Iterator[None]:
    """Remove the secrets that `redactor` knows from all records, including those for the program's own handlers."""
    _active_redactors.append(redactor)
    try:
        with _using_handler(logging.NullHandler(logging.CRITICAL)):  # this installs the router
            yield
    finally:
        _active_redactors.remove(redactor)


@contextlib.contextmanager
def log_to_stderr() -> Iterator[None]:
    """Show all records on standard error, including those at DEBUG level. This is what `--verbose` does."""
    with hide_secrets_in_logs(Redactor()), _using_handler(_StderrHandler(logging.DEBUG)):
        yield


@contextlib.contextmanager
def log_to_file(redactor: Redactor) -> Iterator["LogFile"]:
    """Collect records for a run's log file. They stay in memory until `LogFile.open` is called."""
    is_verbose = any(isinstance(handler, _StderrHandler) for handler in _active_handlers)
    log_file = LogFile(logging.DEBUG if is_verbose else logging.INFO)
    with hide_secrets_in_logs(redactor), _using_handler(log_file):
        yield log_file


class LogFile(logging.Handler):
    """A handler that can receive records before its folder exists. It ignores write errors, such as a full disk."""

    def __init__(self, level: int) -> None:
        super().__init__(level)
        self._file: BinaryIO | None = None
        self._buffered_lines: deque[str] = deque(maxlen=_MAX_BUFFERED_RECORDS)

    def open(self, folder: Path) -> None:
        """Start appending to the log file in `folder`, with the buffered records first. Do nothing if it is open."""
        assert self.lock is not None
        with self.lock, contextlib.suppress(OSError):
            if self._file is None:
                folder.mkdir(exist_ok=True)
                # The file is unbuffered, so that it is up to date when a run hangs or is killed.
                self._file = (folder / LOG_FILE_NAME).open("ab", buffering=0)
                self._write_buffered_lines()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._buffered_lines.append(self.format(record))
        except Exception:
            self.handleError(record)
        self._write_buffered_lines()

    def close(self) -> None:
        assert self.lock is not None
        with self.lock, contextlib.suppress(OSError):
            file = self._file
            self._file = None
            if file is not None:
                file.close()
        super().close()

    def _write_buffered_lines(self) -> None:
        if self._file is None:
            return
        text = "".join(f"{line}\n" for line in self._buffered_lines)
        self._buffered_lines.clear()
        with contextlib.suppress(OSError):  # If the disk is full, the next write of a real result reports it.
            self._file.write(text.encode())


class _StderrHandler(logging.Handler):
    """A handler that prints to the current standard error, above any live progress display."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            # During a live display, rich replaces `sys.stderr` with a proxy that prints above the display. The proxy
            # always prints to the display's terminal, so it is bypassed if standard error was redirected elsewhere.
            real_stderr = getattr(sys.stderr, "rich_proxied_file", sys.stderr)
            stream = sys.stderr if real_stderr.isatty() else real_stderr
            # One write of a whole line: the proxy would interpret markup in an incomplete line.
            stream.write(self.format(record) + "\n")
            stream.flush()
        except OSError:  # A closed pipe or terminal must not end a run.
            pass
        except Exception:
            self.handleError(record)


class _SafeFormatter(logging.Formatter):
    """A formatter that hides secrets and escapes terminal control characters."""

    def format(self, record: logging.LogRecord) -> str:
        return _safe_text(super().format(record))


def _safe_text(text: str) -> str:
    for redact in tuple(_active_redactors):
        text = redact(text)
    return escape_control_characters(without_url_credentials(text))


class _Router(logging.Handler):
    """The only handler of the `rollgrove` logger while one of our handlers is in use. See the module's docstring."""

    # A copy of the `rollgrove` logger as the calling program configured it. It is not registered with `logging`.
    _user_logger: logging.Logger

    def install(self) -> None:
        self._user_logger = logging.Logger(_package_logger.name, _package_logger.level)
        self._user_logger.parent = _package_logger.parent
        self._user_logger.propagate = _package_logger.propagate
        self._user_logger.handlers = _package_logger.handlers
        _package_logger.handlers = [self]
        _package_logger.propagate = False

    def uninstall(self) -> None:
        _package_logger.setLevel(self._user_logger.level)
        added_meanwhile = [handler for handler in _package_logger.handlers if handler is not self]
        _package_logger.handlers = [*self._user_logger.handlers, *added_meanwhile]
        _package_logger.propagate = self._user_logger.propagate

    def update_level(self) -> None:
        """Set the `rollgrove` logger to the lowest level that the program or one of our handlers needs."""
        levels = [self._user_logger.getEffectiveLevel(), *(handler.level for handler in _active_handlers)]
        _package_logger.setLevel(min(levels))

    def handle(self, record: logging.LogRecord) -> bool:
        for handler in tuple(_active_handlers):
            if record.levelno >= handler.level:
                handler.handle(record)
        if record.levelno >= self._user_level(record.name):
            safe_record = logging.makeLogRecord(vars(record) | {"msg": _safe_text(record.getMessage()), "args": None})
            self._user_logger.callHandlers(safe_record)
        return True

    def _user_level(self, logger_name: str) -> int:
        """Return the effective level that this logger has under the calling program's own settings."""
        logger = logging.getLogger(logger_name)
        while logger is not _package_logger and logger.parent is not None:
            if logger.level != logging.NOTSET:
                return logger.level
            logger = logger.parent
        return self._user_logger.getEffectiveLevel()


_router = _Router()


@contextlib.contextmanager
def _using_handler(handler: logging.Handler) -> Iterator[None]:
    """Send our records to `handler` during the block, and close it afterwards. Blocks may end in any order."""
    handler.setFormatter(_SafeFormatter(_FORMAT))
    with _setup_lock:
        if not _active_handlers:
            _router.install()
        _active_handlers.append(handler)
        _router.update_level()
    try:
        yield
    finally:
        with _setup_lock:
            _active_handlers.remove(handler)
            if _active_handlers:
                _router.update_level()
            else:
                _router.uninstall()
        handler.close()
