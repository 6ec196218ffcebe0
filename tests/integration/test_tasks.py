"""Whole runs on a mix of tasks."""

import json
from collections import Counter

import pytest
import yaml
from support.project import assert_same_run, invoke, signal_at

import rollgrove
from rollgrove.orchestrator.group_trainer import GroupTrainer
from rollgrove.preflight.inputs import load_inputs
from rollgrove.preflight.metric_names import find_metric_names
from rollgrove.preflight.user_objects import UserObjects

MORE_REWARDS = """
def letters(completion):
    return 10 + sum(map(str.isalpha, completion))

def dead(completion):
    return 0.0

def broken(completion):
    raise ValueError

class Echo:
    def reset(self):
        return None

    def step(self, completion):
        return "again", float(len(completion))
"""


@pytest.fixture
def mix(project):
    """The project with two tasks, which differ in their data, their reward and their length limit."""
    (project.path / "more.py").write_text(MORE_REWARDS)
    project.write_rows("words.jsonl", [{"question": word} for word in ("cat", "dog", "bird", "fish")])
    project.write_rows("words-test.jsonl", [{"question": word} for word in ("cow", "hen")])
    config = yaml.safe_load((project.path / "config.yaml").read_text())
    del config["data"]
    config["tasks"] = [
        {"name": "sums", "weight": 0.7, "data": {"train": "train.jsonl", "eval": "test.jsonl"}},
        {
            "name": "words",
            "weight": 0.3,
            "data": {"train": "words.jsonl", "eval": "words-test.jsonl"},
            "reward": {"functions": ["more.py:letters"]},
            "rollout": {"max_new_tokens": 3},
        },
    ]
    config["train"] |= {"steps": 3, "prompts_per_step": 3}
    (project.path / "config.yaml").write_text(yaml.safe_dump(config))
    return project


def test_each_task_has_its_share_its_reward_its_limit_and_its_metrics(mix):
    mix.write_rows("train.jsonl", [{"prompt": f"{number}+1="} for number in range(26)])
    planned = rollgrove.plan_training("config.yaml", ["train.steps=10"])
    assert [(task["name"], task["prompt_visits"]) for task in planned["tasks"]] == [("sums", 21), ("words", 9)]
    assert "words: 30% of the prompts, 9 in the run, so each row is seen 2.25 times" in str(planned)

    run = mix.train("train.steps=10", "eval.every=0")
    samples = mix.samples("run")
    assert Counter(sample["task"] for sample in samples if sample["sample"] == 0) == {"sums": 21, "words": 9}
    for task, reward, limit in (("sums", "digits", 6), ("words", "letters", 3)):
        of_task = [sample for sample in samples if sample["task"] == task]
        assert {name for sample in of_task for name in sample["reward_fields"]} == {reward}
        assert max(len(sample["tokens"]) for sample in of_task) == limit
        rewards = [sample["reward"] for sample in of_task if sample["step"] == 10]
        assert run.metrics[-1][f"tasks/{task}/reward/mean"] == pytest.approx(sum(rewards) / len(rewards))

    last = run.metrics[-1]
    assert (last["tasks/sums/eval/prompts"], last["tasks/words/eval/prompts"], last["eval/prompts"]) == (5, 2, 7)
    assert last["tasks/sums/eval/reward"] <= 1 < 10 <= last["tasks/words/eval/reward"]
    assert 7 * last["eval/reward"] == pytest.approx(
        5 * last["tasks/sums/eval/reward"] + 2 * last["tasks/words/eval/reward"]
    )
    assert run.summary["tasks"]["words"]["eval_reward_after"] == last["tasks/words/eval/reward"]
    names = find_metric_names(load_inputs(run.config, UserObjects(), training=True))
    assert [name for name in last if name not in names] == ["step"]

    scores = rollgrove.evaluate(run).scores
    assert scores["tasks/words/eval/reward"] == last["tasks/words/eval/reward"]
    assert scores["test_id"] == last["eval/test_id"]


def test_a_resumed_mix_is_the_same_run_and_its_tasks_may_not_change(mix, monkeypatch):
    mix.train("output=unbroken")
    with monkeypatch.context() as patch:
        signal_at(patch, GroupTrainer, "_scored_samples", call=2)
        with pytest.raises(rollgrove.Interrupted):
            mix.train()
    for override, message in (
        ("tasks.words.weight=1", "tasks.words.weight was 0.3 and is now 1"),
        ("rollout.max_new_tokens=5", "tasks.sums.rollout.max_new_tokens was 6 and is now 5"),
        ("tasks.words.data.train=words-test.jsonl", "data"),
    ):
        with pytest.raises(rollgrove.InputError, match=message):
            mix.train(override)
    rollgrove.train("run", ["tasks.words.reward.timeout_s=60"])
    assert_same_run(mix, "run")


def test_a_dead_task_is_named_although_the_other_one_learns(mix):
    mix.train("tasks.words.reward.functions=more.py:dead", "train.steps=7", "eval.every=0", "eval.at_start=false")
    (warning,) = [each for each in mix.lines("run/warnings.jsonl") if each["kind"] == "no_signal"]
    assert warning["message"].startswith("in the task words, for at least 5 steps")


def test_a_rare_task_whose_reward_always_fails_stops_the_run(mix):
    words = ["tasks.words.reward.functions=more.py:broken", "tasks.words.data.eval=null"]
    with pytest.raises(rollgrove.RunError, match="failed on 20 of the last 20 samples of the task words"):
        mix.train(*words, "reward.max_failure_rate=0.5", "train.steps=8", "eval.at_start=false")


def test_keep_best_can_name_a_training_metric_of_a_task_that_the_first_step_does_not_draw(mix):
    run = mix.train("checkpoint.keep_best=tasks/words/reward/mean", "train.prompts_per_step=1", "eval.at_start=false")
    (step,) = [record["step"] for record in run.metrics if "tasks/words/prompts" in record]
    assert json.loads((run.path / "best.json").read_text())["step"] == step > 1


def test_only_the_task_with_an_environment_has_episodes(mix):
    overrides = ["tasks.words.episode={environment: 'more.py:Echo', max_turns: 2, max_turn_tokens: 20}"]
    run = mix.train(*overrides, "tasks.words.reward.functions=environment", "tasks.words.rollout.max_new_tokens=40")
    assert {(sample["task"], "turns" in sample) for sample in mix.samples("run")} == {("sums", False), ("words", True)}
    assert "tasks/sums/episode/turns" not in run.metrics[-1]
    assert run.metrics[-1]["tasks/words/eval/episode/turns"] >= 1


def test_try_judges_even_a_rare_task(mix):
    overrides = ["tasks.words.weight=0.001", "tasks.words.reward.functions=more.py:dead"]
    result = invoke("try", "config.yaml", *overrides, "--json")
    trial = json.loads(result.stdout)
    assert Counter(group["task"] for group in trial["groups"]) == {"sums": 4, "words": 4}
    assert trial["verdict"]["tasks"]["words"]["signal"] == 0 < trial["verdict"]["tasks"]["sums"]["signal"]
    (problem,) = [problem for problem in trial["verdict"]["problems"] if problem["kind"] == "signal"]
    assert problem["task"] == "words"
    assert "tasks.words.data.train" in problem["settings"]


def test_try_says_how_many_prompts_it_draws_from_small_tasks(mix):
    trial = rollgrove.try_config("config.yaml", prompts=11)
    assert len(trial.groups) == 10
    assert "the tasks have only 10 prompts together, so only that many are drawn." in trial.notices


def test_a_task_without_rows_is_named(mix):
    (mix.path / "words.jsonl").write_text("")
    with pytest.raises(rollgrove.InputError, match=r"^in the task words, .*no rows"):
        rollgrove.plan_training("config.yaml")
