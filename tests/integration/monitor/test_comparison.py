"""`compare` on real runs, and the files of prompt scores that training and `rollgrove eval` write for it."""

from pathlib import Path

import pytest
from support.project import configure

import rollgrove
from rollgrove.runs.prompt_keys import prompt_key
from rollgrove.runs.prompt_scores import read_prompt_scores


def test_runs_with_thinned_samples_an_evaluation_and_a_resume(project):
    project.write_rows("test.jsonl", project.lines("test.jsonl") * 2)
    configure(project, "data.eval=test.jsonl", "eval.temperature=1", "eval.samples_per_prompt=2", "train.lr=0.05")
    first = project.train("output=first")
    second = project.train("output=second", "seed=1", "log.rollout_mb=0.0001")
    assert len(project.lines("second/eval/step-000002.jsonl")) < 20

    comparison = rollgrove.compare(first, second)
    (reward,) = comparison.differences
    assert set(comparison.settings) == {"seed", "log.rollout_mb"}
    assert reward.prompts == 5 and reward.comparable and reward.difference != 0
    assert reward.baseline_mean == pytest.approx(first.summary["eval_reward_after"])
    assert reward.run_mean == pytest.approx(second.summary["eval_reward_after"])

    saved_keys = [prompt_key(line) for line in project.lines("first/eval/step-000002.jsonl") if line["sample"] == 0]
    assert [
        row.prompt_key for row in read_prompt_scores(Path("first/prompt_scores/step-000002.json")).rows
    ] == saved_keys

    comparison = rollgrove.compare(first, rollgrove.evaluate(first))
    (reward,) = comparison.differences
    assert reward.comparable and reward.difference == 0 and reward.low < 0 < reward.high
    assert set(comparison.settings) == {"model.path"} and comparison.runs[1].step == 2

    # A resume replaces config.yaml and run.json, which then no longer say how the earlier steps were scored.
    Path("rewards.py").write_text("def digits(completion):\n    return len(completion) / 100\n")
    Path("first/prompt_scores/step-000009.json").write_text("{}")
    project.train("output=first", "train.steps=3", "eval.top_k=3")
    assert not Path("first/prompt_scores/step-000009.json").exists()
    assert rollgrove.compare("first:2", "second").differences[0].comparable
    notes = " ".join(rollgrove.compare("first:2", "first").notes)
    assert "different rewards (the code of digits)" in notes and "evaluated differently (eval.top_k)" in notes
