"""A run's description: what `rollgrove plan` prints, and what training and evaluation print before they start.

The `Plan` computes every count of a run (steps, prompts per step, ...) from the config and the dataset's size. The
budgets (`MemoryBudgets`) are the memory settings: `train.micro_batch_tokens`, `rollout.cache_tokens`, activation
checkpointing and offloading. The placement says which processes and devices are used, and a notice is an informational
line.
"""

from pathlib import Path

from rollgrove.config import Config
from rollgrove.plan.budgets import MemoryBudgets
from rollgrove.plan.training_plan import Plan
from rollgrove.preflight.best_checks import checkpoint_lines
from rollgrove.preflight.checks import PreflightResult, SizedRun
from rollgrove.preflight.describe_tasks import describe_dataset, evaluation_task_lines, training_task_lines
from rollgrove.preflight.inputs import RunInputs
from rollgrove.preflight.memory_estimate import MemoryEstimate
from rollgrove.preflight.new_stage import describe_stage
from rollgrove.preflight.other_models import other_model_lines
from rollgrove.utils.redaction import without_secrets
from rollgrove.utils.text import LabelledLines, format_bytes, format_labelled_lines, pluralize


def describe_training(preflight: PreflightResult) -> str:
    return format_labelled_lines(training_lines(preflight))


def training_lines(preflight: PreflightResult) -> LabelledLines:
    return [
        *run_lines(preflight),
        *_stage_lines(preflight),
        *_branch_lines(preflight),
        *_memory_lines(preflight),
        ("output", _output(preflight)),
        *checkpoint_lines(preflight.plan.config),
        *_notice_lines(preflight.notices, preflight.memory),
    ]


def run_lines(preflight: SizedRun) -> LabelledLines:
    """Return the lines that a plan for this machine has in common with one for other hardware."""
    inputs = preflight.inputs
    config = preflight.plan.config
    tokenizer = inputs.model_source.tokenizer
    return [
        ("model", _model(inputs)),
        *other_model_lines(inputs, preflight.memory, preflight.budgets),
        *(line for task in inputs.tasks for line in training_task_lines(task, preflight.plan, tokenizer)),
        ("step", _step(preflight.plan)),
        ("run", _run_length(preflight.plan)),
        *([("draws", f"curriculum: {config.curriculum.describe()}")] if config.curriculum else []),
        *_eval_lines(inputs, _eval_schedule(config)),
        ("method", _algorithm(config)),
        *_off_policy_lines(config),
        *_worker_lines(preflight),
        ("device", _device(inputs, preflight.memory)),
    ]


def describe_evaluation(
    inputs: RunInputs, memory: MemoryEstimate, budgets: MemoryBudgets, output: Path, notices: list[str]
) -> str:
    lines = [
        ("model", _model(inputs)),
        *(line for task in inputs.tasks for line in evaluation_task_lines(task)),
        *_eval_lines(inputs, schedule=""),
        ("device", _device(inputs, memory)),
        ("memory", _peak_memory(inputs, memory, budgets) + (f"; {_kv_cache(budgets)}" if memory.samples else "")),
        ("output", str(output)),
        *_notice_lines(notices + inputs.notices, memory),
    ]
    return format_labelled_lines(lines)


def _model(inputs: RunInputs) -> str:
    source = inputs.model_source
    text = f"{source.path}: {source.config.model_type}, {source.parameters:,} parameters"
    adapter = inputs.adapter
    if adapter:
        if adapter.settings.quantize:
            text += " in 4 bits"
        text += f"; LoRA of rank {adapter.config.r} with {adapter.parameters:,} parameters"
        if adapter.settings.adapter:
            text += f", loaded from {adapter.settings.adapter}"
    return text


def _step(plan: Plan) -> str:
    config = plan.config
    if config.is_sft:
        batch = f"{pluralize(plan.prompts_per_step, 'row')} in"
    else:
        batch = (
            f"{pluralize(plan.prompts_per_step, 'prompt')} × {plan.generated_per_step // plan.prompts_per_step} = "
            f"{plan.generated_per_step:,} {'votes' if config.ttrl else 'samples'} of up to "
            f"{pluralize(config.max_new_tokens, 'token')}, then"
        )
    return (
        f"{batch} {pluralize(plan.updates_per_step, 'update')} of "
        f"{pluralize(plan.prompts_per_update, 'row' if config.is_sft else 'prompt')} with {config.algorithm.name}, "
        f"learning rate {config.train.lr:g} ({config.train.schedule})"
    )


def _run_length(plan: Plan) -> str:
    steps = pluralize(plan.steps - plan.start.step, "step")
    if plan.start.step:
        steps += f" more, up to step {plan.steps}"
    return (
        f"{steps}, {pluralize(plan.num_prompt_draws, 'row' if plan.config.is_sft else 'prompt')} in total "
        f"({plan.num_prompt_draws / plan.prompts:.3g} epochs), ended by {plan.stop_reason}"
    )


def _stage_lines(preflight: PreflightResult) -> LabelledLines:
    if preflight.stage is None:
        return []
    first, *details = describe_stage(preflight.stage, preflight.plan.config)
    if preflight.checkpoint:  # That was the start of this run or of its parent, and the optimizer now has a state.
        details = []
    return [("stage", first), *(("", line) for line in details)]


def _branch_lines(preflight: PreflightResult) -> LabelledLines:
    parent = preflight.parent
    if parent is None:
        return []
    details = preflight.new_branch.describe() if preflight.new_branch else []
    return [("branch", f"from {parent.path}, after step {parent.step}"), *(("", line) for line in details)]


def _eval_schedule(config: Config) -> str:
    times = []
    if config.eval.at_start:
        times.append("before training")
    if config.eval.every:
        times.append(f"every {pluralize(config.eval.every, 'step')}")
    times.append("after training")
    return f"; {', '.join(times)}"


def _eval_lines(inputs: RunInputs, schedule: str) -> LabelledLines:
    if not inputs.eval_datasets:
        return [("eval", "none")]
    config = inputs.config.eval
    measures = []
    if any(dataset.num_demonstrations for dataset in inputs.eval_datasets):
        measures.append("the held-out loss")
    if any(task.config.samples_completions and task.eval_datasets for task in inputs.tasks):
        samples = pluralize(config.samples_per_prompt, "sample")
        unscored = "" if any(task.rewards for task in inputs.tasks) else ", not scored since there is no reward"
        measures.append(f"{samples} per prompt at temperature {config.temperature:g}{unscored}")
    lines = [("eval", ", and ".join(measures) + schedule)]
    for task in inputs.tasks:
        lines += [("", f"{dataset.name}: {describe_dataset(task, dataset)}") for dataset in task.eval_datasets]
    return lines


def _algorithm(config: Config) -> str:
    if config.is_sft:
        return "sft: the mean cross-entropy of the assistant's tokens"
    preset_values = config.algorithm.overridden()
    parts = []
    for key, value in config.algorithm.in_use().items():
        if key == "kl_reference":  # That model has a line of its own.
            continue
        note = f" (the preset has {preset_values[key]})" if key in preset_values else ""
        parts.append(f"{key}={value}{note}")
    if config.algorithm.has_critic:
        parts.append(f"critic learning rate {config.critic.lr:g}")
        warmup_steps = config.critic.warmup_steps
        parts.append(f"critic warm-up of {pluralize(warmup_steps, 'step')}" if warmup_steps else "no critic warm-up")
    return f"{config.algorithm.name}: {', '.join(parts)}"


def _off_policy_lines(config: Config) -> LabelledLines:
    algorithm = config.algorithm
    parts = []
    if config.rollout.max_staleness:
        parts.append(f"sampling runs up to {pluralize(config.rollout.max_staleness, 'step')} ahead of training")
    if config.importance == "bypass":
        parts.append("no importance weights: the clipped ratio is taken against the sampler's log-probs")
    elif config.importance != "none":
        action = "truncated" if config.importance == "truncate" else "masked"
        parts.append(
            f"each {algorithm.importance_level}'s importance weight is {action} outside "
            f"{algorithm.importance_min:g} to {algorithm.importance_max:g}"
        )
    return [("async", "; ".join(parts))] if parts else []


def _worker_lines(preflight: SizedRun) -> LabelledLines:
    placement = preflight.placement
    if not (placement.on_ray or placement.uses_vllm):
        return []
    learner = "the learner in this process"
    if placement.on_ray:
        cluster = f"the Ray cluster at {placement.address}" if placement.address else "Ray"
        learner = f"{pluralize(placement.ranks, 'learner rank')} on {cluster}"
    if not preflight.memory.samples:
        return [("workers", learner)]

    if placement.uses_vllm and not placement.starts_servers:
        location = f"at {', '.join(without_secrets(list(placement.config.vllm.urls)))}"
    elif placement.colocated:
        location = "on the learner's devices"
    else:
        location = "on other devices"
    samplers = pluralize(preflight.num_samplers, "vLLM server" if placement.uses_vllm else "sampler")
    return [("workers", f"{learner}; {samplers} {location}")]


def _device(inputs: RunInputs, memory: MemoryEstimate) -> str:
    hardware = inputs.hardware
    text = f"{hardware.device} ({hardware.description}), computing in {hardware.precision}"
    optimizations = memory.capabilities.fast_path.describe(inputs.config)
    return f"{text}, with {optimizations}" if optimizations else text


def _memory_lines(preflight: PreflightResult) -> LabelledLines:
    memory = preflight.memory
    budgets = preflight.budgets
    peak = _peak_memory(preflight.inputs, memory, budgets)
    if preflight.placement.num_devices > 1:
        peak += " for each worker"
    lines = [("memory", peak)]

    if memory.sampling(budgets):
        sampling = f"sampling {format_bytes(memory.sampling(budgets))}: {_kv_cache(budgets)}"
        if preflight.placement.copies_weights:
            sampling += f", the sampler's own weights ({format_bytes(memory.sampler_replica)})"
        if budgets.offload:
            sampling += ", the optimizer offloaded to host memory"
        lines.append(("", sampling))

    training = (
        f"training {format_bytes(memory.learning(budgets))}: micro-batches of "
        f"{pluralize(budgets.micro_batch_tokens, 'token')}, activation checkpointing "
        f"{'on' if budgets.activation_checkpointing else 'off'}"
    )
    if budgets.reuse_tokens:
        training += f", the sampler's activations reused for up to {pluralize(budgets.reuse_tokens, 'token')}"
    lines.append(("", training))
    lines.append(("", preflight.host_memory.describe()))
    return lines


def _peak_memory(inputs: RunInputs, memory: MemoryEstimate, budgets: MemoryBudgets) -> str:
    return f"about {format_bytes(memory.peak(budgets))} of {format_bytes(inputs.hardware.free_bytes)} available"


def _kv_cache(budgets: MemoryBudgets) -> str:
    return f"a KV cache of up to {pluralize(budgets.cache_tokens, 'token')}"


def _output(preflight: PreflightResult) -> str:
    text = str(preflight.folder.path)
    if preflight.checkpoint and not preflight.new_branch:
        text += f", resuming after step {preflight.checkpoint.step}"
    trackers = preflight.plan.config.log.trackers
    if trackers:
        text += f"; metrics also go to {', '.join(trackers)}"
    return text


def _notice_lines(notices: list[str], memory: MemoryEstimate) -> LabelledLines:
    return [("notice", notice) for notice in (*notices, *memory.capabilities.notices)]
