"""Checking a sync by its effect, since vLLM can answer 200 to a reload and keep old weights."""

from collections.abc import Sequence

import numpy as np

from rollgrove.errors import RunError

_FLOAT_NOISE = 1e-6
# A difference of this many times the noise is no rounding.
_CLEAR = 10
_SHORTFALL = 0.25


class SyncCheck:
    """For one server. The gap at its first sync is the noise between the two engines.

    Later the gap must stay near that, which finds a part of the model that is stale. And the server must follow the
    learner's moves, which finds a lost update of any size: one that hides in the noise adds up with the next ones.
    """

    def __init__(self, usual_gap: float, max_gap: float) -> None:
        self._usual_gap, self._limit = usual_gap, max_gap
        self._noise = _FLOAT_NOISE
        self._anchor: np.ndarray | None = None

    def verify(self, name: str, version: int, served: Sequence[float], learned: Sequence[float]) -> None:
        now = np.array(learned)
        gap = float(np.abs(np.array(served) - now).mean())
        moved = 0.0 if self._anchor is None else float(np.abs(now - self._anchor).mean())
        clear = moved > _CLEAR * self._noise
        if not gap <= self._limit or (clear and gap > max(_SHORTFALL * moved, _CLEAR / 2 * self._noise)):
            since = f", while training has moved them by {moved:.2g}" if moved else ""
            raise RunError(
                f"the weight sync after step {version} failed: on a probe, the log-probs of {name} differ from the "
                f"learner's by {gap:.2g} on average{since}. It must serve the same architecture, without "
                "quantization, and with an output layer that is not tied to the embeddings."
            )
        if self._anchor is None:
            self._noise = max(gap, _FLOAT_NOISE)
            self._limit = min(self._limit, max(self._usual_gap, _CLEAR * gap))
        if clear or self._anchor is None:
            self._anchor = now
