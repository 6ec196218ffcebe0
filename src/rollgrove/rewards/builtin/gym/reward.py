"""The `reasoning_gym` reward function, and its checks of the rows before a run."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from rollgrove.errors import InputError
from rollgrove.rewards.builtin import latex
from rollgrove.rewards.builtin.graders import Exact
from rollgrove.rewards.builtin.gym.audit import is_safe
from rollgrove.rewards.builtin.gym.graders import Grade, GraderNotLoaded, Question, grade, task_classes
from rollgrove.sandbox import SandboxConfig, SandboxError
from rollgrove.types import Row
from rollgrove.utils import extras
from rollgrove.utils.text import did_you_mean, excerpt
from rollgrove.utils.thinking import response_of

_OPENING_TAG = "<answer>"
_CLOSING_TAG = "</answer>"


class _MarkedAnswer(Exact):
    """The extractor for the text in the last answer tags, or in the last box if there are no tags."""

    def extract(self, response: str, finish_reason: str = "stop") -> str | None:
        if _OPENING_TAG not in response:
            return latex.last_boxed(response) or None
        parts = response.split(_OPENING_TAG)[1:]
        closed = [part for part in parts if _CLOSING_TAG in part]
        if closed:
            return closed[-1].partition(_CLOSING_TAG)[0].strip() or None
        # With the closing tag in `rollout.stop`, a response may end without it.
        return (parts[-1].strip() or None) if finish_reason == "stop" else None


def _find_answer(response: str, finish_reason: str, prefill: str, require_tags: bool) -> str | None:
    has_tag = _OPENING_TAG in prefill + response
    if has_tag or (not require_tags and latex.has_box(prefill + response)):
        return _MarkedAnswer().find_answer(response, finish_reason, prefill)
    if require_tags or finish_reason != "stop":  # or the length limit could cut a wrong answer down to the right one
        return None
    return response.strip() or None


def reasoning_gym(
    completion: str,
    row: Row,
    answer: Any = None,
    finish_reason: str = "stop",
    *,
    partial_credit: bool = True,
    require_tags: bool = False,
    response: str | None = None,
    prefill: str = "",
    sandbox: SandboxConfig | None = None,
) -> dict[str, float | str]:
    """Grade the response with the grader of the row's reasoning-gym task, from 0 to 1.

    The answer is the text in the last `<answer>` tags. Unless `require_tags` is set, it may also be the last box, or
    else the whole response. The field `acc` is 1 only for a full score, so partial credit never counts as correct.
    """
    question = _read_question(row, answer)
    guess = _find_answer(
        response_of(completion) if response is None else response, finish_reason, prefill, require_tags
    )
    if guess is None:
        result = Grade(0.0, "the response has no answer")
    elif guess == question.entry["answer"]:  # this saves a sandbox
        result = Grade(1.0)
    else:
        result = grade(question, guess, sandbox)

    accuracy = float(result.score == 1)
    fields: dict[str, float | str] = {
        "score": result.score if partial_credit else accuracy,
        "acc": accuracy,
        "has_answer": float(guess is not None),
    }
    if result.reason:
        fields["reason"] = result.reason
    return fields


def _task_of(row: Row) -> str:
    metadata = row.get("metadata")
    task = metadata.get("source_dataset") if isinstance(metadata, Mapping) else None
    if not isinstance(task, str):
        raise ValueError(
            "it has no metadata.source_dataset, so it is not from reasoning-gym. Use a source such as "
            "reasoning-gym:chain_sum, or give other data its own reward under `tasks`"
        )
    return task


def _read_question(row: Row, gold: Any = None) -> Question:
    """Return a row's question. `gold` is the value of `data.answer_column`, which replaces the row's `answer`."""
    task = _task_of(row)
    entry = {
        "question": row.get("question"),
        "answer": row.get("answer") if gold is None else gold,
        "metadata": copy.deepcopy(row["metadata"]),  # some graders write to it
    }
    return Question(task, dict(row.get("task_options") or {}), entry)


def needs_sandbox(row: Row) -> bool:
    return not is_safe(_task_of(row))


def check_reasoning_gym(sandbox: SandboxConfig | None) -> Callable[[Row], None]:
    """Check that the library is installed, and return the function that checks a row."""
    extras.require("reasoning-gym", "the reward reasoning_gym")
    return partial(_check_row, sandbox, set())


def _check_row(sandbox: SandboxConfig | None, checked_tasks: set[str], row: Row) -> None:
    """Check that the row names a task. For the first row of each task, also grade the gold answer as a run would."""
    task = _task_of(row)
    if task in checked_tasks:
        return
    tasks = task_classes().keys() - {"composite"}
    if task not in tasks:
        hint = did_you_mean(task, tasks).rstrip("?") or " Correct its metadata.source_dataset"
        raise ValueError(f"reasoning-gym has no task {excerpt(task)}.{hint}")
    _check_grader(_read_question(row), sandbox)
    checked_tasks.add(task)


def _check_grader(question: Question, sandbox: SandboxConfig | None) -> None:
    gold = question.entry["answer"]
    try:
        result = grade(question, str(gold).strip(), sandbox)
    except GraderNotLoaded as error:
        raise InputError(
            f"{error}\nInstall reasoning-gym in the site-packages of this Python, or with sandbox.url on that server. "
            "If a limit of the sandbox is the cause, raise it."
        ) from None
    except SandboxError:
        return  # The check of the sandbox itself follows, and names the cures.
    if gold and result.score != 1:
        reason = f": {result.reason}" if result.reason else ""
        raise InputError(
            f"the reward reasoning_gym gives {result.score:g} to the gold answer {excerpt(gold, 60)} of the first "
            f"{question.task} row{reason}. If the rows were saved to a file, their metadata may have lost its types: "
            f"use the source reasoning-gym:{question.task} instead. If a limit of the sandbox is the cause, raise it."
        )
