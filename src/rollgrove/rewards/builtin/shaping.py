"""Rewards that need no gold answer: a format check, DAPO's overlong penalty, and the environment's reward."""

import re
from collections.abc import Sequence


def regex(completion: str, pattern: str, whole: bool = False) -> float:
    """Return 1 if `pattern` is in the completion, or with `whole` matches all of it. A dot also matches newlines."""
    matcher = re.fullmatch if whole else re.search
    return float(matcher(pattern, completion.strip() if whole else completion, re.DOTALL) is not None)


def overlong(tokens: Sequence[int], max_new_tokens: int, buffer: int) -> float:
    """Return 0, falling linearly to −1 over the last `buffer` tokens. A run supplies its own `max_new_tokens`."""
    return -min(1.0, max(0, len(tokens) - (max_new_tokens - buffer)) / buffer)


def environment(environment_reward: float | None) -> float:
    """Return the sum of the rewards from the episode's environment."""
    return environment_reward or 0.0
