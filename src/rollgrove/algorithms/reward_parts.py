"""The separate rewards of a sample, for an advantage estimator that normalizes each one on its own (GDPO)."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from rollgrove.config.algorithm import AlgorithmConfig
from rollgrove.errors import InputError, RunError
from rollgrove.types import Score
from rollgrove.utils.text import excerpt


class RewardPart(NamedTuple):
    value: float
    weight: float


def group_reward_parts(scores: Sequence[Score], config: AlgorithmConfig) -> list[dict[str, RewardPart]]:
    """Return the parts of each score of a group.

    A reward from `episode.exception_rewards` has no parts of its own, and so could be compared with nothing. It is
    spread evenly over the parts that the other samples have, so that their weighted sum is that reward.
    """
    all_parts = [reward_parts(score, config) for score in scores]
    weights = {}
    for score, parts in zip(scores, all_parts, strict=True):
        if not score.is_penalty:
            weights |= {name: part.weight for name, part in parts.items() if part.weight}
    total_weight = sum(map(abs, weights.values()))

    for index, score in enumerate(scores):
        if score.is_penalty and score.reward is not None and weights:
            share = score.reward / total_weight
            all_parts[index] = {
                name: RewardPart(share if weight > 0 else -share, weight) for name, weight in weights.items()
            }
    return all_parts


def reward_parts(score: Score, config: AlgorithmConfig) -> dict[str, RewardPart]:
    """Return the value of each reward function, or of those of its fields that `algorithm.gdpo_fields` names.

    A value that is None is left out. A score that is not a weighted sum is a single part.
    """
    if score.reward is not None and not score.weights:
        return {"reward": RewardPart(score.reward, 1.0)}

    parts = {}
    for function, function_weight in score.weights.items():
        for name, weight in (_fields_of(function, config) or {function: 1.0}).items():
            value = _field_value(score, function, name)
            if value is not None:
                parts[name] = RewardPart(value, function_weight * weight)
    return parts


def check_gdpo_functions(config: AlgorithmConfig, functions: Collection[str]) -> None:
    """Raise InputError unless each of `gdpo_fields` belongs to one of `functions`: all tasks' rewards with a weight."""
    for name in config.gdpo_fields or ():
        if name.partition("/")[0] not in functions:
            raise InputError(
                f"algorithm.gdpo_fields has {name}, but the rewards with a weight are {', '.join(functions)}. Name a "
                "field of one of them, as function/field."
            )


def _field_value(score: Score, function: str, name: str) -> float | None:
    """Return a field of a function that has scored the sample.

    A missing field is an error. Many functions return early with a plain 0 if they find no answer, and without any
    field such a sample would get a higher advantage than a wrong answer.
    """
    if name not in score.fields:
        available = sorted(field for field in score.fields if field.partition("/")[0] == function)
        raise RunError(
            f"algorithm.gdpo_fields has {name}, but the reward gave only {', '.join(available)} for a sample. Choose "
            "from those, or return that field for every sample, with None where it does not apply."
        )
    value: float | str | None = score.fields[name]
    if isinstance(value, str):
        raise RunError(f"algorithm.gdpo_fields has {name}, but that is the text {excerpt(value)}. Remove it.")
    return value


def _fields_of(function: str, config: AlgorithmConfig) -> dict[str, float]:
    fields = config.gdpo_fields or {}
    return {name: weight for name, weight in fields.items() if name.partition("/")[0] == function}
