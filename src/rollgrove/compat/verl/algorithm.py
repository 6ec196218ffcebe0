"""Translating verl's advantage estimator, policy loss, KL term, rollout correction and critic.

In verl's keys, `arr.` stands for `actor_rollout_ref.`.
"""

from typing import Any, get_args

from rollgrove.compat.verl.distillation import (
    clip_range,
    distillation_loss,
    distills_without_rewards,
    translate_teacher,
)
from rollgrove.compat.verl.rejection import translate_rejection
from rollgrove.compat.verl.settings import VerlSettings
from rollgrove.config.algorithm import Aggregation

# For each adv_estimator of verl: rollgrove's algorithm.name and algorithm.advantage.
_ADVANTAGES = {
    "grpo": ("grpo", "grpo"),
    "grpo_vectorized": ("grpo", "grpo"),
    "gdpo": ("gdpo", "gdpo_whitened"),
    "gae": ("ppo", "gae"),
    "rloo": ("rloo", "rloo"),
    "rloo_vectorized": ("rloo", "rloo"),
    "reinforce_plus_plus": ("reinforce_pp", "reinforce_pp"),
    "reinforce_plus_plus_baseline": ("reinforce_pp", "reinforce_pp_baseline"),
    "remax": ("remax", "remax"),
}
_LOSSES = {
    "vanilla": "clipped",
    "gspo": "gspo",
    "cispo": "cispo",
    "dppo_tv": "dppo",
    "dppo_kl": "dppo_kl",
    "sapo": "sapo",
}
_AGGREGATIONS = {name: name for name in get_args(Aggregation)}
_SAPO_AGGREGATION = "seq-mean-token-mean"
_KL_ESTIMATORS = {
    "kl": "k1",
    "k1": "k1",
    "abs": "abs",
    "mse": "k2",
    "k2": "k2",
    "low_var_kl": "k3_capped",
    "k3": "k3_capped",
}
_IMPORTANCE_LEVELS = {"token": "token", "sequence": "sequence"}
# verl can set these separately for the critic. In rollgrove, the critic always uses the actor's.
_ACTOR_KEY_BY_CRITIC_KEY = {
    "critic.ppo_mini_batch_size": "arr.actor.ppo_mini_batch_size",
    "critic.ppo_epochs": "arr.actor.ppo_epochs",
    "critic.loss_agg_mode": "arr.actor.loss_agg_mode",
    "critic.grad_clip": "arr.actor.grad_clip",
    "critic.optim.weight_decay": "arr.actor.optim.weight_decay",
    "critic.optim.betas": "arr.actor.optim.betas",
    "critic.model.lora_rank": "arr.model.lora_rank",
}
_UNSUPPORTED_CRITIC_KEYS = (
    "critic.shuffle",
    "critic.loss_scale_factor",
    "critic.model.hf_config_path",
    "critic.model.custom_chat_template",
    "critic.model.external_lib",
    "critic.model.lora_adapter_path",
    "critic.model.lora.rank",
)


def translate_algorithm(verl: VerlSettings, is_async: bool) -> dict[str, Any]:
    """Return rollgrove's `algorithm.*`, `critic.*` and `teacher.*` settings, by dotted key."""
    if distills_without_rewards(verl):
        section = {"name": "distill", "advantage": "none", **distillation_loss(verl), **_aggregation(verl)}
    else:
        section = _advantage(verl) | _policy_loss(verl) | _kl_term(verl)
    if section["loss"] == "sapo":
        section |= _sapo_aggregation(verl, section)
    if "kl_coef" in section:
        section["kl_reference"] = _other_model(verl, "arr.ref.model.path")
    section |= _rollout_correction(verl, is_async)
    section |= translate_rejection(verl)

    settings = {f"algorithm.{key}": value for key, value in section.items()}
    return settings | _critic(verl, section["advantage"] == "gae") | translate_teacher(verl, section)


def _advantage(verl: VerlSettings) -> dict[str, Any]:
    """Return the keys of the `algorithm` section that define the advantage estimator."""
    name, advantage = verl.get_choice("algorithm.adv_estimator", _ADVANTAGES)
    section: dict[str, Any] = {"name": name, "advantage": advantage}
    if name in ("grpo", "gdpo"):
        section["advantage_scale"] = "group" if verl.get_bool("algorithm.norm_adv_by_std_in_grpo") else "none"
    if advantage in ("gae", "reinforce_pp"):
        section["gamma"] = verl.get_float("algorithm.gamma")
    if advantage == "gae":
        section["lam"] = verl.get_float("algorithm.lam")
    return section


def _other_model(verl: VerlSettings, key: str) -> str | None:
    """Return the path that `key` gives, or None if it is unset or is the actor's."""
    paths = verl.get_paths(key)
    return paths[0] if paths and paths != verl.get_paths("arr.model.path") else None


def _critic(verl: VerlSettings, has_critic: bool) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    # In verl, critic_warmup is the first step that trains the actor, and steps count from 1.
    critic_warmup_steps = max(0, verl.get_int("trainer.critic_warmup") - 1)
    if has_critic:
        _check_critic(verl)
        settings["critic.path"] = _other_model(verl, "critic.model.path")
        settings["critic.lr"] = verl.get_float("critic.optim.lr")
        settings["critic.clip"] = verl.get_float("critic.cliprange_value")
        settings["critic.warmup_steps"] = critic_warmup_steps
    elif critic_warmup_steps:
        verl.refuse("trainer.critic_warmup", "there is no critic, so those steps would train nothing. Set it to 0.")
    return settings


def _policy_loss(verl: VerlSettings) -> dict[str, Any]:
    """Return the keys of the `algorithm` section that define the policy loss."""
    section: dict[str, Any] = {
        "loss": verl.get_choice("arr.actor.policy_loss.loss_mode", _LOSSES),
        **_aggregation(verl),
        "entropy_coef": verl.get_float("arr.actor.entropy_coeff"),
    }
    if section["loss"] == "sapo":
        section["sapo_tau_pos"] = verl.get_float("arr.actor.tau_pos")
        section["sapo_tau_neg"] = verl.get_float("arr.actor.tau_neg")
    else:
        section |= clip_range(verl, "arr.actor")
    if section["loss"] in ("clipped", "dppo", "dppo_kl"):
        section["dual_clip"] = verl.get_float("arr.actor.clip_ratio_c")
    return section


def _aggregation(verl: VerlSettings) -> dict[str, Any]:
    aggregation = verl.get_choice("arr.actor.loss_agg_mode", _AGGREGATIONS)
    response_length = verl.get_positive_int("data.max_response_length")
    scale_key = "arr.actor.loss_scale_factor"
    if aggregation == "seq-mean-token-sum-norm" and verl.get_float(scale_key) not in (0, response_length):
        verl.refuse(scale_key, f"the loss is always divided by data.max_response_length, {response_length}. Remove it.")
    return {"aggregation": aggregation}


def _sapo_aggregation(verl: VerlSettings, section: dict[str, Any]) -> dict[str, Any]:
    """Return SAPO's aggregation. verl has a fixed one for that loss, and uses `loss_agg_mode` for the other terms."""
    key = "arr.actor.loss_agg_mode"
    if section["aggregation"] != _SAPO_AGGREGATION:
        if section["entropy_coef"] or section.get("kl_in") == "loss" or section["advantage"] == "gae":
            verl.refuse(
                key,
                f"sapo always uses {_SAPO_AGGREGATION}, and the KL loss, the entropy bonus and the critic's loss are "
                f"averaged like the policy loss. Set it to {_SAPO_AGGREGATION}.",
            )
        elif verl.is_set(key):
            verl.add_notice(f"{verl.describe(key)}, but as in verl, sapo always uses {_SAPO_AGGREGATION}.")
    return {"aggregation": _SAPO_AGGREGATION}


def _kl_term(verl: VerlSettings) -> dict[str, Any]:
    """Return the keys of the `algorithm` section for a KL loss or a KL penalty in the reward, if there is one."""
    loss_coef = 0.0
    if verl.get_bool("arr.actor.use_kl_loss"):
        loss_coef = verl.get_float("arr.actor.kl_loss_coef")
    reward_coef = 0.0
    if verl.get_bool("algorithm.use_kl_in_reward"):
        reward_coef = verl.get_float("algorithm.kl_ctrl.kl_coef")

    if loss_coef and reward_coef:
        verl.refuse(
            "algorithm.use_kl_in_reward",
            "actor.use_kl_loss is on too, and a run can have only one KL term. Turn one off.",
        )
    if loss_coef:
        return _kl_loss(verl, loss_coef)
    if reward_coef:
        return _kl_in_reward(verl, reward_coef)
    return {}


def _kl_loss(verl: VerlSettings, coef: float) -> dict[str, Any]:
    if verl.is_set("algorithm.kl_ctrl.kl_coef") and not verl.get_float("algorithm.kl_ctrl.kl_coef"):
        verl.add_notice(
            "algorithm.kl_ctrl.kl_coef=0 has no effect, and does not turn the KL loss off. As in verl, the weight of "
            f"that loss is actor_rollout_ref.actor.kl_loss_coef, which is {coef:g}."
        )
    # In verl, a KL type with a plus, such as k3+, has the gradient of k2. Its own value is only logged.
    estimators = _KL_ESTIMATORS | {f"{name}+": "k2" for name in _KL_ESTIMATORS}
    return {"kl_coef": coef, "kl_in": "loss", "kl_estimator": verl.get_choice("arr.actor.kl_loss_type", estimators)}


def _kl_in_reward(verl: VerlSettings, coef: float) -> dict[str, Any]:
    # A penalty in the reward has no gradient, so a KL type with a plus, such as k3+, equals the type without it.
    estimators = _KL_ESTIMATORS | {f"{name}+": estimator for name, estimator in _KL_ESTIMATORS.items()}
    section = {"kl_coef": coef, "kl_in": "reward", "kl_estimator": verl.get_choice("algorithm.kl_penalty", estimators)}
    is_adaptive = verl.get_choice("algorithm.kl_ctrl.type", {"fixed": False, "adaptive": True})
    if is_adaptive:
        section["kl_target"] = verl.get_float("algorithm.kl_ctrl.target_kl")
        section["kl_horizon"] = verl.get_float("algorithm.kl_ctrl.horizon")
    return section


def _rollout_correction(verl: VerlSettings, is_async: bool) -> dict[str, Any]:
    """Return the keys of the `algorithm` section for importance sampling. verl has had three sets of keys for it."""
    if _uses_bypass_mode(verl, is_async):
        return {"importance": "bypass"}
    if verl.get("algorithm.rollout_correction.rollout_is"):
        return _importance_from_current_keys(verl)
    if verl.is_set("algorithm.rollout_is_threshold") and verl.get_bool("algorithm.rollout_is"):
        return _importance_from_verl_060_keys(verl)
    cap = verl.get_float("arr.actor.tis_imp_ratio_cap")
    if cap > 0:
        return _importance_settings("truncate", "token", low=0.0, high=cap)
    return {"importance": "none"}


def _uses_bypass_mode(verl: VerlSettings, is_async: bool) -> bool:
    """Return whether the rollout's log-probs are used as the old log-probs. That is the async trainer's default."""
    key = "algorithm.rollout_correction.bypass_mode"
    if not is_async:
        return verl.is_set(key) and verl.get_bool(key)
    if verl.is_set(key) and not verl.get_bool(key):
        return False
    if not verl.get_bool("arr.actor.use_rollout_log_probs"):
        return False
    return not verl.get_bool("async_training.compute_prox_log_prob")


def _importance_from_current_keys(verl: VerlSettings) -> dict[str, Any]:
    """Translate `algorithm.rollout_correction`.

    A threshold of one number clamps the importance weights. With "low_high", weights outside that range are set to 0.
    """
    level = verl.get_choice("algorithm.rollout_correction.rollout_is", _IMPORTANCE_LEVELS)
    threshold_key = "algorithm.rollout_correction.rollout_is_threshold"
    threshold = verl.get_str(threshold_key)
    if "_" not in threshold:
        return _importance_settings("truncate", level, low=0.0, high=verl.get_float(threshold_key))
    try:
        low, high = map(float, threshold.split("_"))
    except ValueError:
        verl.refuse(threshold_key, "it should be one number, or two numbers as in 0.5_2.0.")
        return {"importance": "none"}
    return _importance_settings("mask", level, low, high)


def _importance_from_verl_060_keys(verl: VerlSettings) -> dict[str, Any]:
    """Translate `algorithm.rollout_is*`, the keys of verl 0.6.0."""
    high = verl.get_float("algorithm.rollout_is_threshold")
    mode = verl.get_choice("algorithm.rollout_is_mode", {"truncate": "truncate", "mask": "mask"})
    low = 0.0
    if mode == "mask":
        low = verl.get_float("algorithm.rollout_is_threshold_lower") or 1 / max(1, high)
    level = verl.get_choice("algorithm.rollout_is_level", _IMPORTANCE_LEVELS)
    return _importance_settings(mode, level, low, high)


def _importance_settings(mode: str, level: str, low: float, high: float) -> dict[str, Any]:
    return {"importance": mode, "importance_level": level, "importance_min": low, "importance_max": high}


def _check_critic(verl: VerlSettings) -> None:
    """Refuse the critic settings that rollgrove can't follow."""
    if verl.get("critic.enable") is not None and not verl.get_bool("critic.enable"):
        verl.refuse("critic.enable", "gae needs a critic. Remove it, or change algorithm.adv_estimator.")
    for key, actor_key in _ACTOR_KEY_BY_CRITIC_KEY.items():
        if verl.get(key) not in (None, verl.get(actor_key)):
            verl.refuse(key, f"the critic uses the actor's value, and {verl.describe(actor_key)}. Make them agree.")
    if _other_model(verl, "critic.model.tokenizer_path") not in (None, _other_model(verl, "critic.model.path")):
        verl.refuse("critic.model.tokenizer_path", "the critic reads the actor's tokens. Remove it.")

    refused_keys = []
    if verl.get_str("critic.optim.lr_scheduler_type") != "constant":
        refused_keys.append("critic.optim.lr_scheduler_type")
    if verl.get_int("critic.optim.lr_warmup_steps") > 0:
        refused_keys.append("critic.optim.lr_warmup_steps")
    if verl.get_float("critic.optim.lr_warmup_steps_ratio") > 0:
        refused_keys.append("critic.optim.lr_warmup_steps_ratio")
    refused_keys += [key for key in _UNSUPPORTED_CRITIC_KEYS if verl.get(key)]
    for key in refused_keys:
        verl.refuse(key, "the critic is loaded as it was saved, and has a constant learning rate. Remove it.")
    _check_critic_overrides(verl)


def _check_critic_overrides(verl: VerlSettings) -> None:
    """Refuse what the critic would not get. A copy of the actor has the actor's overrides, and another model none."""
    default_moe_config = {"freeze_moe_router": False}
    for name, value in verl.get_subtree("critic.model.override_config").items():
        if not value or value == default_moe_config:
            continue
        key = f"critic.model.override_config.{name}"
        if _other_model(verl, "critic.model.path"):
            verl.refuse(key, "a critic from another path is loaded as it was saved. Put that in its config.json.")
        elif value != verl.get_subtree("arr.model.override_config").get(name):
            verl.diagnostics.refusals.append(f"{key} differs from the actor's value. Make them agree.")
