"""The memory cap of reward workers."""

import mmap
import subprocess
import sys
import time

import pytest
from support.components import config_with
from support.rewards import score_trajectories

from rollgrove import InputError
from rollgrove.runs.identity import experiment
from rollgrove.types import Trajectory


def test_a_call_that_takes_too_much_memory_fails_and_its_worker_is_replaced():
    def reward(completion):
        if completion == "fills":
            data = b"x" * 300_000_000
            time.sleep(100)
            return len(data)
        if completion == "child fills":
            subprocess.run([sys.executable, "-c", "import time; data = b'x' * 300_000_000; time.sleep(100)"])
        with mmap.mmap(-1, 2_000_000_000, flags=mmap.MAP_PRIVATE):  # only addresses, as CUDA reserves them
            time.sleep(0.3)
        return 1

    trajectories = [Trajectory(text=text) for text in ("fills", "child fills", "reserves")]
    *failed, fine = score_trajectories(reward, trajectories, workers=1, max_memory_gb=0.1)
    assert all("more than 0.1 GB of memory (reward.max_memory_gb)" in score.error for score in failed)
    assert fine.reward == 1


def test_what_a_reward_loads_at_its_start_is_not_counted(tmp_path):
    (tmp_path / "big.py").write_text(
        "import time\nMODEL = b'x' * 200_000_000\n\ndef reward(completion):\n    time.sleep(0.3)\n    return 1\n"
    )
    (score,) = score_trajectories(f"{tmp_path}/big.py:reward", [Trajectory()], workers=1, max_memory_gb=0.1)
    assert score.reward == 1


def test_the_cap_may_change_on_resume_and_needs_workers():
    assert experiment(config_with(["reward.workers=1", "reward.max_memory_gb=9"])) == experiment(config_with())
    with pytest.raises(InputError, match="no worker processes to limit"):
        config_with(["reward.workers=0", "reward.max_memory_gb=9"])
