"""A 95% interval for the mean difference between paired scores.

The paired t interval fails when few prompts change. If 3% of the prompts go from wrong to right, then 40% of the eval
sets with 30 prompts show no change, and the t interval is then [0, 0]. A bootstrap fails in the same way.

So this is a score interval, like Wilson's for a proportion. A candidate mean is tested with the variance of the most
likely distribution that has this mean. That distribution may give some weight to a large change that no prompt has
shown. For right-or-wrong scores this is Tango's interval for paired proportions, with Student's quantile. When many
prompts change, it is close to the t interval.
"""

import statistics

import numpy as np

from rollgrove.types import Floats

MIN_PROMPTS = 2
_BISECTION_STEPS = 50


def paired_interval(baseline: Floats, scores: Floats) -> tuple[float, float]:
    """Return the interval of the mean of `scores - baseline`. Both are [prompts], with at least `MIN_PROMPTS`."""
    differences = scores - baseline
    largest_change = _largest_change(baseline, scores)
    return _lower_end(differences, largest_change), -_lower_end(-differences, largest_change)


def _largest_change(baseline: Floats, scores: Floats) -> float:
    """Return the largest change of one prompt's score that the interval allows for. Rewards have no known range."""
    levels = np.unique([baseline, scores])
    if len(levels) == 1:  # Every score is the same, as when all answers are wrong.
        return abs(float(levels[0])) or 1.0
    largest_seen = np.abs(scores - baseline).max()
    # With a small bonus on top of a right-or-wrong reward, all changes seen may be small. The gap between the wrong
    # and the right answers shows how large one can be.
    largest_gap = np.diff(levels).max()
    # The fewer prompts have changed, the less they say about the size of a change.
    share_unchanged = np.mean(scores == baseline)
    return float(max(largest_seen, largest_gap, share_unchanged * (levels[-1] - levels[0])))


def _lower_end(differences: Floats, largest_change: float) -> float:
    """Return the lowest mean that the score test does not reject."""
    num_prompts = len(differences)
    mean = differences.mean()
    threshold = _student_quantile(num_prompts - 1) ** 2

    def is_rejected(candidate: float) -> bool:
        # The most likely distribution with this mean gives each prompt a weight in proportion to
        # 1 / (1 + tilt * residual), and the test statistic is num_prompts * tilt * (mean - candidate).
        critical_tilt = threshold / (num_prompts * (mean - candidate))
        if critical_tilt * (candidate + largest_change) >= 1:
            return False  # A smaller tilt is enough, with some weight on a loss of `largest_change`.
        # The weighted sum falls as the tilt grows, and is 0 at the tilt that gives the candidate mean.
        residuals = differences - candidate
        return bool(np.sum(residuals / (1 + critical_tilt * residuals)) > 0)

    rejected = -largest_change
    accepted = float(mean)
    for _ in range(_BISECTION_STEPS):
        middle = (rejected + accepted) / 2
        if not rejected < middle < accepted:
            break
        if is_rejected(middle):
            rejected = middle
        else:
            accepted = middle
    return accepted


def _student_quantile(degrees: int) -> float:
    """Return the 97.5% quantile of Student's t, by Fisher's expansion: within 1% from 3 degrees of freedom on."""
    z = statistics.NormalDist().inv_cdf(0.975)
    terms = (z, (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384)
    return float(sum(term / degrees**power for power, term in enumerate(terms)))
