"""Detect reward functions that were written for TRL or verl.

Such a function often has a signature that rollgrove can call, but then silently computes wrong rewards.
"""

import dis
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rollgrove.errors import InputError
from rollgrove.rewards.functions import LoadedFunction, without_partials

# Parameter names that are common in TRL and verl, and rollgrove's name for the same value.
_FOREIGN_NAMES = {
    "ground_truth": "answer",
    "solution": "answer",
    "final_answer": "answer",
    "answers": "answer",
    "prompts": "prompt",
    "completion_ids": "tokens",
    "solution_str": "completion",
    "extra_info": "row",
    "data_source": "row",
}


def signature_notices(reward: LoadedFunction) -> list[str]:
    """Return messages about likely mistakes in a reward's signature. Raise `InputError` if one is almost certain."""
    parameters = inspect.signature(reward.function).parameters
    unfilled = parameters.keys() - reward.parameters.sources.keys() - reward.parameters.kwargs.keys()
    notices = [
        f"the reward {reward.name} has a parameter {name}, which keeps its default. rollgrove passes that value as "
        f"{_FOREIGN_NAMES[name]}."
        for name in sorted(_FOREIGN_NAMES.keys() & unfilled)
    ]

    has_var_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    instructions = list(_bytecode(reward.function))
    uses_answer = "answer" in parameters or (has_var_keyword and "answer" in _names_in(instructions))
    if "completions" in parameters and uses_answer:
        message = (
            f"the reward {reward.name} seems to expect answer as a list, as TRL passes it, but rollgrove passes the "
            "group's answer as a single value. To get a list, add this to the reward's entry: "
            "arguments: {completions: completions, answer: [answer]}."
        )
        zips_with_answer = [names for names in _zip_arguments(instructions) if "answer" in names]
        # zip(completions, answer) would pair the completions with the characters of the answer.
        if any(has_var_keyword or "completions" in names for names in zips_with_answer):
            raise InputError(message)
        if has_var_keyword or zips_with_answer:
            notices.append(message)
    return notices


def _bytecode(function: Callable[..., Any]) -> Iterator[dis.Instruction]:
    """Yield the instructions of a function, and of the functions and comprehensions inside it.

    Unlike the source code, they are also available for a function that was typed into a console.
    """
    function = inspect.unwrap(without_partials(function))
    pending = [getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)]
    while pending:
        code = pending.pop(0)
        if inspect.iscode(code):
            pending += code.co_consts
            yield from dis.get_instructions(code)


def _zip_arguments(instructions: list[dis.Instruction]) -> Iterator[set[str]]:
    """Yield the names in the arguments of each `zip`: all that appear between `zip` and the next call."""
    for index, instruction in enumerate(instructions):
        if instruction.argval == "zip":
            yield _names_in(itertools.takewhile(lambda later: "CALL" not in later.opname, instructions[index:]))


def _names_in(instructions: Iterable[dis.Instruction]) -> set[str]:
    """Return the variable names and string constants that the instructions refer to."""
    values: list[object] = []
    for instruction in instructions:
        if isinstance(instruction.argval, tuple):
            values += instruction.argval
        else:
            values.append(instruction.argval)
    return {value for value in values if isinstance(value, str)}
