"""The names of the metrics that a run can log, as far as its config and its data tell before any weights load.

tests/integration/checkpoint/test_best.py compares these names with those that real runs log.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, field

from rollgrove.config import Config
from rollgrove.config.tasks import task_metric_prefix
from rollgrove.data.dataset import PromptDataset
from rollgrove.model.lora_targets import decoder_expert_weights
from rollgrove.orchestrator.curriculum import METRIC_NAMES as CURRICULUM_METRICS
from rollgrove.orchestrator.evaluation import MAX_SOURCES
from rollgrove.orchestrator.questions import count_questions
from rollgrove.preflight.inputs import RunInputs
from rollgrove.preflight.task_inputs import TaskInputs
from rollgrove.rewards.builtin.setup import built_in_name
from rollgrove.rewards.functions import LoadedFunction, without_partials

_EVERY_STEP = """
    loss grad_norm lr tokens/trained updates/applied updates/not_finite time/step time/learn time/tokens_per_s
"""
_EVERY_RL_STEP = "clip_fraction logprob_gap samples/skipped time/learner_idle time/sync time/sampler_idle"
_ROLLOUTS = "entropy staleness/max staleness/mean prompts samples/scored samples/generated tokens/generated"
_DEMONSTRATIONS = "loss prompts length/mean length/max"
_EVERY_EVALUATION = "eval/test_id eval/version time/eval"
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
    names = MetricNames([*_EVERY_STEP.split(), *_learner_names(inputs.config), *_routing_names(inputs)])
    for task in inputs.tasks:
        for prefix in dict.fromkeys(["", task_metric_prefix(task.name)]):
            names.training += [prefix + name for name in _batch_names(task)]
            names.evaluation += [prefix + name for name in _evaluation_names(task)]
        if task.eval_datasets:
            names.scores += _scores(task)
    if inputs.eval_datasets:
        names.evaluation += _EVERY_EVALUATION.split()
        names.subsets = _subsets(inputs.eval_datasets, "eval")
    for task in inputs.tasks if inputs.config.tasks else ():
        names.subsets += _subsets(task.eval_datasets, f"{task_metric_prefix(task.name)}eval")
    return MetricNames(*(list(dict.fromkeys(listed)) for listed in astuple(names)))


def _matches(name: str, known: str) -> bool:
    for placeholder, pattern in _PLACEHOLDERS.items():
        if known.endswith(placeholder):
            return re.fullmatch(re.escape(known.removesuffix(placeholder)) + pattern, name) is not None
    return name == known


def _prefixed(prefix: str, names: str) -> list[str]:
    return [prefix + name for name in names.split()]


def _may_return_fields(reward: LoadedFunction) -> bool:
    return built_in_name(without_partials(reward.function)) in (None, "code", "judge", "json_schema")


def _sample_names(task: TaskInputs, reward_prefix: str, prefix: str) -> list[str]:
    """Return the metrics of rewards, lengths and episodes, which both a step and an evaluation have."""
    names = []
    for reward in task.rewards:
        names.append(f"{reward_prefix}parts/{reward.name}")
        if _may_return_fields(reward):
            names.append(f"{reward_prefix}parts/{reward.name}/FIELD")
    if task.rewards:
        names += _prefixed(reward_prefix, _FAILURES)
    names += _prefixed(f"{prefix}length/", _LENGTH)
    if task.episodes:
        names += _prefixed(f"{prefix}episode/", f"{_EPISODE} cut_off_advantage")
    if task.config.episode.agent:
        names += _prefixed(f"{prefix}episode/", "forks penalized")
    return names


def _learner_names(config: Config) -> list[str]:
    """Return the optional metrics that only a whole step has, and no single task."""
    names = [] if config.is_sft else _EVERY_RL_STEP.split()
    if config.algorithm.kl_coef:
        names += ["kl", "kl_coef"]
    if config.algorithm.rejects_sequences:
        names.append("reject_fraction")
    if config.teacher:
        names.append("teacher/kl")
    if config.algorithm.has_critic:
        names += _prefixed("critic/", "loss grad_norm value explained_variance")
    if config.importance in ("truncate", "mask"):
        names += _prefixed("importance/", "mean max out_of_bounds")
    return names


def _routing_names(inputs: RunInputs) -> list[str]:
    config = inputs.config
    if config.is_sft or config.rollout.engine == "vllm" or not decoder_expert_weights(inputs.model_source.meta_model):
        return []
    return ["routing/mismatch", "routing/replayed_logprob_gap"] if config.train.routing_replay else ["routing/mismatch"]


def _batch_names(task: TaskInputs) -> list[str]:
    config = task.config
    if config.is_sft:
        return _DEMONSTRATIONS.split()
    algorithm = config.algorithm
    names = _prefixed("reward/", "mean std") if task.rewards else []
    if algorithm.trains_on_rewards:
        names.append("reward/no_signal")
    names += [*_ROLLOUTS.split(), *_sample_names(task, reward_prefix="reward/", prefix="")]
    if len(task.rewards) > 1:
        names += [f"reward/varies/{reward.name}" for reward in task.rewards]
    if algorithm.advantage == "remax":
        names.append("reward/greedy")
    if algorithm.max_resamples:
        names += _prefixed("resample/", "drawn unfilled")
    if config.curriculum:
        names += [f"curriculum/{name}" for name in CURRICULUM_METRICS]
    if config.ttrl:
        names += _prefixed("ttrl/", _VOTES)
        if task.train_dataset and task.train_dataset.labelled:
            names += _prefixed("ttrl/", f"{_VOTES_WITH_LABELS} pass@{config.rollout.samples_per_prompt}")
    return names


def _evaluation_names(task: TaskInputs) -> list[str]:
    if not task.eval_datasets:
        return []
    names = [f"eval/{score}" for score in _scores(task)]
    if task.config.samples_completions:
        names += _sample_names(task, reward_prefix="eval/", prefix="eval/")
    if task.rewards:
        names.append("eval/failed_votes")
    return [*names, "eval/rows", "eval/rows_dropped"]


def _subsets(datasets: Sequence[PromptDataset], prefix: str) -> list[str]:
    set_names = dict.fromkeys(dataset.name or "none" for dataset in datasets)
    sources = dict.fromkeys(prompt.source or "none" for dataset in datasets for prompt in dataset)
    subsets = []
    if len(set_names) > len({dataset.task for dataset in datasets}):
        subsets += [f"{prefix}/set/{name}" for name in set_names]
    if 1 < len(sources) <= MAX_SOURCES:
        subsets += [f"{prefix}/source/{name}" for name in sources]
    return subsets


def _scores(task: TaskInputs) -> list[str]:
    scores = ["loss"] if any(dataset.num_demonstrations for dataset in task.eval_datasets) else []
    if not task.rewards:
        return scores
    scores += ["reward", "reward_stderr", "prompts"]
    if any(map(_may_return_fields, task.rewards)):
        scores.append("acc")
    k_values = list(_k_values(task))
    scores += [f"pass@{k}" for k in k_values]
    if task.extractor:
        scores += [f"maj@{k}" for k in k_values if k != "1"]
    return scores


def _k_values(task: TaskInputs) -> Iterable[str]:
    """Return each k of pass@k. With repeated rows, it depends on the number of copies in each eval set and source."""
    config = task.config
    num_rows = sum(map(len, task.eval_datasets))
    if config.eval.temperature and count_questions(config, task.rewards, task.eval_datasets) < num_rows:
        return ["K"]
    num_samples = config.eval.samples_per_prompt
    return map(str, sorted({num_samples, *(2**power for power in range(num_samples.bit_length()))}))
