"""Loading a run's inputs without anything that only the target machine has: weights, GPUs, packages and keys."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace

from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from rollgrove.config import Config
from rollgrove.config.reward import RewardEntry
from rollgrove.config.tasks import TaskConfig
from rollgrove.data.dataset import PromptDataset
from rollgrove.data.mix import MixedDataset
from rollgrove.errors import InputError
from rollgrove.model.hardware import Hardware, gpu_hardware, gpu_index
from rollgrove.model.loading.find import find_model
from rollgrove.model.loading.source import ModelSource
from rollgrove.plan.gpus import TargetHardware
from rollgrove.preflight.inputs import RunInputs, load_inputs
from rollgrove.preflight.other_models import with_other_models
from rollgrove.preflight.user_objects import UserObjects
from rollgrove.utils.text import pluralize

# The mean prompt length is taken from about this many prompts, spread over the dataset.
_PROMPTS_FOR_MEAN = 1000


@dataclass(frozen=True)
class TargetInputs:
    """A run's inputs, with what is known about the length of its prompts."""

    inputs: RunInputs
    has_tokenizer: bool
    """Whether the prompts were tokenized. If not, each one is taken to have the most tokens that are allowed."""
    mean_prompt_tokens: float


def load_target_inputs(config: Config, user_objects: UserObjects, target: TargetHardware) -> TargetInputs:
    """Load and check the data, the functions and the model's config, as `load_inputs` does for this machine."""
    hardware = target_device(config, target)
    model_source, tokenizer_problem = _find_model_without_weights(config, user_objects)
    portable_config = _without_needs_of_the_target(config, has_tokenizer=tokenizer_problem is None)
    inputs = load_inputs(portable_config, user_objects, training=True, hardware=hardware, model_source=model_source)
    inputs = with_other_models(inputs, for_target=True, has_tokenizer=tokenizer_problem is None)
    notices = [*inputs.notices, *_reward_notices(config)]
    dataset = inputs.train_dataset
    assert dataset is not None

    if tokenizer_problem is None:
        mean_prompt_tokens = mean_by_task_weight(inputs, _mean_prompt_tokens)
    else:
        _assume_longest_prompts(inputs)
        if config.tasks:  # Its totals have changed.
            dataset = MixedDataset([task.train_dataset for task in inputs.tasks if task.train_dataset])
        mean_prompt_tokens = mean_by_task_weight(inputs, lambda of_task: of_task.longest)
        notices = [notice for notice in notices if "chat template" not in notice]  # those are about the stand-in
        assumption = _describe_assumed_lengths(config, dataset, mean_prompt_tokens)
        notices.append(f"{tokenizer_problem} Without a tokenizer, this plan assumes that {assumption}.")

    adapter = inputs.adapter
    if adapter and config.model.lora:
        adapter = replace(adapter, settings=config.model.lora)
    inputs = replace(inputs, config=config, adapter=adapter, train_dataset=dataset, notices=notices)
    return TargetInputs(inputs, tokenizer_problem is None, mean_prompt_tokens)


def target_device(config: Config, target: TargetHardware) -> Hardware:
    """Return what `find_hardware` finds on the target, if its GPUs are idle and Triton is installed."""
    if gpu_index(config.model) >= target.count:
        raise InputError(f"model.device is {config.model.device}, but --hardware is {target}. Use model.device=cuda.")
    gpu = target.gpu
    return gpu_hardware(config.model, gpu.name, gpu.bf16_tflops is not None, gpu.free_bytes, gpu.total_bytes)


def _find_model_without_weights(config: Config, user_objects: UserObjects) -> tuple[ModelSource, str | None]:
    """Return the model, and the reason why it has a stand-in for its tokenizer, or None if it has its own."""
    try:
        return find_model(config.model, user_objects.model, user_objects.tokenizer, needs_weights=False), None
    except InputError as error:
        if "tokenizer" not in str(error):
            raise
        return find_model(config.model, user_objects.model, _stand_in_tokenizer(), needs_weights=False), str(error)


def _stand_in_tokenizer() -> PreTrainedTokenizerBase:
    """Return a tokenizer that makes one token of any text. The rows can then be checked and counted as usual."""
    backend = Tokenizer(models.WordLevel({"<any text>": 0, "<end of text>": 1}, unk_token="<any text>"))
    tokenizer: PreTrainedTokenizerBase = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end of text>")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    return tokenizer


def mean_by_task_weight(inputs: RunInputs, measure: Callable[[PromptDataset], float]) -> float:
    """Return the mean of a measure of the training data, in which each task counts by its share of the prompts."""
    weights = [task.weight for task in inputs.config.tasks] or None
    return statistics.fmean([measure(task.train_dataset) for task in inputs.tasks if task.train_dataset], weights)


def _mean_prompt_tokens(dataset: PromptDataset) -> float:
    return statistics.fmean(len(prompt.tokens) for prompt in dataset[:: max(1, len(dataset) // _PROMPTS_FOR_MEAN)])


def _assume_longest_prompts(inputs: RunInputs) -> None:
    """Give each dataset the longest prompt with which the run could start, and under SFT the longest sequences."""
    context_length = inputs.model_source.context_length
    for task in inputs.tasks:
        config = task.config
        longest = config.data.max_prompt_tokens
        if context_length and config.samples_completions:
            added_tokens = task.episodes.max_added_prompt_tokens if task.episodes else 0
            longest = max(1, min(longest, context_length - config.rollout.max_new_tokens - added_tokens))
        if task.episodes and task.episodes.agent_runner:
            longest = min(longest, task.episodes.agent_runner.max_context_tokens - 1)
        longest_sequence = config.data.max_sequence_tokens or context_length or 2 * longest
        if config.is_sft:
            longest = min(longest, longest_sequence - 1)
        for dataset in task.datasets:
            dataset.longest = longest
            if dataset.num_demonstrations:
                dataset.longest_demonstration = longest_sequence
                dataset.longest_target = longest_sequence - 1
                dataset.demonstration_tokens = dataset.num_demonstrations * longest_sequence


def _describe_assumed_lengths(config: Config, dataset: PromptDataset, mean_prompt_tokens: float) -> str:
    if config.is_sft:
        return (
            f"no row is dropped as too long, and that each has {pluralize(dataset.longest_demonstration, 'token')}, "
            "the most that data.max_sequence_tokens and the model allow"
        )
    return (
        f"no prompt is dropped as too long, and that each has {pluralize(round(mean_prompt_tokens), 'token')}, the "
        "most that data.max_prompt_tokens and the model allow"
    )


def _without_needs_of_the_target(config: Config, *, has_tokenizer: bool) -> Config:
    """Return the config without the settings whose checks would look at this machine. None changes the data's size."""
    model = config.model
    if model.lora:
        model = model.model_copy(update={"lora": model.lora.model_copy(update={"quantize": False})})
    reward = config.reward.model_copy(update={"functions": tuple(map(_portable_reward, config.reward.functions))})
    data = config.data if has_tokenizer else config.data.model_copy(update={"chat_template_kwargs": {}})
    tasks = tuple(_portable_task(config, task, has_tokenizer) for task in config.tasks)
    return config.model_copy(update={"output": None, "model": model, "reward": reward, "data": data, "tasks": tasks})


def _portable_task(config: Config, task: TaskConfig, has_tokenizer: bool) -> TaskConfig:
    portable = _without_needs_of_the_target(config.for_task(task.name), has_tokenizer=has_tokenizer)
    sections = {
        name: getattr(portable, name).model_dump(mode="json", exclude_defaults=True) for name in ("reward", "data")
    }
    return task.model_copy(update=sections)


def _portable_reward(entry: RewardEntry) -> RewardEntry:
    """Remove a built-in reward's GPU, or the environment variable of its API key."""
    left_out = "device" if _is_reward_model_on_gpu(entry) else None
    if _built_in_name(entry) == "judge":
        left_out = "api_key_env"
    return entry.model_copy(update={"kwargs": {key: value for key, value in entry.kwargs.items() if key != left_out}})


def _reward_notices(config: Config) -> list[str]:
    return [
        f"the reward model {entry.kwargs['model']} runs on {entry.kwargs['device']}, and its memory is not counted."
        for task_config in config.task_configs()
        for entry in task_config.reward.functions
        if _is_reward_model_on_gpu(entry)
    ]


def _is_reward_model_on_gpu(entry: RewardEntry) -> bool:
    return _built_in_name(entry) == "reward_model" and str(entry.kwargs.get("device")).startswith("cuda")


def _built_in_name(entry: RewardEntry) -> str:
    return entry.function.removeprefix("rollgrove.rewards:")
