"""The process that runs the tests. It reads them as JSON from standard input.

It prints `ready` before any of the model's code runs. Then it prints a line for each test: `pass`, or `fail`, which the
first time has a reason after it. A test without a line has failed.
"""

import __future__

import builtins
import contextlib
import ctypes
import math
import os
import signal
import sys
from collections.abc import Callable, Iterator
from functools import partial
from json import dumps, loads

from rollgrove.sandbox.harness.remote import OPERATIONS, Peer
from rollgrove.sandbox.harness.solution import serve

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from typing import Any

_PR_SET_DUMPABLE = 4
_TOLERANCE = 1e-6
_MAX_REASON_CHARACTERS = 300

Test = Callable[[], None]
"""A function that raises an error if the test fails."""


class WrongAnswer(Exception):
    pass


def _on_test_object(operation: "Callable[..., Any]", target: object, name: str, *value: object) -> "Any":
    """Get or set an attribute for the code. Other attributes, such as a function's globals, would lead to the tests."""
    if type(target).__module__ != "__main__" or name.startswith("_"):
        raise AttributeError(f"the code can't use {name} of the test's {type(target).__name__}")
    return operation(target, name, *value)


_CHECKER_OPERATIONS: "dict[str, Callable[..., Any]]" = {
    **OPERATIONS,
    "getattr": partial(_on_test_object, getattr),
    "setattr": partial(_on_test_object, setattr),
}


def _execute(source: str, names: "dict[str, Any]") -> None:
    exec(compile(source, "tests", "exec", __future__.annotations.compiler_flag), names)


def _statement_tests(solution: Peer, code: str, suite: "dict[str, Any]", names: "dict[str, Any]") -> Iterator[Test]:
    """Yield the tests of a suite of Python statements. Those that only set something up are run here."""
    solution.sees_changes = suite["sees_changes"]
    test_classes = {name: names[name] for name in suite["shared_classes"]}
    solution.request("load", code, "Solution" in suite["solution_names"], test_classes)
    for name in suite["solution_names"]:
        try:
            names[name] = solution.request("find", name)
        except NameError:  # the tests that use the name will fail, unless Python has one like it
            if hasattr(builtins, name):
                raise
    for source, is_test in suite["steps"]:
        if is_test:
            yield partial(_run_statements, source, names)
        else:
            _execute(source, names)


def _run_statements(source: str, names: "dict[str, Any]") -> None:
    try:
        _execute(source, names)
    except AssertionError as error:
        raise WrongAnswer(f"{source.strip()} {error}".strip()) from None


def _call_tests(solution: Peer, code: str, suite: "dict[str, Any]") -> Iterator[Test]:
    solution.sees_changes = False
    solution.request("load", code, True, {})
    for arguments, accepted in suite["cases"]:
        yield partial(_check_call, solution, suite["function"], arguments, accepted)


def _check_call(solution: Peer, name: str, arguments: "list[Any]", accepted: "list[Any]") -> None:
    result = solution.request("find", name)(*arguments)
    if not any(_same_value(result, expected) for expected in accepted):
        raise WrongAnswer(f"expected {accepted[0]!r:.100}, but got {result!r:.100}")


def _same_value(result: "Any", expected: "Any") -> bool:
    """Compare a result with a value that was stored as JSON, which has no tuples, and only text as keys."""
    if type(result).__name__ == "ndarray":
        result = result.tolist()
    if isinstance(expected, list):
        is_sequence = isinstance(result, (list, tuple))
        return is_sequence and len(result) == len(expected) and all(map(_same_value, result, expected))
    if isinstance(expected, dict) and isinstance(result, dict):
        by_text = {str(key): value for key, value in result.items()}
        return by_text.keys() == expected.keys() and all(_same_value(by_text[key], expected[key]) for key in expected)
    if isinstance(expected, float) and isinstance(result, (int, float)):
        return math.isclose(result, expected, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
    return bool(result == expected)


def _script_tests(solution: Peer, code: str, suite: "dict[str, Any]") -> Iterator[Test]:
    solution.request("import", suite["code_imports"])
    for stdin, expected in suite["cases"]:
        yield partial(_check_script, solution, code, stdin, expected, suite["max_output"])


def _check_script(solution: Peer, code: str, stdin: str, expected: str, max_output: int) -> None:
    exit_code, output, error = solution.request("run_script", code, stdin, max_output)
    if exit_code == -signal.SIGXFSZ:
        raise WrongAnswer("the output is longer than sandbox.max_output_kb")
    if exit_code != 0:
        raise WrongAnswer(f"exit code {exit_code}: {error}")
    words = _words(output)
    expected_words = _words(expected)
    if len(words) != len(expected_words) or not all(map(_same_word, words, expected_words)):
        raise WrongAnswer(f"expected {expected!r:.100}, but got {output!r:.100}")


def _words(text: str) -> list[str]:
    """Return the words of a text, with a newline after each line that has any."""
    return [word for line in text.splitlines() if line.strip() for word in (*line.split(), "\n")]


def _same_word(word: str, expected: str) -> bool:
    if word != expected and "." in expected:
        with contextlib.suppress(ValueError):
            return _same_value(float(word), float(expected))
    return word == expected


def _prepare_tests(solution: Peer, code: str, suite: "dict[str, Any]") -> Iterator[Test]:
    """Do what needs none of the model's code, such as the tests' imports. An error here must not become a score."""
    if suite["kind"] != "statements":
        return (_call_tests if suite["kind"] == "calls" else _script_tests)(solution, code, suite)
    names: dict[str, Any] = {"__name__": "__main__"}
    _execute(suite["preamble"], names)
    return _statement_tests(solution, code, suite, names)


def _failures(solution: Peer, tests: Iterator[Test]) -> Iterator[BaseException | None]:
    """Run the tests, and yield the error of each, or None if it has passed."""
    try:
        for test in tests:
            try:
                test()
                failure = None
            except Exception as error:
                failure = error
            if solution.is_lost:
                raise WrongAnswer("the code ended its process")
            yield failure
    except BaseException as error:
        yield error


def _check(solution: Peer, tests: Iterator[Test], verdict: int) -> None:
    os.write(verdict, b"ready\n")
    has_failed = False
    for error in _failures(solution, tests):
        line = "pass" if error is None else "fail"
        if error is not None and not has_failed:
            reason = f"{type(error).__name__}: {error}"[:_MAX_REASON_CHARACTERS].encode(errors="replace").decode()
            line += f" {dumps(reason)}"
            has_failed = True
        os.write(verdict, f"{line}\n".encode())


def _point_at_null(*descriptors: int) -> None:
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in descriptors:
        os.dup2(null, descriptor)
    os.close(null)


def main() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0)  # the solution can't open this process's memory or files
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]  # the solution can write modules into the script's folder
    if hasattr(sys, "set_int_max_str_digits"):
        sys.set_int_max_str_digits(0)

    request_reader, request_writer = os.pipe()
    reply_reader, reply_writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        os.close(request_writer)
        os.close(reply_reader)
        _point_at_null(0, 1, 2)
        serve(request_reader, reply_writer)
        return

    os.close(request_reader)
    os.close(reply_writer)
    request = loads(sys.stdin.buffer.read())
    verdict = os.dup(1)
    _point_at_null(1)  # a test may print what the solution has returned
    solution = Peer(reply_reader, request_writer, _CHECKER_OPERATIONS)
    tests = _prepare_tests(solution, request["code"], request["suite"])
    _point_at_null(2)
    _check(solution, tests, verdict)
    os.kill(pid, signal.SIGKILL)
    os._exit(0)
