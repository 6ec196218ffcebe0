"""What an earlier release stored still opens, and resumes to the results that the earlier release got.

Nothing that a release wrote under tests/stored/ may ever be changed. tests/stored/write_runs.py describes the folders,
and adds those of a new release. `format-1/` is older than that script, and its runs were given Python objects.
"""

import importlib.machinery
import json
import runpy
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import rollgrove

pytestmark = pytest.mark.slow

STORED = Path(__file__).parents[1] / "stored"
RELEASES = ["49cc34d"]
RUNS = ["sync", "async", "lora-kl", "ppo", "finished"]
writer = runpy.run_path(str(STORED / "write_runs.py"))
command = runpy.run_path(str(STORED / "write_api.py"))["command"]
read_lines = writer["read_lines"]


def work_in_copy(name, tmp_path, monkeypatch):
    shutil.copytree(STORED / name, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)


@pytest.fixture(params=RELEASES)
def release(request, tmp_path, monkeypatch):
    """Makes a copy of one release's stored folder the working directory."""
    work_in_copy(request.param, tmp_path, monkeypatch)


def read_json(path):
    return json.loads(Path(path).read_text())


def read_tensors(folder, prefix=""):
    """The tensors in the folder's safetensors files whose names begin with `prefix`."""
    tensors = {name: tensor for path in Path(folder).glob("*.safetensors") for name, tensor in load_file(path).items()}
    return {name: tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def assert_same_tensors(actual, expected):
    """The tolerance allows for another CPU's rounding. A lost optimizer state moves a weight by about 1e-2."""
    assert expected
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-4)


def assert_same_values(actual, expected):
    """`actual` has every key of `expected`, with the same value up to rounding. Timings may have any value."""
    assert set(expected) <= set(actual)
    for key, value in expected.items():
        if "time" in key.replace("timed_out", "") or "second" in key:
            continue
        if isinstance(value, float):
            assert actual[key] == pytest.approx(value, rel=2e-3, abs=1e-5), key
        else:
            assert actual[key] == value, key


def assert_holds(actual, expected, key=""):
    """`actual` has every setting of `expected`, at any depth, and may have more."""
    if isinstance(expected, dict):
        for name, value in expected.items():
            assert_holds(actual[name], value, f"{key}.{name}")
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_holds(actual_item, expected_item, key)
    elif isinstance(expected, str) and expected.startswith("/"):
        assert Path(actual).name == Path(expected).name, key  # the run has moved, and its inputs with it
    else:
        assert actual == expected, key


def assert_report_shows(run):
    """The report has the stored plan, metrics and completions. It embeds them as JSON."""
    command("report", run)
    page = Path(run, "report.html").read_text()
    texts = [text for _, text in read_json(f"{run}/run.json")["plan"]["in_words"]]
    texts += ["reward/mean", "eval/reward"]
    for path in (*Path(run).glob("rollouts/*"), *Path(run).glob("eval/*")):
        texts += [sample[field] for sample in read_lines(path) for field in ("prompt", "text")]
    assert [text for text in texts if json.dumps(text).replace("<", "\\u003c") not in page] == []


@pytest.mark.parametrize("name", RUNS)
def test_config_and_report(release, name):
    (evaluation_config,) = Path(name).glob("evaluations/*/config.yaml")
    for path in (Path(name, "config.yaml"), evaluation_config):
        assert_holds(rollgrove.load_config(path).model_dump(mode="json"), yaml.safe_load(path.read_text()))
    assert_report_shows(name)


@pytest.mark.parametrize("name", RUNS)
def test_evaluation_gives_the_stored_scores(release, name):
    (stored,) = Path(name).glob("evaluations/*")
    evaluation = rollgrove.evaluate(name)
    scores = read_json(stored / "scores.json")
    del scores["format"]
    assert_same_values(read_json(evaluation.path / "scores.json"), scores)
    tokens = [[sample["tokens"] for sample in read_lines(path / "samples.jsonl")] for path in (stored, evaluation.path)]
    assert tokens[0] == tokens[1]


@pytest.mark.parametrize("name", RUNS)
def test_resuming_gives_the_results_of_that_release(release, name):
    expected = read_json(f"expected/{name}.json")
    history = read_lines(f"{name}/metrics.jsonl")
    overrides = ["train.steps=4", "log.trackers=[]"]
    # Of an asynchronous run, only the first step after the resume does not depend on timing.
    callback = writer["after_first_resumed_step"] if name == "async" else None
    run = rollgrove.train(name, overrides, callback=callback)

    assert run.path == Path(name).absolute()
    assert run.metrics[: len(history)] == history
    for record, expected_record in zip(run.metrics[len(history) :], expected["metrics"], strict=True):
        assert_same_values(record, expected_record)
    assert_same_values(run.summary, expected["summary"])
    weights = run.adapter_path if run.config.model.lora else run.model_path
    assert_same_tensors(read_tensors(weights), load_file(f"expected/{name}.safetensors"))
    if name == "async":
        rollgrove.train(name, overrides)
    assert writer["prompt_order"](run.path) == expected["prompt_order"]


@pytest.mark.parametrize("name", ["lora-kl", "ppo"])
def test_a_branch_gives_the_results_of_that_release(release, name):
    run = rollgrove.train(name, ["train.steps=4", "log.trackers=[]", "output=branch"], branch_from=f"{name}:2")
    weights = run.adapter_path if run.config.model.lora else run.model_path
    assert_same_tensors(read_tensors(weights), load_file(f"expected/{name}.safetensors"))


def test_a_changed_setting_is_still_refused(release):
    with pytest.raises(rollgrove.InputError, match=r"model\.lora"):
        rollgrove.train("lora-kl", ["model.lora.alpha=7"])


def test_a_tracker_continues_the_stored_run(release, monkeypatch):
    trackio = mock.Mock(__spec__=importlib.machinery.ModuleSpec("trackio", None, origin="a mock"))
    trackio.init.return_value._next_step = 0
    monkeypatch.setitem(sys.modules, "trackio", trackio)
    run_id = read_json("sync/trackers.json")["id"]
    rollgrove.train("sync", ["log.trackers=[trackio]"])
    assert trackio.init.call_args.args[1] == f"sync-{run_id[:6]}"
    assert [call.args[1] for call in trackio.init.return_value.log.call_args_list] == [0, 1, 2, 3, 4]
    assert read_json("sync/trackers.json")["id"] == run_id


@pytest.mark.parametrize("name", writer["TRL_RUNS"])
@pytest.mark.parametrize("is_moved", [False, True], ids=["in its output_dir", "moved alone"])
def test_a_trl_checkpoint_resumes(release, name, is_moved):
    checkpoint = True
    if is_moved:
        checkpoint = shutil.move(f"{name}/checkpoint-2", "moved")
        shutil.rmtree(name)
    trainer = writer["trl_trainer"](name, name)
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.save_model("result")

    assert trainer.state.global_step == 4
    expected = read_json(f"expected/{name}.json")["log_history"]
    for entry, expected_entry in zip(trainer.state.log_history[:4], expected, strict=True):
        assert_same_values(entry, expected_entry)
    assert_same_tensors(read_tensors("result"), load_file(f"expected/{name}.safetensors"))


def test_a_requeued_slurm_job_gets_the_folder_of_the_first_release(tmp_path, monkeypatch):
    """The name hashes the settings, the model's name and the data's fingerprint. 49cc34d chose this one."""
    work_in_copy("49cc34d", tmp_path, monkeypatch)
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    # A model object, since the absolute path of a model's folder would be part of the hash.
    model = AutoModelForCausalLM.from_pretrained("start")
    overrides = ["reward.functions=exact", "train.steps=1"]
    assert rollgrove.train(writer["SETTINGS"], overrides, model=model).path.name == "slurm-42-1d4b052e"


# The runs in format-1/, by the name of their folder. `parts` has a critic, an adapter and TTRL's votes.
OBJECT_RUNS = {
    "run": [],
    "parts": ["algorithm.name=ppo", "model.lora.rank=2", "ttrl={votes_per_prompt: 4, extractor: exact}"],
}
OBJECT_SETTINGS = {
    "model": {"device": "cpu"},
    "reward": {"workers": 0},
    "rollout": {"samples_per_prompt": 4, "max_new_tokens": 4},
    "algorithm": {"kl_coef": 0.1},
    "train": {"steps": 2, "prompts_per_step": 2, "lr": 1e-3},
}


def digits(completion):
    return sum(map(str.isdigit, completion))


def agrees(completion, answer):
    return (completion.strip() == answer) + len(completion) / 10


def train_with_objects(name, config, *overrides):
    rows = [{"prompt": f"{n}+1="} for n in range(3)]
    reward = digits
    if name == "parts":
        rows = [row | {"answer": n + 1} for n, row in enumerate(rows)]
        reward = agrees
    model = AutoModelForCausalLM.from_pretrained("start")
    return rollgrove.train(config, overrides, model=model, data=rows, eval_data=rows[:2], reward=reward)


def first_moments(run):
    """AdamW's first moments after step 4, as one vector."""
    tensors = read_tensors(run.path / "checkpoints/step-000004", "exp_avg/")
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


@pytest.mark.parametrize("name", OBJECT_RUNS)
def test_a_run_with_python_objects_reports_and_resumes(name, tmp_path, monkeypatch):
    work_in_copy("format-1", tmp_path, monkeypatch)
    assert_report_shows(name)
    history = read_lines(f"{name}/metrics.jsonl")
    resumed = train_with_objects(name, f"{name}/config.yaml", "train.steps=4")
    assert resumed.metrics[:3] == history
    assert resumed.summary["steps"] == 4
    assert resumed.summary["eval_reward_before"] is not None
    assert resumed.metrics[-1]["eval/test_id"] == history[-1]["eval/test_id"]

    unbroken = train_with_objects(name, OBJECT_SETTINGS, *OBJECT_RUNS[name], "train.steps=4", "output=unbroken")
    assert (first_moments(resumed) - first_moments(unbroken)).norm() < 1e-3 * first_moments(unbroken).norm()
    assert resumed.metrics[-1].get("ttrl/revisited") == unbroken.metrics[-1].get("ttrl/revisited")
