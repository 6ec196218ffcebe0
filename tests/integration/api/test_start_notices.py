"""The notices about the weights that a run starts from, its learning rate, and its earlier scores."""

import json
import shutil

import pytest
from support.project import invoke

import rollgrove


def notices(*arguments):
    result = invoke("plan", *arguments, "--json")
    assert result.exit_code == 0, result.output
    return " ".join(json.loads(result.stdout)["notices"])


@pytest.mark.parametrize("schedule", ["train.schedule=cosine", "train.warmup_steps=0.5"])
def test_a_longer_run_names_both_learning_rates(project, capsys, schedule):
    project.train(schedule)
    assert "learning rate" not in notices("run")
    before, after = (record["lr"] for record in project.train(schedule, "train.steps=20", callback=bool).metrics[1:])
    assert f"jumps from {before:.3g} in step 2 to {after:.3g} in step 3" in capsys.readouterr().out
    assert "jumps" not in notices("run")


def test_a_run_folder_gives_its_settings_and_not_its_weights(project, capsys, model_folder):
    run = project.train()
    notice = f"starts from the base model {model_folder}"
    for source in ("run", "run/config.yaml"):
        assert notice in notices(source, "train.lr=1e-4", "output=new")
    assert "add model.path=run/model" in notices("run", "output=null")
    assert notices("run", "output=new", "model.path=run/model") == ""
    assert notices("config.yaml", "output=new") == notices("run", "train.steps=3") == ""

    rollgrove.train(run, ["train.steps=1", "output=new"])
    assert notice in capsys.readouterr().out
    assert notice in invoke("train", "run", "train.steps=1", "output=other").stdout
    assert notice not in notices("run", "output=new")

    shutil.rmtree("run/checkpoints")
    shutil.rmtree("run/model")
    assert "metrics of 2 steps, but no checkpoint" in notices("run")


def test_repeated_rows_and_scores_of_version_1(project):
    project.write_rows("twice.jsonl", project.lines("test.jsonl") * 2)
    (project.path / "check.py").write_text("def check(completion, answer):\n    return completion == answer")
    project.train("data.eval=test.jsonl", "reward.functions=check.py:check", "train.steps=1")
    assert notices("run", "train.steps=2") == ""

    records = project.lines("run/metrics.jsonl")
    project.write_rows(
        "run/metrics.jsonl", [{k: v for k, v in each.items() if k != "eval/version"} for each in records]
    )
    assert "pass@k up to step 1 is from an earlier release" in notices("run", "train.steps=2")
    repeated = notices("run", "train.steps=2", "data.eval=twice.jsonl")
    assert "10 rows hold 5 distinct prompts" in repeated and "can't be compared" in repeated
