"""Rewards that need no gold answer: a format check, DAPO's overlong penalty, and the environment's reward."""

import re
from collections.abc import Sequence


def regex(completion: str, pattern: str, whole: bool = False) -> float:
    """1 if `pattern` is found in the reply, or with `whole` is all of it. A dot matches newlines too."""
    matcher = re.fullmatch if whole else re.search
    return float(matcher(pattern, completion.strip() if whole else completion, re.DOTALL) is not None)


def overlong(tokens: Sequence[int], max_new_tokens: int, buffer: int) -> float:
    """0, falling evenly to −1 over the last `buffer` tokens before the limit. A run fills in its own limit."""
    return -min(1.0, max(0, len(tokens) - (max_new_tokens - buffer)) / buffer)


def environment(environment_reward: float | None) -> float:
    """The sum of what the episode's environment gave."""
    return environment_reward or 0.0
