import pytest

from rollgrove.monitor.report.curves import build_curves


@pytest.mark.parametrize("length", [1, 2, 3, 50, 51, 999])
def test_a_downsampled_curve_keeps_its_first_and_last_point(length):
    curves, _ = build_curves([{"step": n, "x": n * n, "y": None} for n in range(length)], max_bytes=0)
    steps, values = curves["x"]
    assert steps == sorted(set(steps)) and len(steps) <= 52 and (length > 50 or len(steps) == length)
    assert (values[0], values[-1]) == (0, pytest.approx((length - 1) ** 2, rel=1e-4))
