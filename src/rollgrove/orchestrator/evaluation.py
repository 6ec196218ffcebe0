"""Evaluation on the eval sets. Training and `rollgrove eval` use the same code."""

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

# The source column of a dataset says where each row comes from (`data_source` in verl). With more distinct values than
# this, it probably holds row ids, so there are no metrics for each source.
MAX_SOURCES = 50

_KEYS_THAT_AFFECT_SCORES = ("rollout.max_new_tokens", "rollout.stop", "reward.functions", "ttrl.extractor")


def comparison_id(config: Config, datasets: Sequence[PromptDataset]) -> int:
    """Return a hash of the data and settings that affect the scores. It is stored as the metric `eval/test_id`.

    The scores of two evaluations can be compared only if their hashes are equal.
    """
    experiment_settings = experiment(config)
    settings = [eval_sampling(config), *map(experiment_settings.get, _KEYS_THAT_AFFECT_SCORES)]
    settings += [value for key, value in experiment_settings.items() if key.startswith("episode.")]
    fingerprints = [dataset.fingerprint for dataset in datasets]
    return zlib.crc32(json.dumps([settings, fingerprints]).encode())


@dataclass(frozen=True)
class Evaluator:
    """The part of a run that samples completions for the eval sets, scores them and computes the `eval/` metrics."""

    config: Config
    datasets: Sequence[PromptDataset]
    rollout: RolloutFn
    scorer: Scorer

    async def run(self) -> tuple[Metrics, list[Group]]:
        """Evaluate the sampler's current weights. Return the metrics, and one scored group for each prompt."""
        num_samples = self.config.eval.samples_per_prompt * sum(map(len, self.datasets))
        failure_limit = FailureLimit(self.config.reward.max_failure_rate, num_samples)
        outcomes = await gather(
            self._evaluate_prompt(prompt, failure_limit) for dataset in self.datasets for prompt in dataset
        )
        groups = [group for group, _ in outcomes]
        tallies = [tally for _, tally in outcomes]
        return self._compute_metrics(groups, tallies), groups

    async def _evaluate_prompt(self, prompt: Prompt, failure_limit: FailureLimit) -> tuple[Group, VoteTally | None]:
        trajectories = await self.rollout(prompt, evaluation_request(self.config, prompt))
        group = failure_limit.check(await self.scorer.score(prompt, trajectories))
        tally = None
        if self.scorer.extractor is not None and self.config.eval.samples_per_prompt > 1:
            tally = await take_vote(self.scorer, prompt, trajectories)
        return group, tally

    def _compute_metrics(self, groups: Sequence[Group], tallies: Sequence[VoteTally | None]) -> Metrics:
        results = [
            PromptResults(group.rewards, is_correct, tally)
            for group, is_correct, tally in zip(groups, self._correctness(groups), tallies, strict=True)
        ]
        metrics = _prefixed_scores("eval", results)

        results_by_dataset = _split_by_name(results, [group.prompt.dataset for group in groups])
        if len(results_by_dataset) > 1:
            for name, subset in results_by_dataset.items():
                metrics |= _prefixed_scores(f"eval/set/{name}", subset)

        results_by_source = _split_by_name(results, [group.prompt.source for group in groups])
        if 1 < len(results_by_source) <= MAX_SOURCES:
            for name, subset in results_by_source.items():
                metrics |= _prefixed_scores(f"eval/source/{name}", subset)

        metrics |= reward_metrics(groups, "eval")
        metrics |= length_metrics(groups, "eval/length")
        metrics |= episode_metrics(groups, "eval/episode")
        metrics["eval/failed_votes"] = sum(bool(failure) for tally in tallies if tally for failure in tally.failures)
        metrics["eval/rows_dropped"] = sum(dataset.dropped for dataset in self.datasets)
        metrics["eval/test_id"] = comparison_id(self.config, self.datasets)
        return metrics

    def _correctness(self, groups: Sequence[Group]) -> Sequence[Sequence[bool | None] | None]:
        """Return whether each sample is correct, as [groups][samples]. One reward function decides: 1 means correct.

        That function is, in order of preference:
        1. the first built-in grader (a reward such as `math`, which compares an extracted answer with the label);
        2. the first function that requires `answer`;
        3. the first function.

        If it gave any score other than 1, 0 and -1, the result is None for every group.
        """
        grader = min(
            self.scorer.rewards,
            key=lambda reward: (not reward.builtin_info.grader, "answer" not in reward.parameters.required),
        )
        grades_by_group = [[score.fields.get(grader.name) for score in group.scores] for group in groups]
        distinct_grades = {grade for grades in grades_by_group for grade in grades}
        if not distinct_grades <= {None, -1, 0, 1}:
            return [None] * len(groups)
        return [[None if grade is None else grade == 1 for grade in grades] for grades in grades_by_group]


def _split_by_name(results: Sequence[PromptResults], names: Sequence[str | None]) -> dict[str, list[PromptResults]]:
    results_by_name = defaultdict(list)
    for name, result in zip(names, results, strict=True):
        results_by_name[name or "none"].append(result)
    return results_by_name


def _prefixed_scores(prefix: str, results: Sequence[PromptResults]) -> Metrics:
    return {f"{prefix}/{name}": value for name, value in score_metrics(results).items()}
