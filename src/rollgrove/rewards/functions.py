"""Load and check a run's reward functions, and the answer extractor that majority voting uses.

An answer extractor is a function that finds the final answer in a completion. A grader is a built-in reward, such as
`math`, that extracts an answer and compares it with the gold answer. A group reward is called once for all completions
of a prompt.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rollgrove.config import Config
from rollgrove.config.base import FunctionEntry
from rollgrove.config.reward import RewardEntry
from rollgrove.errors import InputError
from rollgrove.rewards.builtin.graders import GRADERS, Exact, Grader, Math
from rollgrove.rewards.builtin.setup import BuiltinInfo, built_in_name, kwargs_from_config, set_up_builtin
from rollgrove.rewards.loading import FunctionRef, locate_function
from rollgrove.rewards.outcomes import ResultParser, parse_answer, parse_score
from rollgrove.rewards.parameters import Parameters, bind_parameters, is_builtin
from rollgrove.utils.text import did_you_mean

UserFunctions = Mapping[str, Callable[..., Any]]
"""The functions that were passed as Python objects, keyed by their placeholder names in the config."""

_DEFAULT_CONCURRENCY = 32
# The options of built-in graders that also affect how two answers are compared. The others only affect extraction.
_COMPARISON_OPTIONS = frozenset({"ignore_case", "letters"})


@dataclass(frozen=True, eq=False)
class LoadedFunction:
    """A function that the scorer can call: a reward, or one of the two functions of an `AnswerExtractor`."""

    name: str
    function: Callable[..., Any]
    parameters: Parameters
    reference: FunctionRef | None = None
    """The reference by which a worker imports the function. Without one, the function itself is pickled."""
    parser: ResultParser = parse_score
    weight: float = 0.0
    concurrency: int = _DEFAULT_CONCURRENCY
    """The maximum number of concurrent calls, if the function is async."""
    builtin_info: BuiltinInfo = field(default_factory=BuiltinInfo)

    @property
    def is_python_object(self) -> bool:
        """Whether this is the user's own function, passed as an object instead of being named in the config."""
        return self.reference is None and not is_builtin(without_partials(self.function))

    @property
    def is_async(self) -> bool:
        return inspect.iscoroutinefunction(self.function) or inspect.iscoroutinefunction(type(self.function).__call__)


@dataclass(frozen=True)
class AnswerExtractor:
    """The functions that majority voting needs, for TTRL and for maj@k."""

    extract: LoadedFunction
    """The function that extracts the answer from a completion."""
    compare: LoadedFunction
    """The function that decides whether two answers are equivalent, by the rule of `grader`."""
    grader: Grader
    extracts_for: LoadedFunction | None = None
    """The built-in grader among the rewards that uses this extractor in place of its own.

    If it kept its own, it could give 0 to the completions that gave the majority answer.
    """


def load_rewards(config: Config, user_functions: UserFunctions, columns: Collection[str]) -> list[LoadedFunction]:
    """Load the entries of `reward.functions`, and check that they can be called. `columns` are the dataset's."""
    rewards = []
    name_counts: Counter[str] = Counter()
    for entry in config.reward.functions:
        name = entry.name or entry.function.rpartition(":")[2]
        name_counts[name] += 1
        if name_counts[name] > 1:
            name = f"{name}_{name_counts[name]}"

        function, reference = _resolve("reward.functions", entry, user_functions)
        parameters, builtin_info = _check_entry(f"the reward {name}", function, entry, config, columns)
        reward = LoadedFunction(
            name,
            function,
            parameters,
            reference,
            weight=entry.weight,
            concurrency=entry.concurrency or _DEFAULT_CONCURRENCY,
            builtin_info=builtin_info,
        )
        if entry.concurrency is not None and not reward.is_async:
            raise InputError(
                f"the reward {name} has concurrency {entry.concurrency}, but is not async. Remove concurrency: "
                "reward.workers sets how many sync functions run at once."
            )
        rewards.append(reward)

    _check_rewards_fit_algorithm(config, rewards)
    return rewards


def _check_rewards_fit_algorithm(config: Config, rewards: Sequence[LoadedFunction]) -> None:
    """Check that dynamic sampling and TTRL have the rewards that they depend on."""
    if config.ttrl and any(built_in_name(reward.function) == "reasoning_gym" for reward in rewards):
        raise InputError(
            "ttrl is set, but the graders of reasoning_gym read the solution from each row, which ttrl hides. Use a "
            "grader that takes the majority answer, such as math or exact."
        )
    names = [reward.name for reward in rewards]
    resample_by = config.algorithm.resample_by
    if resample_by and resample_by.partition("/")[0] not in names:
        raise InputError(
            f"algorithm.resample_by is {resample_by}, but the rewards are {', '.join(names)}. Name one of them."
        )
    if config.ttrl and not any(reward.weight and "answer" in reward.parameters.inputs for reward in rewards):
        raise InputError(
            "ttrl is set, but no function in reward.functions has both a non-zero weight and a parameter named answer, "
            "so the votes would go unused. Add a grader such as math, or give your function that parameter."
        )
    if config.ttrl and any(built_in_name(reward.function) == "code" for reward in rewards):
        raise InputError("the tests of the reward code are labels, and ttrl must not train on labels. Remove one.")
    if config.ttrl and any(reward.builtin_info.check_row for reward in rewards):
        raise InputError(
            "json_schema takes its schema from each row, but ttrl removes all that looks like a label from the rows, "
            "which can change a schema. Set schema in the reward's kwargs."
        )


def load_extractor(
    config: Config, rewards: Sequence[LoadedFunction], user_functions: UserFunctions, columns: Collection[str]
) -> AnswerExtractor | None:
    """Return the extractor that `ttrl.extractor` names, or else that of the first built-in grader among the rewards.

    If there is neither, a TTRL run uses the extractor of `math`, and any other run has no extractor.
    """
    grader_reward = next((reward for reward in rewards if reward.builtin_info.grader), None)
    if config.ttrl and config.ttrl.extractor is not None:
        return _load_configured_extractor(config.ttrl.extractor, config, grader_reward, user_functions, columns)
    if grader_reward and grader_reward.builtin_info.grader:
        return _grader_extractor(grader_reward.name, grader_reward.builtin_info.grader)
    if config.ttrl:
        return _grader_extractor("math", Math())
    return None


def _load_configured_extractor(
    entry: FunctionEntry,
    config: Config,
    grader_reward: LoadedFunction | None,
    user_functions: UserFunctions,
    columns: Collection[str],
) -> AnswerExtractor:
    """Load `ttrl.extractor`. `grader_reward` is the first built-in grader among the rewards."""
    name = entry.function.rpartition(":")[2]
    if ":" not in entry.function and name not in GRADERS:
        raise InputError(
            f"ttrl.extractor is {name}, which is not a built-in grader.{did_you_mean(name, GRADERS)} Use "
            f"{', '.join(GRADERS)}, or file.py:function."
        )
    function, reference = _resolve("ttrl.extractor", entry, user_functions)
    parameters, builtin_info = _check_entry(f"the extractor {name}", function, entry, config, columns)

    if grader_reward:
        ignored_options = set(grader_reward.parameters.kwargs)
        if not builtin_info.grader:  # the answers of a user's extractor are still compared by the reward's grader
            ignored_options -= _COMPARISON_OPTIONS
        if ignored_options:
            raise InputError(
                f"the reward {grader_reward.name} has {min(ignored_options)} in its kwargs, which would have no "
                "effect: ttrl.extractor extracts the answers for this reward. Remove the option or ttrl.extractor."
            )

    if builtin_info.grader:
        return _grader_extractor(name, builtin_info.grader, grader_reward)
    if "answer" in parameters.required:
        raise InputError(
            f"the extractor {name} has a parameter answer, but an extractor is not given the answer. Remove the "
            "parameter, and return the answer that the completion contains."
        )
    grader: Grader = Exact()
    if grader_reward and grader_reward.builtin_info.grader:
        grader = grader_reward.builtin_info.grader
    extract = LoadedFunction(name, function, parameters, reference, parser=parse_answer)
    return AnswerExtractor(extract, _comparison_function(name, grader), grader, grader_reward)


def _grader_extractor(name: str, grader: Grader, extracts_for: LoadedFunction | None = None) -> AnswerExtractor:
    """Return an extractor that both extracts and compares answers with a built-in grader."""
    parameters = bind_parameters(name, grader.find_answer, kwargs={}, columns=())
    extract = LoadedFunction(name, grader.find_answer, parameters, parser=parse_answer)
    return AnswerExtractor(extract, _comparison_function(name, grader), grader, extracts_for)


def _comparison_function(name: str, grader: Grader) -> LoadedFunction:
    compare = partial(_compare_pairs, grader)
    return LoadedFunction(name, compare, bind_parameters(name, compare, kwargs={}, columns=()))


def _compare_pairs(grader: Grader, completions: list[str], answer: list[Any]) -> list[bool]:
    """Return whether `completions[i]`, an extracted answer, is equivalent to `answer[i]`.

    The parameters have the names of a group reward, so that the scorer can call this like one. A user's extractor may
    return an answer that the grader can't parse. Such an answer equals only the identical text.
    """
    return [
        gold == guess or (grader.parse_gold(gold) is not None and grader.matches(gold, guess))
        for gold, guess in zip(answer, completions, strict=True)
    ]


def _resolve(
    config_key: str, entry: FunctionEntry, user_functions: UserFunctions
) -> tuple[Callable[..., Any], FunctionRef | None]:
    """Return the entry's function, and its reference if it was imported by name."""
    if entry.function in user_functions:
        return user_functions[entry.function], None
    reference = locate_function(config_key, entry.function)
    return reference(), reference


def _check_entry(
    label: str, function: Callable[..., Any], entry: FunctionEntry, config: Config, columns: Collection[str]
) -> tuple[Parameters, BuiltinInfo]:
    """Check that the function can be called with the entry's options. `label` names it in error messages."""
    config_kwargs = kwargs_from_config(function, config)
    duplicates = config_kwargs.keys() & entry.kwargs.keys()
    if duplicates:
        raise InputError(
            f"{label} has {min(duplicates)} in its kwargs, but takes that from the run's settings. Remove it."
        )

    argument_sources = entry.arguments if isinstance(entry, RewardEntry) else {}
    parameters = bind_parameters(label, function, entry.kwargs | config_kwargs, columns, argument_sources)
    if "environment" in parameters.inputs and config.reward.workers:
        raise InputError(
            f"{label} has a parameter environment, but the environment object exists only in the trainer's process, "
            f"and reward.workers is {config.reward.workers}. Set reward.workers=0."
        )
    try:
        return parameters, set_up_builtin(function, parameters.kwargs)
    except ValueError as error:
        raise InputError(f"{label} has wrong kwargs: {error}.") from None


def without_partials(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function inside any `functools.partial` wrappers."""
    while isinstance(function, partial):
        function = function.func
    return function


def function_name(function: Callable[..., Any]) -> str:
    """Return the name by which a Python object appears in configs, metrics and tool descriptions."""
    function = without_partials(function)
    return built_in_name(function) or str(getattr(function, "__name__", type(function).__name__)).strip("<>")
