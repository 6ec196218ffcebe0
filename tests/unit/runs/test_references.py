from pathlib import Path

import pytest

from rollgrove import InputError, load_config
from rollgrove.runs.checkpoints import Checkpoint, write_state
from rollgrove.runs.references import find_run, require_run


def make_run(name, steps=(), best=None):
    run = Path(name)
    run.mkdir()
    (run / "run.json").write_text("{}")
    for step in steps:
        folder = run / "checkpoints" / f"step-{step:06}"
        folder.mkdir(parents=True)
        write_state(folder, Checkpoint(folder, step, {}, {}), {})
    if best:
        (run / "best.json").write_text(f'{{"format": 1, "step": {best}, "metric": "eval/reward", "value": 0.5}}')


@pytest.fixture(autouse=True)
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    make_run("run", [2, 10, 20], best=10)
    make_run("12:30", [4, 5])
    make_run("12")
    make_run("stale", [3], best=1)


@pytest.mark.parametrize(
    ("name", "folder", "step", "checkpoint"),
    [
        ("run", "run", None, 20),
        ("run:2", "run", 2, 2),
        ("run/:002", "run", 2, 2),
        ("~/run:best", "run", 10, 10),
        (Path("run/checkpoints/step-000010"), "run", 10, 10),
        ("12:30", "12:30", None, 5),
        ("12:30:4", "12:30", 4, 4),
    ],
)
def test_names_of_runs_and_steps(name, folder, step, checkpoint):
    reference = require_run(name)
    assert (reference.run.path, reference.step) == (Path(folder).absolute(), step)
    assert reference.checkpoint().step == checkpoint


@pytest.mark.parametrize("name", ["arithmetic", "absent:3", ":3", "run/checkpoints", "a\0b:1", "x" * 5000])
def test_other_names_are_no_run(name):
    assert find_run(name) is None
    with pytest.raises(InputError, match="RUN, RUN:STEP or RUN:best"):
        require_run(name)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("run:3", "no checkpoint of step 3. Saved steps: 2, 10, 20"),
        ("run:0", "no checkpoint of step 0. Saved steps: 2, 10, 20"),
        ("run:-1", "not a step .* Saved steps: 2, 10, 20"),
        ("run:", "not a step"),
        ("run/checkpoints/last", "no checkpoint 'last'. Saved steps: 2, 10, 20"),
        ("12:30:best", "checkpoint.keep_best.* Saved steps: 4, 5"),
        ("stale:best", "no checkpoint of step 1. Saved steps: 3"),
        ("12", "has no checkpoint"),
        ("12:1", "Saved steps: none"),
    ],
)
def test_a_missing_step_lists_those_that_exist(name, message):
    with pytest.raises(InputError, match=message):
        require_run(name).checkpoint()


def test_a_damaged_step_is_refused_if_named_and_skipped_otherwise():
    Path("run/checkpoints/step-000020/state.json").write_text("{")
    assert require_run("run").checkpoint().step == 10
    with pytest.raises(InputError, match="damaged"):
        require_run("run:20").checkpoint()


def test_a_step_is_no_config():
    with pytest.raises(InputError, match="--from run:2"):
        load_config("run:2")
