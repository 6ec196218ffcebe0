"""From the arguments of verl's trainer to our settings."""

import math
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from rollgrove.compat.diagnostics import Diagnostics
from rollgrove.compat.verl.algorithm import algorithm
from rollgrove.compat.verl.configs import Trainer, read_config, unread_config
from rollgrove.compat.verl.length import Length, read_length
from rollgrove.compat.verl.machine import machine
from rollgrove.compat.verl.output import evaluation, paths, records
from rollgrove.compat.verl.overrides import read_command_line
from rollgrove.compat.verl.rewards import manager, reward_functions
from rollgrove.compat.verl.settings import Settings
from rollgrove.utils.text import pluralize

_TRUNCATIONS = {"error": "refuse", "left": "cut_left", "right": "cut_right", "middle": "cut_middle"}
_SCHEDULES = {name: name for name in ("constant", "cosine", "linear")}
# verl has no deadline for a reward, and no end to dynamic sampling unless one is set.
_REWARD_SECONDS, _MAX_RESAMPLES = 300.0, 99


@dataclass(frozen=True)
class Translation:
    settings: dict[str, Any]
    """By dotted key, and without the length."""
    length: Length
    diagnostics: Diagnostics


def translate(arguments: Sequence[str], module: str | None = None, chosen: Collection[str] = ()) -> Translation:
    """`module` is the entry module, if known, and `chosen` are those of our keys that will be overridden."""
    line = read_command_line(arguments)
    trainer, changes = read_config(line, module)
    script, is_async = Settings(changes), trainer == "async"
    script.diagnostics.refusals += line.problems
    if path := unread_config(line, module):
        script.notice(f"{path} is taken to be verl's own, and is not read. Pass any edits in it as overrides.")

    scoring = manager(script, trainer)
    settings = _model(script) | _data(script) | _sampling(script) | _groups(script, scoring, is_async)
    settings |= algorithm(script, is_async) | evaluation(script) | records(script, "output" in chosen)
    rewards = reward_functions(script, scoring, "ttrl.votes_per_prompt" in settings)
    settings |= {"reward.functions": rewards, "reward.timeout_s": _REWARD_SECONDS}
    batches, drawn = _async_batches(script) if is_async else _batches(script, trainer)
    settings |= batches
    length = read_length(script, settings["train.prompts_per_step"], drawn, is_async)
    settings |= _optimizer(script, is_async) | _dynamic_sampling(script, length, rewards[0]["function"])
    for name in script.subtree("reward.reward_kwargs") if scoring == "ttrl" else ():
        script.diagnostics.refusals.append(f"reward_kwargs.{name} is not a key of TTRL's reward manager. Remove it.")
    settings |= machine(script, is_async, settings, chosen)
    script.account_for_the_rest()
    return Translation(settings, length, script.diagnostics)


def _model(script: Settings) -> dict[str, Any]:
    path = script.text("arr.model.path")
    for key in ("arr.model.tokenizer_path", "arr.model.hf_config_path", "data.tokenizer"):
        if script.text(key) not in ("", path):
            script.refuse(key, "the tokenizer and the config are read from the model's path. Save them there.")
    overrides = script.subtree("arr.model.override_config")
    for name in [name for name in overrides if re.search("dropout|pdrop", name)]:
        if overrides.pop(name):
            script.refuse(f"arr.model.override_config.{name}", "dropout is always off. Set it to 0.")
    trusted = [script.flag("arr.model.trust_remote_code"), script.flag("data.trust_remote_code")]
    return {
        "model.path": os.path.expanduser(path),  # noqa: PTH111 (it never raises)
        "model.trust_remote_code": any(trusted),
        "model.overrides": overrides,
        "model.lora": _lora(script),
    }


def _lora(script: Settings) -> dict[str, Any] | None:
    if adapter := paths(script, "arr.model.lora_adapter_path"):
        return {"adapter": adapter[0]}
    if not (rank := script.whole("arr.model.lora_rank")):
        rank = script.whole("arr.model.lora.rank")
        return {"rank": rank, "alpha": script.number("arr.model.lora.alpha")} if rank else None
    excluded = script.get("arr.model.exclude_modules")
    if excluded and not re.fullmatch(r"[\W_]*(visual|vision\w*)[\W_]*", str(excluded)):
        script.refuse("arr.model.exclude_modules", "only the layers to adapt can be named. Use target_modules.")
    targets = script.get("arr.model.target_modules")
    alpha = script.number("arr.model.lora_alpha")
    return {"rank": rank, "alpha": alpha, "targets": None if targets == "all-linear" else targets}


def _data(script: Settings) -> dict[str, Any]:
    drops, suffix = script.flag("data.filter_overlong_prompts"), script.text("data.suffix_prompt")
    return {
        "seed": script.whole("data.seed" if script.is_set("data.seed") else "arr.rollout.seed"),
        "data.train": paths(script, "data.train_files"),
        "data.prompt_column": script.text("data.prompt_key"),
        "data.prompt_template": "{prompt}" + re.sub(r"\{\w*\}", r"{\g<0>}", suffix) if suffix else None,
        "data.chat_template_kwargs": script.subtree("data.apply_chat_template_kwargs"),
        "data.max_prompt_tokens": script.count("data.max_prompt_length"),
        "data.overlong": "drop" if drops else script.choice("data.truncation", _TRUNCATIONS),
        "data.shuffle": script.flag("data.shuffle"),
    }


def _sampling(script: Settings) -> dict[str, Any]:
    response, top_k = script.count("data.max_response_length"), script.whole("arr.rollout.top_k")
    if 0 < script.whole("arr.rollout.max_model_len") < (total := script.count("data.max_prompt_length") + response):
        script.refuse("arr.rollout.max_model_len", f"prompt and response may come to {total:,} tokens. Raise it.")
    return {
        "rollout.max_new_tokens": response,
        "rollout.temperature": script.number("arr.rollout.temperature"),
        "rollout.top_p": script.number("arr.rollout.top_p"),
        "rollout.top_k": top_k if top_k > 0 else None,
    }


def _groups(script: Settings, manager: str, is_async: bool) -> dict[str, Any]:
    votes = script.flag("ttrl.enable") or manager == "ttrl"
    keys = [*["ttrl.n_samples_per_prompt"] * votes, "arr.rollout.n", *["rollout.n"] * (not is_async)]
    given, *others = [key for key in keys if script.is_set(key)] or ["arr.rollout.n"]
    size = script.count(given)
    for key in (key for key in others if script.count(key) != size):
        script.refuse(key, f"{script.quote(given)}, and both are the samples trained for each prompt. Make them agree.")
    if given == "ttrl.n_samples_per_prompt" and not others:
        script.notice(f"the group size, {size}, is taken from {given}, since actor_rollout_ref.rollout.n is not set.")
    if not votes:
        return {"rollout.samples_per_prompt": size}
    if manager == "ttrl":
        script.choice("reward.reward_kwargs.mode", {"train": None})
    return {
        "rollout.samples_per_prompt": size,
        "ttrl.votes_per_prompt": script.whole("ttrl.n_votes_per_prompt") or size,
    }


def _batches(script: Settings, trainer: Trainer) -> tuple[dict[str, Any], int]:
    """Also the prompts that an epoch counts for a step. Only the DAPO recipe takes that from gen_batch_size."""
    own = trainer == "dapo" and script.is_set("data.gen_batch_size")
    drawn = script.count("data.gen_batch_size" if own else "data.train_batch_size")
    step = script.count("data.train_batch_size") if script.flag("algorithm.filter_groups.enable") else drawn
    return _updates(script, step), max(step, drawn)


def _async_batches(script: Settings) -> tuple[dict[str, Any], int]:
    keys = ("async_training.trigger_parameter_sync_step", "async_training.require_batches")
    step = math.prod(map(script.count, (*keys, "arr.actor.ppo_mini_batch_size")))
    threshold = script.number("async_training.staleness_threshold")
    if threshold % 1:
        script.notice(
            f"{script.quote('async_training.staleness_threshold')}, which is rounded up: sampling may run "
            f"{pluralize(math.ceil(threshold), 'step')} ahead."
        )
    return _updates(script, step) | {"rollout.max_staleness": math.ceil(threshold)}, step


def _updates(script: Settings, step: int) -> dict[str, Any]:
    update = script.count("arr.actor.ppo_mini_batch_size")
    if update < step and script.flag("arr.actor.shuffle"):
        script.refuse("arr.actor.shuffle", "each update takes whole groups, in the data's order. Set it to False.")
    passes = script.count("arr.actor.ppo_epochs")
    return {"train.prompts_per_step": step, "train.prompts_per_update": update, "train.passes": passes}


def _optimizer(script: Settings, is_async: bool) -> dict[str, Any]:
    optim = "arr.actor.optim."
    rate, schedule = script.number(f"{optim}lr"), script.choice(f"{optim}lr_scheduler_type", _SCHEDULES)
    warmup: float = script.whole(f"{optim}lr_warmup_steps")
    if warmup < 0:
        if not 0 <= (warmup := script.number(f"{optim}lr_warmup_steps_ratio")) < 1:
            script.refuse(f"{optim}lr_warmup_steps_ratio", "it should be from 0 to below 1.")
    elif is_async:  # the rate moves each time that the trainer has fetched its mini-batches
        warmup *= script.count("async_training.require_batches") * script.count("arr.actor.ppo_epochs")
    settings = {
        "train.lr": rate,
        "train.schedule": schedule,
        "train.schedule_by": "update" if is_async else "step",
        "train.warmup_steps": warmup,
        "train.betas": script.get(f"{optim}betas"),
        "train.weight_decay": script.number(f"{optim}weight_decay"),
        "train.max_grad_norm": script.number("arr.actor.grad_clip"),
    }
    if schedule == "constant":
        return settings
    if schedule == "cosine" and script.number(f"{optim}num_cycles") != 0.5:
        script.refuse(f"{optim}num_cycles", "the cosine always falls once, over the whole run. Leave it out.")
    if script.get(f"{optim}lr_decay_steps"):
        script.refuse(f"{optim}lr_decay_steps", "the rate always falls over the whole run. Leave it out.")
    floor = script.number(f"{optim}min_lr_ratio") or script.number(f"{optim}min_lr") / (rate or 1)
    return settings | {"train.min_lr_ratio": floor}


def _dynamic_sampling(script: Settings, length: Length, reward: str) -> dict[str, Any]:
    if not script.flag("algorithm.filter_groups.enable"):
        return {}
    rounds, metric = script.whole("algorithm.filter_groups.max_num_gen_batches"), "algorithm.filter_groups.metric"
    resamples = math.ceil(rounds * length.drawn / length.step_size) - 1 if rounds > 0 else _MAX_RESAMPLES
    if not resamples:
        script.refuse("algorithm.filter_groups.max_num_gen_batches", "that leaves no groups to spare. Raise it.")
    name, field = reward.rpartition(":")[2], script.text(metric)
    if field == "seq_final_reward" and script.flag("algorithm.use_kl_in_reward"):
        script.refuse(metric, "groups are compared before the KL penalty. Use seq_reward.")
    whole = field in ("", "reward", "seq_reward", "seq_final_reward") or not resamples
    part = None if whole else name if field == "score" else f"{name}/{field}"
    return {"algorithm.max_resamples": resamples, "algorithm.resample_by": part}
