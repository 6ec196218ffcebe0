"""The plan's lines about each task: its data, its episodes and its rewards. A config without `tasks` is one task."""

import itertools
from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from rollgrove.data.dataset import PromptDataset
from rollgrove.plan.training_plan import Plan
from rollgrove.preflight.task_inputs import TaskInputs
from rollgrove.utils.saved_images import without_repeated_placeholders
from rollgrove.utils.text import LabelledLines, excerpt, pluralize

_PROMPT_EXCERPT_CHARACTERS = 300


def training_task_lines(task: TaskInputs, plan: Plan, tokenizer: PreTrainedTokenizerBase) -> LabelledLines:
    dataset = task.train_dataset
    assert dataset is not None
    first = dataset[0]
    lines = [("task", _share(task, plan))] if task.name else []
    lines.append(("data", describe_dataset(task, dataset)))
    if dataset.images.rows:
        tower = "trained" if task.config.model.train_vision else "frozen"
        lines.append(("images", f"{dataset.images.describe()}; the vision tower is {tower}"))
    shown_tokens = without_repeated_placeholders(first.tokens, first.images)
    lines.append(("prompt", excerpt(tokenizer.decode(shown_tokens), _PROMPT_EXCERPT_CHARACTERS)))
    if first.demonstrations:
        demonstration = first.demonstrations[0]
        trained = list(itertools.compress(demonstration.tokens, demonstration.loss_mask))
        lines.append(("target", excerpt(tokenizer.decode(trained), _PROMPT_EXCERPT_CHARACTERS)))
    return [*lines, *_episode_lines(task), *_reward_lines(task), *_ttrl_lines(task, plan)]


def evaluation_task_lines(task: TaskInputs) -> LabelledLines:
    lines = [("task", task.name)] if task.name else []
    return [*lines, *_episode_lines(task), *_reward_lines(task)]


def tasks_as_json(tasks: Sequence[TaskInputs], plan: Plan) -> list[dict[str, Any]]:
    """Return the entry `tasks` of `rollgrove plan --json`. It is empty for a config without `tasks`."""
    return [_task_counts(task, plan) for task in tasks if task.name]


def _task_counts(task: TaskInputs, plan: Plan) -> dict[str, Any]:
    assert task.name is not None
    assert task.train_dataset is not None
    weights = {entry.name: entry.weight for entry in plan.config.tasks}
    draws = plan.draws_by_task()[task.name]
    return {
        "name": task.name,
        "share": weights[task.name] / sum(weights.values()),
        "prompts": len(task.train_dataset),
        "prompt_visits": draws,
        "epochs": draws / len(task.train_dataset),
        "eval_prompts": sum(map(len, task.eval_datasets)),
        "answer_columns": task.train_dataset.answer_columns,
        "data_fingerprint": task.train_dataset.fingerprint,
    }


def _share(task: TaskInputs, plan: Plan) -> str:
    counts = _task_counts(task, plan)
    text = (
        f"{task.name}: {100 * counts['share']:.3g}% of the prompts, {counts['prompt_visits']:,} in the run, so each "
        f"row is seen {counts['epochs']:.3g} times on average"
    )
    if task.config.is_sft:
        return text
    return f"{text}; completions of up to {pluralize(task.config.rollout.max_new_tokens, 'token')}"


def _reward_lines(task: TaskInputs) -> LabelledLines:
    if not task.rewards:
        return []
    note = ""
    if task.train_dataset and not task.config.algorithm.trains_on_rewards:
        note = ", only for evaluation" if task.config.is_sft else ", measured but not trained on"
    return [("reward", describe_reward(task) + note)]


def describe_dataset(task: TaskInputs, dataset: PromptDataset) -> str:
    limit = f"{task.config.data.max_prompt_tokens:,} tokens"
    long_prompts = f"{dataset.cut:,} cut to {limit}" if dataset.cut else f"{dataset.overlong:,} dropped"
    if dataset.overlong:
        long_prompts += f" as longer than {limit}"
    if dataset.overlong_sequences:
        long_prompts += f", {dataset.overlong_sequences:,} dropped as too long with their completions"
    if dataset.bad_rows:
        long_prompts += f", {dataset.bad_rows:,} dropped as unusable"
    text = (
        f"{pluralize(len(dataset), 'row')} kept, {long_prompts}, longest prompt {pluralize(dataset.longest, 'token')}"
    )

    if dataset.num_demonstrations:
        text += (
            f"; {pluralize(dataset.trained_tokens, 'token')} in the loss, in "
            f"{pluralize(dataset.num_demonstrations, 'sequence')} of up to {dataset.longest_demonstration:,} tokens"
        )

    if dataset.images.rows and dataset is not task.train_dataset:  # the training data has a line for them
        text += f"; {dataset.images.describe()}"

    sources = []
    roles = {
        "prompts": dataset.prompt_columns,
        "completions": dataset.completion_columns,
        "answers": dataset.answer_columns,
    }
    for role, columns in roles.items():
        if columns:
            sources.append(f"{role} from {' or '.join(map(repr, columns))}")
    return f"{text}; {', '.join(sources)}" if sources else text


def _episode_lines(task: TaskInputs) -> LabelledLines:
    episodes = task.episodes
    if episodes is None:
        return []
    config = episodes.config
    runner = episodes.agent_runner
    if runner:
        text = (
            f"up to {pluralize(config.max_turns, 'turn')} of the agent {runner.agent.name}, in a context of "
            f"{pluralize(runner.max_context_tokens, 'token')}; it may pause for {config.timeout_s:g} s between requests"
        )
        return [("episode", text)]
    parts = [f"the tool {tool.name}" for tool in episodes.tools]
    if episodes.environment:
        parts.append(f"the environment {episodes.environment.environment_class.__name__}")
    text = (
        f"up to {pluralize(config.max_turns, 'turn')} with {', '.join(parts)}; each observation is limited to "
        f"{pluralize(config.max_observation_tokens, 'token')} and {config.timeout_s:g} s"
    )
    return [("episode", text)]


def describe_reward(task: TaskInputs) -> str:
    return " + ".join(f"{reward.weight:g} × {reward.name}".removeprefix("1 × ") for reward in task.rewards)


def _ttrl_lines(task: TaskInputs, plan: Plan) -> LabelledLines:
    config = task.config
    extractor = task.extractor
    if not (config.ttrl and extractor):
        return []
    voters = pluralize(config.ttrl.votes_per_prompt, "completion")
    if config.ttrl.early_stop:
        voters = f"up to {voters}"
    labels = "there are no labels"
    if task.train_dataset and task.train_dataset.labelled:
        labels = f"the labels of {pluralize(task.train_dataset.labelled, 'row')} are used only for metrics"
    text = (
        f"majority vote of {voters} per prompt, with answers extracted by {extractor.extract.name}; the first "
        f"{config.rollout.samples_per_prompt} are trained ({plan.trained_per_step:,} per step); {labels}"
    )
    return [("ttrl", text)]
