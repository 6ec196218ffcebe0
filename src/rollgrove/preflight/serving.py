"""Preparing `rollgrove serve`: the model's chat format, and a context length that fits. No weights are read."""

from dataclasses import dataclass
from pathlib import Path

from rollgrove.config import Config
from rollgrove.config.yaml_text import escape_notices
from rollgrove.episodes.chat_format import ChatFormat
from rollgrove.episodes.endpoint.serving import ServedChat
from rollgrove.errors import InputError
from rollgrove.model.hardware import find_hardware
from rollgrove.model.loading.find import find_model
from rollgrove.model.lora import find_adapter
from rollgrove.plan.budgets import MemoryBudgets, Workload
from rollgrove.preflight.earlier_runs import find_earlier_runs
from rollgrove.preflight.fit_budgets import USABLE_FRACTION, choose_budgets
from rollgrove.preflight.image_setup import RunImages, image_input_for_requests
from rollgrove.preflight.inputs import RunInputs
from rollgrove.preflight.memory_estimate import MemoryEstimate
from rollgrove.preflight.prompt_setup import set_up_prompts
from rollgrove.preflight.user_objects import UserObjects
from rollgrove.types import SamplingParams
from rollgrove.utils.text import excerpt, format_bytes

# The default context length is in this range, unless the model has fewer positions.
_MIN_DEFAULT_CONTEXT = 512
_MAX_DEFAULT_CONTEXT = 32_768
# The number of replies for which the sampler is sized. Those that don't fit into its batch wait.
_REPLIES_AT_ONCE = 64


@dataclass(frozen=True)
class ServingSetup:
    """What is needed to load the model and to answer requests. `inputs` has no tasks."""

    inputs: RunInputs
    memory: MemoryEstimate
    budgets: MemoryBudgets
    served: ServedChat


def set_up_serving(config: Config, run: Path | None, max_context_tokens: int | None) -> ServingSetup:
    """Check the model and its settings. `run` is the folder of the run that is served, if any."""
    hardware = find_hardware(config.model)
    source = find_model(config.model)
    source = source.for_chat(config)
    adapter = (
        find_adapter(config.model.lora, source.meta_model, source.path, config.model.train_vision)
        if config.model.lora
        else None
    )
    earlier_runs = find_earlier_runs(config, run)

    notices = [*escape_notices(config.flat()), *source.notices]
    renderer = set_up_prompts(config, source, [], earlier_runs, UserObjects(), notices.append).renderer
    if not renderer.uses_chat_template:
        notices.append(
            f"{renderer.no_template_reason}, so a request must have one message, whose text the model continues."
        )
    if config.data.system_prompt is not None:
        notices.append(
            f"a request without a system message gets {excerpt(config.data.system_prompt)}. To turn that off, add "
            "data.system_prompt=null."
        )

    images = RunImages(source, earlier_runs=(), resumes=False)
    image_input = image_input_for_requests(config, images.setup_for(config), notices.append)
    source = images.with_processor(source)

    inputs = RunInputs(config, source, adapter, None, hardware, [], None, notices, earlier_runs)
    context = _default_context(inputs) if max_context_tokens is None else max_context_tokens
    memory, budgets = _fit(inputs, context)
    rollout = config.rollout
    sampling = SamplingParams(context, rollout.temperature, rollout.top_p, rollout.top_k, tuple(rollout.stop))
    chat = ChatFormat(source, renderer)
    served = ServedChat(chat, config.data.system_prompt, sampling, context, source.vocabulary_rows, image_input)
    return ServingSetup(inputs, memory, budgets, served)


def _default_context(inputs: RunInputs) -> int:
    """Return the model's context length, halved until it fits the free memory."""
    limits = (_MAX_DEFAULT_CONTEXT, inputs.model_source.context_length, inputs.config.rollout.cache_tokens)
    context = max(2, min(filter(None, limits)))
    while context // 2 >= _MIN_DEFAULT_CONTEXT:
        memory = _estimate_memory(inputs, context)
        budgets = choose_budgets(inputs.config, memory, inputs.hardware)
        if memory.peak(budgets) <= USABLE_FRACTION * inputs.hardware.free_bytes:
            break
        context //= 2
    return context


def _fit(inputs: RunInputs, context: int) -> tuple[MemoryEstimate, MemoryBudgets]:
    """Raise `InputError` if the model or its device can't hold `context` tokens."""
    positions = inputs.model_source.context_length
    if context < 2:
        raise InputError(f"--max-context-tokens is {context}, too few for a prompt and a reply. Raise it.")
    if positions and context > positions:
        raise InputError(
            f"--max-context-tokens is {context:,}, but the model has only {positions:,} positions. Lower it, or leave "
            "it out."
        )
    hardware = inputs.hardware
    memory = _estimate_memory(inputs, context)
    budgets = choose_budgets(inputs.config, memory, hardware)
    if memory.peak(budgets) > hardware.free_bytes:
        settings = "rollout.cache_tokens" if inputs.config.rollout.cache_tokens else "--max-context-tokens"
        raise InputError(
            f"{inputs.config.model.path} needs about {format_bytes(memory.peak(budgets))} with a context of "
            f"{context:,} tokens, and {hardware.device} has {format_bytes(hardware.free_bytes)} free. Lower "
            f"{settings}, or use a smaller model or a larger device."
        )
    return memory, budgets


def _estimate_memory(inputs: RunInputs, context: int) -> MemoryEstimate:
    # Either the prompt or the reply may take nearly all of the context.
    workload = Workload(context - 1, context - 1, 1, _REPLIES_AT_ONCE, multi_turn=True, sequence_limit=context)
    return inputs.sampling_memory(workload)
