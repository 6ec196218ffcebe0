"""Scoring held-out prompts."""

from collections.abc import Sequence

from rollgrove.config import Config
from rollgrove.metrics import length_metrics, mean, reward_metrics
from rollgrove.plan import evaluation_request
from rollgrove.rewards.scorer import Scorer
from rollgrove.runtime import gather
from rollgrove.types import Group, Metrics, Prompt, Sampler


async def evaluate(
    config: Config, prompts: Sequence[Prompt], sampler: Sampler, scorer: Scorer
) -> tuple[Metrics, list[Group]]:
    async def attempt(prompt: Prompt) -> Group:
        trajectories = await sampler.generate(evaluation_request(config, prompt))
        return Group(prompt, trajectories, await scorer.score(prompt, trajectories))

    groups = await gather(map(attempt, prompts))
    by_prompt = [mean([reward for reward in group.rewards if reward is not None]) for group in groups]
    metrics = {
        "eval/reward": mean([reward for reward in by_prompt if reward is not None]),
        "eval/prompts": len(groups),
        **reward_metrics(groups, "eval"),
        **length_metrics(groups, "eval/length"),
    }
    return metrics, groups
