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
from rollgrove.preflight.inputs import load_inputs
from rollgrove.preflight.metric_names import find_metric_names
from rollgrove.preflight.user_objects import UserObjects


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


def test_distillation_needs_no_reward(project):
    save_tiny("teacher", seed=1)
    configure(project, "algorithm.name=distill", "teacher.path=teacher", "data.eval=test.jsonl", "eval.at_start=false")
    project.train("output=measured")
    project.train("reward=null", "train.steps=1")
    run = project.train("reward=null")
    assert torch.equal(project.weights("run"), project.weights("measured"))

    names = find_metric_names(load_inputs(run.config, UserObjects(), training=True)).all()
    assert run.metrics[-1].keys() - {"step"} == {name for name in names if "unfinished_thinking" not in name}
    assert "eval/length/mean" in names and not [name for name in names if "reward" in name]

    assert "not scored since there is no reward" in invoke("plan", "run").output
    assert "the teacher judges every token" in invoke("try", "run", "--prompts", "1").output
    assert "There are no scores" in invoke("eval", "run").output
    (unscored,) = project.path.glob("run/evaluations/*")
    assert "rollgrove eval and reward.functions" in invoke("compare", "run", "measured", str(unscored)).output


def test_a_task_without_rewards_is_left_out_of_the_reward_metrics(project):
    save_tiny("teacher", seed=1)
    data = "data: {train: train.jsonl, eval: test.jsonl}"
    tasks = f"tasks=[{{name: a, {data}}}, {{name: b, {data}, reward: {{functions: exact, workers: 0}}}}]"
    settings = "algorithm.name=distill", "teacher.path=teacher", "train.steps=1", "eval.at_start=false"
    (line,) = project.train("data=null", "reward=null", tasks, *settings).metrics
    assert line["reward/unjudged"] == line["eval/unjudged"] == 0 < line["tasks/a/eval/length/mean"]
    printed = invoke("eval", "run").output
    assert "task b" in printed and "distinct" not in printed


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
