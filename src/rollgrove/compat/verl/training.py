"""Translating verl's batch sizes, optimizer and dynamic sampling.

In verl's keys, `arr.` stands for `actor_rollout_ref.`.
"""

import math
from typing import Any

from rollgrove.compat.verl.config_files import TrainerKind
from rollgrove.compat.verl.run_length import RunLength
from rollgrove.compat.verl.settings import VerlSettings
from rollgrove.utils.text import pluralize

_SCHEDULES = {name: name for name in ("constant", "cosine", "linear")}
# By default verl's dynamic sampling has no limit. rollgrove needs one: 99 extra groups for each prompt of a step.
_DEFAULT_MAX_RESAMPLES = 99
# With these values of filter_groups.metric, a group is judged by its total reward and not by one field of it.
_TOTAL_REWARD_METRICS = ("", "reward", "seq_reward", "seq_final_reward")


def translate_batch_sizes(verl: VerlSettings, trainer: TrainerKind) -> tuple[dict[str, Any], int]:
    """Return the settings for a step's size, and the number of prompts that verl takes from the dataset per step."""
    if trainer == "async":
        return _async_batch_sizes(verl)

    # Only the DAPO recipe reads gen_batch_size.
    uses_gen_batch_size = trainer == "dapo" and verl.is_set("data.gen_batch_size")
    drawn_per_step = verl.get_positive_int("data.gen_batch_size" if uses_gen_batch_size else "data.train_batch_size")
    prompts_per_step = drawn_per_step
    if verl.get_bool("algorithm.filter_groups.enable"):
        prompts_per_step = verl.get_positive_int("data.train_batch_size")
    return _step_settings(verl, prompts_per_step), max(prompts_per_step, drawn_per_step)


def _async_batch_sizes(verl: VerlSettings) -> tuple[dict[str, Any], int]:
    """Translate the async trainer's batch sizes. A step of rollgrove is all training between two weight syncs."""
    fetches_per_sync = verl.get_positive_int("async_training.trigger_parameter_sync_step")
    mini_batches_per_fetch = verl.get_positive_int("async_training.require_batches")
    mini_batch_size = verl.get_positive_int("arr.actor.ppo_mini_batch_size")
    prompts_per_step = fetches_per_sync * mini_batches_per_fetch * mini_batch_size

    threshold = verl.get_float("async_training.staleness_threshold")
    max_staleness = math.ceil(threshold)
    if max_staleness != threshold:
        verl.add_notice(
            f"{verl.describe('async_training.staleness_threshold')}, which is rounded up: sampling may run "
            f"{pluralize(max_staleness, 'step')} ahead of training."
        )
    return _step_settings(verl, prompts_per_step) | {"rollout.max_staleness": max_staleness}, prompts_per_step


def _step_settings(verl: VerlSettings, prompts_per_step: int) -> dict[str, Any]:
    """Return the settings that split a step into optimizer updates."""
    prompts_per_update = verl.get_positive_int("arr.actor.ppo_mini_batch_size")
    if prompts_per_update < prompts_per_step and verl.get_bool("arr.actor.shuffle"):
        verl.refuse("arr.actor.shuffle", "each mini-batch takes whole groups, in the data's order. Set it to False.")
    return {
        "train.prompts_per_step": prompts_per_step,
        "train.prompts_per_update": prompts_per_update,
        "train.passes": verl.get_positive_int("arr.actor.ppo_epochs"),
    }


def translate_optimizer(verl: VerlSettings, is_async: bool) -> dict[str, Any]:
    """Return the settings for AdamW, gradient clipping and the learning rate schedule."""
    learning_rate = verl.get_float("arr.actor.optim.lr")
    schedule = verl.get_choice("arr.actor.optim.lr_scheduler_type", _SCHEDULES)
    settings = {
        "train.lr": learning_rate,
        "train.schedule": schedule,
        "train.schedule_by": "update" if is_async else "step",
        "train.warmup_steps": _warmup_steps(verl, is_async),
        "train.betas": verl.get("arr.actor.optim.betas"),
        "train.weight_decay": verl.get_float("arr.actor.optim.weight_decay"),
        "train.max_grad_norm": verl.get_float("arr.actor.grad_clip"),
    }
    if schedule == "constant":
        return settings

    if schedule == "cosine" and verl.get_float("arr.actor.optim.num_cycles") != 0.5:
        verl.refuse("arr.actor.optim.num_cycles", "a cosine schedule decays once, over the whole run. Remove it.")
    if verl.get("arr.actor.optim.lr_decay_steps"):
        verl.refuse("arr.actor.optim.lr_decay_steps", "the learning rate always decays over the whole run. Remove it.")
    min_lr_ratio = verl.get_float("arr.actor.optim.min_lr_ratio")
    if not min_lr_ratio:  # Megatron configs give the minimum itself
        min_lr_ratio = verl.get_float("arr.actor.optim.min_lr") / (learning_rate or 1)
    return settings | {"train.min_lr_ratio": min_lr_ratio}


def _warmup_steps(verl: VerlSettings, is_async: bool) -> float:
    """Return `train.warmup_steps`: a number of scheduler steps or, if it is below 1, a fraction of the run."""
    steps = verl.get_int("arr.actor.optim.lr_warmup_steps")
    if steps < 0:
        ratio = verl.get_float("arr.actor.optim.lr_warmup_steps_ratio")
        if not 0 <= ratio < 1:
            verl.refuse("arr.actor.optim.lr_warmup_steps_ratio", "it should be at least 0 and less than 1.")
        return ratio
    if is_async:
        # verl's async scheduler advances once for each fetch of mini-batches, and rollgrove's once for each update.
        mini_batches_per_fetch = verl.get_positive_int("async_training.require_batches")
        return steps * mini_batches_per_fetch * verl.get_positive_int("arr.actor.ppo_epochs")
    return steps


def translate_dynamic_sampling(verl: VerlSettings, run_length: RunLength, main_reward: str) -> dict[str, Any]:
    """Translate DAPO's `filter_groups`. `main_reward` is the `function` of the first entry of `reward.functions`."""
    if not verl.get_bool("algorithm.filter_groups.enable"):
        return {}

    # verl's limit counts generation batches. rollgrove's counts the extra prompts, in multiples of the step's size.
    max_batches = verl.get_int("algorithm.filter_groups.max_num_gen_batches")
    max_resamples = _DEFAULT_MAX_RESAMPLES
    if max_batches > 0:
        max_resamples = math.ceil(max_batches * run_length.drawn_per_step / run_length.prompts_per_step) - 1
    if not max_resamples:
        verl.refuse("algorithm.filter_groups.max_num_gen_batches", "that allows no resampling at all. Raise it.")

    metric = verl.get_str("algorithm.filter_groups.metric")
    if metric == "seq_final_reward" and verl.get_bool("algorithm.use_kl_in_reward"):
        verl.refuse("algorithm.filter_groups.metric", "groups are filtered before the KL penalty. Use seq_reward.")
    reward_name = main_reward.rpartition(":")[2]
    if metric in _TOTAL_REWARD_METRICS or not max_resamples:
        resample_by = None
    elif metric == "score":
        resample_by = reward_name
    else:
        resample_by = f"{reward_name}/{metric}"
    return {"algorithm.max_resamples": max_resamples, "algorithm.resample_by": resample_by}
