"""Changing a model's config.json, without writing to it."""

from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig

from rollgrove.errors import InputError
from rollgrove.utils.text import did_you_mean, error_summary


def apply_overrides(config: PreTrainedConfig, path: str, overrides: Mapping[str, Any]) -> PreTrainedConfig:
    """The config is built anew, so that whatever it derives from an entry follows."""
    entries, _ = PreTrainedConfig.get_config_dict(path)
    try:
        changed = type(config).from_dict(_merged(config, entries, overrides, "model.overrides"))
    except InputError:
        raise
    except Exception as error:  # each model's own checks raise their own kinds
        raise InputError(f"model.overrides does not suit {path} ({error_summary(error)}).") from error
    changed.name_or_path = config.name_or_path
    return changed


def _merged(config: PreTrainedConfig, entries: Mapping[str, Any], changes: Mapping[str, Any], key: str) -> Any:
    merged, rope = dict(entries), getattr(config, "rope_parameters", None)
    for name, value in changes.items():
        if isinstance(inner := getattr(config, name, None), PreTrainedConfig) and isinstance(value, Mapping):
            merged[name] = _merged(inner, entries.get(name) or {}, value, f"{key}.{name}")
        elif name in ("rope_theta", "rope_scaling", "rope_parameters") and rope and "rope_theta" in rope:
            # Three spellings of one entry. In a file that has two of them, either may win.
            given = {"rope_theta": value} if name == "rope_theta" else value or {"type": "default"}
            rope = {**rope, **given, **({"rope_type": given["type"]} if "type" in given else {})}
            merged = {k: v for k, v in merged.items() if k not in ("rope_theta", "rope_scaling")}
            merged["rope_parameters"] = rope
        elif name in entries or hasattr(config, name):
            merged[name] = value
        else:
            raise InputError(
                f"{key} has {name}, which a {config.model_type} config lacks.{did_you_mean(name, config.to_dict())}"
            )
    return merged
