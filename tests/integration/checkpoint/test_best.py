"""`checkpoint.keep_best` and `checkpoint.save_model` in whole runs."""

import json
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from support.models import tiny_model
from support.paths import TESTS
from support.project import configure, invoke
from transformers import AutoModelForCausalLM

import rollgrove
from rollgrove import InputError
from rollgrove.checkpoint.state import read_weights_into
from rollgrove.model.loading.source import ModelSource
from rollgrove.preflight.inputs import load_inputs
from rollgrove.preflight.metric_names import find_metric_names
from rollgrove.preflight.user_objects import UserObjects
from rollgrove.runs.best import read_best
from rollgrove.runs.references import require_run

# A step's rollouts are saved before its evaluation, so their number is the step that is evaluated.
SCRIPTED = """
import json, os, pathlib

def scripted(completion, row):
    if row["is_eval"]:
        step = len(list(pathlib.Path(os.environ["RUN"], "rollouts").glob("step-*")))
        return json.loads(os.environ["SCORES"])[step]
    return sum(map(str.isdigit, completion))
"""


@pytest.fixture
def train(project, monkeypatch):
    """A function that trains with these eval scores, from step 0 on. By default, it trains to the last of them."""
    Path("scripted.py").write_text(SCRIPTED)
    project.write_rows("train.jsonl", [{"prompt": f"{n}+1=", "is_eval": False} for n in range(4)])
    project.write_rows("test.jsonl", [{"prompt": "7+1=", "is_eval": True}])
    configure(
        project,
        "reward.functions=scripted.py:scripted",
        "data.eval=test.jsonl",
        "eval.every=1",
        "checkpoint={every: 0, keep: 1, keep_best: eval/reward}",
    )

    def train(scores, *overrides, output="run", **objects):
        monkeypatch.setenv("SCORES", json.dumps(scores))
        monkeypatch.setenv("RUN", output)
        return project.train(f"train.steps={len(scores) - 1}", f"output={output}", *overrides, **objects)

    return train


def saved_steps(run="run"):
    return sorted(int(path.name.removeprefix("step-")) for path in Path(run, "checkpoints").glob("step-*"))


def weights_of(reference):
    model = tiny_model()
    read_weights_into(require_run(reference).checkpoint().path, model)
    return torch.cat([weight.flatten() for weight in model.parameters()])


def test_the_best_step_is_one_more_checkpoint_and_changes_nothing_else(train, project, capsys):
    scores = [0, 1, 0.5, 2, 1, 3, 3, 1, 2, 0.25]
    run = train(scores, "checkpoint={every: 2, keep: 3}")
    printed = capsys.readouterr().out
    assert saved_steps() == [5, 6, 8, 9] and run.best_step == 5
    expected = {"step": 5, "metric": "eval/reward", "value": 3, "last_step": 9, "last_value": 0.25}
    assert json.loads(Path("run/summary.json").read_text())["best"].items() >= expected.items()
    assert "keep    the best step, with the highest eval/reward, beside the newest 3 checkpoints" in printed
    assert "Best step: 5, with the highest eval/reward, 3; the last is 0.25, at step 9." in printed
    assert "selected on the eval set" in printed and "before training, which" not in printed

    plain = train(scores, "checkpoint={every: 1, keep: null, keep_best: null}", output="plain")
    assert plain.best_step is None and project.metrics_without_timings("plain") == project.metrics_without_timings(
        "run"
    )
    assert weights_of("run:best").equal(weights_of("plain:5")) and not weights_of("run:best").equal(weights_of("run"))


def test_an_asynchronous_run_keeps_the_weights_that_it_evaluated(project):
    settings = ("data.eval=test.jsonl", "eval={every: 1, temperature: 1}", "rollout.max_staleness=2", "train.lr=0.02")

    def fading(completion):
        return sum(map(ord, completion)) / 1000 - len(list(Path("run/rollouts").glob("step-*")))

    run = project.train(*settings, "train.steps=3", "checkpoint.keep_best=eval/reward", reward=fading)
    assert run.best_step == 1
    again = rollgrove.evaluate("run:best", reward=fading)
    logprobs = [[sample["logprobs"] for sample in project.lines(f"run/eval/step-00000{step}.jsonl")] for step in (1, 2)]
    for step_1, step_2, sample in zip(*logprobs, project.lines(again.path / "samples.jsonl"), strict=True):
        assert sample["logprobs"] == pytest.approx(step_1, abs=1e-4) != step_2


def test_a_kill_at_every_write_keeps_the_same_best(train, warm_start, project, monkeypatch):
    scores = [0, 1, 2, 0]
    configure(project, "checkpoint.every=2", "train.steps=3")
    unbroken = train(scores, output="unbroken")
    monkeypatch.setenv("RUN", "watched")
    subprocess.run([sys.executable, "-P", TESTS / "support/copy_at_writes.py"], check=True)

    by_state = {}
    for folder in Path().glob("killed-*"):
        best = read_best(folder)
        assert best is None or require_run(f"{folder}:best").checkpoint().step == best.step
        logged = Path(folder, "metrics.jsonl")
        if saved_steps(folder):
            by_state[tuple(saved_steps(folder)), best, logged.read_text().count("\n")] = folder
    assert len(by_state) > 7

    for folder in by_state.values():
        resumed = train(scores, output=folder.name)
        assert (resumed.summary["best"], saved_steps(folder)) == (unbroken.summary["best"], [2, 3]), folder
        assert weights_of(f"{folder}:best").equal(weights_of("unbroken:best"))


def test_a_rollback_forgets_the_later_best(train, capsys):
    train([0, 1, 2, 9], "checkpoint={every: 1, keep: null}")
    Path("run/checkpoints/step-000003/state.json").write_text("")
    assert train([0, 1, 2, 0, 1]).best_step == 2
    assert "step 3 was the best step, but its checkpoint is missing or damaged" in capsys.readouterr().out
    assert saved_steps() == [2, 4]

    Path("run/best.json").write_text("{")
    assert train([0, 1, 2, 0, 1, 1]).best_step == 2 and saved_steps() == [2, 5]

    shutil.rmtree("run/checkpoints/step-000002")
    assert train([0, 1, 2, 0, 1, 1]).best_step == 5
    assert "Step 2 had 2, but this run has no checkpoint of it." in capsys.readouterr().out


def test_the_metric_and_the_eval_set_may_change_on_resume(train, project, capsys):
    scores = [0, 5, 1, 3, 4, 2, 2]
    assert train(scores[:4]).best_step == 1

    assert train(scores[:4], "checkpoint.keep_best=min:eval/reward").best_step == 3
    printed = capsys.readouterr().out
    assert "step 1 was kept for the highest eval/reward" in printed
    assert "step 2 has the lowest eval/reward so far, 1, but no checkpoint" in printed
    assert train(scores[:5]).best_step == 1

    # A typo that only the evaluation can reveal must not cost the best checkpoint.
    with pytest.raises(InputError, match="the evaluation of step 5 has no such metric"):
        train(scores[:6], "checkpoint.keep_best=eval/parts/scripted/typo")
    assert saved_steps() == [1, 5]

    project.write_rows("test.jsonl", [{"prompt": "8+1=", "is_eval": True}])
    assert train(scores).best_step == 6 and saved_steps() == [6]
    assert "step 1 is the best by the earlier evaluation" in capsys.readouterr().out

    assert train(scores, "checkpoint.keep_best=null").summary["best"] is None
    with pytest.raises(InputError, match="has no best step"):
        require_run("run:best")


def test_the_run_says_if_the_first_model_is_best_or_no_step_has_a_value(train, project, capsys):
    best = train([5, 1, None, 0]).summary["best"]
    assert (best["step"], best["unsaved_step"], best["unsaved_value"]) == (1, 0, 5)
    assert "No saved step is better than the model before training, which had 5." in capsys.readouterr().out

    # One prompt has no standard error.
    assert train([1, 2], "checkpoint.keep_best=eval/reward_stderr", output="none").best_step is None
    assert "no_best" in [warning["kind"] for warning in project.lines("none/warnings.jsonl")]


def test_a_training_metric_selects_the_step_that_logged_it(project, capsys):
    run = project.train("algorithm.name=ppo", "train.steps=4", "checkpoint.keep_best=critic/loss")
    assert run.best_step == min(run.metrics, key=lambda record: record["critic/loss"])["step"]
    assert require_run("run:best").checkpoint().metrics["critic/loss"] == run.summary["best"]["value"]
    printed = capsys.readouterr().out
    assert "has the weights after that update" in printed and "selected on the training batches" in printed


def test_a_branch_selects_by_a_training_metric_among_its_own_steps(project):
    project.train(reward=lambda completion: 100 + len(completion))
    branch = partial(project.train, "train.steps=3", "data.eval=test.jsonl", branch_from="run:2")

    best = branch("output=lower", "checkpoint.keep_best=reward/mean").summary["best"]
    assert (best["step"], best["unsaved_step"]) == (3, None)
    assert "but no checkpoint" not in invoke("plan", "lower").stdout

    # The parent never logged this metric.
    assert branch("output=ppo", "algorithm.name=ppo", "checkpoint.keep_best=critic/loss").best_step == 3


def test_a_branch_stops_if_only_its_parents_reward_had_the_field(project):
    configure(project, "data.eval=test.jsonl", "checkpoint.keep_best=eval/acc", "train.steps=1")
    project.train(reward=lambda completion: {"score": len(completion), "acc": True})
    with pytest.raises(InputError, match="the evaluation of step 1 has no such metric"):
        project.train("output=branch", "train.steps=2", branch_from="run:best")

    text = invoke("plan", "config.yaml", "--from", "run", "output=branch", "train.steps=3", "eval.every=3").stdout
    assert "the only new one that checkpoint.keep_best can choose. Set eval.every to a number from 1 to 1." in text


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["checkpoint.keep_best=eval/reward"], "data.eval is not set.* reward/mean,"),
        (["checkpoint.keep_best=kl"], "logs no such metric(?s:.*) reward/parts/digits,"),
        (["data.eval=test.jsonl", "checkpoint.keep_best=reward"], r"Did you mean eval/reward\?"),
        (["data.eval=test.jsonl", "checkpoint.keep_best=eval/pass@8"], "eval/pass@1,"),
        (["data.eval=test.jsonl", "checkpoint.keep_best=eval/acc", "reward.functions=exact"], "eval/parts/exact,"),
        (["data.eval=[train.jsonl, test.jsonl]", "checkpoint.keep_best=eval/set/val/reward"], "One of eval/set/"),
    ],
)
def test_a_metric_that_is_never_logged_is_refused_before_weights_load(project, monkeypatch, overrides, message):
    monkeypatch.setattr(ModelSource, "load", None)
    with pytest.raises(InputError, match=message):
        project.train(*overrides)
    assert not Path("run").exists()


def test_a_missing_field_stops_the_run_at_its_first_evaluation(train, project):
    with pytest.raises(InputError, match=r"the evaluation of step 0 has no such metric.* eval/parts/scripted,"):
        train([0, 1], "checkpoint.keep_best=eval/acc")
    assert not project.samples("run")


@pytest.mark.parametrize(
    "overrides",
    [
        [
            "algorithm={name: ppo, kl_coef: 0.1, importance: truncate}",
            "episode.environment=support.episodes:Chatty",
        ],
        [
            "algorithm={advantage: remax, max_resamples: 1}",
            "ttrl.votes_per_prompt=4",
            "reward.functions=[exact, rewards.py:digits]",
        ],
    ],
)
def test_the_names_that_are_known_before_a_run_are_those_that_it_logs(project, overrides):
    rows = [{"prompt": "1+1=", "answer": "2", "data_source": "a"}, {"prompt": "1+2=", "answer": "3"}]
    project.write_rows("sources.jsonl", [{"data_source": "b"} | row for row in rows])
    Path("rewards.py").write_text("def digits(completion):\n    return {'score': len(completion), 'acc': False}")
    evaluation = ("data.eval=[test.jsonl, sources.jsonl]", "eval={temperature: 1, samples_per_prompt: 3}")
    run = project.train("train.steps=1", "eval.at_start=false", *evaluation, *overrides)

    names = find_metric_names(load_inputs(run.config, UserObjects(), training=True))
    logged = run.metrics[-1].keys() - {"step"}
    assert [name for name in logged if name not in names] == []
    depend_on_samples = ("/FIELD", "unfinished_thinking", "cut_off_advantage")
    assert [name for name in names.all() if name not in logged and not name.endswith(depend_on_samples)] == []


def test_the_plan_counts_the_best_checkpoint_and_the_models_on_disk(project, monkeypatch):
    # Without the two keys, a run needs 12 bytes for each parameter in two kept checkpoints and in a new one.
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=40 * tiny_model().num_parameters()))
    assert "may fill up" not in invoke("plan", "config.yaml").stdout
    assert "may fill up" in invoke("plan", "config.yaml", "checkpoint.save_model=true").stdout
    printed = invoke("plan", "config.yaml", "data.eval=test.jsonl", "checkpoint.keep_best=eval/reward").stdout
    assert "may fill up" in printed and "the last step is the only one that checkpoint.keep_best can choose" in printed


@pytest.mark.parametrize("lora", [False, True])
def test_each_checkpoint_is_a_model_and_a_resume_completes_it(project, lora):
    configure(project, "checkpoint={every: 1, save_model: true}", *(["model.lora.rank=2"] if lora else []))
    project.train("train.steps=1", "output=short")
    project.train()
    first = Path("run/checkpoints/step-000001")
    tokens = torch.arange(9)[None]
    expected = AutoModelForCausalLM.from_pretrained("short/model")(tokens).logits
    assert AutoModelForCausalLM.from_pretrained(first / "model")(tokens).logits.equal(expected)
    if lora:
        assert torch.allclose(
            PeftModel.from_pretrained(tiny_model(), first / "adapter")(tokens).logits, expected, atol=1e-5
        )

    last = Path("run/checkpoints/step-000002")
    (last / "model").rename(last / ".model.new.scrap")  # as after a kill while it was written
    project.train("train.steps=3")
    assert saved_steps() == [2, 3] and load_file(last / "model/model.safetensors") and not list(last.glob(".*"))
