"""Catch a group reward that pairs the completions with the letters of the answer.

TRL passes `answer` as a list with one entry for each completion. rollgrove passes the group's one answer. Python can
loop over a string too, so `zip(completions, answer)` and `answer[i]` raise no error, and the rewards are wrong.

Most functions never read single letters of the answer, and are just called. A function that does may be honest, such as
one that counts the answer's letters in a completion. Three small extra calls then decide. They repeat one completion
and one letter, so the number of completions can't matter to an honest function.
"""

import asyncio
import inspect
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from rollgrove.errors import InputError
from rollgrove.rewards.functions import LoadedFunction
from rollgrove.rewards.outcomes import Arguments, CallFailure, Outcome
from rollgrove.types import Prompt, Trajectory

# A function is trusted after this many tests that could not decide, as when it fails on the made-up answer.
_MAX_TESTS = 3
# What a function raises if it first checks that it has as many answers as completions.
_LENGTH_CHECK_ERRORS = ("AssertionError", "ValueError")
_LIST_ANNOTATION = re.compile(r"(\w+\.)*(list|List|Sequence)(\[[^|]*\])?")


def annotated_type(reward: LoadedFunction, name: str) -> type | None:
    """Return `str` or `list` if the parameter is annotated as exactly that, and None otherwise."""
    parameter = inspect.signature(reward.function).parameters.get(name)
    if parameter is None:
        return None
    annotation = parameter.annotation
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    if text == "str":
        return str
    return list if _LIST_ANNOTATION.fullmatch(text) else None


def expects_list_message(reward: LoadedFunction, name: str) -> str:
    """Return a message with the `arguments` that give the parameter `name` a list, and keep all else as it is."""
    declared = inspect.signature(reward.function).parameters
    sources = {key: source for key, source in reward.parameters.sources.items() if key in declared}
    sources[name] = ("answer",)
    entries = [f"{key}: {source if isinstance(source, str) else f'[{source[0]}]'}" for key, source in sources.items()]
    return (
        f"the reward {reward.name} seems to expect {name} as a list, as TRL passes it, but rollgrove passes the "
        "group's answer as a single value. To get a list, add this to the reward's entry: "
        f"arguments: {{{', '.join(entries)}}}."
    )


def answer_parameter(reward: LoadedFunction) -> str | None:
    """Return the parameter by which a group reward gets the single answer, unless it is annotated as `str`."""
    if "completions" not in reward.parameters.inputs:
        return None
    names = [name for name, source in reward.parameters.sources.items() if source == "answer"]
    return next((name for name in names if annotated_type(reward, name) is not str), None)


class PairingCheck:
    """The caller of one group reward whose parameter `name` gets the answer. `call` makes a single call."""

    def __init__(self, reward: LoadedFunction, name: str, call: Callable[[Arguments], Awaitable[Outcome]]) -> None:
        self._reward = reward
        self._name = name
        self._call = call
        self._tests_left = _MAX_TESTS
        self._is_first_call = True
        self._test_lock = asyncio.Lock()

    async def call(self, prompt: Prompt, trajectories: Sequence[Trajectory]) -> Outcome:
        """Score a group. Raise `InputError` if the reward pairs completions with letters."""
        if not self._tests_left or not isinstance(prompt.answer, str):
            return await self._run(prompt, trajectories, watch=False)

        is_first_call = self._is_first_call
        self._is_first_call = False
        outcome = await self._run(prompt, trajectories)
        has_raised = isinstance(outcome, CallFailure) and bool(outcome.error_type)
        if outcome.letters_read:
            if annotated_type(self._reward, self._name) is list:
                raise InputError(expects_list_message(self._reward, self._name))
            # The function may read `answer[i]` only for a completion that has the right format.
            await self._test(prompt, trajectories[min(outcome.letters_read, len(trajectories)) - 1])
            return outcome

        if is_first_call and has_raised:  # the watched answer is a subclass of str, which a few libraries refuse
            outcome = await self._run(prompt, trajectories, watch=False)
            if not isinstance(outcome, CallFailure):
                self._tests_left = 0
        if isinstance(outcome, CallFailure) and outcome.error_type in _LENGTH_CHECK_ERRORS:
            await self._test(prompt, trajectories[0])
        return outcome

    async def _test(self, prompt: Prompt, trajectory: Trajectory) -> None:
        """Raise `InputError` if the function needs as many letters as there are completions."""

        async def run(num_letters: int, num_completions: int) -> Outcome:
            made_up = replace(prompt, answer=prompt.answer[:1] * num_letters)
            return await self._run(made_up, [trajectory] * num_completions)

        async with self._test_lock:
            if not self._tests_left:
                return
            matching = await run(num_letters=2, num_completions=2)
            if isinstance(matching, CallFailure):
                self._tests_left -= 1
                return
            too_few = await run(num_letters=2, num_completions=3)
            needs_more_letters = isinstance(too_few, CallFailure) or too_few.letters_read != matching.letters_read
            if needs_more_letters and not isinstance(await run(num_letters=3, num_completions=3), CallFailure):
                raise InputError(
                    f"{expects_list_message(self._reward, self._name)} As it is, the function pairs each completion "
                    "with one letter of the answer."
                )
            self._tests_left = 0 if matching.letters_read else self._tests_left - 1

    async def _run(self, prompt: Prompt, trajectories: Sequence[Trajectory], *, watch: bool = True) -> Outcome:
        (arguments,) = self._reward.parameters.build_arguments(prompt, trajectories)
        return await self._call(replace(arguments, watched=self._name if watch else None))
