"""Whole runs with a teacher, another KL reference, and a critic from a reward model."""

import json
import shutil

import pandas as pd
import pytest
import torch
from support import reference
from support.models import save_tiny, tiny_model
from support.other_models import save_classifier
from support.project import assert_same_run, configure, invoke

from rollgrove import InputError
from rollgrove.compat.verl.command import Options, run_trainer


def test_the_advantage_is_the_teachers_logprob_minus_the_students(project):
    save_tiny("teacher", "qwen2", seed=1)
    project.train("train.steps=1", "output=distill", "algorithm.name=distill", "teacher.path=teacher")
    project.train("train.steps=1", "output=grpo")
    project.train("train.steps=1", "output=both", "teacher={path: teacher, weight: 0.5}")

    samples = project.samples("distill")
    pairs = [(sample["prompt_tokens"], sample["tokens"]) for sample in samples]
    with torch.no_grad():
        rows = zip(*(reference.logprobs(model, pairs) for model in (tiny_model("qwen2", 1), tiny_model())), strict=True)
        expected = torch.stack([(teacher - student).mean() for teacher, student in rows])

    def advantages(output):
        return torch.tensor([sample["advantage"] for sample in project.samples(output)])

    assert advantages("grpo").any()
    assert (advantages("distill") - expected).abs().max() < 1e-3
    assert (advantages("both") - advantages("grpo") - 0.5 * expected).abs().max() < 1e-3


def test_a_distillation_script_of_verl_trains_on_the_clipped_term_alone(project, model_folder, capsys):
    save_tiny("teacher", seed=1)
    (project.path / "grade.py").write_text("def compute_score(solution_str, **_):\n    return len(solution_str)\n")
    row = {"prompt": "1+1=", "data_source": "s", "reward_model": {"ground_truth": "2"}}
    pd.DataFrame([row] * 2).to_parquet("rows.parquet")
    arguments = f"""
        distillation.enabled=True distillation.teacher_models.teacher_model.model_path=teacher
        distillation.distillation_loss={{loss_mode:k1,use_policy_gradient:True,use_task_rewards:False,loss_max_clamp:0.01}}
        reward.custom_reward_function.path=grade.py data.train_files=rows.parquet data.train_batch_size=2
        data.max_response_length=6 actor_rollout_ref.model.path={model_folder} trainer.device=cpu
        trainer.total_training_steps=1 trainer.val_before_train=False trainer.default_local_dir=out
    """
    run_trainer(arguments.split(), Options("train", ["reward.workers=0"]))
    assert "clipped to ±0.01" in capsys.readouterr().out
    assert 0 < max(abs(sample["advantage"]) for sample in project.samples("out")) < 0.0101
    assert abs(project.lines("out/metrics.jsonl")[0]["teacher/kl"]) > 0.1


def test_a_run_resumes_only_with_the_weights_that_it_started_with(project):
    models = project.path / "models"
    save_tiny(models / "teacher", seed=1)
    save_tiny(models / "sft", seed=2)
    save_classifier(models / "rm")

    def paths(folder):
        return f"teacher.path={folder}/teacher", f"algorithm.kl_reference={folder}/sft", f"critic.path={folder}/rm"

    configure(project, "algorithm={name: ppo, kl_coef: 0.1}", "model.lora.rank=2", *paths("models"))
    project.train("output=unbroken")
    project.train("train.steps=1")
    for name, key in (("teacher", "teacher.path"), ("sft", "algorithm.kl_reference"), ("rm", "critic.path")):
        (models / name).rename("original")
        save_classifier(models / name, seed=3) if name == "rm" else save_tiny(models / name, seed=3)
        with pytest.raises(InputError, match=f"{key} is .*, but its weights are not those that this run started with"):
            project.train()
        shutil.rmtree(models / name)
        (project.path / "original").rename(models / name)

    models.rename("moved")
    project.train(*paths("moved"))
    assert_same_run(project, "run")

    shutil.rmtree("moved")
    for command in (["eval", "run", "data.eval=test.jsonl"], ["try", "run"], ["export", "run", "exported"]):
        result = invoke(*command)
        assert "error:" not in result.output and not isinstance(result.exception, Exception), result.output


def test_a_branch_may_change_the_teacher_and_add_a_reference(project):
    save_tiny("first", seed=1)
    save_tiny("second", "qwen2", seed=2)
    project.train("teacher.path=first", "algorithm.name=ppo", "train.steps=1", "rollout.max_staleness=1")
    changes = [
        "algorithm.name=ppo",
        "teacher.path=second",
        "algorithm.kl_coef=0.1",
        "algorithm.kl_reference=first",
        "train.steps=2",
    ]
    result = invoke("train", "config.yaml", "--from", "run", "output=branch", *changes)
    assert result.exit_code == 0, result.output
    assert f"the KL reference is {project.path / 'first'}" in result.output
    assert json.loads((project.path / "branch/summary.json").read_text())["steps"] == 2
    result = invoke(
        "train",
        "config.yaml",
        "--from",
        "run",
        "output=other",
        "algorithm.name=ppo",
        "critic.path=first",
        "train.steps=2",
    )
    assert "goes on training its parent's critic" in result.output
