import re
import subprocess
import sys

import pytest
import yaml
from support.rewards import both_ways

from rollgrove import InputError, RunError


def test_an_edit_during_the_run_does_not_reach_a_replaced_worker(project):
    code = "import os\ndef digits(completion):\n    if not os.path.exists('edited'):\n        open('edited', 'w')\n"
    code += "        open('rewards.py', 'w').close()\n        os._exit(1)\n    return 5\n"
    (project.path / "rewards.py").write_text(code)
    assert [record["reward/mean"] for record in project.train("reward.workers=1").metrics] == [5, 5]


@both_ways
def test_a_reward_that_always_raises_stops_the_run_with_traceback_and_sample(project, workers):
    (project.path / "rewards.py").write_text("def digits(completion, row):\n    return row['absent']\n")
    with pytest.raises(RunError) as error:
        project.train(f"reward.workers={workers}", "train.steps=50")
    for part in ('rewards.py", line 2', "KeyError: 'absent'", "prompt: '", "completion: '"):
        assert part in str(error.value)
    assert project.lines("run/metrics.jsonl") == []


def test_failed_samples_are_left_out_and_counted(project, capsys):
    run = project.train("reward.max_failure_rate=0.9", reward=lambda tokens: tokens[-1] / (tokens[0] % 3))
    samples = project.lines("run/rollouts/step-000001.jsonl")
    failed = [sample for sample in samples if sample["reward"] is None]
    assert 0 < len(failed) == run.metrics[0]["reward/failed"] < 8
    assert all(sample["advantage"] is None and "ZeroDivisionError" in sample["reward_error"] for sample in failed)
    assert run.metrics[0]["reward/mean"] == pytest.approx(sum(s["reward"] or 0 for s in samples) / (8 - len(failed)))
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_a_reward_that_breaks_midway_loses_no_step(project):
    calls = iter(range(24))
    with pytest.raises(RunError):
        project.train("train.steps=9", "reward.max_failure_rate=0", reward=lambda completion: next(calls))
    assert [path.name for path in (project.path / "run/checkpoints").iterdir()] == ["step-000003"]


def test_a_reward_file_can_import_its_neighbours_and_a_module_can_be_named(project):
    (project.path / "lib").mkdir()
    (project.path / "lib/neighbour_of_reward.py").write_text("BONUS = 5")
    (project.path / "lib/main.py").write_text("from neighbour_of_reward import BONUS\ndef f(completion): return BONUS")
    (project.path / "module_in_cwd.py").write_text("def g(completion): return 2")
    run = project.train("reward.workers=1", "reward.functions=['lib/main.py:f', 'module_in_cwd:g']")
    assert run.metrics[0]["reward/mean"] == 7


def test_a_file_that_fails_to_import_is_explained(project):
    (project.path / "rewards.py").write_text("\nimport absent_package")
    with pytest.raises(InputError, match=r"\(line 2\): ModuleNotFoundError: No module named 'absent_package'"):
        project.train()


@pytest.mark.slow
def test_a_closure_in_a_script_without_a_main_guard(project):
    script = "import rollgrove\nprint('once')\nk = 3\nrun = rollgrove.train('config.yaml', ['reward.workers=2'], "
    script += "reward=lambda completion: k)\nassert run.metrics[0]['reward/mean'] == 3"
    (project.path / "script.py").write_text(script)
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (done.stdout + done.stderr).count("once") == 1


def test_a_reward_that_was_written_for_another_trainer(project, capsys):
    def zipped(completions, answer, **kwargs):
        assert len(answer) == len(completions) and answer[0] == answer[-1]
        return [len(completion) / len(gold) for completion, gold in zip(completions, answer, strict=True)]

    def by_keyword(completions, **kwargs):
        return [a == b for a, b in zip(completions, kwargs["answer"], strict=False)]

    for reward in (zipped, by_keyword, lambda completions, answer: [*map(str.__eq__, completions, answer)]):
        with pytest.raises(InputError, match="seems to expect answer as a list") as refusal:
            project.train(reward=reward)
    capsys.readouterr()
    suggested_entry = yaml.safe_load(re.search(r"arguments: \{.*\}", str(refusal.value))[0])
    valid = [
        lambda completions, answer, tokens: [a == answer or len(b) for a, b in zip(completions, tokens, strict=True)],
        lambda completions, **_: [0] * len(completions),
        "last_number",
    ]
    assert project.train(reward=[{"function": zipped, **suggested_entry}, *valid]).metrics[0]["reward/failed"] == 0
    assert "notice" not in capsys.readouterr().out

    doubtful = [lambda completion, ground_truth=None: 0, lambda completions, answer, **_: [0] * len(completions)]
    project.train("output=doubtful", reward=doubtful)
    assert re.search(
        r"(?s)ground_truth, which keeps its default.*seems to expect answer as a list", capsys.readouterr().out
    )
    with pytest.raises(InputError, match=r"rewards\.py:function"):
        project.train("reward.functions=rewards.py")
