"""Loading a run's inputs without anything that only the target machine has: weights, GPUs, packages and keys."""

from dataclasses import dataclass, replace

from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from rollgrove.config import Config
from rollgrove.config.reward import RewardEntry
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
        prompts = dataset[:: max(1, len(dataset) // _PROMPTS_FOR_MEAN)]
        mean_prompt_tokens = sum(len(prompt.tokens) for prompt in prompts) / len(prompts)
    else:
        mean_prompt_tokens = _assume_longest_prompts(inputs)
        notices = [notice for notice in notices if "chat template" not in notice]  # those are about the stand-in
        notices.append(
            f"{tokenizer_problem} Without a tokenizer, this plan assumes that no prompt is dropped as too long, and "
            f"that each has {pluralize(mean_prompt_tokens, 'token')}, the most that data.max_prompt_tokens and the "
            "model allow."
        )

    adapter = inputs.adapter
    if adapter and config.model.lora:
        adapter = replace(adapter, settings=config.model.lora)
    inputs = replace(inputs, config=config, adapter=adapter, notices=notices)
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


def _assume_longest_prompts(inputs: RunInputs) -> int:
    """Give each dataset the longest prompt with which the run could start, and return that length."""
    config = inputs.config
    longest = config.data.max_prompt_tokens
    if inputs.model_source.context_length:
        added_tokens = max((each.max_added_prompt_tokens for each in inputs.episodes_by_task.values()), default=0)
        room = inputs.model_source.context_length - config.rollout.max_new_tokens - added_tokens
        longest = max(1, min(longest, room))
    for dataset in filter(None, (inputs.train_dataset, *inputs.eval_datasets)):
        dataset.longest = longest
    return longest


def _without_needs_of_the_target(config: Config, *, has_tokenizer: bool) -> Config:
    """Return the config without the settings whose checks would look at this machine. None changes the data's size."""
    model = config.model
    if model.lora:
        model = model.model_copy(update={"lora": model.lora.model_copy(update={"quantize": False})})
    reward = config.reward.model_copy(update={"functions": tuple(map(_portable_reward, config.reward.functions))})
    data = config.data if has_tokenizer else config.data.model_copy(update={"chat_template_kwargs": {}})
    return config.model_copy(update={"output": None, "model": model, "reward": reward, "data": data})


def _portable_reward(entry: RewardEntry) -> RewardEntry:
    """Remove a built-in reward's GPU, or the environment variable of its API key."""
    left_out = "device" if _is_reward_model_on_gpu(entry) else None
    if _built_in_name(entry) == "judge":
        left_out = "api_key_env"
    return entry.model_copy(update={"kwargs": {key: value for key, value in entry.kwargs.items() if key != left_out}})


def _reward_notices(config: Config) -> list[str]:
    return [
        f"the reward model {entry.kwargs['model']} runs on {entry.kwargs['device']}, and its memory is not counted."
        for entry in config.reward.functions
        if _is_reward_model_on_gpu(entry)
    ]


def _is_reward_model_on_gpu(entry: RewardEntry) -> bool:
    return _built_in_name(entry) == "reward_model" and str(entry.kwargs.get("device")).startswith("cuda")


def _built_in_name(entry: RewardEntry) -> str:
    return entry.function.removeprefix("rollgrove.rewards:")
