"""Evaluation on the eval sets. Training and `rollgrove eval` use the same code."""

import json
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from rollgrove.config import Config
from rollgrove.config.train import EvalConfig
from rollgrove.data.dataset import PromptDataset
from rollgrove.orchestrator.by_task import groups_by_task, with_task_prefix
from rollgrove.orchestrator.correctness import Correctness, judge_correctness
from rollgrove.orchestrator.eval_metrics import PromptResults, score_metrics
from rollgrove.orchestrator.metrics import episode_metrics, length_metrics, mean, part_means, reward_metrics
from rollgrove.orchestrator.questions import count_questions, find_questions
from rollgrove.orchestrator.score_record import collect_prompt_scores, join_prompt_scores
from rollgrove.orchestrator.sft import HeldOutLoss, loss_metrics
from rollgrove.plan.training_plan import evaluation_request
from rollgrove.rewards.failures import FailureLimit
from rollgrove.rewards.functions import LoadedFunction
from rollgrove.rewards.scorer import Scorer
from rollgrove.rewards.voting import take_vote
from rollgrove.runs.evaluations import EVALUATION_FORMAT
from rollgrove.runs.identity import eval_sampling, experiment
from rollgrove.runs.prompt_scores import PromptScores
from rollgrove.types import Group, Metrics, Prompt, RolloutFn
from rollgrove.utils.runtime import gather

T = TypeVar("T")

# The source column of a dataset says where each row comes from (`data_source` in verl). With more distinct values than
# this, it probably holds row ids, so there are no metrics for each source.
MAX_SOURCES = 50

_KEYS_THAT_AFFECT_SCORES = ("rollout.max_new_tokens", "rollout.stop", "reward.functions", "ttrl.extractor")


def comparison_id(config: Config, datasets: Sequence[PromptDataset], rewards: Sequence[LoadedFunction] = ()) -> int:
    """Return a hash of the data and settings that affect the scores. It is stored as the metric `eval/test_id`.

    The scores of two evaluations can be compared only if their hashes are equal.
    """
    experiment_settings = experiment(config)
    settings = [eval_sampling(config), *map(experiment_settings.get, _KEYS_THAT_AFFECT_SCORES)]
    settings += [value for key, value in experiment_settings.items() if key.startswith(("episode.", "sandbox."))]
    if count_questions(config, rewards, datasets) < sum(map(len, datasets)):
        settings.append("copies are one prompt")  # In version 1 of the scores, each row was a prompt.
    fingerprints = [dataset.fingerprint for dataset in datasets]
    return zlib.crc32(json.dumps([settings, fingerprints]).encode())


def combined_id(ids: Mapping[str | None, int]) -> int:
    """Return the `eval/test_id` of a whole evaluation, from the `comparison_id` of each task."""
    return ids[None] if None in ids else zlib.crc32(json.dumps(ids, sort_keys=True).encode())


@dataclass(frozen=True)
class _Question:
    """The groups of all eval rows that are copies of one question, and the results of their samples in that order."""

    groups: list[Group]
    results: PromptResults


@dataclass(frozen=True)
class _EvalSamples:
    """The scored samples of one task, by row and by question."""

    groups: list[Group]
    questions: list[_Question]
    options: EvalConfig


@dataclass(frozen=True)
class Evaluator:
    """Samples completions for the eval sets of one task, and scores them."""

    config: Config
    datasets: Sequence[PromptDataset]
    rollout: RolloutFn
    scorer: Scorer

    @property
    def test_id(self) -> int:
        return comparison_id(self.config, self.datasets, self.scorer.rewards)

    async def sample(self) -> _EvalSamples:
        num_samples = self.config.eval.samples_per_prompt * sum(map(len, self.datasets))
        failure_limit = FailureLimit(self.config.reward.max_failure_rate, num_samples)
        groups = await gather(
            self._evaluate_prompt(prompt, failure_limit) for dataset in self.datasets for prompt in dataset
        )
        if not self.scorer.rewards:  # Distillation needs none.
            return _EvalSamples(groups, [], self.config.eval)
        correctness = judge_correctness(self.scorer.rewards, groups)
        questions = await gather(
            self._pool_copies(indices, groups, correctness)
            for indices in find_questions(self.config, self.scorer.rewards, groups)
        )
        return _EvalSamples(groups, questions, self.config.eval)

    async def _evaluate_prompt(self, prompt: Prompt, failure_limit: FailureLimit) -> Group:
        trajectories = await self.rollout(prompt, evaluation_request(self.config, prompt))
        return failure_limit.check(await self.scorer.score(prompt, trajectories))

    async def _pool_copies(self, indices: list[int], groups: Sequence[Group], correctness: Correctness) -> _Question:
        """Return the question whose copies are the groups at `indices`."""
        copies = [groups[index] for index in indices]
        tally = None
        if self.scorer.extractor is not None and _count_independent_samples(copies, self.config.eval) > 1:
            tally = await take_vote(self.scorer, copies)
        results = PromptResults(
            [reward for group in copies for reward in group.rewards],
            _concatenate([correctness.verdicts[index] for index in indices]),
            tally,
            _concatenate([correctness.accuracies[index] for index in indices]),
        )
        return _Question(copies, results)


@dataclass(frozen=True)
class RunEvaluator:
    """The evaluation of all tasks at once. Its metrics cover all of their prompts, and each task also has its own."""

    evaluators: Mapping[str | None, Evaluator]
    """The tasks that have eval data, by name."""
    held_out_loss: HeldOutLoss | None = None
    """Set under SFT."""

    async def run(self) -> tuple[Metrics, list[Group]]:
        """Evaluate the current weights. Return the metrics, and one group for each row that was sampled."""
        losses = {}
        if self.held_out_loss:
            for name, evaluator in self.evaluators.items():
                losses[name] = await self.held_out_loss.measure(evaluator.datasets)
        sampled = {name: each for name, each in self.evaluators.items() if each.config.samples_completions}
        samples = dict(zip(sampled, await gather(each.sample() for each in sampled.values()), strict=True))

        def metrics_of(names: Sequence[str | None]) -> Metrics:
            datasets = [dataset for name in names for dataset in self.evaluators[name].datasets]
            of_tasks = [samples[name] for name in names if name in samples]
            return {
                **loss_metrics([loss for name in names for loss in losses.get(name, ())]),
                **_score_metrics([each for each in of_tasks if each.questions]),
                **_completion_metrics([group for each in of_tasks for group in each.groups]),
                **_row_metrics(datasets),
            }

        metrics = metrics_of(list(self.evaluators))
        metrics["eval/test_id"] = combined_id({name: each.test_id for name, each in self.evaluators.items()})
        metrics["eval/version"] = EVALUATION_FORMAT
        for name in filter(None, self.evaluators):
            metrics |= with_task_prefix(name, metrics_of([name]))
        return metrics, [group for of_task in samples.values() for group in of_task.groups]

    def prompt_scores(self, groups: Sequence[Group], plan: Mapping[str, Any]) -> PromptScores:
        """Return the scores of every row, from the groups that `run` has returned. `plan` is the entry of run.json."""
        scores = {}
        for name, of_task in groups_by_task(groups).items():
            evaluator = self.evaluators[name]
            if evaluator.scorer.rewards:
                scores[name] = collect_prompt_scores(evaluator.config, evaluator.scorer.rewards, of_task, plan)
        return join_prompt_scores(scores)


def _row_metrics(datasets: Sequence[PromptDataset]) -> Metrics:
    return {
        "eval/rows": sum(map(len, datasets)),
        "eval/rows_dropped": sum(dataset.dropped for dataset in datasets),
    }


def _completion_metrics(groups: Sequence[Group]) -> Metrics:
    if not groups:
        return {}
    return length_metrics(groups, "eval/length") | episode_metrics(groups, "eval/episode")


def _score_metrics(samples_by_task: Sequence[_EvalSamples]) -> Metrics:
    if not samples_by_task:
        return {}
    options = samples_by_task[0].options
    groups = [group for samples in samples_by_task for group in samples.groups]
    questions = [question for samples in samples_by_task for question in samples.questions]
    metrics = _scores("eval", questions, options)

    by_dataset = _split_by_name(questions, lambda prompt: prompt.dataset)
    if len(by_dataset) > len(samples_by_task):  # With one set in each task, the tasks' own metrics say the same.
        for name, subset in by_dataset.items():
            metrics |= _scores(f"eval/set/{name}", subset, options)

    by_source = _split_by_name(questions, lambda prompt: prompt.source)
    if 1 < len(by_source) <= MAX_SOURCES:
        for name, subset in by_source.items():
            metrics |= _scores(f"eval/source/{name}", subset, options)

    metrics |= reward_metrics(groups, "eval")
    metrics |= _parts_by_question(questions)
    tallies = [question.results.tally for question in questions if question.results.tally]
    metrics["eval/failed_votes"] = sum(failure is not None for tally in tallies for failure in tally.failures)
    return metrics


def _scores(prefix: str, questions: Sequence[_Question], options: EvalConfig) -> Metrics:
    results = [question.results for question in questions]
    max_k = min(_count_independent_samples(question.groups, options) for question in questions)
    scores = score_metrics(results, max_k, extra_k=options.samples_per_prompt)
    return {f"{prefix}/{name}": value for name, value in scores.items()}


def _count_independent_samples(copies: Sequence[Group], options: EvalConfig) -> int:
    """Return the number of samples that pass@k and maj@k may draw from.

    Greedy decoding gives all copies the same completion. A row's seed is its index, so two rows with the same index in
    different eval sets get the same completions too.
    """
    if not options.temperature:
        return 1
    return options.samples_per_prompt * len({group.prompt.row_index for group in copies})


def _concatenate(parts: Sequence[Sequence[T] | None]) -> list[T] | None:
    """Return the items of all parts, or None if a part is missing."""
    if None in parts:
        return None
    return [item for part in parts for item in part or ()]


def _split_by_name(
    questions: Sequence[_Question], name_of: Callable[[Prompt], str | None]
) -> dict[str, list[_Question]]:
    """Sort the questions by eval set or by data source. A question that is in several is split among them."""
    subsets = defaultdict(list)
    for question in questions:
        prompts = [group.prompt for group in question.groups for _ in group.scores]
        for name in dict.fromkeys(map(name_of, prompts)):
            groups = [group for group in question.groups if name_of(group.prompt) == name]
            samples = [index for index, prompt in enumerate(prompts) if name_of(prompt) == name]
            subsets[name or "none"].append(_Question(groups, question.results.select(samples)))
    return subsets


def _parts_by_question(questions: Sequence[_Question]) -> Metrics:
    """Return the mean of each reward function and field. As in `reward`, each question has the same weight."""
    means = [part_means(question.groups) for question in questions]
    names = dict.fromkeys(name for of_question in means for name in of_question)
    return {f"eval/parts/{name}": mean(of_question.get(name) for of_question in means) for name in names}
