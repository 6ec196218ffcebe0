"""The limits of an agent's episode. Tokens and turns are counted over all branches of its conversation."""

import contextlib
from collections.abc import Iterator
from typing import Literal

from rollgrove.config.rollout import EpisodeConfig
from rollgrove.episodes.endpoint.errors import ApiError
from rollgrove.types import Trajectory

Limit = Literal["length", "turns"]


class EpisodeLimits:
    def __init__(self, config: EpisodeConfig, max_new_tokens: int, max_context_tokens: int) -> None:
        self.max_context_tokens = max_context_tokens
        self.tokens_left = max_new_tokens
        self.reached: Limit | None = None
        """The finish reason, if a limit has cut the last reply short or refused a request since."""
        self._config = config
        self._max_new_tokens = max_new_tokens
        self._num_turns = 0
        self._num_open_turns = 0
        self._has_overlong_turn = False
        self._has_final_limit = False

    @contextlib.contextmanager
    def reserving_turns(self, num_turns: int) -> Iterator[None]:
        """Count the turns of a request while it is open. Raise `ApiError` if the episode has no room for them."""
        if self._has_overlong_turn:
            raise self._refuse("length", f"episode.max_turn_tokens ({self._config.max_turn_tokens})")
        self._check_tokens_left()
        if self._num_turns + self._num_open_turns + num_turns > self._config.max_turns:
            raise self._refuse("turns", f"episode.max_turns ({self._config.max_turns})")
        self._num_open_turns += num_turns
        try:
            yield
        finally:
            self._num_open_turns -= num_turns

    def max_reply_tokens(self, num_context_tokens: int, requested: int | None) -> int:
        """Return the length limit of a reply. Raise `ApiError` if the context leaves no room for one."""
        room = self.max_context_tokens - num_context_tokens
        if room <= 0:
            raise self.refuse_context(num_context_tokens)
        return min(room, self.tokens_left, self._config.max_turn_tokens or room, requested or room)

    def spend(self, sampled: Trajectory, num_context_tokens: int, requested: int | None) -> int:
        """Count a reply that is about to be sent, and return how many of its tokens the episode has room for."""
        self._check_tokens_left()
        length = min(len(sampled.tokens), self.tokens_left)
        self.tokens_left -= length
        self._num_turns += 1

        is_truncated = sampled.finish_reason == "length" or length < len(sampled.tokens)
        if is_truncated and length == self._config.max_turn_tokens != requested:
            self._has_overlong_turn = True
        if is_truncated and (self._has_overlong_turn or not self.tokens_left):
            self._has_final_limit = True
            self.reached = "length"
        elif not self._has_final_limit:  # An agent can recover from a full context, by shortening its history.
            has_full_context = num_context_tokens + length == self.max_context_tokens
            self.reached = "length" if is_truncated and has_full_context else None
        return length

    def refuse_context(self, num_tokens: int | None) -> ApiError:
        self.reached = self.reached or "length"
        advice = "Shorten them, or raise episode.max_context_tokens."
        return ApiError.context_too_long(self.max_context_tokens, num_tokens, advice)

    def _check_tokens_left(self) -> None:
        if not self.tokens_left:
            raise self._refuse("length", f"rollout.max_new_tokens ({self._max_new_tokens})")

    def _refuse(self, limit: Limit, setting: str) -> ApiError:
        self.reached = limit
        self._has_final_limit = True
        return ApiError(f"The episode has reached {setting}, and gets no more replies.", code="episode_limit_reached")
