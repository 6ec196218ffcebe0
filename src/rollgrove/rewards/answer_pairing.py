"""Catch a group reward that pairs the completions with the letters of the answer.

TRL passes `answer` as a list with one entry for each completion. rollgrove passes the group's one answer. Python can
loop over a string too, so `zip(completions, answer)` and `answer[i]` raise no error, and the rewards are wrong.

Most functions never read single letters of the answer, and are just called. A function that does may be honest, such as
one that counts the answer's letters in a completion. A few small calls of a copy of the function then decide. They
repeat one completion and one letter, so the number of completions can't matter to an honest function.
"""

import asyncio
import inspect
import re
from collections.abc import Sequence
from dataclasses import replace

from rollgrove.errors import InputError
from rollgrove.rewards.dispatch import CallFn, Dispatcher
from rollgrove.rewards.functions import LoadedFunction
from rollgrove.rewards.outcomes import CallFailure, Outcome
from rollgrove.types import Prompt, Trajectory

# A function is trusted after this many tests that could not decide, as when it fails on the made-up answer.
_MAX_TESTS = 3
# What a function raises if it first checks that it has as many answers as completions.
_LENGTH_CHECK_ERRORS = ("AssertionError", "ValueError")
# The watched answer is a subclass of str. These words are in the traceback of code that needs exactly a str, such as
# `yaml.safe_dump` and `sys.intern`.
_SUBCLASS_REFUSED = re.compile(r"_WatchedText|subclass|RepresenterError|\btype\(")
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

    def __init__(self, reward: LoadedFunction, name: str, call: CallFn, dispatcher: Dispatcher) -> None:
        self._reward = reward
        self._name = name
        self._call = call
        self._dispatcher = dispatcher
        self._tests_left = _MAX_TESTS
        self._needs_exact_str = False
        self._test_lock = asyncio.Lock()

    async def call(self, prompt: Prompt, trajectories: Sequence[Trajectory]) -> Outcome:
        """Score a group. Raise `InputError` if the reward pairs completions with letters."""
        should_watch = self._tests_left > 0 and not self._needs_exact_str and isinstance(prompt.answer, str)
        outcome = await self._run(self._call, prompt, trajectories, watch=should_watch)
        if not should_watch:
            return outcome

        letters_read = outcome.text_use.letters_read
        if letters_read and annotated_type(self._reward, self._name) is list:
            raise InputError(expects_list_message(self._reward, self._name))
        if letters_read or _has_failed_a_length_check(outcome):
            # The function may read `answer[i]` only for a completion that has the right format.
            await self._test(prompt, trajectories[min(letters_read, len(trajectories)) - 1])
        elif isinstance(outcome, CallFailure) and _SUBCLASS_REFUSED.search(outcome.error):
            self._needs_exact_str = True
        else:
            return outcome

        if self._needs_exact_str:  # the watching has changed this call's outcome
            return await self._run(self._call, prompt, trajectories, watch=False)
        return outcome

    async def _test(self, prompt: Prompt, trajectory: Trajectory) -> None:
        """Raise `InputError` if the function needs as many letters as there are completions."""
        async with self._test_lock:
            if not self._tests_left:
                return
            async with self._dispatcher.copy_of(self._reward) as call_copy:
                pairs_letters = await self._pairs_letters(call_copy, prompt, trajectory)
            if pairs_letters:
                raise InputError(
                    f"{expects_list_message(self._reward, self._name)} As it is, the function pairs each completion "
                    "with one letter of the answer."
                )
            self._tests_left = self._tests_left - 1 if pairs_letters is None else 0

    async def _pairs_letters(self, call: CallFn, prompt: Prompt, trajectory: Trajectory) -> bool | None:
        """Return whether the function pairs completions with letters, or None if this sample can't show it."""

        async def run(num_letters: int, num_completions: int, *, watch: bool = True) -> Outcome:
            made_up = replace(prompt, answer=prompt.answer[:1] * num_letters)
            return await self._run(call, made_up, [trajectory] * num_completions, watch=watch)

        # The outcomes by (letters, completions). A function that caches its work reads fewer letters in later calls.
        outcomes = {sizes: await run(*sizes) for sizes in [(2, 2), (2, 3), (3, 2), (3, 3)]}
        failed = [sizes for sizes, outcome in outcomes.items() if isinstance(outcome, CallFailure)]
        read = {sizes: outcome.text_use.letters_read for sizes, outcome in outcomes.items()}
        if (2, 2) in failed or (3, 3) in failed:
            return None
        if failed:
            # A function may accept both forms of the answer, and tell them apart with `type(answer) is str`.
            self._needs_exact_str = not isinstance(await run(*failed[0], watch=False), CallFailure)
            return not self._needs_exact_str
        if not read[2, 2]:
            return None
        return read[2, 3] > read[2, 2] or read[3, 3] > read[3, 2]

    async def _run(
        self, call: CallFn, prompt: Prompt, trajectories: Sequence[Trajectory], *, watch: bool = True
    ) -> Outcome:
        (arguments,) = self._reward.parameters.build_arguments(prompt, trajectories)
        return await call(replace(arguments, watched=self._name if watch else None))


def _has_failed_a_length_check(outcome: Outcome) -> bool:
    has_raised = isinstance(outcome, CallFailure) and outcome.error_type in _LENGTH_CHECK_ERRORS
    return has_raised and outcome.text_use.length_read
