"""How long completions get, and from that, how much KV cache the running ones are going to need."""

import numpy as np
from numpy.typing import NDArray

from rollgrove.types import Floats

_BINS = 64
# The prior counts as this many completions. It says that a completion ends anywhere up to the limit with equal
# probability, except for this share, which reaches the limit.
_PRIOR_WEIGHT = 2.0
_PRIOR_SHARE_AT_LIMIT = 0.25
# Older lengths fade, since they change as the model learns.
_HISTORY = 2048
# Standard deviations of the forecast to leave free. Without a margin, every second peak would cause preemptions.
_MARGIN = 0.5


class LengthStatistics:
    """A Kaplan-Meier estimate of completion lengths, in bins.

    The completions that are still running count too. The finished ones alone would be too short, since they end first.
    """

    def __init__(self, max_new_tokens: int) -> None:
        self._edges = np.linspace(0, max_new_tokens, _BINS + 1)
        self._ended = np.zeros(_BINS)
        prior_survival = np.linspace(1, _PRIOR_SHARE_AT_LIMIT, _BINS + 1)
        self._prior_hazard = 1 - prior_survival[1:] / prior_survival[:-1]

    def record(self, length: int) -> None:
        self._ended[min(_BINS - 1, int(length / self._edges[1]))] += 1
        if self._ended.sum() > _HISTORY:
            self._ended /= 2

    def forecast(self, generated: NDArray[np.int64]) -> "Forecast":
        """`generated` has the number of tokens so far of each completion that has not finished."""
        progress = np.clip(generated[:, None] / self._edges[1] - np.arange(_BINS), 0, 1)
        at_risk = self._ended[::-1].cumsum()[::-1] + progress.sum(0)
        hazard = (self._ended + _PRIOR_WEIGHT * self._prior_hazard) / (at_risk + _PRIOR_WEIGHT)
        return Forecast(self._edges, np.cumprod(np.r_[1, 1 - hazard], dtype=np.float64))


class Forecast:
    """The number of generated tokens that a set of completions holds together: now, and at later decode steps."""

    def __init__(self, edges: Floats, survival: Floats) -> None:
        """`survival[i]` is the probability that a completion gets longer than `edges[i]` tokens."""
        self._edges = edges
        self._survival = np.maximum(survival, 1e-12)
        self._mean = np.zeros(len(edges))
        self._variance = np.zeros(len(edges))

    def add(self, generated: NDArray[np.int64], limits: NDArray[np.int64]) -> None:
        """Add completions that have `generated` tokens so far, and may reach `limits`."""
        lengths = generated[:, None] + self._edges
        alive = np.interp(lengths, self._edges, self._survival)
        alive = alive / alive[:, :1]
        # A completion holds the most just before its limit, which can lie between two edges.
        alive[lengths >= limits[:, None] + self._edges[1]] = 0
        held = np.minimum(lengths, limits[:, None])
        self._mean += (alive * held).sum(0)
        self._variance += (alive * (1 - alive) * held**2).sum(0)

    def peak_growth(self) -> float:
        """How many more tokens than now they are likely to hold at their peak."""
        return float((self._mean + _MARGIN * np.sqrt(self._variance)).max() - self._mean[0])
