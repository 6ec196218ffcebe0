"""Branches and exports of a run with `tasks`."""

import json

import pytest
import yaml
from support.project import configure

import rollgrove


def task(name, **sections):
    return {"name": name, "data": {"train": f"{name}.jsonl"}, **sections}


@pytest.fixture
def mix(project):
    """The project with the tasks a and b, which draw two rows each per step, in the order of their files."""
    for name in "abc":
        project.write_rows(f"{name}.jsonl", [{"prompt": f"{name}{row}="} for row in range(7)])
    config = yaml.safe_load((project.path / "config.yaml").read_text())
    config |= {"data": {"shuffle": False}, "tasks": [task("a"), task("b")]}
    config["train"] |= {"steps": 1, "prompts_per_step": 4}
    (project.path / "config.yaml").write_text(yaml.safe_dump(config))
    return project


def plan_branch(*overrides):
    return rollgrove.plan_training("config.yaml", ["train.steps=3", *overrides], branch_from="parent")


def test_each_task_goes_on_unless_its_own_rows_have_changed(mix):
    mix.train("output=parent")
    both = {"a": 2, "b": 2}
    for overrides, position, task_draws in [
        (["tasks.a.weight=3"], 4, both),
        (["tasks.a.data.system_prompt=Hi"], 4, both),
        (["tasks.a.data.prompt_template='Q: {prompt}'"], 4, both),
        (["tasks.a.data.train=c.jsonl"], 0, {"b": 2}),
        (["tasks.a.data.train=c.jsonl", "tasks.a.data.system_prompt=Hi"], 0, {"b": 2}),
        (["tasks.a=null"], 0, {"b": 2}),
        (["tasks.a.data.train=c.jsonl", "tasks.b.data.train=c.jsonl"], 0, None),
    ]:
        start = plan_branch(*overrides)["parent"]
        assert (start["position"], start.get("task_draws")) == (position, task_draws), overrides

    tasks = [task("c"), task("b", weight=2), task("a")]
    tasks[2]["data"]["system_prompt"] = "Hi"
    configure(mix, f"tasks={json.dumps(tasks)}")
    text = str(plan_branch())
    assert "the data of b, a goes on with its next row; the data of c is new" in text
    assert "tasks.b.weight was 1.0 and is now 2.0" in text

    mix.train("train.steps=2", branch_from="parent")
    mix.train("train.steps=3")
    drawn = [(sample["task"], sample["row_index"]) for sample in mix.samples("run") if sample["sample"] == 0]
    assert sorted(drawn) == [("a", 2), ("a", 3), ("b", 2), ("b", 3), ("b", 4), ("b", 5), ("c", 0), ("c", 1)]


def test_each_task_keeps_its_first_votes_unless_its_own_prompts_have_changed(mix):
    (mix.path / "votes.py").write_text("def first(completion):\n    return completion[:1] or 'x'\n")
    configure(mix, "ttrl={votes_per_prompt: 4, extractor: votes.py:first}", "reward.functions=[exact]")
    mix.train("output=parent")
    mix.train("train.steps=2", "tasks.a.data.system_prompt=Hi", branch_from="parent")
    parent, branch = (
        json.loads((mix.path / run / "checkpoints/step-000001/state.json").read_text())["state"]
        for run in ("parent", "run")
    )
    assert len(parent["tasks/a/first_votes"]) == len(parent["tasks/b/first_votes"]) == 2
    assert branch["tasks/a/first_votes"] == []
    assert branch["tasks/b/first_votes"] == parent["tasks/b/first_votes"]


def test_the_model_card_has_each_task_and_the_curriculum(mix):
    mix.train("tasks.b.data.eval=test.jsonl", "tasks.b.data.system_prompt=Hi", "tasks.b.weight=3", "curriculum={}")
    text = (rollgrove.export("run", "exported").path / "README.md").read_text()
    for phrase in (
        "tasks.a.data.train:\n- a.jsonl",
        "tasks.b.weight: 3.0",
        "tasks.b.data.system_prompt: Hi",
        "curriculum:",
        "on `test.jsonl`",
        "`tasks/b/eval/reward`",
        "`tasks/a/reward/mean`",
    ):
        assert phrase in text
    assert str(mix.path) not in text
