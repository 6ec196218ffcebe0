"""Calling a task's grader: in this process if it is known to run no code, and otherwise in the sandbox."""

import base64
import functools
import inspect
import math
import pickle
import re
import secrets
from dataclasses import dataclass
from typing import Any, NamedTuple

from rollgrove.rewards.builtin.gym import sandbox_program
from rollgrove.rewards.builtin.gym.audit import FULL_SCORE_CHECKS, is_safe
from rollgrove.sandbox import SandboxConfig, SandboxError, run_python
from rollgrove.utils.text import error_summary, tail

_FULL_SCORE = 1 - 1e-9  # a sum of shares can miss 1 by rounding


class GraderNotLoaded(SandboxError):
    """The sandbox has started, but the library's grader can't be loaded in it."""


@dataclass(frozen=True)
class Question:
    """What a grader needs to know of a row."""

    task: str
    options: dict[str, Any]
    entry: dict[str, Any]
    """The row as the library knows it, with the keys `question`, `answer` and `metadata`."""


class Grade(NamedTuple):
    """A score from 0 to 1."""

    score: float
    reason: str | None = None
    """Why the score is 0, if that is not simply the grader's result."""


def task_classes() -> dict[str, tuple[type, type]]:
    """Return each task's dataset class and config class. The library is slow to import, so that waits until now."""
    from reasoning_gym.factory import DATASETS

    return dict(DATASETS)


def grade(question: Question, answer: str, sandbox: SandboxConfig | None) -> Grade:
    """Grade an extracted answer. Whatever the answer makes the grader do is a 0. Only a broken setup raises."""
    result = _grade_here(question, answer) if is_safe(question.task) else _grade_in_sandbox(question, answer, sandbox)
    if not math.isfinite(result.score):
        return Grade(0.0, f"the grader returned {result.score}")
    if result.score < _FULL_SCORE:
        return result._replace(score=max(0.0, result.score))
    if not _earns_full_score(question, answer):
        return Grade(0.0, "the grader accepts this answer, but it is wrong")
    return Grade(1.0)


def _earns_full_score(question: Question, answer: str) -> bool:
    check = FULL_SCORE_CHECKS.get(question.task)
    try:
        return check is None or check(answer, question.entry)
    except ValueError:  # such as a number with more digits than `int` reads
        return False


@functools.lru_cache(maxsize=256)
def _dataset(task: str, pickled_options: bytes) -> Any:
    """Return the object that has the task's grader. Some load a word list, and some graders read the options."""
    from reasoning_gym import create_dataset

    return create_dataset(task, **pickle.loads(pickled_options) | {"size": 1, "seed": 0})


def _grade_here(question: Question, answer: str) -> Grade:
    dataset = _dataset(question.task, pickle.dumps(question.options))
    try:
        return Grade(float(dataset.score_answer(answer, question.entry)))
    except Exception as error:  # Several graders raise for text that they can't parse, such as words for a number.
        return Grade(0.0, f"the grader can't read the answer ({error_summary(error)})")


def _grade_in_sandbox(question: Question, answer: str, sandbox: SandboxConfig | None) -> Grade:
    """Run the grader in a sandbox for this answer alone, so that no answer can change the score of another."""
    token = secrets.token_hex(16)
    dataset_class, _ = task_classes()[question.task]
    request = (token, dataset_class.__module__, question.task, question.options, answer, question.entry)
    stdin = base64.b64encode(pickle.dumps(request)).decode()
    result = run_python(inspect.getsource(sandbox_program), stdin=stdin, config=sandbox)

    is_loaded = f"{token} ready" in result.stdout
    if result.limit and (is_loaded or (sandbox and sandbox.url)):  # a server may drop the output at a limit
        return Grade(0.0, f"grading has reached the sandbox's limit on {result.limit}")
    if result.limit:
        raise GraderNotLoaded(f"loading the grader of {question.task} exceeds the sandbox's limit on {result.limit}")
    if not is_loaded:
        raise GraderNotLoaded(
            f"the grader of {question.task} can't be loaded in the sandbox: {tail(result.stderr.strip(), 300)}"
        )
    score = re.search(rf"^{token} (-?\d+\.\d+(?:e[-+]\d+)?)$", result.stdout, re.MULTILINE)
    if score is None:
        return Grade(0.0, "the answer has ended the grader before it gave a score")
    return Grade(float(score[1]))
