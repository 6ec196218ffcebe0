"""A run of the first release resumes although its file is now read, or its tools are now described, differently."""

import json
import runpy
import shutil
from pathlib import Path

import pytest

import rollgrove

STORED = Path(__file__).parents[1] / "stored"
writer = runpy.run_path(str(STORED / "write_reading_runs.py"))


@pytest.fixture(autouse=True)
def stored_runs(tmp_path, monkeypatch):
    shutil.copytree(STORED / "reading-49cc34d", tmp_path, dirs_exist_ok=True)
    shutil.copytree(STORED / "prompts-49cc34d" / "start", tmp_path / "start")
    monkeypatch.chdir(tmp_path)


def resume(name, steps, overrides=None):
    """Return the notices of the resumed run."""
    settings, objects = writer["arguments"](name)
    run = rollgrove.train(None, settings | {"train.steps": steps} | (overrides or {}), **objects)
    assert [record["step"] for record in run.metrics] == list(range(1, steps + 1))
    return " ".join(json.loads((run.path / "run.json").read_text())["plan"]["notices"])


@pytest.mark.parametrize(
    ("name", "overrides", "change"),
    [
        ("cp1251", {}, "is now read as cp1251"),
        ("cp1251", {"data.encoding": "windows-1251"}, "is now read as windows-1251"),
        ("totals", {}, "line 6 is now left out as a row of totals. That leaves 4 prompts in place of 5"),
        ("calculator", {}, "the tools are described by the schemas of transformers"),
    ],
)
def test_the_run_resumes_with_one_notice(name, overrides, change):
    writer["write_data"](name)
    first_step = Path(name, "rollouts/step-000001.jsonl").read_bytes()
    assert change in resume(name, 2, overrides)
    assert Path(name, "rollouts/step-000001.jsonl").read_bytes() == first_step
    assert "earlier release" not in resume(name, 3, overrides)


@pytest.mark.parametrize("name", ["cp1251", "calculator"])
@pytest.mark.parametrize("numbers", [range(5), range(4, 8)])
def test_other_rows_are_refused(name, numbers):
    writer["write_data"](name, numbers)
    with pytest.raises(rollgrove.InputError, match=r"data\.train has other rows"):
        resume(name, 2)


def test_a_windows_1252_file_is_still_compared_in_full():
    for index in range(4):
        writer["write_data"]("cp1252", [9 if number == index else number for number in range(4)])
        with pytest.raises(rollgrove.InputError, match=r"data\.train has other rows"):
            resume("cp1252", 2)
    writer["write_data"]("cp1252")
    assert "earlier release" not in resume("cp1252", 2)
