"""Functions that were written for TRL or verl can often be called by our rules, and then score wrongly."""

import inspect
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from rollgrove.errors import InputError

_THEIR_NAMES = {
    **dict.fromkeys(("ground_truth", "solution", "final_answer", "answers"), "answer"),
    "prompts": "prompt",
    "completion_ids": "tokens",
    "solution_str": "completion",
    **dict.fromkeys(("extra_info", "data_source"), "row"),
}


def foreign_habits(label: str, function: Callable[..., Any], unfilled: Collection[str]) -> list[str]:
    """Notices for the plan. What is all but certain is refused."""
    notices = [
        f"{label} has a parameter {name}, which keeps its default. Here that value comes as {_THEIR_NAMES[name]}."
        for name in sorted(_THEIR_NAMES.keys() & unfilled)
    ]
    parameters = inspect.signature(function).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    words = _words_in(function)
    if "completions" in parameters and ("answer" in parameters or (takes_any and "answer" in words)):
        problem = (
            f"{label} may expect answer as a list, as TRL passes it, but a group has one answer, and gets it once. "
            "For a list, give its entry arguments: {completions: completions, answer: [answer]}."
        )
        if takes_any and "zip" in words:  # it would pair the replies with the answer's letters
            raise InputError(f"{problem} If it expects one, remove its ** parameter.")
        notices += [problem] * (takes_any or "zip" in words)
    return notices


def _words_in(function: Callable[..., Any]) -> set[str]:
    """The global names and the strings in its code."""
    while isinstance(function, partial):
        function = function.func
    function = inspect.unwrap(function)
    pending, words = [getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)], set()
    for code in filter(inspect.iscode, pending):
        pending += code.co_consts
        words |= {word for word in (*code.co_names, *code.co_consts) if isinstance(word, str)}
    return words
