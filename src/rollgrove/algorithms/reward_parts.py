"""The separate rewards of a sample, for an advantage estimator that normalizes each one on its own (GDPO)."""

from collections.abc import Sequence
from typing import NamedTuple

from rollgrove.config.algorithm import AlgorithmConfig
from rollgrove.errors import RunError
from rollgrove.types import Group, Score
from rollgrove.utils.text import excerpt


class RewardPart(NamedTuple):
    value: float
    weight: float


def reward_parts(score: Score, config: AlgorithmConfig) -> dict[str, RewardPart]:
    """Return the value of each reward function, or of those of its fields that `algorithm.gdpo_fields` names.

    A value that is None or missing is left out. A score that is not a weighted sum is a single part.
    """
    if score.reward is not None and not score.weights:
        return {"reward": RewardPart(score.reward, 1.0)}

    parts = {}
    for function, function_weight in score.weights.items():
        for name, weight in (_fields_of(function, config) or {function: 1.0}).items():
            value = score.fields.get(name)
            if isinstance(value, str):
                raise RunError(f"algorithm.gdpo_fields has {name}, but that is the text {excerpt(value)}. Remove it.")
            if value is not None:
                parts[name] = RewardPart(value, function_weight * weight)
    return parts


def check_gdpo_fields(groups: Sequence[Group], config: AlgorithmConfig) -> None:
    """Raise RunError if a function has scored these groups, but has never returned a field that the config names."""
    scores = [score for group in groups for score in group.scores]
    for name in config.gdpo_fields or ():
        function = name.partition("/")[0]
        returned = {field for score in scores if function in score.weights for field in score.fields}
        if returned and name not in returned:
            available = sorted(field for field in returned if field.partition("/")[0] == function)
            raise RunError(
                f"algorithm.gdpo_fields has {name}, but the reward gave only {', '.join(available)}. Choose from "
                "those, or return that field in the function's dict."
            )


def _fields_of(function: str, config: AlgorithmConfig) -> dict[str, float]:
    fields = config.gdpo_fields or {}
    return {name: weight for name, weight in fields.items() if name.partition("/")[0] == function}
