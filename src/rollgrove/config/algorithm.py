"""The algorithm as parts, and the presets that combine them."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from rollgrove.config.base import NonNegative, Positive, Section, Share, Text, Whole
from rollgrove.utils.text import did_you_mean

Preset = Literal["grpo", "dr_grpo", "dapo", "gspo", "cispo", "rloo", "reinforce_pp", "remax", "ppo"]
Aggregation = Literal["token-mean", "token-sum", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"]
Estimator = Literal["k1", "k2", "k3", "abs", "k3_capped", "k3_weighted"]

_KL_AS_PENALTY = {"kl_in": "reward", "kl_estimator": "k1"}
PRESETS: dict[Preset, dict[str, Any]] = {
    "grpo": {},
    "dr_grpo": {"advantage_scale": "none", "aggregation": "seq-mean-token-sum-norm"},
    "dapo": {"clip_high": 0.28, "dual_clip": 10.0, "max_resamples": 9},
    "gspo": {"loss": "gspo", "clip_low": 3e-4, "clip_high": 4e-4, "aggregation": "seq-mean-token-mean"},
    "cispo": {"loss": "cispo", "clip_low": 1.0, "clip_high": 4.0},
    "rloo": {"advantage": "rloo", **_KL_AS_PENALTY},
    "reinforce_pp": {"advantage": "reinforce_pp", **_KL_AS_PENALTY},
    "remax": {"advantage": "remax", **_KL_AS_PENALTY},
    "ppo": {"advantage": "gae", **_KL_AS_PENALTY},
}
# The built-in advantage estimators and losses, each with the keys of `AlgorithmConfig` that it reads. Setting a key
# that the chosen one does not read is an error. The functions are in `rollgrove.algorithms`, which needs torch.
ADVANTAGE_SETTINGS: dict[str, tuple[str, ...]] = {
    "grpo": ("advantage_scale", "advantage_eps"),
    "rloo": (),
    "reinforce_pp": ("gamma",),
    "reinforce_pp_baseline": (),
    "remax": (),
    "gae": ("gamma", "lam"),
}
LOSS_SETTINGS: dict[str, tuple[str, ...]] = {
    "clipped": ("clip_low", "clip_high", "dual_clip"),
    "gspo": ("clip_low", "clip_high"),
    "cispo": ("clip_low", "clip_high"),
}
_BUILT_IN = {"advantage": ADVANTAGE_SETTINGS, "loss": LOSS_SETTINGS}


class AlgorithmConfig(Section):
    name: Preset = "grpo"
    """A preset. It sets the defaults of the keys below, which are those of `grpo` here."""
    advantage: Text = "grpo"
    """`grpo`, `rloo`, `reinforce_pp`, `reinforce_pp_baseline`, `remax`, `gae`, or your own as `file.py:function`."""
    advantage_scale: Literal["group", "batch", "none"] = "group"
    """Whose standard deviation divides the `grpo` advantage."""
    advantage_eps: Positive = 1e-6
    """Added to that standard deviation."""
    gamma: Share = 1.0
    """The discount for each token, under `gae` and `reinforce_pp`."""
    lam: Annotated[float, Field(ge=0, le=1)] = 1.0
    """GAE's λ."""
    loss: Text = "clipped"
    """`clipped`, `gspo`, `cispo`, or your own as `file.py:function`."""
    clip_low: Share = 0.2
    """The probability ratio is clipped at 1 − this."""
    clip_high: Positive = 0.2
    """The probability ratio is clipped at 1 + this."""
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    """Under `clipped`, the largest ratio that counts where the advantage is negative."""
    aggregation: Aggregation = "token-mean"
    """`token-mean`, `token-sum`, `seq-mean-token-mean`, `seq-mean-token-sum` or `seq-mean-token-sum-norm`."""
    entropy_coef: NonNegative = 0.0
    """The weight of the entropy bonus."""
    mask_truncated: bool = False
    """Replies that reach the length limit count for their group's baseline, but are not trained."""
    max_resamples: Whole = 0
    """Dynamic sampling: a step may draw this many more groups for each prompt, to replace those with equal rewards."""
    resample_by: Text | None = None
    """Compare one part of the reward there, named as in the metrics: `function` or `function/field`."""
    kl_coef: NonNegative = 0.0
    """The weight of the KL divergence from the starting model."""
    kl_estimator: Estimator = "k3"
    """`k1`, `k2`, `k3`, `abs`, `k3_capped` or `k3_weighted`."""
    kl_in: Literal["loss", "reward"] = "loss"
    """Whether KL is added to the `loss`, or taken from each token's `reward`."""
    kl_target: Positive | None = None
    """Adapt `kl_coef` after each step, toward this KL a token."""
    kl_horizon: Positive = 10000.0
    """The samples over which an adapting `kl_coef` moves by up to a fifth."""
    importance: Literal["auto", "none", "truncate", "mask", "bypass"] = "auto"
    """Weights that correct for the sampler's lag. Past their bounds they are cut back (`truncate`) or set to 0
    (`mask`). `bypass` has none, and clips the ratio to the sampler instead. `auto` is `truncate` under
    staleness, else `none`."""
    importance_level: Literal["token", "sequence"] = "token"
    """Each token has its own weight, or the product over its reply."""
    importance_min: NonNegative = 0.0
    """The weights' lower bound."""
    importance_max: Positive = 2.0
    """The weights' upper bound."""

    @model_validator(mode="after")
    def _bounds_hold_one(self) -> Self:
        if not self.importance_min < 1 <= self.importance_max:
            raise ValueError(
                f"algorithm.importance_min is {self.importance_min} and algorithm.importance_max is "
                f"{self.importance_max}, but a fresh token has weight 1. Set the first below 1, and the second above."
            )
        return self

    @field_validator("advantage", "loss")
    @classmethod
    def _known(cls, value: str, info: ValidationInfo) -> str:
        known = list(_BUILT_IN[str(info.field_name)])
        if ":" not in value and value not in known:
            raise ValueError(
                f"algorithm.{info.field_name} is {value}, which is not built in.{did_you_mean(value, known)} Use "
                f"{', '.join(known)}, or file.py:function."
            )
        return value

    @model_validator(mode="after")
    def _resolve(self) -> Self:
        # Not marked as set, so that they follow if the name is overridden later.
        vars(self).update({key: value for key, value in PRESETS[self.name].items() if key not in self.model_fields_set})
        for key in self.overridden():
            if why := self._why_unread(key):
                raise ValueError(
                    f"algorithm.{key} is {getattr(self, key)}, but {why}, which never reads it. Remove it."
                )
        return self

    @property
    def has_critic(self) -> bool:
        return self.advantage == "gae"

    @property
    def compares_samples(self) -> bool:
        """Whether a group needs two samples to teach anything."""
        return self.advantage in ("grpo", "rloo", "reinforce_pp_baseline") or self.max_resamples > 0

    def overridden(self) -> dict[str, Any]:
        """The preset's own value of each part that differs from it."""
        preset = {key: field.default for key, field in type(self).model_fields.items()} | PRESETS[self.name]
        return {key: value for key, value in preset.items() if key != "name" and getattr(self, key) != value}

    def in_use(self) -> dict[str, Any]:
        """The parts that have an effect, apart from the importance weights."""
        parts = {key: value for key, value in self if value and not key.startswith(("name", "importance"))}
        if "advantage_eps" not in self.overridden():
            del parts["advantage_eps"]
        return {key: value for key, value in parts.items() if not self._why_unread(key)}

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
        if key == "advantage_eps" and self.advantage_scale == "none":
            return "advantage_scale"
        if key == "resample_by" and not self.max_resamples:
            return "max_resamples"
        if key in ("kl_estimator", "kl_in", "kl_target") and not self.kl_coef:
            return "kl_coef"
        if key == "kl_horizon" and self.kl_target is None:
            return "kl_target"
        return None


class CriticConfig(Section):
    lr: Positive = 1e-5
    """The critic's learning rate, which is constant. Its optimizer is otherwise the policy's."""
    clip: Positive | None = 0.5
    """A value may move this far in a step before its loss is clipped."""
    warmup_steps: Whole = 0
    """Steps in which only the critic learns."""
