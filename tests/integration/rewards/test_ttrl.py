import json
import random
import signal
from collections import Counter
from dataclasses import replace

import pytest
import torch
from support.project import assert_same_run, signal_at
from support.reference import relative_error

import rollgrove
from rollgrove import InputError, Interrupted, RunError
from rollgrove.learner.worker import LearnerWorker
from rollgrove.orchestrator.group_trainer import GroupTrainer

TTRL = ["ttrl.votes_per_prompt=12", "reward.functions=last_number", "rollout.max_new_tokens=3", "train.epochs=2"]


@pytest.mark.parametrize(("drifting", "warnings"), [(0, 0), (1, 0), (2, 1), (6, 1)])
def test_overturned_votes_warn_of_a_collapse_once(project, capsys, drifting, warnings):
    draws = Counter()

    def extractor(completions, prompt):
        draws[prompt] += 1
        return [int(draws[prompt] > 1 and sorted(prompts).index(prompt) < drifting)] * len(completions)

    prompts = [row["prompt"] for row in project.lines("train.jsonl")]
    project.train(*TTRL, "train={epochs: 8, prompts_per_step: 6}", extractor=extractor)
    printed = capsys.readouterr()
    assert printed.err.count("TTRL may be collapsing") == warnings == printed.out.count("ttrl_collapse")


def test_a_reward_that_ignores_the_vote_is_refused(project):
    with pytest.raises(InputError, match="votes would go unused"):
        project.train("ttrl={}")
    with pytest.raises(InputError, match="extracts the answers for this reward"):
        project.train(
            *TTRL, "ttrl.extractor=math", reward={"function": "last_number", "kwargs": {"require_stop": True}}
        )
    with pytest.raises(InputError, match="not a built-in grader"):
        project.train(*TTRL, "ttrl.extractor=judge")


def test_labels_present_shuffled_absent_or_unreadable_give_the_same_updates(project, monkeypatch):
    rows, learned = project.lines("train.jsonl"), []
    labels = [f"{number}.5" for number in range(6)]
    train = GroupTrainer.train

    def record_and_train(self, updates, *rest):
        # A vote has the label for the saved samples. Nothing else in a group may have it.
        groups = [replace(group, vote=replace(group.vote, label=None)) for update in updates for group in update]
        learned.append(repr([groups, rest]))
        return train(self, updates, *rest)

    def samples_without_labels(output):
        samples = project.lines(f"{output}/rollouts/step-000006.jsonl")
        return [sample | {"label": None, "answer_matches_label": None} for sample in samples]

    monkeypatch.setattr(GroupTrainer, "train", record_and_train)
    variants = {
        "present": labels,
        "shuffled": random.Random(0).sample(labels, 6),
        "absent": [None] * 6,
        "unreadable": ["words", None, *labels[2:]],
    }

    def spy(completion, answer, row):
        return {"score": 0, "saw": json.dumps([answer, row])}

    for name, answers in variants.items():
        data = [
            {"prompt": row["prompt"], "info": {"level": 1}}
            | ({"answer": a, "solution": a, "answers": [a], "info": {"level": 1, "answer": a}} if a else {})
            for row, a in zip(rows, answers, strict=True)
        ]
        run = project.train(*TTRL, f"output={name}", data=data, reward=["last_number", spy])
        assert torch.equal(project.weights(name), project.weights("present"))
        assert ("ttrl/label_accuracy" in run.metrics[0]) == (name != "absent")
        assert samples_without_labels(name) == samples_without_labels("present")
        assert all(sample["label"] == answers[sample["row_index"]] for sample in project.samples(name))
    assert any(record["grad_norm"] > 0 for record in run.metrics)
    assert not [label for label in labels for step in learned if f"'{label}'" in step or f'"{label}"' in step]


def test_the_first_completions_are_trained_and_all_are_counted(project):
    record = project.train(*TTRL).metrics[0]
    project.train(*TTRL, "ttrl=null", "output=plain")
    voted, plain = (project.lines(f"{run}/rollouts/step-000001.jsonl") for run in ("run", "plain"))
    assert [sample["tokens"] for sample in voted] == [sample["tokens"] for sample in plain]
    assert (record["samples/generated"], record["samples/scored"]) == (24, 8)
    assert record["tokens/generated"] > 2 * sum(len(sample["tokens"]) for sample in voted)
    assert record["ttrl/majority_voting_reward"] == record["reward/mean"]
    assert all(sample["reward"] == (sample["vote"] == sample["answer"]) for sample in voted)


@pytest.mark.parametrize("call", [2, 5])
def test_first_votes_survive_a_resume(project, monkeypatch, call):
    run = project.train(*TTRL, "output=unbroken")
    assert [record["ttrl/revisited"] for record in run.metrics] == [0, 0, 0, 2, 2, 2]
    signal_at(monkeypatch, LearnerWorker, "train", call, signal.SIGTERM)
    with pytest.raises(Interrupted):
        project.train(*TTRL)
    rollgrove.train("run/config.yaml")
    assert_same_run(project, "run")
    with pytest.raises(InputError, match="ttrl was True and is now False"):
        project.train(*TTRL, "ttrl=null")


def test_an_extractor_in_a_file_and_one_that_always_raises(project):
    (project.path / "votes.py").write_text(
        "def first(completion, n):\n    return completion[:n]\ndef bad(completion):\n    1 / 0"
    )
    options = "ttrl.extractor={function: 'votes.py:first', kwargs: {n: 1}}", "reward.workers=1"
    project.train(*TTRL, *options, reward=lambda completion, answer: completion.startswith(answer))
    assert all(s["vote"] == (s["text"][:1].strip() or None) for s in project.lines("run/rollouts/step-000001.jsonl"))
    with pytest.raises(RunError, match="ZeroDivisionError"):
        project.train(*TTRL, "ttrl.extractor=votes.py:bad", "output=other")


def test_completions_without_an_answer_get_a_diagnosis(project, capsys):
    run = project.train(*TTRL, "reward.functions=math")
    assert all(record["grad_norm"] == 0 for record in run.metrics)
    assert "No completion has an answer that ttrl.extractor can read" in capsys.readouterr().err


def test_stopping_the_votes_early_changes_no_label_sample_or_gradient(project):
    def parity(completion):
        return "short" if len(completion) < 3 else "long"

    for stop in (False, True):
        settings = "ttrl.votes_per_prompt=64", f"ttrl.early_stop={stop}", f"output={stop}", "rollout.max_new_tokens=4"
        project.train(*settings, "train.lr=1e-7", "train.prompts_per_step=6", reward="exact", extractor=parity)
    full, early = ([(s["answer"], s["tokens"], s["reward"]) for s in project.samples(run)] for run in ("False", "True"))
    assert full == early and relative_error(project.saved("True", "exp_avg"), project.saved("False", "exp_avg")) < 1e-5
    assert project.lines("True/metrics.jsonl")[0]["samples/generated"] < 0.8 * 6 * 64
