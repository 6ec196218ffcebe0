import json
import random
import signal
from collections import Counter
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from parts import config_with
from reference import relative_error
from test_resume import assert_same_run, signal_at

import rollgrove
from rollgrove import InputError, Interrupted, RunError, load_config
from rollgrove.data.columns import without_labels
from rollgrove.learner.learner import TeamLearner
from rollgrove.learner.trainer import Trainer
from rollgrove.plan import Plan
from rollgrove.rewards.functions import load_extractor, load_rewards
from rollgrove.rewards.scorer import Scorer
from rollgrove.rewards.ttrl import Voter
from rollgrove.rewards.voting import Tally
from rollgrove.runtime import Runtime
from rollgrove.types import Prompt, Trajectory

TTRL = ["ttrl.votes_per_prompt=12", "reward.functions=last_number", "rollout.max_new_tokens=3", "train.epochs=2"]


def vote(*rounds, label=None, trained=3, overrides=(), objects=None):
    """The groups from successive visits to one prompt."""
    settings = {"reward": {"functions": "math", "workers": 0}, "ttrl": {}}
    config = config_with(settings | dict(overrides))
    rewards = load_rewards(config, objects or {}, ())

    async def main():
        async with Scorer(rewards, load_extractor(config, rewards, objects or {}, ()), config.reward) as scorer:
            voter, prompt = Voter(scorer, trained), Prompt(0, [1], "?", label, {})
            replies = [[Trajectory(text=text, finish_reason="stop") for text in texts] for texts in rounds]

            async def at_once(some, cast, _lead):
                return some[cast:]

            return [await voter.score(prompt, partial(at_once, some), visit) for visit, some in enumerate(replies)]

    return Runtime().run(main())


def boxed(*answers):
    return ["no idea" if answer is None else rf"\boxed{{{answer}}}" for answer in answers]


@pytest.mark.parametrize("workers", [0, 2])
def test_equal_answers_pool_their_votes(workers):
    (group,) = vote(boxed("3", "1/2", "3", "0.5", r"\frac{2}{4}"), overrides={"reward.workers": workers})
    assert (group.vote.answer, group.vote.count, group.prompt.answer) == ("1/2", 3, "1/2")
    assert group.rewards == [0, 1, 0] and len(group.trajectories) == 3


def test_a_tie_goes_to_the_earliest():
    assert vote(boxed(None, "7", "3", "3", "7.0", None, None))[0].vote.answer == "7"


def test_a_pool_holds_only_answers_that_all_match():
    assert vote(boxed(r"50\%", 50, 0.5, 0.5, 7, 7, 7))[0].vote.answer == "7"


def test_placeholders_abstain():
    assert (
        vote(boxed("?", "?", r"\text{}", r"\text{}", r"\quad", r"\quad", r"\dots", r"\dots", 7))[0].vote.answer == "7"
    )


def test_no_readable_answer_gives_no_rewards():
    (group,) = vote(boxed(None, None, "", None), label="1")
    assert group.rewards == [None] * 3 and not any(score.error for score in group.scores)
    assert {name: group.vote.metrics[name] for name in ("majority_ratio", "no_winner", "label_accuracy")} == {
        "majority_ratio": 0,
        "no_winner": 1,
        "label_accuracy": 0,
    }


def test_metrics_by_hand():
    (group,) = vote(boxed("2", "5", None, "9", "5", "5", "2.0", None), label="2", trained=4)
    assert group.vote.metrics == {
        "majority_ratio": 3 / 8,
        "majority_voting_reward": 1 / 4,
        "abstained": 2 / 8,
        "failed_votes": 0,
        "no_winner": 0,
        "vote_moved": None,
        "vote_overturned": None,
        "label_accuracy": 0,
        "reward_accuracy": 2 / 4,
        "ground_truth_reward": 1 / 4,
        "pass@4": 1,
    }
    assert "label_accuracy" not in vote(boxed("2", "5", "5"))[0].vote.metrics


def test_a_vote_has_moved_when_it_differs_from_the_first():
    groups = vote(*(boxed(answer) * 3 for answer in (None, "1/2", "0.5", "3", "3", None, "1/2")))
    assert [group.vote.metrics["vote_moved"] for group in groups] == [None, None, 0, 1, 1, None, 0]


def test_only_a_firm_majority_overturns_a_vote():
    groups = vote(boxed(1, 1, 2, 3), boxed(1, 1, 1, 1), boxed(2, 2, 1, None), boxed(2, 2, 2, 1))
    assert [group.vote.metrics["vote_overturned"] for group in groups] == [None, 0, 0, 1]


@pytest.mark.parametrize(("drifting", "warnings"), [(0, 0), (1, 0), (2, 1), (6, 1)])
def test_overturned_votes_warn_of_a_collapse_once(project, capsys, drifting, warnings):
    visits = Counter()

    def extractor(completions, prompt):
        visits[prompt] += 1
        return [int(visits[prompt] > 1 and sorted(prompts).index(prompt) < drifting)] * len(completions)

    prompts = [row["prompt"] for row in project.lines("train.jsonl")]
    project.train(*TTRL, "train={epochs: 8, prompts_per_step: 6}", extractor=extractor)
    printed = capsys.readouterr()
    assert printed.err.count("TTRL may be collapsing") == warnings == printed.out.count("ttrl_collapse")


@pytest.mark.parametrize(
    ("overrides", "replies", "winner"),
    [
        ({"reward.functions": "last_number"}, ["1 or 4", "it is 5", "5.0"], "5"),
        ({"reward.functions": "choice"}, ["A", "The answer is (c)", "C. Paris"], "C"),
        ({"reward.functions": {"function": "exact", "kwargs": {"ignore_case": True}}}, ["no", "Yes", "YES "], "yes"),
        (
            {"reward.functions": {"function": "math", "kwargs": {"accept_stated": True}}},
            ["Answer: 1", *boxed(2), "Answer: 2"],
            "2",
        ),
        ({"ttrl.extractor": "last_number"}, [r"\boxed{1} 4", r"\boxed{1} 5", r"\boxed{5}"], "5"),
        ({"ttrl.extractor": "given:tagged"}, ["<3>", "<1/2>", "<0.5>", "3"], "1/2"),
    ],
)
def test_any_extractor(overrides, replies, winner):
    def tagged(completion):
        return completion[1:-1] if completion.startswith("<") else None

    (group,) = vote(replies, overrides=overrides, objects={"given:tagged": tagged})
    assert (group.vote.answer, group.rewards) == (winner, [0, 1, 1])


def test_an_extractor_that_fails_costs_that_vote_and_sample():
    objects = {"given:f": lambda completion: 6 // int(completion)}
    (group,) = vote(["0", "2", "2", "0"], overrides={"ttrl.extractor": "given:f"}, objects=objects)
    assert group.vote.answer == "3" and group.vote.metrics["failed_votes"] == 0.5
    assert "extractor f failed" in group.scores[0].error and group.rewards[0] is None


def test_config_and_plan():
    minimal = {"model": {"path": "org/model"}, "data": {"train": "rows.jsonl"}}
    config = load_config(minimal, ["ttrl.votes_per_prompt=20", "reward.timeout_s=5"])
    assert [entry.function for entry in config.reward.functions] == ["math"]
    assert (Plan(config, 100).generated_per_step, Plan(config, 100).trained_per_step) == (160, 64)
    with pytest.raises(InputError, match="taken from the voters"):
        load_config(minimal, ["ttrl.votes_per_prompt=4"])
    counts = Plan(load_config("ttrl-math"), 500).counts()
    assert [counts[key] for key in ("generated_per_step", "trained_per_step", "updates_per_step")] == [2048, 1024, 32]


def test_a_reward_that_ignores_the_vote_is_refused(project):
    with pytest.raises(InputError, match="votes would go unused"):
        project.train("ttrl={}")
    with pytest.raises(InputError, match="reads the replies for it"):
        project.train(
            *TTRL, "ttrl.extractor=math", reward={"function": "last_number", "kwargs": {"require_stop": True}}
        )
    with pytest.raises(InputError, match="not a built-in grader"):
        project.train(*TTRL, "ttrl.extractor=judge")


def test_labels_present_shuffled_absent_or_unreadable_give_the_same_updates(project, monkeypatch):
    rows, learned = project.lines("train.jsonl"), []
    labels = [f"{number}.5" for number in range(6)]
    train = TeamLearner.train
    monkeypatch.setattr(TeamLearner, "train", lambda self, *step: learned.append(repr(step)) or train(self, *step))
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
        assert project.lines(f"{name}/rollouts/step-000006.jsonl") == project.lines(
            "present/rollouts/step-000006.jsonl"
        )
    assert any(line["grad_norm"] > 0 for line in run.metrics)
    assert not [label for label in labels for step in learned if f"'{label}'" in step or f'"{label}"' in step]


def test_labels_are_taken_from_anywhere_in_the_row():
    row = {"gold": 2, "steps": [{"Answer": 2, "n": 1}], "extra_info": '{"i": 0, "answer": "2"}', "topic": "{sums}"}
    assert without_labels(row, ("gold",)) == {"steps": [{"n": 1}], "extra_info": None, "topic": "{sums}"}


def test_the_first_replies_are_trained_and_all_are_counted(project):
    line = project.train(*TTRL).metrics[0]
    project.train(*TTRL, "ttrl=null", "output=plain")
    voted, plain = (project.lines(f"{run}/rollouts/step-000001.jsonl") for run in ("run", "plain"))
    assert [sample["tokens"] for sample in voted] == [sample["tokens"] for sample in plain]
    assert (line["samples/generated"], line["samples/scored"]) == (24, 8)
    assert line["tokens/generated"] > 2 * sum(len(sample["tokens"]) for sample in voted)
    assert line["ttrl/majority_voting_reward"] == line["reward/mean"]
    assert all(sample["reward"] == (sample["vote"] == sample["answer"]) for sample in voted)


@pytest.mark.parametrize("call", [2, 5])
def test_first_votes_survive_a_resume(project, monkeypatch, call):
    run = project.train(*TTRL, "output=unbroken")
    assert [line["ttrl/revisited"] for line in run.metrics] == [0, 0, 0, 2, 2, 2]
    signal_at(monkeypatch, Trainer, "train", call, signal.SIGTERM)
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


def test_replies_without_an_answer_get_a_diagnosis(project, capsys):
    run = project.train(*TTRL, "reward.functions=math")
    assert all(line["grad_norm"] == 0 for line in run.metrics)
    assert "No reply has an answer that ttrl.extractor can read" in capsys.readouterr().err


@given(st.lists(st.sampled_from([None, "a", "a", "a", "b", "c"]), min_size=2, max_size=24))
def test_votes_stop_only_when_no_later_ones_could_change_the_winner(answers):
    def tally(some):
        return Tally(some, [answer and some.index(answer) for answer in some], [None] * len(some))

    settings = {"ttrl.votes_per_prompt": len(answers), "ttrl.early_stop": True, "rollout.samples_per_prompt": 2}
    plan, cast, rounds = Plan(config_with(settings), 1), 0, 0
    while more := plan.next_votes(cast, tally(answers[:cast]).lead()):
        cast, rounds = cast + more, rounds + 1
    endings = ([*answers[:cast], *[rival] * (len(answers) - cast)] for rival in "abcd")
    winners = {tally(ending).winner(range(len(answers))) for ending in (*endings, answers)}
    assert winners == {tally(answers[:cast]).winner(range(cast))} and 2 <= cast <= len(answers) and rounds <= 3


def test_stopping_the_votes_early_changes_no_label_sample_or_gradient(project):
    def parity(completion):
        return "short" if len(completion) < 3 else "long"

    for stop in (False, True):
        settings = "ttrl.votes_per_prompt=64", f"ttrl.early_stop={stop}", f"output={stop}", "rollout.max_new_tokens=4"
        project.train(*settings, "train.lr=1e-7", "train.prompts_per_step=6", reward="exact", extractor=parity)
    full, early = ([(s["answer"], s["tokens"], s["reward"]) for s in project.samples(run)] for run in ("False", "True"))
    assert full == early and relative_error(project.saved("True", "exp_avg"), project.saved("False", "exp_avg")) < 1e-5
    assert project.lines("True/metrics.jsonl")[0]["samples/generated"] < 0.8 * 6 * 64
