import json
import subprocess
import sys

import pytest
from support.paths import ROOT

pytestmark = pytest.mark.gpu


def test_kernels_and_host_waits_stay_within_their_budgets(tmp_path):
    script = ROOT / "benchmarks" / "gpu.py"
    done = subprocess.run([sys.executable, script, "--counts", "--json"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    counts = json.loads(done.stdout)
    assert 28 * 10 < counts["decode_kernels"] <= 450 and 0 < counts["decode_host_waits"] <= 0.25
    assert 28 * 30 < counts["train_kernels"] <= 3000 and counts["train_host_waits"] <= 2
    assert counts["decode_host_us_per_token"] > 0  # a time, so its target is no test
