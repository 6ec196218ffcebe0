"""Scoring held-out prompts, during training and in `rollgrove eval` alike."""

import json
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from rollgrove.config import Config
from rollgrove.data.dataset import PromptDataset
from rollgrove.orchestrator.eval_metrics import PromptResults, score_metrics
from rollgrove.orchestrator.metrics import episode_metrics, length_metrics, reward_metrics
from rollgrove.plan.training_plan import evaluation_request
from rollgrove.rewards.failures import FailureLimit
from rollgrove.rewards.scorer import Scorer
from rollgrove.rewards.voting import VoteTally, take_vote
from rollgrove.runs.identity import eval_sampling, experiment
from rollgrove.types import Group, Metrics, Prompt, RolloutFn
from rollgrove.utils.runtime import gather

# A source column with more values than this names rows, not sources.
MAX_SOURCES = 50


def comparison_id(config: Config, datasets: Sequence[PromptDataset]) -> int:
    """The same for two evaluations whose scores can be compared."""
    fixed, keys = experiment(config), ("rollout.max_new_tokens", "rollout.stop", "reward.functions", "ttrl.extractor")
    settings = [eval_sampling(config), *map(fixed.get, keys)]
    settings += [value for key, value in fixed.items() if key.startswith("episode.")]
    return zlib.crc32(json.dumps([settings, [dataset.fingerprint for dataset in datasets]]).encode())


@dataclass(frozen=True)
class Evaluator:
    config: Config
    datasets: Sequence[PromptDataset]
    rollout: RolloutFn
    scorer: Scorer

    async def run(self) -> tuple[Metrics, list[Group]]:
        samples = self.config.eval.samples_per_prompt
        limit = FailureLimit(self.config.reward.max_failure_rate, samples * sum(map(len, self.datasets)))

        async def attempt(prompt: Prompt) -> tuple[Group, VoteTally | None]:
            trajectories = await self.rollout(prompt, evaluation_request(self.config, prompt))
            group = limit.check(await self.scorer.score(prompt, trajectories))
            votes = self.scorer.extractor is not None and samples > 1
            return group, await take_vote(self.scorer, prompt, trajectories) if votes else None

        results = await gather(attempt(prompt) for dataset in self.datasets for prompt in dataset)
        groups = [group for group, _ in results]
        passes = self._passes(groups)
        attempts = [
            PromptResults(group.rewards, passed, tally) for (group, tally), passed in zip(results, passes, strict=True)
        ]
        metrics = {f"eval/{name}": value for name, value in score_metrics(attempts).items()}
        for kind, names in (("set", [g.prompt.dataset for g in groups]), ("source", [g.prompt.source for g in groups])):
            parts = defaultdict(list)
            for name, each in zip(names, attempts, strict=True):
                parts[name or "none"].append(each)
            if len(parts) > 1 and (kind == "set" or len(parts) <= MAX_SOURCES):
                metrics |= {
                    f"eval/{kind}/{n}/{k}": v for n, some in parts.items() for k, v in score_metrics(some).items()
                }
        metrics |= reward_metrics(groups, "eval") | length_metrics(groups, "eval/length")
        metrics |= episode_metrics(groups, "eval/episode")
        metrics["eval/failed_votes"] = sum(bool(failure) for _, tally in results if tally for failure in tally.failures)
        metrics["eval/rows_dropped"] = sum(dataset.dropped for dataset in self.datasets)
        return metrics | {"eval/test_id": comparison_id(self.config, self.datasets)}, groups

    def _passes(self, groups: Sequence[Group]) -> Sequence[Sequence[bool | None] | None]:
        """Right or wrong, by the function that checks the answer, if its scores are of that kind."""
        ranked = sorted(self.scorer.rewards, key=lambda r: (not r.traits.grader, "answer" not in r.parameters.required))
        scores = [[score.fields.get(ranked[0].name) for score in group.scores] for group in groups]
        if not {score for some in scores for score in some} <= {None, -1, 0, 1}:
            return [None] * len(groups)
        return [[None if score is None else score == 1 for score in some] for some in scores]
