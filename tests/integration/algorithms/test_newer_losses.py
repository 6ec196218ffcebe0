"""DPPO, SAPO, GDPO and sequence rejection in plans and in whole runs."""

import numpy as np
import pandas as pd
import pytest
from support.components import config_with

from rollgrove import InputError, load_config
from rollgrove.compat.verl.command import Options, run_trainer
from rollgrove.plan.notices import plan_notices
from rollgrove.plan.training_plan import Plan

GRADE = """
def compute_score(data_source, solution_str, ground_truth, extra_info):
    assert extra_info == {"level": 3, "experiment_name": "mine"}
    return {"score": 0, "length": 100 * len(solution_str), "hash": sum(solution_str.encode()) % 7}
"""


@pytest.mark.parametrize(
    ("settings", "notice", "cure"),
    [
        ("algorithm.name=dppo", "ratio is always 1", "rollout.max_staleness=1"),
        ("algorithm.name=sapo rollout.max_staleness=1", "ratio is always 1", "train.passes=2"),
        ("algorithm.reject_above=1 train.passes=2", "only rounding", "algorithm.reject_by=opsm"),
        ("algorithm.reject_above=1 algorithm.reject_by=opsm", "only rounding", "rollout.engine=vllm"),
        ("algorithm.name=dppo algorithm.clip_high=1", "change of probability", "algorithm.clip_high=0.5"),
        ("algorithm.name=gdpo", "there is only one", "reward.functions=[math,exact]"),
    ],
)
def test_a_setting_that_can_do_nothing_gets_a_notice(settings, notice, cure):
    assert notice in "".join(plan_notices(Plan(config_with(settings.split()), 100)))
    assert notice not in "".join(plan_notices(Plan(config_with([*settings.split(), cure]), 100)))


def test_the_notice_about_a_single_reward_counts_those_of_each_task():
    def notices(functions):
        tasks = [{"name": "a", "data": {"train": "a.jsonl"}, "reward": {"functions": functions}}]
        config = load_config({"model": {"path": "m"}, "algorithm": {"name": "gdpo"}, "tasks": tasks})
        return "".join(plan_notices(Plan(config, 100, task_sizes=(100,))))

    assert "there is only one" in notices(["math"])
    assert not notices(["math", "exact"])


def test_rejection_is_refused_where_vllm_gives_no_logprobs(project):
    with pytest.raises(InputError, match="sequence rejection needs them"):
        project.train("rollout={engine: vllm, top_p: 0.9}", "algorithm.reject_above=1")


def test_rejecting_most_samples_gets_a_warning(project, capsys):
    settings = "algorithm={reject_by: max_k2, reject_above: 1e-7}", "rollout.max_staleness=2"
    run = project.train(*settings, "train={steps: 5, lr: 0.01, weight_decay: 1}")
    assert [line["reject_fraction"] for line in run.metrics[:3]] == [0, 1, 1] and run.metrics[1]["grad_norm"] == 0
    assert "sequence rejection drops 100%" in capsys.readouterr().err


@pytest.mark.slow
def test_the_toy_task_is_learned_while_stale_samples_are_rejected(project):
    settings = "train={steps: 20, lr: 5e-3, prompts_per_step: 4}", "data.eval=test.jsonl", "rollout.max_staleness=1"
    settings += "eval={temperature: 1, samples_per_prompt: 16, every: 0}", "checkpoint.every=0"
    run = project.train(*settings, "algorithm={reject_above: 0.2, reject_below: -0.2}")
    assert run.summary["eval_reward_after"] - run.summary["eval_reward_before"] > 0.25
    assert np.mean([line.get("reject_fraction") or 0 for line in run.metrics]) > 0.05


def normalized(values):
    values = np.array(values, float).reshape(-1, 4)
    return ((values - values.mean(1, keepdims=True)) / (values.std(1, ddof=1, keepdims=True) + 1e-6)).flatten()


def test_gdpo_gets_the_value_and_the_weight_of_each_function(project):
    (project.path / "parts.py").write_text(
        "def size(completion):\n    return 100 * len(completion)\n"
        "def code(completion):\n    return sum(completion.encode()) % 7\n"
    )
    functions = "{function: 'parts.py:size', weight: -1}, {function: 'parts.py:code', weight: 2}"
    logged = "{function: 'rewards.py:digits', weight: 0}"
    project.train("algorithm.name=gdpo", "train.steps=1", f"reward.functions=[{functions}, {logged}]")
    samples = project.samples("run")
    texts = [sample["text"] for sample in samples]
    sums = 2 * normalized([sum(text.encode()) % 7 for text in texts]) - normalized(list(map(len, texts)))
    assert [sample["advantage"] for sample in samples] == pytest.approx(sums / sums.std(ddof=1), abs=1e-4)


def test_gdpo_fields_may_belong_to_one_task(project):
    (project.path / "parts.py").write_text("def grade(completion):\n    return {'score': 0, 'size': len(completion)}\n")
    tasks = "{name: a, data: {train: train.jsonl}, reward: {functions: 'parts.py:grade'}}"
    tasks += ", {name: b, data: {train: test.jsonl}}"
    settings = "algorithm={name: gdpo, gdpo_fields: {grade/size: 1}}", "train.steps=1"
    project.train("data=null", f"tasks=[{tasks}]", *settings)
    assert {sample["task"] for sample in project.samples("run") if sample["advantage"]} == {"a", "b"}


def test_a_gdpo_script_of_verl_trains_on_the_fields_of_its_reward(project, model_folder):
    (project.path / "grade.py").write_text(GRADE)
    row = {"prompt": "1+1=", "data_source": "s", "reward_model": {"ground_truth": "2"}, "extra_info": {"level": 3}}
    pd.DataFrame([row] * 2).to_parquet("rows.parquet")
    arguments = f"""
        algorithm.adv_estimator=gdpo +algorithm.gdpo_reward_keys=[length,hash] reward.reward_manager.name=gdpo
        reward.custom_reward_function.path=grade.py data.train_files=rows.parquet data.train_batch_size=2
        data.max_response_length=6 actor_rollout_ref.model.path={model_folder} actor_rollout_ref.rollout.n=4
        trainer.total_training_steps=1 trainer.val_before_train=False trainer.default_local_dir=out
        trainer.experiment_name=mine trainer.device=cpu
    """
    run_trainer(arguments.split(), Options("train", ["reward.workers=0"]))
    (line,) = project.lines("out/metrics.jsonl")
    assert line["reward/failed"] == line["reward/std"] == line["reward/no_signal"] == 0 < line["grad_norm"]
