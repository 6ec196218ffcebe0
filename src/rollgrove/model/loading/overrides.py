"""Applying `model.overrides` to a model's config. The file config.json is not changed."""

from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig

from rollgrove.errors import InputError
from rollgrove.utils.text import did_you_mean, error_summary

# Older config files use these two keys for what `transformers` now keeps in `rope_parameters`.
_LEGACY_ROPE_KEYS = ("rope_theta", "rope_scaling")
_ROPE_KEYS = (*_LEGACY_ROPE_KEYS, "rope_parameters")


def apply_overrides(config: PreTrainedConfig, path: str, overrides: Mapping[str, Any]) -> PreTrainedConfig:
    """Return a new config, built from the file's entries and the overrides, so that derived values are recomputed."""
    entries, _ = PreTrainedConfig.get_config_dict(path)
    try:
        new_config = type(config).from_dict(_merge(config, entries, overrides, "model.overrides"))
    except InputError:
        raise
    except Exception as error:  # each model's own checks raise different exception types
        raise InputError(f"model.overrides is not valid for the model {path} ({error_summary(error)}).") from error
    new_config.name_or_path = config.name_or_path
    return new_config


def _merge(
    config: PreTrainedConfig, entries: Mapping[str, Any], overrides: Mapping[str, Any], key: str
) -> dict[str, Any]:
    """Return `entries` with the overrides applied, also in sub-configs. `key` names the overrides in an error."""
    merged = dict(entries)
    rope = getattr(config, "rope_parameters", None)
    for name, value in overrides.items():
        varies_by_layer = name in (config.per_layer_attributes or ())  # reading such a key raises an error
        current_value = None if varies_by_layer else getattr(config, name, None)
        if isinstance(current_value, PreTrainedConfig) and isinstance(value, Mapping):
            merged[name] = _merge(current_value, entries.get(name) or {}, value, f"{key}.{name}")
        elif name in _ROPE_KEYS and rope and "rope_theta" in rope:
            # Keep only one of the three spellings. If a config has two, either of them may win.
            rope = _merge_rope(rope, name, value)
            for legacy_key in _LEGACY_ROPE_KEYS:
                merged.pop(legacy_key, None)
            merged["rope_parameters"] = rope
        elif name in entries or varies_by_layer or hasattr(config, name):
            merged[name] = value
        else:
            raise InputError(
                f"{key} has {name}, which is not a key of a {config.model_type} config."
                f"{did_you_mean(name, config.to_dict())}"
            )
    return merged


def _merge_rope(rope: Mapping[str, Any], name: str, value: Any) -> dict[str, Any]:
    """Return `rope_parameters` after an override of one of `_ROPE_KEYS`."""
    if name == "rope_theta":
        return {**rope, "rope_theta": value}
    changes = value or {"type": "default"}  # an empty value turns RoPE scaling off
    merged = {**rope, **changes}
    if "type" in changes:  # the older name of `rope_type`
        merged["rope_type"] = changes["type"]
    return merged
