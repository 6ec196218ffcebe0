from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.components import config_with

from rollgrove import InputError, load_config
from rollgrove.data.columns import without_labels
from rollgrove.plan.training_plan import Plan
from rollgrove.rewards.functions import load_extractor, load_rewards
from rollgrove.rewards.scorer import Scorer
from rollgrove.rewards.ttrl import TtrlScorer
from rollgrove.rewards.voting import VoteTally
from rollgrove.types import Prompt, Trajectory
from rollgrove.utils.runtime import Runtime


def vote(*rounds, label=None, trained=3, overrides=(), objects=None):
    """Return the groups of successive draws of one prompt. Each round has the completions of one draw."""
    settings = {"reward": {"functions": "math", "workers": 0}, "ttrl": {}}
    config = config_with(settings | dict(overrides))
    rewards = load_rewards(config, objects or {}, ())

    async def main():
        async with Scorer(rewards, load_extractor(config, rewards, objects or {}, ()), config.reward) as scorer:
            ttrl_scorer, prompt = TtrlScorer(scorer, trained), Prompt(0, [1], "?", label, {})
            completions = [[Trajectory(text=text, finish_reason="stop") for text in texts] for texts in rounds]

            async def at_once(votes, cast, _lead):
                return votes[cast:]

            return [
                await ttrl_scorer.score(prompt, partial(at_once, votes), draw) for draw, votes in enumerate(completions)
            ]

    return Runtime().run(main())


def boxed(*answers):
    return ["no idea" if answer is None else rf"\boxed{{{answer}}}" for answer in answers]


@pytest.mark.parametrize("workers", [0, 2])
def test_equivalent_answers_count_together(workers):
    (group,) = vote(boxed("3", "1/2", "3", "0.5", r"\frac{2}{4}"), overrides={"reward.workers": workers})
    assert (group.vote.answer, group.vote.count, group.prompt.answer) == ("1/2", 3, "1/2")
    assert group.rewards == [0, 1, 0] and len(group.trajectories) == 3


def test_a_tie_goes_to_the_earliest():
    assert vote(boxed(None, "7", "3", "3", "7.0", None, None))[0].vote.answer == "7"


def test_a_cluster_holds_only_answers_that_all_match():
    assert vote(boxed(r"50\%", 50, 0.5, 0.5, 7, 7, 7))[0].vote.answer == "7"


def test_spellings_of_one_number_vote_together():
    (group,) = vote(boxed("3e2", "3e2", "2e3", "2,000", r"2 \times 10^{3}"))
    assert (group.vote.answer, group.vote.count, group.rewards) == ("2e3", 3, [0, 0, 1])


def test_any_of_a_list_of_labels_is_correct():
    metrics = vote(boxed("5", "5", "2", "9"), label=["2", "5"], trained=4)[0].vote.metrics
    assert (metrics["label_accuracy"], metrics["ground_truth_reward"]) == (1, 3 / 4)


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


def test_only_a_strong_majority_overturns_a_vote():
    groups = vote(boxed(1, 1, 2, 3), boxed(1, 1, 1, 1), boxed(2, 2, 1, None), boxed(2, 2, 2, 1))
    assert [group.vote.metrics["vote_overturned"] for group in groups] == [None, 0, 0, 1]


@pytest.mark.parametrize(
    ("overrides", "completions", "winner"),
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
def test_any_extractor(overrides, completions, winner):
    def tagged(completion):
        return completion[1:-1] if completion.startswith("<") else None

    (group,) = vote(completions, overrides=overrides, objects={"given:tagged": tagged})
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
    with pytest.raises(InputError, match="taken from the votes"):
        load_config(minimal, ["ttrl.votes_per_prompt=4"])
    counts = Plan(load_config("ttrl-math"), 500).counts()
    assert [counts[key] for key in ("generated_per_step", "trained_per_step", "updates_per_step")] == [2048, 1024, 32]


def test_labels_are_taken_from_anywhere_in_the_row():
    row = {"gold": 2, "steps": [{"Answer": 2, "n": 1}], "extra_info": '{"i": 0, "answer": "2"}', "topic": "{sums}"}
    assert without_labels(row, ("gold",)) == {"steps": [{"n": 1}], "extra_info": None, "topic": "{sums}"}


@given(st.lists(st.sampled_from([None, "a", "a", "a", "b", "c"]), min_size=2, max_size=24))
def test_votes_stop_only_when_no_later_ones_could_change_the_winner(answers):
    def tally(votes):
        return VoteTally(votes, [answer and votes.index(answer) for answer in votes], [None] * len(votes))

    settings = {"ttrl.votes_per_prompt": len(answers), "ttrl.early_stop": True, "rollout.samples_per_prompt": 2}
    plan, cast, rounds = Plan(config_with(settings), 1), 0, 0
    while more := plan.next_vote_round_size(cast, tally(answers[:cast]).lead()):
        cast, rounds = cast + more, rounds + 1
    endings = ([*answers[:cast], *[rival] * (len(answers) - cast)] for rival in "abcd")
    winners = {tally(ending).winner(range(len(answers))) for ending in (*endings, answers)}
    assert winners == {tally(answers[:cast]).winner(range(cast))} and 2 <= cast <= len(answers) and rounds <= 3
