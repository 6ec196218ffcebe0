"""The plan, and an evaluation's scores, in words."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollgrove.config import Config
from rollgrove.data.dataset import PromptDataset
from rollgrove.plan.budgets import MemoryBudgets
from rollgrove.preflight.checks import PreflightResult, run_preflight
from rollgrove.preflight.inputs import RunInputs
from rollgrove.preflight.memory_estimate import MemoryEstimate
from rollgrove.preflight.user_objects import UserObjects
from rollgrove.utils.redaction import without_secrets
from rollgrove.utils.text import LabelledLines, excerpt, format_bytes, format_labelled_lines, pluralize


def plan_text(config: Config, user_objects: UserObjects, as_json: bool) -> str:
    preflight = run_preflight(config, user_objects)
    return json.dumps(preflight.as_json(), indent=2) if as_json else describe_training(preflight)


def describe_training(preflight: PreflightResult) -> str:
    return format_labelled_lines(training_lines(preflight))


def training_lines(preflight: PreflightResult) -> LabelledLines:
    plan, inputs, config = preflight.plan, preflight.inputs, preflight.plan.config
    samples, each = "votes" if config.ttrl else "samples", plan.generated_per_step // plan.prompts_per_step
    during = f", every {pluralize(config.eval.every, 'step')}" if config.eval.every else ""
    resumes = f", resuming after step {preflight.checkpoint.step}" if preflight.checkpoint else ""
    trackers = f"; metrics also go to {', '.join(config.log.trackers)}" * bool(config.log.trackers)
    return [
        _model(inputs),
        ("data", _rows(inputs, preflight.train_dataset)),
        ("prompt", excerpt(inputs.model_source.tokenizer.decode(list(preflight.train_dataset[0].tokens)), 300)),
        *_episodes(inputs),
        _reward(inputs),
        *_ttrl(preflight),
        (
            "step",
            f"{pluralize(plan.prompts_per_step, 'prompt')} × {each} = {plan.generated_per_step:,} "
            f"{samples} of up to {pluralize(config.rollout.max_new_tokens, 'token')}, then "
            f"{pluralize(plan.updates_per_step, 'update')} of {pluralize(plan.prompts_per_update, 'prompt')} by "
            f"{config.algorithm.name} at rate {config.train.lr:g} ({config.train.schedule})",
        ),
        (
            "run",
            f"{pluralize(plan.steps, 'step')}, {pluralize(plan.prompt_visits, 'prompt visit')} "
            f"({plan.prompt_visits / plan.prompts:.3g} × the data), ended by {plan.stop_reason}",
        ),
        *_evaluation(inputs, f", {'before' if config.eval.at_start else 'not before'}{during} and after training"),
        _algorithm(config),
        *_staleness(preflight),
        *_workers(preflight),
        _device(inputs, preflight.memory),
        *_memory_by_phase(preflight),
        ("output", f"{preflight.folder.path}{resumes}{trackers}"),
        *_notices(preflight.notices, preflight.memory),
    ]


def describe_evaluation(
    inputs: RunInputs, memory: MemoryEstimate, budgets: MemoryBudgets, output: Path, notices: list[str]
) -> str:
    machine = [_device(inputs, memory), ("memory", f"{_peak(inputs, memory, budgets)}; {_cache(budgets)}")]
    rest = [("output", str(output)), *_notices(notices + inputs.notices, memory)]
    return format_labelled_lines(
        [_model(inputs), *_episodes(inputs), _reward(inputs), *_evaluation(inputs, ""), *machine, *rest]
    )


def describe_scores(scores: Mapping[str, Any]) -> str:
    """A row for all prompts, and one for each data set and source."""
    parts = [key.removesuffix("prompts") for key in scores if key.endswith("/prompts") and not key.startswith("parts/")]
    names = [name for name in scores if name.startswith(("pass@", "maj@"))]

    def number(key: str) -> str:
        return "-" if scores.get(key) is None else f"{scores[key]:.3f}"

    rows = [["", "prompts", "reward", *names]]
    for part in ["", *parts]:
        reward = f"{number(part + 'reward')} ± {number(part + 'reward_stderr')}".removesuffix(" ± -")
        label = part.rstrip("/").replace("/", " ", 1) or "all"
        rows.append(
            [excerpt(label, 60)[1:-1], f"{scores[part + 'prompts']:,}", reward, *(number(part + n) for n in names)]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
    lines.append(f"\n{scores['length/truncated']:.0%} of the replies reached their length limit.")
    if left_out := scores["failed"] + scores["unjudged"]:
        lines.append(
            f"Left out: {pluralize(left_out, 'sample')} without a reward, {scores['failed']} of them by failure."
        )
    if scores["failed_votes"]:
        lines.append(
            f"Left out of maj@k: {pluralize(scores['failed_votes'], 'vote')} that could not be read or compared."
        )
    return "\n".join(lines)


def _model(inputs: RunInputs) -> tuple[str, str]:
    source, adapter = inputs.model_source, inputs.adapter
    text = f"{source.path}: {source.config.model_type}, {source.parameters:,} parameters"
    if adapter:
        text += (
            " in 4 bits" * adapter.settings.quantize + f"; LoRA of rank {adapter.config.r} has {adapter.parameters:,}"
        )
        text += f", from {adapter.settings.adapter}" if adapter.settings.adapter else ""
    return "model", text


def _algorithm(config: Config) -> tuple[str, str]:
    algorithm, overridden = config.algorithm, config.algorithm.overridden()
    parts = [
        f"{key}={value}" + (f" (the preset has {overridden[key]})" if key in overridden else "")
        for key, value in algorithm.in_use().items()
    ]
    critic = config.critic
    parts += [
        f"a critic at rate {critic.lr:g}, alone for {pluralize(critic.warmup_steps, 'step')}"
    ] * algorithm.has_critic
    return "method", f"{algorithm.name}: {', '.join(parts)}"


def _episodes(inputs: RunInputs) -> LabelledLines:
    if (episodes := inputs.episodes) is None:
        return []
    config, parts = episodes.config, [f"the tool {tool.name}" for tool in episodes.tools]
    parts += [f"the environment {episodes.environment.make.__name__}"] if episodes.environment else []
    limits = f"{pluralize(config.max_observation_tokens, 'token')} and {config.timeout_s:g} s"
    return [
        (
            "episode",
            f"up to {pluralize(config.max_turns, 'turn')} with {', '.join(parts)}; each answers within {limits}",
        )
    ]


def _reward(inputs: RunInputs) -> tuple[str, str]:
    return "reward", " + ".join(f"{each.weight:g} × {each.name}".removeprefix("1 × ") for each in inputs.rewards)


def _rows(inputs: RunInputs, data: PromptDataset) -> str:
    limit = f"{inputs.config.data.max_prompt_tokens:,} tokens"
    fate = f"{data.cut:,} cut to {limit}" if data.cut else f"{data.dropped:,} dropped"
    fate += f" as longer than {limit}" if data.dropped else ""
    taken = (("prompts", data.prompt_columns), ("answers", data.answer_columns))
    columns = ", ".join(f"{role} from {' or '.join(map(repr, names))}" for role, names in taken if names)
    return f"{pluralize(len(data), 'row')} kept, {fate}, the longest of {pluralize(data.longest, 'token')}; {columns}".rstrip(
        "; "
    )


def _ttrl(preflight: PreflightResult) -> LabelledLines:
    config, extractor, known = preflight.plan.config, preflight.inputs.extractor, preflight.train_dataset.labelled
    if not (config.ttrl and extractor):
        return []
    labels = f"the labels of {pluralize(known, 'row')} feed metrics only" if known else "there are no labels"
    return [
        (
            "ttrl",
            f"{'up to ' * config.ttrl.early_stop}{config.ttrl.votes_per_prompt} replies vote, read by "
            f"{extractor.read.name}; the first {config.rollout.samples_per_prompt} are trained "
            f"({preflight.plan.trained_per_step:,} a step); {labels}",
        )
    ]


def _evaluation(inputs: RunInputs, when: str) -> LabelledLines:
    options = inputs.config.eval
    if not inputs.eval_datasets:
        return [("eval", "none")]
    how = f"{pluralize(options.samples_per_prompt, 'sample')} a prompt at temperature {options.temperature:g}{when}"
    return [("eval", how), *(("", f"{data.name}: {_rows(inputs, data)}") for data in inputs.eval_datasets)]


def _staleness(preflight: PreflightResult) -> LabelledLines:
    config, algorithm = preflight.plan.config, preflight.plan.config.algorithm
    ahead = f"sampling runs up to {pluralize(config.rollout.max_staleness, 'step')} ahead of learning"
    weights = (
        f"each {algorithm.importance_level}'s importance weight is {config.importance.removesuffix('e')}ed outside "
        f"{algorithm.importance_min:g} to {algorithm.importance_max:g}"
    )
    parts = [ahead] * bool(config.rollout.max_staleness) + {
        "none": [],
        "bypass": ["the clip bounds the ratio to the sampler's own probabilities"],
    }.get(config.importance, [weights])
    return [("lag", "; ".join(parts))] if parts else []


def _workers(preflight: PreflightResult) -> LabelledLines:
    placement = preflight.placement
    if not (placement.on_ray or placement.uses_vllm):
        return []
    ray = f"the Ray cluster at {placement.address}" if placement.address else "Ray"
    learner = (
        f"{pluralize(placement.ranks, 'learner rank')} on {ray}" if placement.on_ray else "the learner in this process"
    )
    samplers = placement.num_samplers(preflight.inputs.hardware.device.type == "cuda")
    where = "on the learner's devices" if placement.colocated else "on other devices"
    where = (
        f"at {', '.join(without_secrets(list(placement.config.vllm.urls)))}"
        if placement.uses_vllm and not placement.starts_servers
        else where
    )
    return [
        ("workers", f"{learner}; {pluralize(samplers, 'vLLM server' if placement.uses_vllm else 'sampler')} {where}")
    ]


def _device(inputs: RunInputs, memory: MemoryEstimate) -> tuple[str, str]:
    hardware = inputs.hardware
    text = f"{hardware.device} ({hardware.description}), computing in {hardware.precision}"
    optimizations = memory.capabilities.fast_path.describe(inputs.config)
    if optimizations:
        text += f", with {optimizations}"
    return "device", text


def _memory_by_phase(preflight: PreflightResult) -> LabelledLines:
    memory, budgets, placement = preflight.memory, preflight.budgets, preflight.placement
    sampling = f"sampling {format_bytes(memory.sampling(budgets))}: {_cache(budgets)}"
    sampling += f", the sampler's own weights ({format_bytes(memory.sampler_replica)})" * placement.copies_weights
    sampling += ", the optimizer in host memory" * budgets.offload
    learning = (
        f"learning {format_bytes(memory.learning(budgets))}: micro-batches of "
        f"{pluralize(budgets.micro_batch_tokens, 'token')}, activation checkpointing "
        + ("on" if budgets.activation_checkpointing else "off")
    )
    learning += f", the sampler's results for {pluralize(budgets.reuse_tokens, 'token')}" * bool(budgets.reuse_tokens)
    each = " for each worker" * (placement.num_devices > 1)
    phases = [sampling] * bool(memory.sampling(budgets)) + [learning]
    return [("memory", _peak(preflight.inputs, memory, budgets) + each), *(("", phase) for phase in phases)]


def _peak(inputs: RunInputs, memory: MemoryEstimate, budgets: MemoryBudgets) -> str:
    return f"about {format_bytes(memory.peak(budgets))} of {format_bytes(inputs.hardware.free_bytes)} available"


def _cache(budgets: MemoryBudgets) -> str:
    return f"a KV cache of up to {pluralize(budgets.cache_tokens, 'token')}"


def _notices(notices: list[str], memory: MemoryEstimate) -> LabelledLines:
    return [("notice", notice) for notice in (*notices, *memory.capabilities.fallbacks)]
