"""The plan, and an evaluation's scores, in words."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollgrove.config import Config
from rollgrove.data.dataset import Dataset
from rollgrove.plan.budgets import Budgets
from rollgrove.preflight.checks import Preflight, preflight
from rollgrove.preflight.inputs import Inputs
from rollgrove.preflight.memory_estimate import Footprint
from rollgrove.preflight.user_objects import Given
from rollgrove.utils.redaction import without_secrets
from rollgrove.utils.text import Lines, count, excerpt, gigabytes, labelled


def plan_text(config: Config, given: Given, as_json: bool) -> str:
    checked = preflight(config, given)
    return json.dumps(checked.as_json(), indent=2) if as_json else describe_training(checked)


def describe_training(checked: Preflight) -> str:
    return labelled(training_lines(checked))


def training_lines(checked: Preflight) -> Lines:
    plan, inputs, config = checked.plan, checked.inputs, checked.plan.config
    samples, each = "votes" if config.ttrl else "samples", plan.generated_per_step // plan.prompts_per_step
    during = f", every {count(config.eval.every, 'step')}" if config.eval.every else ""
    resumes = f", resuming after step {checked.checkpoint.step}" if checked.checkpoint else ""
    trackers = f"; metrics also go to {', '.join(config.log.trackers)}" * bool(config.log.trackers)
    return [
        _model(inputs),
        ("data", _rows(inputs, checked.data)),
        ("prompt", excerpt(inputs.source.tokenizer.decode(list(checked.data[0].tokens)), 300)),
        *_episodes(inputs),
        _reward(inputs),
        *_ttrl(checked),
        (
            "step",
            f"{count(plan.prompts_per_step, 'prompt')} × {each} = {plan.generated_per_step:,} "
            f"{samples} of up to {count(config.rollout.max_new_tokens, 'token')}, then "
            f"{count(plan.updates_per_step, 'update')} of {count(plan.prompts_per_update, 'prompt')} by "
            f"{config.algorithm.name} at rate {config.train.lr:g} ({config.train.schedule})",
        ),
        (
            "run",
            f"{count(plan.steps, 'step')}, {count(plan.prompt_visits, 'prompt visit')} "
            f"({plan.prompt_visits / plan.prompts:.3g} × the data), ended by {plan.stop_reason}",
        ),
        *_evaluation(inputs, f", {'before' if config.eval.at_start else 'not before'}{during} and after training"),
        _algorithm(config),
        *_staleness(checked),
        *_workers(checked),
        _device(inputs, checked.footprint),
        *_memory_by_phase(checked),
        ("output", f"{checked.folder.path}{resumes}{trackers}"),
        *_notices(checked.notices, checked.footprint),
    ]


def describe_evaluation(
    inputs: Inputs, footprint: Footprint, budgets: Budgets, output: Path, notices: list[str]
) -> str:
    machine = [_device(inputs, footprint), ("memory", f"{_peak(inputs, footprint, budgets)}; {_cache(budgets)}")]
    rest = [("output", str(output)), *_notices(notices + inputs.notices, footprint)]
    return labelled([_model(inputs), *_episodes(inputs), _reward(inputs), *_evaluation(inputs, ""), *machine, *rest])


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
        lines.append(f"Left out: {count(left_out, 'sample')} without a reward, {scores['failed']} of them by failure.")
    if scores["failed_votes"]:
        lines.append(f"Left out of maj@k: {count(scores['failed_votes'], 'vote')} that could not be read or compared.")
    return "\n".join(lines)


def _model(inputs: Inputs) -> tuple[str, str]:
    source, adapter = inputs.source, inputs.adapter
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
    parts += [f"a critic at rate {critic.lr:g}, alone for {count(critic.warmup_steps, 'step')}"] * algorithm.has_critic
    return "method", f"{algorithm.name}: {', '.join(parts)}"


def _episodes(inputs: Inputs) -> Lines:
    if (episodes := inputs.episodes) is None:
        return []
    config, parts = episodes.config, [f"the tool {tool.name}" for tool in episodes.tools]
    parts += [f"the environment {episodes.environment.make.__name__}"] if episodes.environment else []
    limits = f"{count(config.max_observation_tokens, 'token')} and {config.timeout_s:g} s"
    return [
        ("episode", f"up to {count(config.max_turns, 'turn')} with {', '.join(parts)}; each answers within {limits}")
    ]


def _reward(inputs: Inputs) -> tuple[str, str]:
    return "reward", " + ".join(f"{each.weight:g} × {each.name}".removeprefix("1 × ") for each in inputs.rewards)


def _rows(inputs: Inputs, data: Dataset) -> str:
    limit = f"{inputs.config.data.max_prompt_tokens:,} tokens"
    fate = f"{data.cut:,} cut to {limit}" if data.cut else f"{data.dropped:,} dropped"
    fate += f" as longer than {limit}" if data.dropped else ""
    taken = (("prompts", data.prompt_columns), ("answers", data.answer_columns))
    columns = ", ".join(f"{role} from {' or '.join(map(repr, names))}" for role, names in taken if names)
    return f"{count(len(data), 'row')} kept, {fate}, the longest of {count(data.longest, 'token')}; {columns}".rstrip(
        "; "
    )


def _ttrl(checked: Preflight) -> Lines:
    config, extractor, known = checked.plan.config, checked.inputs.extractor, checked.data.labelled
    if not (config.ttrl and extractor):
        return []
    labels = f"the labels of {count(known, 'row')} feed metrics only" if known else "there are no labels"
    return [
        (
            "ttrl",
            f"{'up to ' * config.ttrl.early_stop}{config.ttrl.votes_per_prompt} replies vote, read by "
            f"{extractor.read.name}; the first {config.rollout.samples_per_prompt} are trained "
            f"({checked.plan.trained_per_step:,} a step); {labels}",
        )
    ]


def _evaluation(inputs: Inputs, when: str) -> Lines:
    options = inputs.config.eval
    if not inputs.held_out:
        return [("eval", "none")]
    how = f"{count(options.samples_per_prompt, 'sample')} a prompt at temperature {options.temperature:g}{when}"
    return [("eval", how), *(("", f"{data.name}: {_rows(inputs, data)}") for data in inputs.held_out)]


def _staleness(checked: Preflight) -> Lines:
    config, algorithm = checked.plan.config, checked.plan.config.algorithm
    ahead = f"sampling runs up to {count(config.rollout.max_staleness, 'step')} ahead of learning"
    weights = (
        f"each {algorithm.importance_level}'s importance weight is {config.importance.removesuffix('e')}ed outside "
        f"{algorithm.importance_min:g} to {algorithm.importance_max:g}"
    )
    parts = [ahead] * bool(config.rollout.max_staleness) + {
        "none": [],
        "bypass": ["the clip bounds the ratio to the sampler's own probabilities"],
    }.get(config.importance, [weights])
    return [("lag", "; ".join(parts))] if parts else []


def _workers(checked: Preflight) -> Lines:
    placement = checked.placement
    if not (placement.on_ray or placement.vllm):
        return []
    ray = f"the Ray cluster at {placement.address}" if placement.address else "Ray"
    learner = (
        f"{count(placement.ranks, 'learner rank')} on {ray}" if placement.on_ray else "the learner in this process"
    )
    samplers = placement.samplers(checked.inputs.hardware.device.type == "cuda")
    where = "on the learner's devices" if placement.shared else "on other devices"
    where = (
        f"at {', '.join(without_secrets(list(placement.config.vllm.urls)))}"
        if placement.vllm and not placement.starts_servers
        else where
    )
    return [("workers", f"{learner}; {count(samplers, 'vLLM server' if placement.vllm else 'sampler')} {where}")]


def _device(inputs: Inputs, footprint: Footprint) -> tuple[str, str]:
    hardware, cuda = inputs.hardware, footprint.route.cuda
    text = f"{hardware.device} ({hardware.description}), computing in {hardware.precision}"
    if cuda and cuda.uses_kernels:
        text += ", with Triton kernels"
    uses_vllm = footprint.placement is not None and footprint.placement.vllm
    if cuda and cuda.features.graphs and inputs.config.rollout.cuda_graphs and not uses_vllm:
        text += " and CUDA graphs"
    return "device", text


def _memory_by_phase(checked: Preflight) -> Lines:
    footprint, budgets, placement = checked.footprint, checked.budgets, checked.placement
    sampling = f"sampling {gigabytes(footprint.sampling(budgets))}: {_cache(budgets)}"
    sampling += f", the sampler's own weights ({gigabytes(footprint.replica)})" * placement.copies_weights
    sampling += ", the optimizer in host memory" * budgets.offload
    learning = (
        f"learning {gigabytes(footprint.learning(budgets))}: micro-batches of "
        f"{count(budgets.micro_batch_tokens, 'token')}, activation checkpointing "
        + ("on" if budgets.activation_checkpointing else "off")
    )
    learning += f", the sampler's results for {count(budgets.reuse_tokens, 'token')}" * bool(budgets.reuse_tokens)
    each = " for each worker" * (placement.devices > 1)
    phases = [sampling] * bool(footprint.sampling(budgets)) + [learning]
    return [("memory", _peak(checked.inputs, footprint, budgets) + each), *(("", phase) for phase in phases)]


def _peak(inputs: Inputs, footprint: Footprint, budgets: Budgets) -> str:
    return f"about {gigabytes(footprint.peak(budgets))} of {gigabytes(inputs.hardware.free_bytes)} available"


def _cache(budgets: Budgets) -> str:
    return f"a KV cache of up to {count(budgets.cache_tokens, 'token')}"


def _notices(notices: list[str], footprint: Footprint) -> Lines:
    return [("notice", notice) for notice in (*notices, *footprint.route.fallbacks)]
