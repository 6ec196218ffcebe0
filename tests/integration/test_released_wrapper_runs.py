"""Runs that the first release made from models with a vision tower go on, and give the published class.

That release trained Qwen3.5 as its text-only class, with other weight names. tests/stored/write_wrapper_runs.py
describes the files.
"""

import json
import runpy
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

import rollgrove

pytestmark = pytest.mark.slow

STORED = Path(__file__).parents[1] / "stored"
writer = runpy.run_path(str(STORED / "write_wrapper_runs.py"))


@pytest.fixture(autouse=True)
def _work_in_copy(tmp_path, monkeypatch):
    shutil.copytree(STORED / "wrappers-49cc34d", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def assert_is_model_of_step(folder, run, step):
    """Load a model or an adapter as the published class, and compare its logits with those of the release."""
    base = "gemma" if run.startswith("gemma") else "qwen"
    if Path(folder, "adapter_config.json").exists():
        model = peft.PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(base), str(folder))
    else:
        model = AutoModelForImageTextToText.from_pretrained(folder)
        assert load_file(f"{folder}/model.safetensors").keys() == load_file(f"{base}/model.safetensors").keys()
    expected = torch.tensor(json.loads(Path("expected.json").read_text())[run])
    assert (expected[0] - expected[1]).abs().max() > 1e-3
    torch.testing.assert_close(writer["logits"](model), expected[step - 1], rtol=0, atol=1e-4)
    assert Path(folder, "preprocessor_config.json").exists()


@pytest.mark.parametrize("name", writer["RUNS"])
def test_a_run_exports_and_resumes(name):
    assert_is_model_of_step(rollgrove.export(name, "exported").path, name, 1)
    run = rollgrove.train(name, ["train.steps=2"])
    assert_is_model_of_step(run.adapter_path if run.config.model.lora else run.model_path, name, 2)


@pytest.mark.parametrize("name", writer["TRL_RUNS"])
@pytest.mark.filterwarnings("ignore:peft_config. target_modules also matches")
def test_a_trl_checkpoint_resumes(name):
    trainer = writer["trl_trainer"](name, 2)
    trainer.train(resume_from_checkpoint=True)
    assert_is_model_of_step(f"{name}/checkpoint-2", name, 2)


def test_a_branch_and_a_later_stage_start_from_the_checkpoint():
    settings = [*writer["RUNS"]["qwen-lora"], "train.steps=2", "output=branch"]
    branch = rollgrove.train(writer["SETTINGS"], settings, branch_from="qwen-lora:1")
    assert_is_model_of_step(branch.adapter_path, "qwen-lora", 2)

    Path("rows.jsonl").write_text('{"prompt": "1+1=", "completion": "2"}\n')
    sft = {"model.path": "qwen", "algorithm.name": "sft", "data.train": "rows.jsonl", "output": "stage"}
    stage = rollgrove.train(
        None, sft | {"data.chat_template": False, "train.steps": 1, "train.lr": 1e-12}, branch_from="qwen-ppo:1"
    )
    assert_is_model_of_step(stage.model_path, "qwen-ppo", 1)


@pytest.mark.parametrize("name", ["qwen-ppo", "qwen-lora"])
def test_a_checkpoint_is_evaluated_like_its_export(name):
    settings = ["data.eval=train.jsonl", "eval.temperature=1", "eval.samples_per_prompt=1"]
    rollgrove.export(name, "exported", merged=True if "lora" in name else None)
    results = [
        rollgrove.evaluate(f"{name}:1", settings),
        rollgrove.evaluate(writer["SETTINGS"], [*settings, "model.path=exported"]),
    ]
    samples = [json.loads(next(result.path.rglob("*.jsonl")).read_text().splitlines()[0]) for result in results]
    assert samples[0]["logprobs"] == pytest.approx(samples[1]["logprobs"], abs=1e-5)


def test_an_old_adapter_is_continued_unless_it_fits_nothing():
    settings = ["model.path=qwen", "model.lora={adapter: qwen-lora/adapter, merge: false}", "train.lr=1e-12"]
    run = rollgrove.train(writer["SETTINGS"], settings)
    assert_is_model_of_step(run.adapter_path, "qwen-lora", 1)
    assert_is_model_of_step(rollgrove.export(run, "exported", merged=True).path, "qwen-lora", 1)

    path = "qwen-lora/adapter/adapter_model.safetensors"
    save_file({key.replace("layers", "blocks"): weight.clone() for key, weight in load_file(path).items()}, path)
    with pytest.raises(rollgrove.InputError, match="does not fit this model"):
        rollgrove.train(writer["SETTINGS"], settings)


def test_another_base_model_is_refused():
    weights = {key: weight.clone() for key, weight in load_file("qwen/model.safetensors").items()}
    weights["model.language_model.norm.weight"] += 1
    save_file(weights, "qwen/model.safetensors")
    with pytest.raises(rollgrove.InputError, match="not the model that the run started from"):
        rollgrove.export("qwen-lora", "exported", merged=True)
    with pytest.raises(rollgrove.InputError, match="not those that this run started from"):
        rollgrove.train("qwen-lora", ["train.steps=2"])
