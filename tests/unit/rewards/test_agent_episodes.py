"""Scoring the episodes of an agent: their branches, and the rewards for exceptions."""

import pytest
from support.components import config_with
from support.forks import agent_group, branch, episode_of, failed, penalized
from support.rewards import score_trajectories

from rollgrove.algorithms.algorithm import load_algorithm
from rollgrove.algorithms.reward_parts import group_reward_parts
from rollgrove.errors import RunError
from rollgrove.orchestrator.correctness import judge_correctness
from rollgrove.orchestrator.pass_rates import PassRateJudge
from rollgrove.orchestrator.trial.signal import find_signals
from rollgrove.rewards.failures import FailureLimit
from rollgrove.rewards.functions import load_extractor, load_rewards
from rollgrove.rewards.scorer import Scorer
from rollgrove.rewards.ttrl import TtrlScorer
from rollgrove.types import Group, Prompt, Score
from rollgrove.utils.runtime import Runtime

PROMPT = Prompt(0, [1], "?", "7", {})


def says(text):
    return episode_of(branch([4], [5], [1]), text=text)


def test_a_reward_sees_all_branches_and_no_episode_that_has_raised():
    calls = []

    def reward(completion, tokens, turns):
        calls.append((completion, tokens, [turn["content"] for turn in turns]))
        return 1.0

    scores = score_trajectories(reward, agent_group().trajectories, workers=0)
    assert [score.reward for score in scores] == [1, 1, -1, None]
    turns = ["long story", "go on", "a summary", "first try", "one", "again", "second try"]
    assert calls == [("it is 42", [6, 7, 9, 14, 11, 12, 15], turns), ("ok", [6, 7], ["ok"])]


def test_a_penalized_episode_is_a_wrong_answer():
    def reward(completion):
        return {"score": float(completion == "7"), "acc": completion == "7"}

    config = config_with({"reward": {"functions": ["given:reward"]}})
    rewards = load_rewards(config, {"given:reward": reward}, ())
    groups = []
    for trajectories in ([says("7"), penalized(1.0, "7")], [says("8"), penalized(-1.0)], [penalized(0.0)] * 2):
        groups.append(Group(PROMPT, trajectories, score_trajectories(reward, trajectories, workers=0)))

    correctness = judge_correctness(rewards, groups)
    assert correctness.verdicts == [[True, False], [False, False], [False, False]]
    assert correctness.accuracies == [[1, 0], [0, 0], [0, 0]]
    assert [result.pass_rate for result in PassRateJudge(rewards).judge(groups[2:])] == [0]
    assert [group.rewards_differ("reward/acc") for group in groups] == [True, False, False]


@pytest.mark.parametrize(("text", "answer", "rewards"), [("7", "7", [-1, -1, 1]), ("no idea", None, [-1, -1, None])])
def test_a_penalized_episode_casts_no_vote(text, answer, rewards):
    config = config_with({"reward": {"functions": "last_number", "workers": 0}, "ttrl": {}})
    functions = load_rewards(config, {}, ())
    trajectories = [penalized(-1.0, "8"), penalized(-1.0, "8"), says(text)]

    async def at_once(cast, _lead):
        return trajectories[cast:]

    async def main():
        async with Scorer(functions, load_extractor(config, functions, {}, ()), config.reward) as scorer:
            return await TtrlScorer(scorer, 3).score(PROMPT, at_once, 0)

    group = Runtime().run(main())
    assert (group.vote.answer, group.rewards, group.vote.metrics["failed_votes"]) == (answer, rewards, 0)


def test_gdpo_compares_an_exception_reward_with_each_of_the_other_rewards():
    config = config_with(["algorithm.name=gdpo"]).algorithm
    usual = Score(2.0, {"right": 1.0, "wordy": 1.0}, weights={"right": 3.0, "wordy": -1.0})
    scores = [usual, Score(-2.0, is_penalty=True)]
    assert group_reward_parts(scores, config)[1] == {"right": (-0.5, 3), "wordy": (0.5, -1)}
    assert find_signals([Group(PROMPT, [says("7"), penalized(-2.0)], scores)], load_algorithm(config)) == [True]


def test_too_many_failures_name_the_agent():
    def message(trajectory):
        group = Group(PROMPT, [trajectory] * 4, [Score(None, error=trajectory.episode.error)] * 4)
        with pytest.raises(RunError, match="the agent or the reward failed on 4 of") as error:
            FailureLimit(0.1, samples=4).check(group)
        return str(error.value)

    assert "episode.exception_rewards" not in message(failed())
    assert "episode.exception_rewards" in message(episode_of(branch([4], [5], [1]), error="KeyError: 'name'"))
