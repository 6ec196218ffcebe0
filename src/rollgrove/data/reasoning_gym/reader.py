"""Reading the rows of a reasoning-gym source from the generator process. `generator.py` has the protocol."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator
from typing import IO, Any

from rollgrove.data.readers.context import ReadContext
from rollgrove.data.reasoning_gym.source import GymSource, default_split, parse_source
from rollgrove.data.records import RowLocation, SourceRow, checked_row
from rollgrove.errors import InputError
from rollgrove.utils import extras
from rollgrove.utils.text import tail

_SECONDS_PER_DRAW = 120


class _GeneratorProcess:
    """A running generator. It ends when the last reference to this object is gone."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        read_fd, write_fd = os.pipe()
        self._replies = os.fdopen(read_fd, "rb")
        program = "rollgrove.data.reasoning_gym.generator"
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", program, str(write_fd), str(_SECONDS_PER_DRAW)],
            env=os.environ | {"PYTHONHASHSEED": "0", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=self._log,
            pass_fds=[write_fd],
            bufsize=0,
            start_new_session=True,  # Ctrl-C is for the parent to handle
        )
        os.close(write_fd)
        self._stop = weakref.finalize(self, _stop, self._process, self._replies, self._log)

    @property
    def is_running(self) -> bool:
        return self._stop.alive

    def ask(self, request: GymSource | int) -> Any:
        assert self._process.stdin is not None
        with self._lock:
            try:
                self._process.stdin.write(pickle.dumps(request))
                reply = pickle.load(self._replies)
            except BaseException as error:
                is_dead = isinstance(error, EOFError | BrokenPipeError)
                explanation = self._explain_exit() if is_dead else None
                self._stop()  # also after Ctrl-C, since the next request would get this one's reply
                if explanation:
                    raise InputError(explanation) from None
                raise
        if isinstance(reply, InputError):
            raise reply
        return reply

    def _explain_exit(self) -> str:
        status = self._process.wait()
        if status == -signal.SIGALRM:
            return f"The task has made no question in {_SECONDS_PER_DRAW} s. Choose options that are easier to meet."
        self._log.seek(0)
        log = tail(self._log.read().decode(errors="replace").strip(), 1000)
        return f"The process that generates its questions has ended with status {status}.\n{log}".strip()


def _stop(process: subprocess.Popen[bytes], *files: IO[bytes]) -> None:
    with process:  # closes its stdin, and waits for it
        process.kill()
    for file in files:
        file.close()


# The library takes seconds to import, so all sources that are open at one time share a process.
_generators: weakref.WeakSet[_GeneratorProcess] = weakref.WeakSet()


def _shared_generator() -> _GeneratorProcess:
    generator = next((each for each in _generators if each.is_running), None) or _GeneratorProcess()
    _generators.add(generator)
    return generator


@contextlib.contextmanager
def _naming_source(key: str, text: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{key} has {text}. {error}") from None


def read_gym_source(key: str, text: str, context: ReadContext) -> Iterator[SourceRow]:
    """Return a lazy iterator over the rows of the source `text`. A wrong task or option raises at once."""
    extras.require("reasoning-gym", f"{text} in {key}")
    with _naming_source(key, text):
        source = parse_source(key, text)
        generator = _shared_generator()
        number = generator.ask(source)
    if source.split != default_split(key):
        context.notify(f"{key} has the {source.split} split of {source.task}, so eval questions may be trained on.")

    def rows() -> Iterator[SourceRow]:
        with _naming_source(key, text):
            for position, item in enumerate(iter(lambda: generator.ask(number), None), 1):
                if isinstance(item, str):
                    context.notify(f"{text} in {key} {item}")
                else:
                    yield checked_row(RowLocation(text, "row", position), item, position / source.size)

    return rows()
