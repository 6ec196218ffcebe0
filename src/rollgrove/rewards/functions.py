"""The run's functions, loaded and checked: its rewards, and the answer extractor for votes."""

import hashlib
import inspect
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from rollgrove.config import Config
from rollgrove.config.base import FunctionEntry
from rollgrove.config.schema import RewardEntry
from rollgrove.errors import InputError
from rollgrove.rewards.builtin.graders import GRADERS, Exact, Grader, Math
from rollgrove.rewards.builtin.setup import BuiltinInfo, built_in_name, from_run, set_up
from rollgrove.rewards.loading import FunctionRef, locate_function
from rollgrove.rewards.outcomes import Reader, read_answer, read_score
from rollgrove.rewards.parameters import Parameters, read_parameters
from rollgrove.utils.text import did_you_mean

Objects = Mapping[str, Callable[..., Any]]
"""Functions passed from Python, by the text that stands for them in the config."""

_DEFAULT_CONCURRENCY = 32


@dataclass(frozen=True, eq=False)
class LoadedFunction:
    name: str
    function: Callable[..., Any]
    parameters: Parameters
    named: FunctionRef | None = None
    reader: Reader = read_score
    weight: float = 0.0
    concurrency: int = _DEFAULT_CONCURRENCY
    traits: BuiltinInfo = field(default_factory=BuiltinInfo)

    @property
    def is_async(self) -> bool:
        return inspect.iscoroutinefunction(self.function) or inspect.iscoroutinefunction(type(self.function).__call__)


@dataclass(frozen=True)
class AnswerExtractor:
    """How votes are taken: `read` finds a reply's answer, and `compare` tells whether two are the same."""

    read: LoadedFunction
    compare: LoadedFunction
    grader: Grader
    reads_for: LoadedFunction | None = None
    """The built-in grader that reads replies this way too. If it kept its own way, it might reward no voter."""


def load_rewards(config: Config, objects: Objects, columns: Collection[str]) -> list[LoadedFunction]:
    rewards: list[LoadedFunction] = []
    seen: Counter[str] = Counter()
    for entry in config.reward.functions:
        name = entry.name or entry.function.rpartition(":")[2]
        seen[name] += 1
        name = name if seen[name] == 1 else f"{name}_{seen[name]}"
        function, named = _find("reward.functions", entry, objects)
        parameters, traits = _check(f"the reward {name}", function, entry, config, columns)
        concurrency = entry.concurrency or _DEFAULT_CONCURRENCY
        rewards.append(LoadedFunction(name, function, parameters, named, read_score, entry.weight, concurrency, traits))
        if entry.concurrency is not None and not rewards[-1].is_async:
            raise InputError(
                f"the reward {name} has concurrency {entry.concurrency}, but is not async. Remove that; "
                "reward.workers sets how many plain functions run at once."
            )
    if (part := config.algorithm.resample_by) and part.partition("/")[0] not in (names := [r.name for r in rewards]):
        raise InputError(f"algorithm.resample_by is {part}, but the rewards are {', '.join(names)}. Name one of them.")
    if config.ttrl and not any(reward.weight and "answer" in reward.parameters.taken for reward in rewards):
        raise InputError(
            "ttrl is set, but no weighted function in reward.functions takes answer, so the votes would go unused. "
            "Add a grader such as math, or give your function that parameter."
        )
    return rewards


def load_extractor(
    config: Config, rewards: Sequence[LoadedFunction], objects: Objects, columns: Collection[str]
) -> AnswerExtractor | None:
    """The one that the config names, else that of the first built-in grader among the rewards."""
    graded = next((reward for reward in rewards if reward.traits.grader), None)
    name, grader = (graded.name, graded.traits.grader) if graded else ("math", None)
    if config.ttrl is None or (entry := config.ttrl.extractor) is None:
        grader = grader or (Math() if config.ttrl else None)
        return _extractor(name, grader, grader.extract) if grader else None
    name = entry.function.rpartition(":")[2]
    if ":" not in entry.function and name not in GRADERS:
        raise InputError(
            f"ttrl.extractor is {name}, which is not a built-in grader.{did_you_mean(name, GRADERS)} Use "
            f"{', '.join(GRADERS)}, or file.py:function."
        )
    function, named = _find("ttrl.extractor", entry, objects)
    parameters, traits = _check(f"the extractor {name}", function, entry, config, columns)
    if graded and (
        unused := graded.parameters.kwargs.keys() - (set() if traits.grader else {"ignore_case", "letters"})
    ):
        raise InputError(
            f"the reward {graded.name} has {min(unused)} in its kwargs, but ttrl.extractor reads the replies for it. "
            "Remove one of the two."
        )
    if traits.grader:
        return replace(_extractor(name, traits.grader, traits.grader.extract), reads_for=graded)
    if "answer" in parameters.required:
        raise InputError(
            f"the extractor {name} takes answer, but its job is to find one. It should return the reply's."
        )
    return replace(_extractor(name, grader or Exact(), function, parameters, named), reads_for=graded)


def without_partials(function: Callable[..., Any]) -> Callable[..., Any]:
    while isinstance(function, partial):
        function = function.func
    return function


def function_name(function: Callable[..., Any]) -> str:
    function = without_partials(function)
    return built_in_name(function) or str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def code_digest(functions: Sequence[LoadedFunction], files: Sequence[bytes] = ()) -> str:
    """Tells one reward's code from another's, where their names don't."""

    def parts(value: Any) -> Any:
        if isinstance(value, partial):
            return parts(value.func), *map(constant, (*value.args, *value.keywords.values()))
        if (code := getattr(value, "__code__", None)) is None:
            return type(value).__name__, *map(constant, getattr(value, "__dict__", {}).values())
        seen = inspect.getclosurevars(value)
        values = (*code.co_consts, *(value.__defaults__ or ()), *seen.nonlocals.values(), *seen.globals.values())
        return code.co_code, code.co_names, *map(constant, values)

    def constant(value: Any) -> Any:
        return value if isinstance(value, str | int | float) else None

    described = [each.named.source if each.named else parts(each.function) for each in functions]
    return hashlib.sha256(repr([*described, *files]).encode()).hexdigest()[:16]


def _find(key: str, entry: FunctionEntry, objects: Objects) -> tuple[Callable[..., Any], FunctionRef | None]:
    if entry.function in objects:
        return objects[entry.function], None
    named = locate_function(key, entry.function)
    return named(), named


def _check(
    label: str, function: Callable[..., Any], entry: FunctionEntry, config: Config, columns: Collection[str]
) -> tuple[Parameters, BuiltinInfo]:
    filled = from_run(function, config)
    if twice := filled.keys() & entry.kwargs.keys():
        raise InputError(f"{label} has {min(twice)} in its kwargs, but takes that from the run's settings. Remove it.")
    renamed = entry.arguments if isinstance(entry, RewardEntry) else {}
    parameters = read_parameters(label, function, entry.kwargs | filled, columns, renamed)
    if "environment" in parameters.taken and config.reward.workers:
        raise InputError(f"{label} takes environment, an object of the trainer's own process. Set reward.workers=0.")
    try:
        return parameters, set_up(function, parameters.kwargs)
    except ValueError as error:
        raise InputError(f"{label} has wrong kwargs: {error}.") from None


def _extractor(
    name: str,
    grader: Grader,
    read: Callable[..., Any],
    parameters: Parameters | None = None,
    named: FunctionRef | None = None,
) -> AnswerExtractor:
    reading = LoadedFunction(name, read, parameters or read_parameters(name, read, {}, ()), named, read_answer)
    compare = partial(_compare, grader)
    return AnswerExtractor(reading, LoadedFunction(name, compare, read_parameters(name, compare, {}, ())), grader)


def _compare(grader: Grader, completions: list[str], answer: list[Any]) -> list[bool]:
    """Pair by pair. A user's extractor may find what the grader can't read, which then equals only itself."""
    return [
        gold == guess or (grader.gold_of(gold) is not None and grader.matches(gold, guess))
        for gold, guess in zip(answer, completions, strict=True)
    ]
