"""A forecast of how much KV cache the running completions will need, from the lengths of earlier completions.

The scheduler uses it to decide how many sequences to admit. The terms are those of survival analysis: "survival" is
the probability that a completion gets longer than some length, and "hazard" is the probability that a completion
which has reached a range of lengths ends in it.
"""

import numpy as np
from numpy.typing import NDArray

from rollgrove.types import Floats

_NUM_BINS = 64
# The prior has the weight of this many observed completions.
_PRIOR_WEIGHT = 2.0
# In the prior, this fraction of completions reaches `max_new_tokens`. The lengths of the others are uniform.
_PRIOR_FRACTION_AT_LIMIT = 0.25
# The counts are halved when their sum exceeds this. Old lengths must fade, since lengths change as the model learns.
_MAX_TOTAL_COUNT = 2048
# The safety margin, in standard deviations of the forecast. Without one, half of all peaks would cause preemptions.
_MARGIN_STDS = 0.5


class LengthStatistics:
    """A Kaplan-Meier estimate of the distribution of completion lengths, in bins of equal width.

    Running completions count too, as lower bounds. The finished ones alone would give too short an estimate, since
    short completions finish first.
    """

    def __init__(self, max_new_tokens: int) -> None:
        self._bin_edges = np.linspace(0, max_new_tokens, _NUM_BINS + 1)
        self._bin_width = self._bin_edges[1]
        self._finished_counts = np.zeros(_NUM_BINS)
        prior_survival = np.linspace(1, _PRIOR_FRACTION_AT_LIMIT, _NUM_BINS + 1)
        self._prior_hazard = 1 - prior_survival[1:] / prior_survival[:-1]

    def record(self, length: int) -> None:
        """Count a finished completion of `length` tokens."""
        bin_index = min(_NUM_BINS - 1, int(length / self._bin_width))
        self._finished_counts[bin_index] += 1
        if self._finished_counts.sum() > _MAX_TOTAL_COUNT:
            self._finished_counts /= 2

    def forecast(self, generated: NDArray[np.int64]) -> "Forecast":
        """Return an empty forecast with the current estimate. `generated` has the running completions' lengths."""
        # [running completions, bins]: the fraction of each bin that a running completion has passed through.
        passed = np.clip(generated[:, None] / self._bin_width - np.arange(_NUM_BINS), 0, 1)
        # [bins]: the number of completions that have reached each bin.
        reached = self._finished_counts[::-1].cumsum()[::-1] + passed.sum(0)
        hazard = (self._finished_counts + _PRIOR_WEIGHT * self._prior_hazard) / (reached + _PRIOR_WEIGHT)
        survival = np.cumprod(np.r_[1, 1 - hazard], dtype=np.float64)
        return Forecast(self._bin_edges, survival)


class Forecast:
    """The total number of generated tokens that a set of completions will have in the KV cache.

    It has a mean and a variance for each bin edge: entry `i` is for the time `bin_edges[i]` decode steps from now. A
    completion that has finished by then counts as 0.
    """

    def __init__(self, bin_edges: Floats, survival: Floats) -> None:
        """Create an empty forecast. `survival[i]` is the probability of a length above `bin_edges[i]` tokens."""
        self._bin_edges = bin_edges
        self._bin_width = bin_edges[1]
        self._survival = np.maximum(survival, 1e-12)  # `add` divides by it
        self._mean = np.zeros(len(bin_edges))
        self._variance = np.zeros(len(bin_edges))

    def add(self, generated: NDArray[np.int64], limits: NDArray[np.int64]) -> None:
        """Add completions that have `generated` tokens now, and can reach `limits`. Both are [completions]."""
        # All arrays below are [completions, bin edges].
        future_lengths = generated[:, None] + self._bin_edges
        survival = np.interp(future_lengths, self._bin_edges, self._survival)
        # The probability that a completion is still running then, given that it is running now.
        p_running = survival / survival[:, :1]
        # A completion is largest just before its limit, which can lie between two edges. So count it for one more bin.
        p_running[future_lengths >= limits[:, None] + self._bin_width] = 0
        cached_tokens = np.minimum(future_lengths, limits[:, None])

        self._mean += (p_running * cached_tokens).sum(0)
        self._variance += (p_running * (1 - p_running) * cached_tokens**2).sum(0)

    def peak_growth(self) -> float:
        """Return how many more tokens than now the completions are likely to have at their peak, with a margin."""
        peak = (self._mean + _MARGIN_STDS * np.sqrt(self._variance)).max()
        return float(peak - self._mean[0])
