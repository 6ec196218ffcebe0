"""The names of the metrics that a run can log, as far as its config and its data tell before any weights load.

tests/integration/checkpoint/test_best.py compares these names with those that real runs log.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from rollgrove.orchestrator.evaluation import MAX_SOURCES
from rollgrove.orchestrator.questions import count_questions
from rollgrove.preflight.inputs import RunInputs
from rollgrove.rewards.builtin.setup import built_in_name
from rollgrove.rewards.functions import LoadedFunction, without_partials

_EVERY_STEP = """
    reward/mean reward/std reward/no_signal entropy loss grad_norm lr clip_fraction logprob_gap staleness/max
    staleness/mean prompts samples/scored samples/generated samples/skipped tokens/generated tokens/trained
    updates/applied updates/not_finite time/step time/learner_idle time/learn time/sync time/sampler_idle
    time/tokens_per_s
"""
_EVERY_EVALUATION = "eval/failed_votes eval/rows eval/rows_dropped eval/test_id eval/version time/eval"
_FAILURES = "failed timed_out unjudged"
_LENGTH = "mean max truncated unfinished_thinking"
_EPISODE = "turns out_of_turns tool_calls tool_errors truncated_observations failed"
_VOTES = """
    majority_ratio majority_voting_reward abstained failed_votes no_winner vote_moved vote_overturned revisited
    same_answer
"""
_VOTES_WITH_LABELS = "label_accuracy reward_accuracy ground_truth_reward"

# The words that stand for a part of a name which only the run's results show, and the text that each may stand for.
_PLACEHOLDERS = {"/FIELD": "/.+", "@K": "@[1-9][0-9]*"}


@dataclass
class MetricNames:
    """The metrics of a run. A name may end in a placeholder, as `reward/parts/score/FIELD` does."""

    training: list[str]
    evaluation: list[str] = field(default_factory=list)
    subsets: list[str] = field(default_factory=list)
    """The prefixes of the eval sets and data sources that have scores of their own, such as `eval/set/aime`."""
    scores: list[str] = field(default_factory=list)
    """The scores that each subset has, such as `reward`."""

    def all(self) -> list[str]:
        of_subsets = [f"{subset}/{score}" for subset in self.subsets for score in self.scores]
        return [*self.evaluation, *of_subsets, *self.training]

    def __contains__(self, name: str) -> bool:
        return any(_matches(name, known) for known in self.all())


def find_metric_names(inputs: RunInputs) -> MetricNames:
    """Return the metrics that a training run can log. Some, such as pass@k, also depend on the rewards' values."""
    names = MetricNames(_training_names(inputs))
    if not inputs.eval_datasets:
        return names
    names.subsets = _subsets(inputs)
    names.scores = _scores(inputs)
    names.evaluation = [
        *(f"eval/{score}" for score in names.scores),
        *_sample_names(inputs, reward_prefix="eval/", prefix="eval/"),
        *_EVERY_EVALUATION.split(),
    ]
    return names


def _matches(name: str, known: str) -> bool:
    for placeholder, pattern in _PLACEHOLDERS.items():
        if known.endswith(placeholder):
            return re.fullmatch(re.escape(known.removesuffix(placeholder)) + pattern, name) is not None
    return name == known


def _prefixed(prefix: str, names: str) -> list[str]:
    return [prefix + name for name in names.split()]


def _may_return_fields(reward: LoadedFunction) -> bool:
    return built_in_name(without_partials(reward.function)) in (None, "judge")


def _sample_names(inputs: RunInputs, reward_prefix: str, prefix: str) -> list[str]:
    """Return the metrics of rewards, lengths and episodes, which both a step and an evaluation have."""
    names = []
    for reward in inputs.rewards:
        names.append(f"{reward_prefix}parts/{reward.name}")
        if _may_return_fields(reward):
            names.append(f"{reward_prefix}parts/{reward.name}/FIELD")
    names += _prefixed(reward_prefix, _FAILURES)
    names += _prefixed(f"{prefix}length/", _LENGTH)
    if inputs.episodes:
        names += _prefixed(f"{prefix}episode/", f"{_EPISODE} cut_off_advantage")
    return names


def _training_names(inputs: RunInputs) -> list[str]:
    config = inputs.config
    algorithm = config.algorithm
    names = [*_EVERY_STEP.split(), *_sample_names(inputs, reward_prefix="reward/", prefix="")]
    if len(inputs.rewards) > 1:
        names += [f"reward/varies/{reward.name}" for reward in inputs.rewards]
    if algorithm.advantage == "remax":
        names.append("reward/greedy")
    if algorithm.max_resamples:
        names += _prefixed("resample/", "drawn unfilled")
    if algorithm.kl_coef:
        names += ["kl", "kl_coef"]
    if algorithm.has_critic:
        names += _prefixed("critic/", "loss grad_norm value explained_variance")
    if config.importance in ("truncate", "mask"):
        names += _prefixed("importance/", "mean max out_of_bounds")
    if config.ttrl:
        names += _prefixed("ttrl/", _VOTES)
        if inputs.train_dataset and inputs.train_dataset.labelled:
            names += _prefixed("ttrl/", f"{_VOTES_WITH_LABELS} pass@{config.rollout.samples_per_prompt}")
    return names


def _subsets(inputs: RunInputs) -> list[str]:
    set_names = dict.fromkeys(dataset.name or "none" for dataset in inputs.eval_datasets)
    sources = dict.fromkeys(prompt.source or "none" for dataset in inputs.eval_datasets for prompt in dataset)
    subsets = []
    if len(set_names) > 1:
        subsets += [f"eval/set/{name}" for name in set_names]
    if 1 < len(sources) <= MAX_SOURCES:
        subsets += [f"eval/source/{name}" for name in sources]
    return subsets


def _scores(inputs: RunInputs) -> list[str]:
    scores = ["reward", "reward_stderr", "prompts"]
    if any(map(_may_return_fields, inputs.rewards)):
        scores.append("acc")
    k_values = list(_k_values(inputs))
    scores += [f"pass@{k}" for k in k_values]
    if inputs.extractor:
        scores += [f"maj@{k}" for k in k_values if k != "1"]
    return scores


def _k_values(inputs: RunInputs) -> Iterable[str]:
    """Return each k of pass@k. With repeated rows, it depends on the number of copies in each eval set and source."""
    config = inputs.config
    num_rows = sum(map(len, inputs.eval_datasets))
    if config.eval.temperature and count_questions(config, inputs.rewards, inputs.eval_datasets) < num_rows:
        return ["K"]
    num_samples = config.eval.samples_per_prompt
    return map(str, sorted({num_samples, *(2**power for power in range(num_samples.bit_length()))}))
