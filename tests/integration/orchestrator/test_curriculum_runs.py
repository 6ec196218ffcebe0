"""Whole runs with a curriculum: resuming, branching, a mix of tasks, and TTRL."""

import itertools
import signal
import subprocess
import sys
from collections import Counter

import pytest
from support.project import assert_same_run, configure

from rollgrove.errors import RunError
from rollgrove.rollout.builtin.sampler import BuiltinSampler

# The verdict depends only on the row, so it is the same for stale samples. Rows that begin with 12 always fail.
BY_ROW = """
def correct(completion, prompt):
    return float(not prompt.startswith("12"))

def digits(completion):
    return sum(map(str.isdigit, completion)) / 10
"""
TASKS = "tasks=[{name: a, weight: 0.7, data: {train: train.jsonl}}, {name: b, weight: 0.3, data: {train: test.jsonl}}]"


@pytest.fixture
def project(project):
    (project.path / "by_row.py").write_text(BY_ROW)
    rewards = "reward.functions=[by_row.py:correct, by_row.py:digits]"
    configure(project, rewards, "curriculum.revisit_every=4", "train.steps=12", "rollout.max_new_tokens=3")
    return project


def drawn(project, output, after=0):
    samples = [sample for sample in project.samples(output) if sample["sample"] == 0 and sample["step"] > after]
    return [(sample["step"], sample.get("task"), sample["prompt"]) for sample in samples]


def test_a_stopped_run_and_a_branch_go_on_as_the_unbroken_run(project, monkeypatch, capsys):
    configure(project, "algorithm.max_resamples=1")
    run = project.train("output=unbroken", "checkpoint={every: 5, keep: null}")
    assert "curriculum: a prompt with a pass rate above 0.9 is drawn in only 1 of 4 passes" in capsys.readouterr().out
    assert (run.metrics[-1]["curriculum/solved"], run.metrics[-1]["curriculum/in_range"]) == (3, 3)
    is_unsolved = Counter(prompt.startswith("12") for _, _, prompt in drawn(project, "unbroken", after=3))
    assert is_unsolved[True] > 2 * is_unsolved[False] > 0

    steps = itertools.count(1)

    async def fail_once(sampler):
        if next(steps) == 3:  # Step 3 has its results by now, but the error saves step 2.
            raise RunError("injected")

    monkeypatch.setattr(BuiltinSampler, "release_memory", fail_once)
    with pytest.raises(RunError, match="injected"):
        project.train()
    project.train()
    assert_same_run(project, "run")

    project.train("output=branch", branch_from="unbroken:5")
    assert drawn(project, "branch") == drawn(project, "unbroken", after=5)
    anew = project.train("output=anew", "train.steps=6", "reward.functions=exact", branch_from="unbroken:5")
    assert anew.metrics[-1]["curriculum/unseen"] >= 2


def test_a_killed_asynchronous_run_of_two_tasks_draws_the_same_prompts(project, warm_start):
    configure(project, "data=null", TASKS, "rollout.max_staleness=2", "train={steps: 20, prompts_per_step: 3}")
    run = project.train("output=unbroken")
    expected = drawn(project, "unbroken")
    assert Counter(task for _, task, _ in expected[:30]) == {"a": 21, "b": 9}
    assert run.metrics[-1]["tasks/b/curriculum/solved"] == 5

    command = [sys.executable, "-m", "rollgrove", "train", "config.yaml", "checkpoint.every=3"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.startswith("step  4/"))
        warm_start.program_of(process).kill()
    assert process.returncode == -signal.SIGKILL
    project.train("train.steps=14")  # The last steps of a run have no later ones in flight.
    project.train()
    assert drawn(project, "run") == expected

    project.train("output=branch", "train.steps=13", branch_from="unbroken:10")
    assert drawn(project, "branch") == [draw for draw in expected if 10 < draw[0] <= 13]


def test_under_ttrl_the_labels_do_not_change_the_draws(project):
    configure(project, "reward.functions=last_number", "ttrl.votes_per_prompt=4", "curriculum.max_pass_rate=0.3")
    configure(project, "rollout.max_new_tokens=12")
    run = project.train("output=labelled")
    project.write_rows("train.jsonl", [{"prompt": row["prompt"]} for row in project.lines("train.jsonl")])
    project.train()
    assert drawn(project, "run") == drawn(project, "labelled")
    assert any(record["curriculum/solved"] and record["curriculum/in_range"] for record in run.metrics)
