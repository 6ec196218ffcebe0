"""Translating the rejection sampling of verl's rollout correction (`rollout_rs`) into sequence rejection."""

import math
from typing import Any, get_args

from rollgrove.compat.verl.settings import VerlSettings
from rollgrove.config.algorithm import RejectionRule

_RULE_KEY = "algorithm.rollout_correction.rollout_rs"
_THRESHOLD_KEY = "algorithm.rollout_correction.rollout_rs_threshold"
_LOWER_THRESHOLD_KEY = "algorithm.rollout_correction.rollout_rs_threshold_lower"

_RULES = {f"seq_{rule}": rule for rule in get_args(RejectionRule) if rule != "opsm"}
# The names in verl 0.7.0. Their thresholds bound policy / sampler, and those of the newer names bound sampler / policy.
_OLD_RULES = {"geometric": "mean_k1", "sequence": "sum_k1"}


def translate_rejection(verl: VerlSettings) -> dict[str, Any]:
    """Return the keys of the `algorithm` section for sequence rejection, if it is on."""
    name = verl.get_str(_RULE_KEY)
    if not name:
        return {}
    if "," in name or name.startswith("token"):
        verl.refuse(
            _RULE_KEY,
            "only whole sequences are rejected, and by one rule. Use one such as seq_mean_k1. To mask single tokens, "
            "set rollout_is=token with a rollout_is_threshold such as 0.5_2.0.",
        )
        return {}

    rule = verl.get_choice(_RULE_KEY, _RULES | _OLD_RULES)
    if not rule.endswith("k1"):
        return {"reject_by": rule, "reject_above": verl.get_float(_THRESHOLD_KEY)}

    low, high = _ratio_bounds(verl, has_lower_key=name in _OLD_RULES)
    if not 0 < low < 1 < high < math.inf:
        verl.refuse(_THRESHOLD_KEY, "it should be a ratio above 1, or a range around 1 as in 0.99_1.01.")
        return {}
    if name in _OLD_RULES:
        return {"reject_by": rule, "reject_below": -math.log(high), "reject_above": -math.log(low)}
    return {"reject_by": rule, "reject_below": math.log(low), "reject_above": math.log(high)}


def _ratio_bounds(verl: VerlSettings, has_lower_key: bool) -> tuple[float, float]:
    """Read a threshold "low_high" or "high". The default of low is 1 / high. A bad threshold gives NaN."""
    low, _, high = verl.get_str(_THRESHOLD_KEY).rpartition("_")
    if has_lower_key and not low:
        low = verl.get_str(_LOWER_THRESHOLD_KEY)
    try:
        return float(low or 1 / float(high)), float(high)
    except (ValueError, ZeroDivisionError):
        return math.nan, math.nan
