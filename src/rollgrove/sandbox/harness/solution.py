"""The process that runs the model's code. That code can change all that is here, so the checker trusts none of it."""

# ruff: noqa: PTH123
# pathlib is slow to import.

import __future__

import contextlib
import io
import os
import resource
import signal
import sys

from rollgrove.sandbox.harness.remote import OPERATIONS, Peer

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from typing import Any

# The names that LeetCode-style code uses without an import. verl provides them too.
_PRELUDE = """
from typing import *
from bisect import *
from collections import *
from functools import *
from heapq import *
from itertools import *
from math import *
import bisect, collections, functools, heapq, itertools, math, operator, re, string, sys
del pow
"""
_STDIN_FILE = "stdin"  # in the sandbox, /dev/stdin is a link to this file
_SCRIPT = "solution.py"


class _ScriptProcess(BaseException):
    """Raised in a forked process, to leave the request loop and run the code as a script."""


class _Module:
    """The model's code as a module."""

    def __init__(self) -> None:
        self._names: dict[str, Any] = {}
        self._prelude: dict[str, Any] = {}

    def load(self, code: str, with_prelude: bool, test_classes: "dict[str, Any]") -> None:
        self._names = _new_module("solution")
        if with_prelude:
            exec(_PRELUDE, self._names)
        self._names.update(test_classes)
        self._prelude = dict(self._names)
        # Annotations are not evaluated. They often have names that only the prompt imports, such as `List`.
        exec(compile(code, _SCRIPT, "exec", __future__.annotations.compiler_flag), self._names)

    def find(self, name: str) -> "Any":
        """Return what the code has defined under this name, or else the method of its class `Solution`."""
        is_own = name in self._names and self._names[name] is not self._prelude.get(name, self)
        if is_own:
            return self._names[name]
        if hasattr(self._names.get("Solution"), name):
            return getattr(self._names["Solution"](), name)
        raise NameError(f"the code does not define {name}")


def _new_module(name: str) -> "dict[str, Any]":
    sys.modules[name] = type(sys)(name)
    return vars(sys.modules[name])


def _import_all(modules: list[str]) -> None:
    """Import a script's modules once, and not again for each test. If one fails, it will also fail in the script."""
    for module in modules:
        with contextlib.suppress(Exception):
            __import__(module)


def _run_script(code: str, stdin: str, max_output: int) -> tuple[int, str, str]:
    """Run the code in a new process. Return its exit code, its output, and the last line of its errors."""
    with open(_STDIN_FILE, "w", encoding="utf-8", errors="replace", newline="") as file:
        file.write(stdin)
    with open("stdout", "w+b") as stdout, open("stderr", "w+b") as stderr:
        pid = os.fork()
        if pid == 0:
            os.dup2(os.open(_STDIN_FILE, os.O_RDONLY), 0)
            os.dup2(stdout.fileno(), 1)
            os.dup2(stderr.fileno(), 2)
            resource.setrlimit(resource.RLIMIT_FSIZE, (max_output, max_output))
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            raise _ScriptProcess(code)
        exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        return exit_code, _read_text(stdout), _read_text(stderr).rstrip().rpartition("\n")[2][:300]


def _read_text(file: io.BufferedRandom) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")


def serve(reader: int, writer: int) -> None:
    """Answer the checker's requests. Standard input and output must already be /dev/null."""
    module = _Module()
    operations: dict[str, Any] = {
        "load": module.load,
        "find": module.find,
        "import": _import_all,
        "run_script": _run_script,
    }
    try:
        Peer(reader, writer, {**OPERATIONS, **operations}).serve()
    except _ScriptProcess as request:
        code = request.args[0]
    # The script ends as any other does: Python waits for its threads, and flushes its output.
    sys.stdin = open(0, encoding="utf-8", closefd=False)  # noqa: SIM115
    sys.stdout = open(1, "w", encoding="utf-8", closefd=False)  # noqa: SIM115
    exec(compile(code, _SCRIPT, "exec"), _new_module("__main__"))
