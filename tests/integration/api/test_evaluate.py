import json
import shutil
import statistics

import pytest
from support.project import invoke, signal_at

import rollgrove
from rollgrove import InputError, Interrupted
from rollgrove.learner.worker import LearnerWorker

SAMPLED = ["data.eval=test.jsonl", "eval={temperature: 1, samples_per_prompt: 6}"]


def logged(record):
    return {key.removeprefix("eval/"): value for key, value in record.items() if key.startswith("eval/")}


def test_eval_gives_what_training_logged_before_and_after(project):
    run = project.train(*SAMPLED)
    before, after = rollgrove.evaluate("config.yaml", SAMPLED), rollgrove.evaluate(run)
    assert before.scores == logged(run.metrics[0]) != after.scores == logged(run.metrics[-1])
    assert after.path.parent == run.path / "evaluations" and before.path.parent.name == "runs"
    assert json.loads((after.path / "scores.json").read_text())["reward"] == after.scores["reward"]
    assert len(project.lines(after.path / "samples.jsonl")) == 30 and "pass@1" not in after.scores
    assert rollgrove.evaluate("config.yaml", SAMPLED, model=run.model_path).scores == after.scores
    assert project.train(*SAMPLED, "train.steps=3").summary["steps"] == 3


def test_an_unfinished_run_is_evaluated_at_its_checkpoint(project, monkeypatch, capsys):
    signal_at(monkeypatch, LearnerWorker, "train", 3)
    with pytest.raises(Interrupted):
        project.train(*SAMPLED, "eval.every=1", "train.steps=5")
    shutil.move("run", "moved")
    assert rollgrove.evaluate("moved").scores == logged(project.lines("moved/metrics.jsonl")[2])
    assert "checkpoint of step 2" in capsys.readouterr().out


def test_pass_and_majority_follow_from_the_saved_samples(project):
    project.write_rows("digits.jsonl", [{"prompt": str(number), "answer": number % 10} for number in range(40)])
    options = ["data.eval=digits.jsonl", "eval={temperature: 1, samples_per_prompt: 6}", "rollout.max_new_tokens=1"]
    result = rollgrove.evaluate("config.yaml", options, reward=["rewards.py:digits", "last_number"])
    samples = project.lines(result.path / "samples.jsonl")
    groups = [samples[start : start + 6] for start in range(0, 240, 6)]
    votes = [[sample["text"] for sample in group if sample["text"].isdigit()] for group in groups]
    answers = [group[0]["answer"] for group in groups]
    assert [key for key in result.scores if "@" in key] == [
        "pass@1",
        "pass@2",
        "pass@4",
        "pass@6",
        "maj@2",
        "maj@4",
        "maj@6",
    ]
    assert result.scores["pass@1"] == pytest.approx(result.scores["parts/last_number"])
    assert result.scores["pass@6"] == statistics.fmean(
        a in group_votes for a, group_votes in zip(answers, votes, strict=True)
    )
    winners = [statistics.mode(group_votes) if group_votes else None for group_votes in votes]
    assert 0 < result.scores["maj@6"] == statistics.fmean(a == w for a, w in zip(answers, winners, strict=True))


def test_scores_by_data_set_and_source(project):
    project.write_rows(
        "easy.jsonl", [{"prompt": "1", "points": 1, "source": "a"}, {"prompt": "2", "points": 2, "source": "b"}]
    )
    project.write_rows("hard.jsonl", [{"prompt": "3", "points": 6, "data_source": "b"}])
    (project.path / "points.py").write_text("def points(completion, row):\n    return row['points']")
    options = ["data.eval=[easy.jsonl, hard.jsonl]", "reward.functions=points.py:points"]
    scores = rollgrove.evaluate("config.yaml", options).scores
    parts = {"": 3, "set/easy/": 1.5, "set/hard/": 6, "source/a/": 1, "source/b/": 4}
    assert {part: scores[f"{part}reward"] for part in parts} == parts
    assert project.train(*options, "data.train=easy.jsonl").metrics[0]["eval/source/b/reward"] == 4
    assert "set easy 2 1.500 ± 0.500" in " ".join(invoke("eval", "config.yaml", *options).stdout.split())


@pytest.mark.slow
def test_the_command_prints_json_alone_and_needs_no_training_data(project, warm_start):
    result = project.command("eval", "config.yaml", "data=null", "data.eval=test.jsonl", "output=scored", "--json")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["prompts"] == 5 and (project.path / "scored/samples.jsonl").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [("rollout.temperature=0.5", "Use eval.temperature"), ("train.lr=1", "no effect"), ("output=.", "not empty")],
)
def test_what_an_evaluation_would_ignore_or_overwrite_is_refused(project, override, message):
    with pytest.raises(InputError, match=message):
        rollgrove.evaluate("config.yaml", [override])


def test_a_model_folder_and_what_makes_scores_incomparable(project, model_folder):
    options = ["data.eval=test.jsonl", "reward={functions: [last_number], workers: 0}", "data.max_prompt_tokens=9"]
    short, long = (rollgrove.evaluate(model_folder, [*options, f"rollout.max_new_tokens={n}"]).scores for n in (1, 2))
    assert (short["prompts"], short["rows_dropped"]) == (2, 3) and short["test_id"] != long["test_id"]


def test_an_extractor_that_always_fails_is_no_score_of_zero(project):
    (project.path / "votes.py").write_text("def bad(completion):\n    1 / 0")
    with pytest.raises(rollgrove.RunError, match="ZeroDivisionError"):
        rollgrove.evaluate("config.yaml", [*SAMPLED, "ttrl.extractor=votes.py:bad"], reward="last_number")


def test_failed_eval_samples_are_reported(project, capsys):
    run = project.train(
        "data.eval=test.jsonl", reward=lambda completion, prompt: len(completion) / (prompt != "345+2=")
    )
    assert run.metrics[0]["eval/failed"] == 1
    assert "1 eval samples are left out" in capsys.readouterr().err


def test_an_evaluation_that_is_added_or_changed_on_resume(project, capsys):
    assert project.train().summary["eval_reward_after"] is None
    run = project.train(*SAMPLED)
    assert [record["step"] for record in run.metrics] == [1, 2] and run.summary["eval_reward_after"] > 0
    first = project.train(*SAMPLED, "output=other")
    samples = project.lines("other/eval/step-000002.jsonl")
    assert "have changed" not in capsys.readouterr().out
    longer = project.train("data.eval=test.jsonl", "output=other", "train.steps=3")
    assert "The earlier scores are kept" in capsys.readouterr().out
    assert longer.metrics[:3] == first.metrics and project.lines("other/eval/step-000002.jsonl") == samples
    assert first.summary["eval_reward_before"] > 0 and longer.summary["eval_reward_before"] is None


def test_any_checkpoint_can_be_scored(project):
    run = project.train(*SAMPLED, "eval.every=1", "checkpoint.every=1")
    earlier, final = rollgrove.evaluate("run/checkpoints/step-000001"), rollgrove.evaluate(run)
    assert earlier.scores == logged(run.metrics[1]) != final.scores
    assert [json.loads((evaluation.path / "scores.json").read_text())["step"] for evaluation in (earlier, final)] == [
        1,
        2,
    ]
    assert rollgrove.evaluate("run:2").scores == final.scores
    (run.path / "best.json").write_text('{"format": 1, "step": 1, "metric": "eval/reward", "value": 1}')
    for name in ("run:1", "run:best"):
        result = invoke("eval", name, f"output=scores-{name}")
        scores = json.loads((project.path / f"scores-{name}/scores.json").read_text())
        assert scores == {"format": 2, "step": 1, **earlier.scores}
        assert ("selected as the best by eval/reward" in result.stdout) == (name == "run:best")
    for name in ("run:7", "run/checkpoints/step-7"):
        with pytest.raises(InputError, match=r"no checkpoint of step 7\. Saved steps: 1, 2"):
            rollgrove.evaluate(name)
    with pytest.raises(InputError, match="Score one of them"):
        rollgrove.evaluate("run/checkpoints/step-000001", model=run.model_path)
