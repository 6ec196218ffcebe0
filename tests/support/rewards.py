"""Helpers for calling rewards: a mark for both kinds of pool, and a run's scorer without the run."""

import pytest

from rollgrove.rewards.functions import load_rewards
from rollgrove.rewards.scorer import Scorer
from rollgrove.types import Prompt
from rollgrove.utils.runtime import Runtime
from support.components import config_with

both_ways = pytest.mark.parametrize("workers", [0, 2])


def score_trajectories(reward, trajectories, *, messages=None, kwargs=None, **settings):
    """Return the scores that a run would give. `reward` is a function or its name, and `settings` are `reward.*`."""
    name = reward if isinstance(reward, str) else "given:reward"
    config = config_with({"reward": {"functions": [{"function": name, "kwargs": kwargs or {}}], **settings}})
    rewards = load_rewards(config, {"given:reward": reward}, ())
    messages = messages or [{"role": "user", "content": "1+1="}]
    question = next(message["content"] for message in reversed(messages) if message["role"] == "user")

    async def main():
        async with Scorer(rewards, None, config.reward) as scorer:
            return await scorer.score(Prompt(0, [1], question, None, {}, messages), trajectories)

    return Runtime().run(main()).scores
