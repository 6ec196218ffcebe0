"""A run resumes on another day, and after a release that renders its prompts differently."""

import json
import os
import runpy
import shutil
from datetime import datetime
from pathlib import Path
from unittest import mock

import pytest

import rollgrove
from rollgrove.compat.trl import GRPOConfig, GRPOTrainer
from rollgrove.preflight.checks import run_preflight
from rollgrove.preflight.earlier_runs import match_data
from rollgrove.preflight.user_objects import collect_user_objects
from rollgrove.runs.folder import RunFolder

STORED = Path(__file__).parents[1] / "stored"
writer = runpy.run_path(str(STORED / "write_prompt_runs.py"))
train = writer["train"]
rows_of = writer["rows_of"]


@pytest.fixture(autouse=True)
def stored_runs(tmp_path, monkeypatch):
    shutil.copytree(STORED / "prompts-49cc34d", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def folder_of(job):
    (folder,) = Path("runs").glob(f"slurm-{job}-*")
    return folder.absolute()


def preflight(job, overrides=None, rows=None):
    """Plan a second step of a stored run, which is named as the output."""
    settings, objects = writer["arguments"](job, rows)
    data = {"data.train": objects["data"], "data.eval": objects["eval_data"]}
    user_objects = collect_user_objects(objects["model"], objects["tokenizer"], data, None)
    settings |= {"output": str(folder_of(job)), "train.steps": 2} | (overrides or {})
    return run_preflight(rollgrove.load_config({}, settings, user_objects.overrides), user_objects)


def first_prompt(run, step):
    sample = json.loads((run.path / f"rollouts/step-{step:06}.jsonl").read_text().splitlines()[0])
    return "".join(writer["TOKENS"][token] for token in sample["prompt_tokens"])


def notices(run):
    return " ".join(json.loads((run.path / "run.json").read_text())["plan"]["notices"])


def on_day(day):
    return mock.patch("rollgrove.data.rendering.datetime", mock.Mock(now=lambda: datetime(2027, 5, day, 23, 59)))


def eval_ids(run):
    return {record["eval/test_id"] for record in run.metrics if "eval/test_id" in record}


def test_a_version_1_run_with_a_tools_column_resumes_with_a_notice():
    folder = folder_of("tools")
    run = train("tools", {"train.steps": 2})
    assert run.path == folder
    assert "add" not in first_prompt(run, 1) and '"name": "add"' in first_prompt(run, 2)
    assert "the prompts now include their row's tools" in notices(run)
    assert "has thinking, which the model's chat template never reads" in notices(run)

    again = train("tools", {"train.steps": 3})
    assert again.path == folder and "earlier release" not in notices(again)


def test_a_version_1_run_can_keep_its_prompts():
    result = preflight("tools", {"data.chat_columns": []})
    assert result.checkpoint.step == 1
    assert not [notice for notice in result.notices if "earlier release" in notice or "evaluation" in notice]


@pytest.mark.parametrize("job", ["tools", "dated"])
@pytest.mark.parametrize("change", [{"prompt": "9+9="}, {"answer": "0"}, {"tools": [{"name": "other"}]}])
def test_a_version_1_run_with_any_changed_row_is_refused(job, change):
    for index in range(4):
        rows = rows_of(job)
        rows[index] |= change
        with pytest.raises(rollgrove.InputError, match=r"data\.train has other rows"):
            preflight(job, rows=rows)


def test_a_version_1_run_keeps_its_date_its_folder_and_its_test_id():
    folder = folder_of("dated")
    for step in (2, 3):
        with on_day(step):
            run = train("dated", {"train.steps": step})
        assert run.path == folder and first_prompt(run, step).startswith("Today is 14 Mar 2026.")
    assert len(eval_ids(run)) == 1 and "earlier release" not in notices(run)

    evaluation = rollgrove.evaluate(run, {"output": "scores"}, data=rows_of("dated")[:1])
    assert {evaluation.scores["test_id"]} == eval_ids(run)


def test_the_date_of_a_version_1_run_is_found_in_whatever_it_stored():
    folder = folder_of("dated")
    run_info = json.loads((folder / "run.json").read_text())
    (folder / "rollouts").rename("rollouts")
    assert preflight("dated").train_dataset.dates.prompt == datetime(2026, 3, 14)

    del run_info["plan"]["in_words"]
    (folder / "run.json").write_text(json.dumps(run_info))
    written = datetime(2026, 3, 20).timestamp()
    os.utime(folder / "run.json", (written, written))
    with mock.patch("rollgrove.preflight.prompt_setup._MAX_RUN_AGE_DAYS", 5):
        assert "the date in the prompts was not stored" in " ".join(preflight("dated").notices)

    Path("rollouts").rename(folder / "rollouts")
    assert preflight("dated").train_dataset.dates.prompt == datetime(2026, 3, 14)


def test_a_new_run_keeps_the_date_of_its_start():
    shutil.rmtree("runs")
    with on_day(1):
        first = train("dated")
    with on_day(2):
        resumed = train("dated", {"train.steps": 2})
        other = train("dated", {"output": "other"})
    assert resumed.path == first.path and first_prompt(resumed, 2).startswith("Today is 01 May 2027.")
    assert first_prompt(other, 1).startswith("Today is 02 May 2027.")
    assert len(eval_ids(resumed) | eval_ids(other)) == 1


def test_a_version_1_run_with_objects_is_compared_with_its_samples():
    other_prompts = [row | {"prompt": "9+9="} for row in rows_of("objects")]
    other_answers = [row | {"answer": "0"} for row in rows_of("objects")]
    for rows in (other_prompts, other_answers, rows_of("objects")[:3]):
        with pytest.raises(rollgrove.InputError, match=r"data\.train has other rows"):
            preflight("objects", rows=rows)

    folder = folder_of("objects")
    run = train("objects", {"train.steps": 2})
    assert run.path == folder and "compared only by its number of rows" in notices(run)

    # From now on, the objects are compared too.
    assert preflight("objects", {"train.steps": 3}).checkpoint.step == 2
    with pytest.raises(rollgrove.InputError, match=r"data\.train has other rows"):
        preflight("objects", rows=[row | {"board": writer["Board"](4)} for row in rows_of("objects")])


@pytest.mark.parametrize("extra_rows", [0, 1])
def test_any_noted_change_lets_a_version_1_run_resume(extra_rows):
    earlier = preflight("dated")
    rows = [row | {"topic": "décodé"} for row in rows_of("dated")[extra_rows:]]
    dataset = preflight("dated", {"output": "other"}, rows).train_dataset
    assert match_data(dataset, earlier.inputs.earlier_runs).notices == []

    dataset.note_change("the file is now read as cp1251", extra_rows=extra_rows)
    match = match_data(dataset, earlier.inputs.earlier_runs)
    assert match.stored_fingerprint == earlier.train_dataset.fingerprint
    assert "the file is now read as cp1251" in match.notices[0]


def test_a_trl_program_renders_the_tools_and_continues_the_prefill(capsys):
    _, objects = writer["arguments"]("tools")
    prefill = [{"role": "user", "content": "1+1="}, {"role": "assistant", "content": "It is"}]
    rows = [row | {"prompt": prefill} for row in rows_of("tools")]
    sizes = {"max_steps": 1, "num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 2}
    args = GRPOConfig("out", use_cpu=True, bf16=False, report_to="none", chat_template_kwargs={"thinking": 0}, **sizes)

    def length(completions, **_):
        return [len(completion[0]["content"]) for completion in completions]

    GRPOTrainer(objects["model"], length, args, rows, processing_class=objects["tokenizer"]).train()
    (folder,) = Path("out/rollgrove").iterdir()
    prompt = first_prompt(RunFolder(folder), 1)
    assert '"name": "add"' in prompt and prompt.endswith("user: 1+1=<end>assistant: It is")
    assert "Did you mean enable_thinking?" in capsys.readouterr().out


def test_a_reward_worker_gets_an_object_whose_class_it_cannot_import():
    class Board:
        size = 3

    def board_size(completion, row):
        return row["board"].size * isinstance(row["board"], Board)

    settings, objects = writer["arguments"]("objects", [{"prompt": "1+1=", "board": Board()}] * 2)
    objects |= {"reward": board_size, "eval_data": None}
    run = rollgrove.train(None, settings | {"output": "new", "reward.workers": 1}, **objects)
    assert run.metrics[-1]["reward/mean"] == 3
