"""Later stages: `train --from`, to or from SFT or distillation."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from support.models import save_tiny
from support.project import assert_same_run, configure, invoke, signal_at

import rollgrove
from rollgrove import InputError, Interrupted
from rollgrove.api import training
from rollgrove.orchestrator.group_trainer import GroupTrainer

KL = "algorithm.kl_coef=0.1"


def train_sft(project, *overrides, output="sft", **objects):
    project.write_rows("sft.jsonl", [{"prompt": f"{number}+1=", "completion": str(number + 1)} for number in range(4)])
    config = {
        "output": output,
        "model": rollgrove.load_config("config.yaml").for_saving()["model"],
        "data": {"train": "sft.jsonl", "eval": "sft.jsonl", "chat_template": False},
        "algorithm": {"name": "sft"},
        "train": {"steps": 2, "prompts_per_step": 2, "lr": 1e-2},
    }
    return rollgrove.train(config, overrides, **objects)


def read(project, name):
    return json.loads((project.path / name).read_text())


def card(project, run):
    return (rollgrove.export(run, f"export-{run}").path / "README.md").read_text()


def test_a_stage_equals_a_new_run_on_the_exported_checkpoint(project):
    train_sft(project, "checkpoint.every=1", "checkpoint.keep_best=eval/loss")
    configure(project, KL, "algorithm.name=ppo", "data.eval=test.jsonl", "train.warmup_steps=1", "train.steps=3")
    rollgrove.export("sft:1", "exported")
    project.train("output=unbroken", "model.path=exported")

    planned = str(rollgrove.plan_training("config.yaml", branch_from="sft:1"))
    for phrase in ("only the weights carry over", "KL reference is that checkpoint", "critic is new, from that"):
        assert phrase in planned
    assert rollgrove.plan_training("config.yaml", branch_from="sft:best")["stage"]["step"] == 2

    run = project.train(branch_from="sft:1")
    assert_same_run(project, "run")
    assert run.metrics[-1]["kl"] > 0
    stage = {"path": str(project.path / "sft"), "step": 1, "algorithm": "sft"}
    assert (run.summary["stage"], run.summary["parent"]) == (stage, None)
    assert [read(project, f"{name}/run.json")["format"] for name in ("sft", "run")] == [1, 2]
    assert "(sft) at step 1" in dict(read(project, "run/run.json")["plan"]["in_words"])["stage"]

    shutil.rmtree("sft")
    assert rollgrove.evaluate("run:3").scores["reward"] == run.metrics[-1]["eval/reward"]
    text = card(project, "run")
    assert torch.equal(
        *(load_file(f"{each}/model.safetensors")["model.norm.weight"] for each in ("export-run", "run/model"))
    )
    assert "trained with PPO" in text
    assert "supervised fine-tuning (SFT): this stage began with the weights of step 1 of `sft`" in text
    assert str(project.path) not in text


def test_a_lora_stage_equals_a_new_run_on_the_adapter(project):
    configure(project, "model.lora={rank: 2, modules_to_save: [norm]}")
    train_sft(project)
    configure(project, KL, "algorithm.name=ppo", "seed=5")
    project.train("output=unbroken", "model.lora=null", "model.lora={adapter: sft/adapter}")
    project.train("train.steps=1", branch_from="sft")
    project.train(branch_from="sft")
    assert_same_run(project, "run")


def test_a_stage_resumes_and_branches_without_its_parent(project, monkeypatch):
    train_sft(project)
    configure(project, KL, "train.steps=3")
    project.train("output=unbroken", branch_from="sft")

    def fail(*_arguments):
        raise OSError("killed")

    with monkeypatch.context() as patch:
        patch.setattr(training, "write_initial_weights", fail)
        with pytest.raises(rollgrove.RunError):
            project.train(branch_from="sft")
    with pytest.raises(InputError, match=r"the folder is missing.*--from \S+sft:2"):
        rollgrove.train("run")

    with monkeypatch.context() as patch:
        signal_at(patch, GroupTrainer, "train", 2)
        with pytest.raises(Interrupted):
            project.train(branch_from="sft")
    shutil.rmtree("sft")
    shutil.rmtree("run/checkpoints")  # as after a kill before the first checkpoint
    assert "starts again from the weights of" in str(rollgrove.plan_training("config.yaml", branch_from="sft"))
    assert "takes the settings, not the weights" in str(rollgrove.plan_training("run", ["output=new"]))
    rollgrove.train("run", ["train.steps=1"])

    project.train("output=branch", "train.steps=2", branch_from="run")
    project.train(branch_from="sft")
    assert_same_run(project, "run")
    shutil.rmtree("run")
    rollgrove.train("branch", ["train.steps=3"])
    assert torch.equal(project.weights("branch"), project.weights("unbroken"))

    path = project.path / "branch/initial_weights/tensors-0000.safetensors"
    path.write_bytes(path.read_bytes()[:-4] + b"\1\2\3\4")
    for arguments in (["branch"], ["branch", "--from", "branch", "output=other", "train.steps=4"]):
        result = invoke("plan", *arguments)
        assert result.exit_code == 2
        assert "does not match its checksum" in result.output


def test_stages_follow_each_other_and_each_has_its_model_card(project):
    save_tiny("teacher", seed=1)
    project.train("output=rl", "algorithm.name=ppo", "train.steps=1")
    train_sft(project, branch_from="rl")
    project.train("algorithm.name=distill", "teacher.path=teacher", branch_from="sft")
    project.train("algorithm.name=distill", "teacher.path=teacher", "model.path=sft/model", "output=unbroken")
    assert_same_run(project, "run")

    text = card(project, "sft")
    assert "trained with supervised fine-tuning (SFT)" in text
    assert "the model was trained with PPO" in text
    assert "`eval/loss`" in text
    assert "rollout." not in text
    assert "reinforcement-learning" not in text
    text = card(project, "run")
    assert "trained with on-policy distillation" in text
    assert "`teacher/kl`" in text

    planned = rollgrove.plan_training("sft", ["output=more", "train.steps=3"], branch_from="sft")
    assert planned["parent"]["step"] == 2


def test_a_stage_refuses_another_model(project):
    save_tiny("base")
    configure(project, "model.path=base", "model.lora.rank=2")
    train_sft(project)
    with pytest.raises(InputError, match=r"already brings the trained weights, so give model\.path the parent's"):
        project.train("model.path=sft/model", branch_from="sft")
    assert not (project.path / "run").exists()

    save_tiny("base", seed=1)
    with pytest.raises(InputError, match="are not those that the run of --from started from"):
        project.train(branch_from="sft")
    with pytest.raises(InputError, match=r"which begins with the weights of .* model\.lora was on and is now off"):
        project.train("model.lora=null")
