import pytest

from rollgrove.monitor.report.curves import curves


@pytest.mark.parametrize("length", [1, 2, 3, 50, 51, 999])
def test_a_thinned_curve_keeps_its_ends(length):
    steps, values = curves([{"step": n, "x": n * n, "y": None} for n in range(length)], 0)[0]["x"]
    assert steps == sorted(set(steps)) and len(steps) <= 52 and (length > 50 or len(steps) == length)
    assert (values[0], values[-1]) == (0, pytest.approx((length - 1) ** 2, rel=1e-4))
