"""Translating the command line of verl's trainer into rollgrove's settings.

Each `translate_*` function, here and in the neighbouring modules, returns some of those settings by dotted key.
In verl's keys, `arr.` stands for `actor_rollout_ref.`.
"""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from rollgrove.compat.diagnostics import Diagnostics
from rollgrove.compat.verl.algorithm import translate_algorithm
from rollgrove.compat.verl.config_files import find_skipped_config, read_config
from rollgrove.compat.verl.experts import translate_routing_replay
from rollgrove.compat.verl.hydra_arguments import parse_hydra_arguments
from rollgrove.compat.verl.output import translate_evaluation, translate_output
from rollgrove.compat.verl.placement import translate_placement
from rollgrove.compat.verl.rewards import (
    read_reward_manager,
    translate_gdpo_rewards,
    translate_reward_functions,
    translate_sandbox,
)
from rollgrove.compat.verl.run_length import RunLength, read_run_length
from rollgrove.compat.verl.settings import VerlSettings
from rollgrove.compat.verl.training import translate_batch_sizes, translate_dynamic_sampling, translate_optimizer
from rollgrove.compat.verl.vision import translate_vision

_TRUNCATIONS = {"error": "refuse", "left": "cut_left", "right": "cut_right", "middle": "cut_middle"}
# verl's spellings of each dtype.
_EXPORT_DTYPES = {
    **dict.fromkeys(("fp32", "float32", "32"), "fp32"),
    **dict.fromkeys(("bf16", "bfloat16"), "bf16"),
    **dict.fromkeys(("fp16", "float16", "16"), "fp16"),
}
# verl has no time limit for a reward function, so this one is generous.
_REWARD_TIMEOUT_SECONDS = 300.0


@dataclass(frozen=True)
class Translation:
    """The result of `translate`. It is only valid if `diagnostics.refusals` holds no errors."""

    settings: dict[str, Any]
    """rollgrove's settings by dotted key, without those for the run's length, which may depend on the data."""
    run_length: RunLength
    diagnostics: Diagnostics


def translate(
    arguments: Sequence[str], module: str | None = None, overridden_keys: Collection[str] = ()
) -> Translation:
    """Translate the arguments of one call of verl's trainer.

    `module` is the entry module that the script runs, if it is known. `overridden_keys` are the rollgrove keys that the
    user gives with `--set`.
    """
    hydra_arguments = parse_hydra_arguments(arguments)
    trainer, overrides = read_config(hydra_arguments, module)
    is_async = trainer == "async"
    verl = VerlSettings(overrides)
    verl.diagnostics.refusals += hydra_arguments.errors
    skipped_config = find_skipped_config(hydra_arguments, module)
    if skipped_config:
        verl.add_notice(
            f"{skipped_config} is not read, since it looks like the config that ships with verl. "
            "If you have edited it, pass your changes as overrides."
        )

    reward_manager = read_reward_manager(verl, trainer)
    settings = _translate_model(verl)
    settings |= _translate_data(verl)
    settings |= translate_vision(verl, settings)
    settings |= translate_routing_replay(verl)
    settings |= _translate_sampling(verl)
    settings |= _translate_group_size(verl, reward_manager, is_async)
    settings |= translate_algorithm(verl, is_async)
    settings |= translate_evaluation(verl)
    settings |= translate_output(verl, output_is_overridden="output" in overridden_keys)

    rewards = translate_reward_functions(verl, reward_manager, uses_ttrl="ttrl.votes_per_prompt" in settings)
    settings["reward.functions"] = rewards
    settings["reward.timeout_s"] = _REWARD_TIMEOUT_SECONDS
    settings |= translate_sandbox(verl, main_reward=rewards[0]["function"])
    if settings["algorithm.name"] == "gdpo":
        settings |= translate_gdpo_rewards(verl, rewards)

    batch_sizes, drawn_per_step = translate_batch_sizes(verl, trainer)
    settings |= batch_sizes
    run_length = read_run_length(verl, settings["train.prompts_per_step"], drawn_per_step, is_async)
    settings |= translate_optimizer(verl, is_async)
    settings |= translate_dynamic_sampling(verl, run_length, main_reward=rewards[0]["function"])
    if reward_manager == "ttrl":
        for name in verl.get_subtree("reward.reward_kwargs"):
            verl.diagnostics.refusals.append(f"reward_kwargs.{name} is not a key of TTRL's reward manager. Remove it.")
    settings |= translate_placement(verl, is_async, settings, overridden_keys)

    verl.report_unread_keys()
    return Translation(settings, run_length, verl.diagnostics)


def _translate_model(verl: VerlSettings) -> dict[str, Any]:
    path = verl.get_str("arr.model.path")
    for key in ("arr.model.tokenizer_path", "arr.model.hf_config_path", "data.tokenizer"):
        if verl.get_str(key) not in ("", path):
            verl.refuse(key, "the tokenizer and the config are read from the model's path. Save them there.")

    config_overrides = {}
    for name, value in verl.get_subtree("arr.model.override_config").items():
        if not re.search("dropout|pdrop", name):
            config_overrides[name] = value
        elif value:
            verl.refuse(f"arr.model.override_config.{name}", "dropout is always off. Set it to 0.")

    trusts_model_code = verl.get_bool("arr.model.trust_remote_code")
    trusts_tokenizer_code = verl.get_bool("data.trust_remote_code")
    export_dtype = "fp32"
    if verl.get("arr.actor.fsdp_config.model_dtype") is not None:
        export_dtype = verl.get_choice("arr.actor.fsdp_config.model_dtype", _EXPORT_DTYPES)
    return {
        "model.path": os.path.expanduser(path),  # noqa: PTH111 (unlike Path.expanduser, it never raises)
        "model.trust_remote_code": trusts_model_code or trusts_tokenizer_code,
        "model.overrides": config_overrides,
        "model.lora": _lora_section(verl),
        "model.export_dtype": export_dtype,
    }


def _lora_section(verl: VerlSettings) -> dict[str, Any] | None:
    """Return the value of `model.lora`, which is None for full fine-tuning."""
    adapter_paths = verl.get_paths("arr.model.lora_adapter_path")
    if adapter_paths:
        return {"adapter": adapter_paths[0]}

    rank = verl.get_int("arr.model.lora_rank")
    if not rank:
        megatron_rank = verl.get_int("arr.model.lora.rank")
        if not megatron_rank:
            return None
        return {"rank": megatron_rank, "alpha": verl.get_float("arr.model.lora.alpha")}

    # Excluding the vision tower is accepted, because it lies outside the decoder and gets no adapter anyway.
    excluded = verl.get("arr.model.exclude_modules")
    if excluded and not re.fullmatch(r"[\W_]*(visual|vision\w*)[\W_]*", str(excluded)):
        verl.refuse("arr.model.exclude_modules", "layers can't be excluded. List those to adapt in target_modules.")
    targets = verl.get("arr.model.target_modules")
    expert_targets = verl.get("arr.model.target_parameters")
    if expert_targets:
        targets = [*_as_list(targets), *_as_list(expert_targets)]
    alpha = verl.get_float("arr.model.lora_alpha")
    return {"rank": rank, "alpha": alpha, "targets": None if targets == "all-linear" else targets}


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _translate_data(verl: VerlSettings) -> dict[str, Any]:
    drops_overlong = verl.get_bool("data.filter_overlong_prompts")
    suffix = verl.get_str("data.suffix_prompt")
    prompt_template = None
    if suffix:
        # Double the braces of anything that looks like a placeholder, such as those in \boxed{}.
        prompt_template = "{prompt}" + re.sub(r"\{\w*\}", r"{\g<0>}", suffix)
    return {
        "seed": verl.get_int("data.seed" if verl.is_set("data.seed") else "arr.rollout.seed"),
        "data.train": verl.get_paths("data.train_files"),
        "data.prompt_column": verl.get_str("data.prompt_key"),
        "data.prompt_template": prompt_template,
        "data.chat_template_kwargs": verl.get_subtree("data.apply_chat_template_kwargs"),
        "data.max_prompt_tokens": verl.get_positive_int("data.max_prompt_length"),
        "data.overlong": "drop" if drops_overlong else verl.get_choice("data.truncation", _TRUNCATIONS),
        "data.shuffle": verl.get_bool("data.shuffle"),
    }


def _translate_sampling(verl: VerlSettings) -> dict[str, Any]:
    response_length = verl.get_positive_int("data.max_response_length")
    top_k = verl.get_int("arr.rollout.top_k")
    max_model_length = verl.get_int("arr.rollout.max_model_len")
    total_length = verl.get_positive_int("data.max_prompt_length") + response_length
    if 0 < max_model_length < total_length:
        verl.refuse(
            "arr.rollout.max_model_len", f"a prompt and its response may have {total_length:,} tokens. Raise it."
        )
    return {
        "rollout.max_new_tokens": response_length,
        "rollout.temperature": verl.get_float("arr.rollout.temperature"),
        "rollout.top_p": verl.get_float("arr.rollout.top_p"),
        "rollout.top_k": top_k if top_k > 0 else None,
    }


def _translate_group_size(verl: VerlSettings, reward_manager: str, is_async: bool) -> dict[str, Any]:
    """Return the settings for the samples per prompt: those trained on and, under TTRL, those in the majority vote."""
    uses_ttrl = verl.get_bool("ttrl.enable") or reward_manager == "ttrl"

    # Up to three keys give the group size. The first one that is set counts, and the others must agree with it.
    candidate_keys = ["arr.rollout.n"]
    if uses_ttrl:
        candidate_keys.insert(0, "ttrl.n_samples_per_prompt")
    if not is_async:
        candidate_keys.append("rollout.n")
    size_key, *other_keys = [key for key in candidate_keys if verl.is_set(key)] or ["arr.rollout.n"]
    group_size = verl.get_positive_int(size_key)
    for key in other_keys:
        if verl.get_positive_int(key) != group_size:
            verl.refuse(key, f"{verl.describe(size_key)}, and both set the group size. Make them agree.")
    if size_key == "ttrl.n_samples_per_prompt" and not other_keys:
        verl.add_notice(
            f"the group size, {group_size}, is taken from {size_key}, since actor_rollout_ref.rollout.n is not set."
        )

    settings = {"rollout.samples_per_prompt": group_size}
    if reward_manager == "ttrl":
        verl.get_choice("reward.reward_kwargs.mode", {"train": None})  # refuses any other mode
    if uses_ttrl:
        settings["ttrl.votes_per_prompt"] = verl.get_int("ttrl.n_votes_per_prompt") or group_size
    return settings
