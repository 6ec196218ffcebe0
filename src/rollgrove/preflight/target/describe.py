"""What `rollgrove plan --hardware` prints: the plan of a run that fits, or the refusal of one that does not."""

from rollgrove.preflight.best_checks import checkpoint_lines
from rollgrove.preflight.describe import run_lines
from rollgrove.preflight.memory_estimate import MemoryParts
from rollgrove.preflight.target.checks import TargetPlan
from rollgrove.preflight.target.cures import Cure
from rollgrove.preflight.target.run import GpuGroup, TargetRun
from rollgrove.preflight.target.step_time import StepTime
from rollgrove.utils.text import LabelledLines, format_bytes, format_labelled_lines, pluralize

_PART_NAMES = {
    "weights": "weights",
    "optimizer": "optimizer",
    "reference": "reference model",
    "teacher": "teacher",
    "gradients": "gradients",
    "fsdp_gathered": "layers gathered by FSDP",
    "sampler_weights": "sampler's weights",
    "kv_cache": "KV cache",
    "activations": "activations",
}


def describe_target_plan(plan: TargetPlan) -> str:
    run = plan.run
    assert plan.step_time is not None
    lines = [(label, text) for label, text in run_lines(run) if plan.has_tokenizer or label not in ("prompt", "target")]
    lines.append(("target", f"{run.target}, of which the run uses {run.placement.num_devices:,}"))
    lines.append(("memory", f"fits: about {format_bytes(run.peak_bytes)} of {_available(run)}"))
    lines += [("", text) for text in _memory_by_gpu(run)]
    lines.append(("", _budgets(run)))
    host = f"host: up to {format_bytes(plan.host_bytes)} for samples and worker processes"
    if run.budgets.offload:
        host += f", and {format_bytes(run.memory.offloadable)} offloaded from each of the learner's GPUs"
    lines.append(("", host))
    lines += _time_lines(plan.step_time, run.plan.steps)
    lines += checkpoint_lines(run.plan.config)
    lines += [("notice", notice) for notice in (*plan.notices, *run.memory.capabilities.notices)]
    return format_labelled_lines(lines)


def describe_refusal(plan: TargetPlan) -> str:
    run = plan.run
    problem = f"the run does not fit on {run.target}"
    if run.has_enough_gpus:
        lines = [
            f"{problem}: {run.plan.config.model.path} with {run.placement.describe_settings()} needs about "
            f"{format_bytes(run.peak_bytes)} of {_available(run)}."
        ]
        lines += [f"  {text}" for text in _memory_by_gpu(run)]
    else:
        lines = [f"{problem}: {run.placement.describe_settings()} needs {pluralize(run.placement.num_devices, 'GPU')}."]

    if plan.cures:
        lines.append("Each of these changes was planned too, and makes it fit. Add one to the command:")
        lines += _cure_lines(plan.cures)
    else:
        limit = "data.max_sequence_tokens" if run.plan.config.is_sft else "data.max_prompt_tokens"
        lines.append(
            "No number of workers makes it fit, not even with LoRA, 4 bits and shorter completions. Use a smaller "
            f"model, GPUs with more memory, or a lower {limit}."
        )
    lines += _advice(plan)
    return "\n".join(lines)


def _cure_lines(cures: list[Cure]) -> list[str]:
    lines = []
    for cure in cures:
        memory = f"about {format_bytes(cure.run.peak_bytes)}"
        if cure.run.is_tight:
            memory += ", which is tight"
        lines += [f"  {cure.name} ({memory}):", f"    {' '.join(cure.arguments)}"]
    return lines


def _advice(plan: TargetPlan) -> list[str]:
    run = plan.run
    advice = []
    if any(cure.run.inputs.adapter and not run.inputs.adapter for cure in plan.cures):
        advice.append("Workers don't change the experiment, but LoRA does. It needs about ten times the train.lr.")
    if run.memory.sampler_replica > run.inputs.hardware.free_bytes and not run.placement.uses_vllm:
        advice.append(
            f"A built-in sampler holds the whole model ({format_bytes(run.memory.sampler_replica)}). vLLM can split it "
            "over several GPUs: to plan with servers of your own, set rollout.engine=vllm and vllm.urls."
        )
    advice += [f"Note: {notice}" for notice in run.target.notices]
    if not plan.has_tokenizer and run.plan.config.is_sft:
        advice.append(
            "Note: the model has no usable tokenizer here, so rows were taken to have "
            f"{pluralize(run.train_dataset.longest_demonstration, 'token')}. Set data.max_sequence_tokens if they are "
            "shorter."
        )
    elif not plan.has_tokenizer:
        advice.append(
            f"Note: the model has no usable tokenizer here, so prompts were taken to have "
            f"{pluralize(run.train_dataset.longest, 'token')}. Set data.max_prompt_tokens if they are shorter."
        )
    return advice


def _available(run: TargetRun) -> str:
    text = f"{format_bytes(run.inputs.hardware.free_bytes)} available"
    return f"{text} on each GPU" if run.target.count > 1 else text


def _budgets(run: TargetRun) -> str:
    budgets = run.budgets
    text = (
        f"micro-batches of {pluralize(budgets.micro_batch_tokens, 'token')}, activation checkpointing "
        f"{'on' if budgets.activation_checkpointing else 'off'}"
    )
    if run.memory.samples and not run.placement.uses_vllm:
        text += f", a KV cache of up to {pluralize(budgets.cache_tokens, 'token')}"
    if budgets.offload:
        text += ", the optimizer offloaded to host memory while sampling"
    return text


def _memory_by_gpu(run: TargetRun) -> list[str]:
    return [
        f"{_gpu_names(group)} ({group.role}), {phase} {format_bytes(sum(parts.values()))}: {_parts(parts)}"
        for group in run.gpu_groups()
        for phase, parts in group.phases.items()
        if parts or run.memory.samples
    ]


def _gpu_names(group: GpuGroup) -> str:
    indices = group.indices
    return f"GPUs {indices[0]}-{indices[-1]}" if len(indices) > 1 else f"GPU {indices[0]}"


def _parts(parts: MemoryParts) -> str:
    return ", ".join(f"{name} {format_bytes(parts[key])}" for key, name in _PART_NAMES.items() if parts.get(key))


def _time_lines(step_time: StepTime, num_steps: int) -> LabelledLines:
    phases = f"training {_duration(step_time.training)}"
    if step_time.sampling:
        phases = f"sampling {_duration(step_time.sampling)}, {phases}"
    if step_time.overlaps:
        phases += " at the same time"
    if step_time.weight_sync >= 0.1:
        phases += f", weight sync and offloading {_duration(step_time.weight_sync)}"
    estimate = (
        f"estimate, not measured: about {_duration(step_time.seconds)} a step ({phases}), and "
        f"{_duration(step_time.seconds * num_steps)} for {pluralize(num_steps, 'step')}"
    )
    return [
        ("time", estimate),
        ("", f"it assumes that {'; '.join(step_time.assumptions)}"),
        ("", "rollgrove has not run on a real GPU yet, so a step may take several times as long"),
    ]


def _duration(seconds: float) -> str:
    """Return a time with two digits, in the largest unit of which it has at least two."""
    for unit, unit_seconds in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{float(f'{seconds / unit_seconds:.2g}'):,g} {unit}"
    return f"{float(f'{seconds:.2g}'):g} s" if seconds >= 0.1 else "under 0.1 s"
