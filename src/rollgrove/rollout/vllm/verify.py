"""Checking a sync by its effect, since vLLM can answer 200 to a reload and keep old weights."""

from collections.abc import Sequence

import numpy as np

from rollgrove.errors import RunError

_FLOAT_NOISE = 1e-6
# A difference of this many times the noise is no rounding.
_CLEAR = 10
_SHORTFALL = 0.25


class SyncCheck:
    """For one server. The gap at its first sync is the noise between the two engines. After that:

    - The gap must stay near the noise, which finds a part of the model that is stale.
    - If the learner's log-probs change, the server's must. That finds a lost update of any size, in any precision,
      unless other requests in the batch disturb the rounding.
    - The server must follow the learner's moves. One that hides in the noise adds up with the next ones.
    """

    def __init__(self, usual_gap: float, max_gap: float) -> None:
        self._usual_gap, self._limit = usual_gap, max_gap
        self._noise = _FLOAT_NOISE
        self._anchor: np.ndarray | None = None
        self._last: tuple[Sequence[float], np.ndarray] | None = None

    def verify(self, name: str, version: int, served: Sequence[float], learned: Sequence[float]) -> None:
        now = np.array(learned)
        gap = float(np.abs(np.array(served) - now).mean())
        moved = 0.0 if self._anchor is None else float(np.abs(now - self._anchor).mean())
        clear = moved > _CLEAR * self._noise
        unmoved = self._last and served == self._last[0] and np.abs(now - self._last[1]).mean() > _CLEAR * _FLOAT_NOISE
        if unmoved or not gap <= self._limit or (clear and gap > max(_SHORTFALL * moved, _CLEAR / 2 * self._noise)):
            how = "are as before, while" if unmoved else f"differ from the learner's by {gap:.2g} on average, and"
            raise RunError(
                f"the weight sync after step {version} failed: on a probe, the log-probs of {name} {how} training "
                f"has moved them by {moved:.2g}. It must serve the same architecture, without quantization, and with "
                "an output layer that is not tied to the embeddings."
            )
        if self._anchor is None:
            self._noise = max(gap, _FLOAT_NOISE)
            self._limit = min(self._limit, max(self._usual_gap, _CLEAR * gap))
        if clear or self._anchor is None:
            self._anchor = now
        self._last = served, now
