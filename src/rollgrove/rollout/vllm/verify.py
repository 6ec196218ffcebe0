"""Verifying a weight sync by comparing log-probs, since vLLM can answer a reload with HTTP 200 but keep old weights.

A weight sync loads the weights of the learner (the training side) into a server.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from rollgrove.errors import RunError
from rollgrove.types import Prompt
from rollgrove.utils.images import PromptImages

# The number of tokens whose log-probs are compared.
_CHECK_TOKENS = 48
# The smallest mean log-prob difference that is treated as rounding noise.
_MIN_NOISE = 1e-6
# A difference of this many times the noise can't be explained by rounding.
_SIGNIFICANCE_FACTOR = 10
# A server has followed a change of the learner's log-probs if its gap is at most this fraction of the change.
_MAX_GAP_FRACTION = 0.25


@dataclass(frozen=True)
class CheckSequence:
    """The tokens that the learner and the servers score after each sync."""

    tokens: Sequence[int]
    images: PromptImages = ()

    @classmethod
    def from_prompt(cls, prompt: Prompt, longest_sequence: int) -> Self:
        """Return the prompt up to the end of its images, and then its text, repeated or cut to the needed length."""
        start = _end_of(prompt.images)
        length = max(2, min(start + _CHECK_TOKENS, longest_sequence - 1))
        text = itertools.islice(itertools.cycle(prompt.tokens[start:]), length - start)
        return cls([*prompt.tokens[:start], *text], prompt.images)

    @property
    def first_scored(self) -> int:
        """The position of the first token whose log-prob is compared. No model is trained to predict placeholders."""
        return max(1, _end_of(self.images))


def _end_of(images: PromptImages) -> int:
    return images[-1].spans[-1].stop if images else 0


class WeightSyncCheck:
    """The check of one server's weight syncs. Both the server and the learner score the same token sequence.

    The "gap" is the mean absolute difference between their log-probs. The gap at the first sync is taken as the
    rounding noise between the two engines. Every later sync must pass three tests:

    1. If the learner's log-probs have changed, the server's must have changed too. This detects a lost update of any
       size and in any precision, unless other requests in the server's batch change its rounding.
    2. The gap must stay close to the noise. This detects that a part of the model is stale.
    3. If the learner's log-probs have changed by much more than the noise, the server's must have followed. The change
       is measured from a baseline, so that small updates add up until they are significant.
    """

    def __init__(self, usual_gap: float, max_gap: float) -> None:
        """Create the check. Test 2 always accepts a gap up to `usual_gap`, and never accepts one above `max_gap`."""
        self._usual_gap = usual_gap
        self._gap_limit = max_gap
        self._noise = _MIN_NOISE
        # The learner's log-probs at the first sync, or at the last one that had a significant change.
        self._baseline: np.ndarray | None = None
        # The server's and the learner's log-probs at the previous sync.
        self._previous: tuple[Sequence[float], np.ndarray] | None = None

    def verify(
        self, server_name: str, version: int, server_logprobs: Sequence[float], learner_logprobs: Sequence[float]
    ) -> None:
        """Raise `RunError` if the server's log-probs show that it doesn't have the learner's weights."""
        learner = np.array(learner_logprobs)
        gap = _mean_difference(np.array(server_logprobs), learner)
        change = 0.0 if self._baseline is None else _mean_difference(learner, self._baseline)
        is_significant = change > _SIGNIFICANCE_FACTOR * self._noise

        if self._only_the_learner_changed(server_logprobs, learner):
            raise _sync_error(version, f"the log-probs of {server_name} are unchanged", change)
        is_within_limit = gap <= self._gap_limit  # false for NaN
        allowed_lag = max(_MAX_GAP_FRACTION * change, _SIGNIFICANCE_FACTOR / 2 * self._noise)
        if not is_within_limit or (is_significant and gap > allowed_lag):
            symptom = f"the log-probs of {server_name} differ from the learner's by {gap:.2g} on average"
            raise _sync_error(version, symptom, change)

        is_first_sync = self._baseline is None
        if is_first_sync:
            self._noise = max(gap, _MIN_NOISE)
            self._gap_limit = min(self._gap_limit, max(self._usual_gap, _SIGNIFICANCE_FACTOR * gap))
        if is_first_sync or is_significant:
            self._baseline = learner
        self._previous = (server_logprobs, learner)

    def _only_the_learner_changed(self, server_logprobs: Sequence[float], learner: np.ndarray) -> bool:
        if self._previous is None:
            return False
        previous_server, previous_learner = self._previous
        learner_changed = _mean_difference(learner, previous_learner) > _SIGNIFICANCE_FACTOR * _MIN_NOISE
        return learner_changed and server_logprobs == previous_server


def _mean_difference(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.abs(first - second).mean())


def _sync_error(version: int, symptom: str, change: float) -> RunError:
    return RunError(
        f"the weight sync after step {version} failed: on a test sequence, {symptom}. Training has changed the "
        f"learner's by {change:.2g}. The server must run the same architecture, without quantization, and with an LM "
        "head that is not tied to the embeddings. For images, it must have the processor settings of docs/vllm.md."
    )
