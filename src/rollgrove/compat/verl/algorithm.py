"""verl's advantage, loss, KL, rollout correction and critic."""

from typing import Any, get_args

from rollgrove.compat.verl.settings import Settings
from rollgrove.config.algorithm import Aggregation

_ADVANTAGES = {
    "grpo": ("grpo", "grpo"),
    "grpo_vectorized": ("grpo", "grpo"),
    "gae": ("ppo", "gae"),
    "rloo": ("rloo", "rloo"),
    "rloo_vectorized": ("rloo", "rloo"),
    "reinforce_plus_plus": ("reinforce_pp", "reinforce_pp"),
    "reinforce_plus_plus_baseline": ("reinforce_pp", "reinforce_pp_baseline"),
    "remax": ("remax", "remax"),
}
_LOSSES = {"vanilla": "clipped", "gspo": "gspo", "cispo": "cispo"}
_ESTIMATORS = {"kl": "k1", "k1": "k1", "abs": "abs", "mse": "k2", "k2": "k2", "low_var_kl": "k3_capped"}
_ESTIMATORS |= {"k3": "k3_capped"}
_LEVELS = {"token": "token", "sequence": "sequence"}
_SHARED = ("ppo_mini_batch_size", "ppo_epochs", "loss_agg_mode", "grad_clip", "optim.weight_decay", "optim.betas")


def algorithm(script: Settings, is_async: bool) -> dict[str, Any]:
    name, advantage = script.choice("algorithm.adv_estimator", _ADVANTAGES)
    parts = {"name": name, "advantage": advantage, **_loss(script), **_kl(script), **_correction(script, is_async)}
    if advantage == "grpo":
        parts["advantage_scale"] = "group" if script.flag("algorithm.norm_adv_by_std_in_grpo") else "none"
    if advantage in ("gae", "reinforce_pp"):
        parts["gamma"] = script.number("algorithm.gamma")
    if advantage == "gae":
        parts["lam"] = script.number("algorithm.lam")
    # verl trains the actor from this step on, and counts from 1.
    alone = max(0, script.whole("trainer.critic_warmup") - 1)
    if alone and advantage != "gae":
        script.refuse("trainer.critic_warmup", "there is no critic, so those steps would train nothing. Set it to 0.")
    critic = _critic(script) | {"critic.warmup_steps": alone} if advantage == "gae" else {}
    return {f"algorithm.{key}": value for key, value in parts.items()} | critic


def _loss(script: Settings) -> dict[str, Any]:
    parts: dict[str, Any] = {
        "loss": script.choice("arr.actor.policy_loss.loss_mode", _LOSSES),
        "aggregation": script.choice("arr.actor.loss_agg_mode", {name: name for name in get_args(Aggregation)}),
        "entropy_coef": script.number("arr.actor.entropy_coeff"),
    }
    for side in ("low", "high"):
        key = f"arr.actor.clip_ratio_{side}"
        parts[f"clip_{side}"] = script.number("arr.actor.clip_ratio" if script.get(key) is None else key)
    parts["clip_low"] = min(1.0, parts["clip_low"])  # a ratio is never below 0 anyway
    if parts["loss"] == "clipped":
        parts["dual_clip"] = script.number("arr.actor.clip_ratio_c")
    scale, width = "arr.actor.loss_scale_factor", script.count("data.max_response_length")
    if parts["aggregation"] == "seq-mean-token-sum-norm" and script.number(scale) not in (0, width):
        script.refuse(scale, f"the divisor is always data.max_response_length, {width}. Leave it out.")
    return parts


def _kl(script: Settings) -> dict[str, Any]:
    as_loss = script.flag("arr.actor.use_kl_loss") and script.number("arr.actor.kl_loss_coef")
    as_reward = script.flag("algorithm.use_kl_in_reward") and script.number("algorithm.kl_ctrl.kl_coef")
    if as_loss and as_reward:
        script.refuse("algorithm.use_kl_in_reward", "so is actor.use_kl_loss, and a run has one KL term. Turn one off.")
    if as_loss:
        if script.is_set("algorithm.kl_ctrl.kl_coef") and not script.number("algorithm.kl_ctrl.kl_coef"):
            script.notice(
                f"algorithm.kl_ctrl.kl_coef=0 is inert, and does not turn the KL loss off: as in verl, its weight is "
                f"actor_rollout_ref.actor.kl_loss_coef, {as_loss:g}."
            )
        # With a plus, the value is only logged and the gradient is k2's.
        estimators = _ESTIMATORS | {f"{name}+": "k2" for name in _ESTIMATORS}
        return {
            "kl_coef": as_loss,
            "kl_in": "loss",
            "kl_estimator": script.choice("arr.actor.kl_loss_type", estimators),
        }
    if not as_reward:
        return {}
    estimators = _ESTIMATORS | {f"{name}+": ours for name, ours in _ESTIMATORS.items()}
    parts = {"kl_coef": as_reward, "kl_in": "reward", "kl_estimator": script.choice("algorithm.kl_penalty", estimators)}
    if script.choice("algorithm.kl_ctrl.type", {"fixed": False, "adaptive": True}):
        parts["kl_target"] = script.number("algorithm.kl_ctrl.target_kl")
        parts["kl_horizon"] = script.number("algorithm.kl_ctrl.horizon")
    return parts


def _correction(script: Settings, is_async: bool) -> dict[str, Any]:
    new = "algorithm.rollout_correction."
    bypass = script.flag(f"{new}bypass_mode") if script.is_set(f"{new}bypass_mode") else is_async
    if bypass and is_async:
        bypass = script.flag("arr.actor.use_rollout_log_probs") and not script.flag(
            "async_training.compute_prox_log_prob"
        )
    if bypass:
        return {"importance": "bypass"}
    if script.get(f"{new}rollout_is"):
        level, threshold = script.choice(f"{new}rollout_is", _LEVELS), f"{new}rollout_is_threshold"
        if "_" not in script.text(threshold):
            return _weights("truncate", level, 0.0, script.number(threshold))
        try:
            low, high = map(float, script.text(threshold).split("_"))
            return _weights("mask", level, low, high)
        except ValueError:
            script.refuse(threshold, "it should be a number, or two as in 0.5_2.0.")
    elif script.is_set("algorithm.rollout_is_threshold") and script.flag("algorithm.rollout_is"):
        high = script.number("algorithm.rollout_is_threshold")
        how = script.choice("algorithm.rollout_is_mode", {"truncate": "truncate", "mask": "mask"})
        low = (script.number("algorithm.rollout_is_threshold_lower") or 1 / max(1, high)) if how == "mask" else 0.0
        return _weights(how, script.choice("algorithm.rollout_is_level", _LEVELS), low, high)
    elif (high := script.number("arr.actor.tis_imp_ratio_cap")) > 0:
        return _weights("truncate", "token", 0.0, high)
    return {"importance": "none"}


def _weights(how: str, level: str, low: float, high: float) -> dict[str, Any]:
    return {"importance": how, "importance_level": level, "importance_min": low, "importance_max": high}


def _critic(script: Settings) -> dict[str, Any]:
    if script.get("critic.enable") is not None and not script.flag("critic.enable"):
        script.refuse("critic.enable", "gae needs a critic. Leave it out, or change algorithm.adv_estimator.")
    twins = {f"critic.{key}": f"arr.actor.{key}" for key in _SHARED}
    twins |= dict.fromkeys(("critic.model.path", "critic.model.tokenizer_path"), "arr.model.path")
    for key, twin in (twins | {"critic.model.lora_rank": "arr.model.lora_rank"}).items():
        if script.get(key) not in (None, script.get(twin)):
            script.refuse(key, f"the critic shares that with the actor, and {script.quote(twin)}. Make them agree.")
    changed = {
        "optim.lr_scheduler_type": script.text("critic.optim.lr_scheduler_type") != "constant",
        "optim.lr_warmup_steps": script.whole("critic.optim.lr_warmup_steps") > 0,
        "optim.lr_warmup_steps_ratio": script.number("critic.optim.lr_warmup_steps_ratio") > 0,
    }
    off = ("hf_config_path", "custom_chat_template", "external_lib", "lora_adapter_path", "lora.rank")
    changed |= {key: bool(script.get(f"critic.{key}")) for key in ("shuffle", "loss_scale_factor")}
    changed |= {f"model.{key}": bool(script.get(f"critic.model.{key}")) for key in off}
    for key in (key for key, is_changed in changed.items() if is_changed):
        script.refuse(f"critic.{key}", "the critic is the starting model's body, at a constant rate. Leave it out.")
    for name, value in script.subtree("critic.model.override_config").items():
        if value and value not in (script.subtree("arr.model.override_config").get(name), {"freeze_moe_router": False}):
            script.diagnostics.refusals.append(
                f"critic.model.override_config.{name} is not the actor's. Make them agree."
            )
    return {"critic.lr": script.number("critic.optim.lr"), "critic.clip": script.number("critic.cliprange_value")}
