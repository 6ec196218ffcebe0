"""Functions that were written for TRL or verl can often be called by our rules, and then score wrongly."""

import dis
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rollgrove.errors import InputError
from rollgrove.rewards.functions import LoadedFunction, without_partials

_THEIR_NAMES = {
    **dict.fromkeys(("ground_truth", "solution", "final_answer", "answers"), "answer"),
    "prompts": "prompt",
    "completion_ids": "tokens",
    "solution_str": "completion",
    **dict.fromkeys(("extra_info", "data_source"), "row"),
}


def signature_notices(reward: LoadedFunction) -> list[str]:
    """Notices for the plan. What is all but certain is refused."""
    label, parameters = f"the reward {reward.name}", inspect.signature(reward.function).parameters
    unfilled = parameters.keys() - reward.parameters.sources.keys() - reward.parameters.kwargs.keys()
    notices = [
        f"{label} has a parameter {name}, which keeps its default. Here that value comes as {_THEIR_NAMES[name]}."
        for name in sorted(_THEIR_NAMES.keys() & unfilled)
    ]
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    instructions = list(_instructions(reward.function))
    if "completions" in parameters and ("answer" in parameters or (takes_any and "answer" in _named(instructions))):
        problem = (
            f"{label} seems to expect answer as a list, as TRL passes it, but a group has one answer, and gets it "
            "once. For a list, give its entry arguments: {completions: completions, answer: [answer]}."
        )
        zips = [names for names in _zipped(instructions) if "answer" in names]
        if any(takes_any or "completions" in names for names in zips):  # the replies would meet the answer's letters
            raise InputError(problem)
        notices += [problem] * bool(takes_any or zips)
    return notices


def _instructions(function: Callable[..., Any]) -> Iterator[dis.Instruction]:
    """Unlike the source, they are there for a function that was typed into a console too."""
    function = inspect.unwrap(without_partials(function))
    codes = [getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)]
    for code in filter(inspect.iscode, codes):
        codes += code.co_consts
        yield from dis.get_instructions(code)


def _zipped(instructions: list[dis.Instruction]) -> Iterator[set[str]]:
    """For each `zip`, what is named up to the next call."""
    for at, instruction in enumerate(instructions):
        if instruction.argval == "zip":
            yield _named(itertools.takewhile(lambda each: "CALL" not in each.opname, instructions[at:]))


def _named(instructions: Iterable[dis.Instruction]) -> set[str]:
    values = (each.argval if isinstance(each.argval, tuple) else (each.argval,) for each in instructions)
    return {name for some in values for name in some if isinstance(name, str)}
