import json
import os
import sys
import time

import gpu_offline
from gpu_parts import Runner

PARTS = """
import os
import time

def raises(part):
    part.record("step", seconds=1)
    raise ValueError("a planted error")

def crashes(part):
    os._exit(3)

def hangs(part):
    time.sleep(60)

def works(part, value):
    print("progress")
    part.record("step", value=value)
"""


def test_a_failing_part_is_recorded_and_the_others_run(tmp_path, monkeypatch, capfd):
    (tmp_path / "planted.py").write_text(PARTS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    results_file = tmp_path / "results.jsonl"
    results_file.write_text('{"part": "of an earlier run"}\n')
    runner = Runner(results_file, "cpu", "the hardware", rehearsal=True, total_seconds=100)
    runner.run("raises", "planted:raises", 30)
    runner.run("crashes", "planted:crashes", 30)
    runner.run("hangs", "planted:hangs", 1)
    runner.run("works", "planted:works", 30, value=7)
    results = runner.results()
    assert [(result["part"], result.get("error", result["kind"])) for result in results] == [
        ("raises", "step"),
        ("raises", "ValueError: a planted error"),
        ("crashes", "its process ended with status 3"),
        ("hangs", "stopped at its time limit of 1 s"),
        ("works", "step"),
        ("works", "finished"),
    ]
    assert all(result["hardware"] == "the hardware" and "meaningless" in result["warning"] for result in results)
    assert [json.loads(line) for line in capfd.readouterr().out.splitlines()] == results


def test_the_offline_runner_keeps_to_its_time_limit(monkeypatch):
    assert max(gpu_offline.SECONDS.values()) < 8 * 60
    assert sum(gpu_offline.SECONDS.values()) < 22 * 60
    monkeypatch.setattr(gpu_offline, "GRACE_SECONDS", 0.5)
    deaf = "import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(60)"
    started = time.monotonic()
    assert gpu_offline.run_logged([sys.executable, "-c", deaf], dict(os.environ), print, seconds=1.5) == 124
    assert time.monotonic() - started < 10
