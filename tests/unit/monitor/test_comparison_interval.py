"""The interval of a paired difference: against known formulas, and its coverage in simulated pairs of runs."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from interval_coverage import coverage

from rollgrove.monitor.comparison.interval import paired_interval

T_29 = 2.04523  # the 97.5% quantile of Student's t with 29 degrees of freedom


@pytest.mark.parametrize(
    ("scenario", "at_most", "usual_at_most"),
    [
        ("30 prompts, greedy: 15% gained, 10% lost", 0.98, 1),
        ("30 prompts, continuous rewards", 0.98, 1),
        ("30 prompts, each in 1 to 8 rows, 4 samples", 0.98, 0.85),
        # Here the interval errs on the wide side. The next test fixes its width.
        ("30 prompts, rare: 3% gained", 1, 0.7),
        ("30 prompts, rare: 5% gained, with a small bonus", 1, 0.85),
    ],
)
def test_coverage(scenario, at_most, usual_at_most):
    ours, usual = coverage(scenario, num_pairs=400)
    assert 0.92 <= ours <= at_most  # 400 pairs have a standard error of 1.1%
    assert usual <= usual_at_most


@pytest.mark.parametrize(("gained", "lost"), [(0, 0), (1, 0), (0, 4), (7, 3), (20, 1)])
def test_right_or_wrong_scores_give_tangos_interval(gained, lost):
    n = 30
    before = np.array([0.0] * gained + [1.0] * (n - gained))
    after = np.array([1.0] * (n - lost) + [0.0] * lost)

    def tango_statistic(delta):
        linear = -gained - lost + (2 * n - gained + lost) * delta
        share_lost = (math.sqrt(linear**2 + 8 * n * lost * delta * (1 - delta)) - linear) / (4 * n)
        return (gained - lost - n * delta) / math.sqrt(n * (2 * share_lost + delta * (1 - delta)))

    low, high = paired_interval(before, after)
    assert [tango_statistic(low), tango_statistic(high)] == pytest.approx([T_29, -T_29], abs=1e-4)


@given(st.lists(st.tuples(st.integers(-8, 8), st.integers(-8, 8)), min_size=2, max_size=40))
def test_the_interval_holds_the_mean_has_a_width_and_follows_the_scale(pairs):
    before, after = np.array(pairs).T / 8
    low, high = paired_interval(before, after)
    assert low <= (after - before).mean() <= high and low < high
    assert paired_interval(after, before) == pytest.approx((-high, -low))
    if before.any() or after.any():
        assert paired_interval(before * 1024, after * 1024) == pytest.approx((low * 1024, high * 1024))


def test_a_steady_gain_is_found_among_prompts_that_differ_much_more():
    before = np.linspace(0, 1, 30)
    low, high = paired_interval(before, before + 0.02)
    assert 0 < low < 0.02 and high == pytest.approx(0.02)
