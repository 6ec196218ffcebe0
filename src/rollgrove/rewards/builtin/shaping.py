"""Rewards that need no gold answer: a format check, DAPO's overlong penalty, and the environment's reward."""

from collections.abc import Sequence

import regex as regex_engine  # unlike `re`, it can give up

# A usual search takes microseconds. A pattern with several `.*` can take hours on a completion that repeats its tags.
_MAX_SEARCH_SECONDS = 1


def regex(completion: str, pattern: str, whole: bool = False) -> float:
    """Return 1 if `pattern` is in the completion, or with `whole` matches all of it. A dot also matches newlines."""
    matcher = regex_engine.fullmatch if whole else regex_engine.search
    text = completion.strip() if whole else completion
    try:
        return float(matcher(pattern, text, regex_engine.DOTALL, timeout=_MAX_SEARCH_SECONDS) is not None)
    except TimeoutError:
        return 0.0


def overlong(tokens: Sequence[int], max_new_tokens: int, buffer: int) -> float:
    """Return 0, falling linearly to −1 over the last `buffer` tokens. A run supplies its own `max_new_tokens`."""
    return -min(1.0, max(0, len(tokens) - (max_new_tokens - buffer)) / buffer)


def environment(environment_reward: float | None) -> float:
    """Return the sum of the rewards from the episode's environment, or the reward that its agent returned."""
    return environment_reward or 0.0
