"""The `algorithm` and `critic` config sections, and the presets for the known algorithms."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from rollgrove.config.base import (
    NonEmptyStr,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveFraction,
    Section,
)
from rollgrove.utils.text import did_you_mean

Preset = Literal[
    "grpo",
    "dr_grpo",
    "dapo",
    "gspo",
    "cispo",
    "dppo",
    "sapo",
    "gdpo",
    "rloo",
    "reinforce_pp",
    "remax",
    "ppo",
    "sft",
    "distill",
]
Aggregation = Literal["token-mean", "token-sum", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"]
Estimator = Literal["k1", "k2", "k3", "abs", "k3_capped", "k3_weighted"]
RejectionRule = Literal["mean_k1", "mean_k2", "mean_k3", "sum_k1", "sum_k2", "sum_k3", "max_k2", "max_k3", "opsm"]

_KL_AS_PENALTY = {"kl_in": "reward", "kl_estimator": "k1"}
PRESETS: dict[Preset, dict[str, Any]] = {
    "grpo": {},
    "dr_grpo": {"advantage_scale": "none", "aggregation": "seq-mean-token-sum-norm"},
    "dapo": {"clip_high": 0.28, "dual_clip": 10.0, "max_resamples": 9},
    "gspo": {"loss": "gspo", "clip_low": 3e-4, "clip_high": 4e-4, "aggregation": "seq-mean-token-mean"},
    "cispo": {"loss": "cispo", "clip_low": 1.0, "clip_high": 4.0},
    "dppo": {"loss": "dppo", "importance": "bypass"},
    "sapo": {"loss": "sapo", "aggregation": "seq-mean-token-mean"},
    "gdpo": {"advantage": "gdpo"},
    "rloo": {"advantage": "rloo", **_KL_AS_PENALTY},
    "reinforce_pp": {"advantage": "reinforce_pp", **_KL_AS_PENALTY},
    "remax": {"advantage": "remax", **_KL_AS_PENALTY},
    "ppo": {"advantage": "gae", **_KL_AS_PENALTY},
    "sft": {"advantage": "none", "loss": "cross_entropy"},
    "distill": {"advantage": "none"},
}
# The built-in advantage estimators and losses, each with the keys of `AlgorithmConfig` that it reads. Setting a key
# that the chosen one does not read is an error. The functions are in `rollgrove.algorithms`, which needs torch.
ADVANTAGE_SETTINGS: dict[str, tuple[str, ...]] = {
    "grpo": ("advantage_scale", "advantage_eps"),
    "gdpo": ("advantage_scale", "advantage_eps", "gdpo_fields"),
    "gdpo_whitened": ("advantage_scale", "advantage_eps", "gdpo_fields"),
    "rloo": (),
    "reinforce_pp": ("gamma",),
    "reinforce_pp_baseline": (),
    "remax": (),
    "gae": ("gamma", "lam"),
    "none": (),
}
LOSS_SETTINGS: dict[str, tuple[str, ...]] = {
    "clipped": ("clip_low", "clip_high", "dual_clip"),
    "gspo": ("clip_low", "clip_high"),
    "cispo": ("clip_low", "clip_high"),
    "dppo": ("clip_low", "clip_high", "dual_clip"),
    "dppo_kl": ("clip_low", "clip_high", "dual_clip"),
    "sapo": ("sapo_tau_pos", "sapo_tau_neg"),
    "cross_entropy": (),
}
_BUILT_IN = {"advantage": ADVANTAGE_SETTINGS, "loss": LOSS_SETTINGS}


class AlgorithmConfig(Section):
    """The `algorithm` section: the advantage estimator, the policy loss, KL and importance sampling."""

    name: Preset = "grpo"
    """The algorithm preset: `grpo`, `dr_grpo`, `dapo`, `gspo`, `cispo`, `dppo`, `sapo`, `gdpo`, `rloo`,
    `reinforce_pp`, `remax`, `ppo`, `sft` (supervised fine-tuning) or `distill` (on-policy distillation). It sets the
    defaults of the other `algorithm` keys. The defaults shown here are those of `grpo`."""
    advantage: NonEmptyStr = "grpo"
    """The advantage estimator: `grpo`, `gdpo`, `gdpo_whitened`, `rloo`, `reinforce_pp`, `reinforce_pp_baseline`,
    `remax`, `gae`, or your own as `file.py:function` (verl: `adv_estimator`)."""
    advantage_scale: Literal["group", "batch", "none"] = "group"
    """Advantage normalization for `grpo`: divide by the reward standard deviation of the `group` or of the `batch`, or
    `none`. `gdpo` takes `group` or `none` (verl: `norm_adv_by_std_in_grpo`; TRL: `scale_rewards`)."""
    advantage_eps: PositiveFloat = 1e-6
    """The epsilon that is added to the standard deviation in advantage normalization."""
    gdpo_fields: dict[NonEmptyStr, float] | None = None
    """For `gdpo`, if one reward function returns several rewards in a dict: the weight of each, by `function/field`.
    They take the place of that function's score (verl: `gdpo_reward_keys`, `gdpo_reward_weights`)."""
    gamma: PositiveFraction = 1.0
    """The discount factor per token, for `gae` and `reinforce_pp`."""
    lam: Annotated[float, Field(ge=0, le=1)] = 1.0
    """The lambda (λ) of GAE."""
    loss: NonEmptyStr = "clipped"
    """The policy loss: `clipped` (PPO's clipped surrogate), `gspo`, `cispo`, `dppo`, `dppo_kl`, `sapo`, or your own
    as `file.py:function` (verl: `loss_mode`)."""
    clip_low: PositiveFraction = 0.2
    """The lower clip range: the probability ratio is clipped at 1 − `clip_low`. For DPPO, how far a token's
    probability may fall (verl: `clip_ratio_low`; TRL: `epsilon`)."""
    clip_high: PositiveFloat = 0.2
    """The upper clip range: the probability ratio is clipped at 1 + `clip_high`. For DPPO, how far a token's
    probability may rise (verl: `clip_ratio_high`; TRL: `epsilon_high`)."""
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    """Dual-clip PPO, for the `clipped` loss: the upper bound on the ratio where the advantage is negative. For
    DPPO, the upper bound on every token's ratio (verl: `clip_ratio_c`; TRL: `delta`)."""
    sapo_tau_pos: PositiveFloat = 1.0
    """The temperature of SAPO's gate where the advantage is positive. With a higher one, the gradient fades sooner
    (verl: `tau_pos`; TRL: `sapo_temperature_pos`)."""
    sapo_tau_neg: PositiveFloat = 1.05
    """The temperature of SAPO's gate where the advantage is negative (verl: `tau_neg`; TRL:
    `sapo_temperature_neg`)."""
    aggregation: Aggregation = "token-mean"
    """The loss aggregation mode: `token-mean`, `token-sum`, `seq-mean-token-mean`, `seq-mean-token-sum` or
    `seq-mean-token-sum-norm` (verl: `loss_agg_mode`; TRL: part of `loss_type`)."""
    entropy_coef: NonNegativeFloat = 0.0
    """The coefficient of the entropy bonus (verl: `entropy_coeff`)."""
    mask_truncated: bool = False
    """Whether to mask truncated completions out of the loss (overlong filtering). They still count for their group's
    baseline (TRL: `mask_truncated_completions`)."""
    max_resamples: NonNegativeInt = 0
    """Dynamic sampling, as in DAPO: the maximum number of extra groups that a step may sample per prompt, to replace
    groups whose rewards are all equal (verl: `filter_groups`)."""
    resample_by: NonEmptyStr | None = None
    """The reward component that dynamic sampling compares, named as in the metrics: `function` or `function/field`.
    Default: the total reward."""
    kl_coef: NonNegativeFloat = 0.0
    """The coefficient of the KL divergence from the reference model (verl: `kl_loss_coef`, `kl_coef`; TRL: `beta`)."""
    kl_reference: NonEmptyStr | None = None
    """The reference model of the KL term, as a hub name or a local folder (verl: `ref.model.path`). Default: the
    initial model."""
    kl_estimator: Estimator = "k3"
    """The KL estimator: `k1`, `k2`, `k3`, `abs`, `k3_capped` or `k3_weighted` (verl: `kl_loss_type`, `kl_penalty`)."""
    kl_in: Literal["loss", "reward"] = "loss"
    """The place of the KL penalty: added to the `loss`, or subtracted from each token's `reward` (verl: `use_kl_loss`,
    `use_kl_in_reward`)."""
    kl_target: PositiveFloat | None = None
    """Adaptive KL control: the target KL per token. If it is set, `kl_coef` is adjusted after each step (verl:
    `target_kl`)."""
    kl_horizon: PositiveFloat = 10000.0
    """The horizon of adaptive KL control: the number of samples over which `kl_coef` changes by at most 20%."""
    importance: Literal["auto", "none", "truncate", "mask", "bypass"] = "auto"
    """Importance sampling correction for off-policy rollouts. Weights outside the bounds are clamped (`truncate`, known
    as TIS) or set to 0 (`mask`). `bypass` uses no weights, and takes the sampler's log-probs as the old log-probs.
    `auto` is `truncate` if `rollout.max_staleness` is above 0, and `none` otherwise."""
    importance_level: Literal["token", "sequence"] = "token"
    """The level of the importance weights: one per `token`, or their product over the whole `sequence`."""
    importance_min: NonNegativeFloat = 0.0
    """The lower bound of the importance weights."""
    importance_max: PositiveFloat = 2.0
    """The upper bound of the importance weights (verl: `tis_imp_ratio_cap`)."""
    reject_above: PositiveFloat | None = None
    """Sequence rejection: a sample gets no policy loss if its KL estimate (see `reject_by`) is above this bound (verl:
    `rollout_rs_threshold`; TRL: `off_policy_mask_threshold`)."""
    reject_below: Annotated[float, Field(lt=0)] | None = None
    """The lower bound of sequence rejection, for `mean_k1` and `sum_k1`, which can be negative."""
    reject_by: RejectionRule = "mean_k1"
    """The estimate of the KL from the sampler to the policy that sequence rejection uses. `mean_k1` is a sample's mean
    of log(sampler's probability / policy's). The others are `mean_k2`, `mean_k3`, `sum_k1`, `sum_k2`, `sum_k3`,
    `max_k2`, `max_k3` (verl: `rollout_rs`), and `opsm`, which is TRL's off-policy sequence mask."""

    @model_validator(mode="after")
    def _check_importance_bounds(self) -> Self:
        if not self.importance_min < 1 <= self.importance_max:
            raise ValueError(
                f"algorithm.importance_min is {self.importance_min} and algorithm.importance_max is "
                f"{self.importance_max}, but an on-policy token has weight 1. Set importance_min below 1, and "
                "importance_max to 1 or more."
            )
        return self

    @field_validator("advantage", "loss")
    @classmethod
    def _check_name_is_known(cls, value: str, info: ValidationInfo) -> str:
        known = list(_BUILT_IN[str(info.field_name)])
        if ":" not in value and value not in known:
            raise ValueError(
                f"algorithm.{info.field_name} is {value}, which is not built in.{did_you_mean(value, known)} Use "
                f"{', '.join(known)}, or file.py:function."
            )
        return value

    @model_validator(mode="after")
    def _apply_preset(self) -> Self:
        """Fill in the preset's values, and reject settings that have no effect."""
        # Writing to vars() does not mark the keys as set, so they follow the preset if `name` is overridden later.
        for key, value in PRESETS[self.name].items():
            if key not in self.model_fields_set:
                vars(self)[key] = value

        for key in self.overridden():
            reason = self._why_unread(key)
            if reason:
                cure = "Set algorithm.kl_coef above 0, or remove it." if key == "kl_reference" else "Remove it."
                raise ValueError(f"algorithm.{key} is {getattr(self, key)}, but {reason}, which never reads it. {cure}")
        return self

    @model_validator(mode="after")
    def _check_gdpo(self) -> Self:
        if not self.normalizes_by_reward:
            return self
        if self.advantage_scale == "batch":
            raise ValueError(
                "algorithm.advantage_scale is batch, but GDPO normalizes each reward within its group. Remove it."
            )
        if self.kl_in == "reward" and self.kl_coef:
            raise ValueError(
                "algorithm.kl_in is reward, but GDPO normalizes each reward on its own, which would cancel the "
                "coefficient of a KL penalty. Put the KL term in the loss."
            )
        if self.gdpo_fields is not None and not any(self.gdpo_fields.values()):
            raise ValueError("algorithm.gdpo_fields has no field with a weight other than 0. Add one, or remove it.")
        return self

    @property
    def normalizes_by_reward(self) -> bool:
        """Whether the advantage estimator needs a sample's separate rewards, and not only their sum."""
        return self.advantage in ("gdpo", "gdpo_whitened")

    @property
    def rejects_sequences(self) -> bool:
        return self.reject_above is not None or self.reject_below is not None

    @property
    def has_critic(self) -> bool:
        return self.advantage == "gae"

    @property
    def trains_on_rewards(self) -> bool:
        return self.advantage != "none"

    @property
    def compares_samples(self) -> bool:
        """Whether a group needs at least two samples to give a learning signal."""
        has_group_baseline = self.advantage in ("grpo", "rloo", "reinforce_pp_baseline") or self.normalizes_by_reward
        return has_group_baseline or self.max_resamples > 0

    def overridden(self) -> dict[str, Any]:
        """Return the keys that differ from the preset, each with the value that the preset has."""
        preset = {key: field.default for key, field in type(self).model_fields.items()} | PRESETS[self.name]
        return {key: value for key, value in preset.items() if key != "name" and getattr(self, key) != value}

    def in_use(self) -> dict[str, Any]:
        """Return the settings that have an effect, without `name` and the importance sampling keys."""
        settings = {key: value for key, value in self if value and not key.startswith(("name", "importance"))}
        if "advantage_eps" not in self.overridden():
            del settings["advantage_eps"]
        return {key: value for key, value in settings.items() if not self._why_unread(key)}

    def _why_unread(self, key: str) -> str | None:
        """Return the setting that makes `key` have no effect, as text, or None if `key` is read."""
        deciding_key = self._key_that_disables(key)
        if deciding_key is None:
            return None
        value = getattr(self, deciding_key)
        return f"algorithm.{deciding_key} is {'not set' if value is None else value}"

    def _key_that_disables(self, key: str) -> str | None:
        if getattr(self, key) is None:
            return None
        for part, settings in _BUILT_IN.items():
            is_setting_of_part = any(key in keys for keys in settings.values())
            if is_setting_of_part and key not in settings.get(getattr(self, part), ()):
                return part
        if key == "advantage_eps" and self.advantage_scale == "none" and self.advantage != "gdpo":
            return "advantage_scale"
        if key == "resample_by" and not self.max_resamples:
            return "max_resamples"
        if key in ("kl_estimator", "kl_in", "kl_target", "kl_reference") and not self.kl_coef:
            return "kl_coef"
        if key == "kl_horizon" and self.kl_target is None:
            return "kl_target"
        if key == "reject_by" and not self.rejects_sequences:
            return "reject_above"
        if key == "reject_below" and not self.reject_by.endswith("k1"):
            return "reject_by"
        return None


class CriticConfig(Section):
    """The `critic` section: PPO's value model."""

    path: NonEmptyStr | None = None
    """The model that the critic starts from, such as a reward model: a hub name or a local folder (verl:
    `critic.model.path`). Default: the body of the initial model, with a value head of zeros."""
    lr: PositiveFloat = 1e-5
    """The learning rate of the critic (value model). It is constant. The other optimizer settings are the same as the
    policy's."""
    clip: PositiveFloat | None = 0.5
    """The value clip range: how far a value may move in one step before its loss is clipped (verl:
    `cliprange_value`)."""
    warmup_steps: NonNegativeInt = 0
    """Critic warmup: the number of initial steps in which only the critic is trained (verl: `critic_warmup`)."""
