"""Typed access to a script's settings, with verl's defaults for the keys that it leaves out.

A refusal is an error about a setting. Refusals are collected, and raised together after the translation. A notice is an
informational line that is printed before the run.
"""

import math
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from rollgrove.compat.diagnostics import Diagnostics
from rollgrove.compat.verl.interpolation import MergedOverrides, format_value
from rollgrove.compat.verl.keys import KEYS, default_value, expand_prefix, look_up, suggest_key
from rollgrove.utils.text import did_you_mean

T = TypeVar("T")


class VerlSettings:
    """The settings of one call of verl's trainer.

    The methods take canonical keys, in which `arr.` may stand for `actor_rollout_ref.`.

    The `get` methods don't raise for a bad value. They record a refusal and return a usable value, so that the
    translation goes on and the user sees all errors at once. They also mark the key as read, and
    `report_unread_keys` reports the others. So read a key only if its value has an effect.
    """

    def __init__(self, overrides: Iterable[tuple[str, Any]]) -> None:
        translated = {key: info.description for key, info in KEYS.items() if info.kind == "translated"}
        self.diagnostics = Diagnostics(translated)
        self._overrides = MergedOverrides(overrides, self.diagnostics)
        self._read_keys: set[str] = set()

    def refuse(self, key: str, reason: str) -> None:
        """Record the error "<key> is <value>, but <reason>"."""
        self.diagnostics.refusals.append(f"{self.describe(key)}, but {reason}")

    def add_notice(self, text: str) -> None:
        self.diagnostics.notices.append(text)

    def describe(self, key: str) -> str:
        """Return "<key> is <value>" for a message, with the key under the name that the script uses."""
        key = expand_prefix(key)
        if self.is_set(key):
            name, value = next(iter(self._non_null_values(key).items()))
            return f"{name} is {format_value(value)}"
        text = f"{key} is {format_value(self._value(key))}"
        return text if key in self._overrides.raw_values else f"{text} by default"

    def is_set(self, key: str) -> bool:
        """Return whether the script gives the key a value other than null. This does not mark the key as read."""
        names = self._overrides.names_by_key.get(expand_prefix(key), ())
        return any(self._overrides.resolve(name) is not None for name in names)

    def get(self, key: str) -> Any:
        """Return the script's value or verl's default, without a check of its type."""
        key = expand_prefix(key)
        self._read_keys.add(key)
        return self._value(key)

    def get_bool(self, key: str) -> bool:
        value = self.get(key)
        if isinstance(value, str) and value.lower() in ("true", "false"):  # environment variables are strings
            return value.lower() == "true"
        if value not in (True, False, None):
            value = self._refuse_type(key, "true or false")
        return bool(value)

    def get_float(self, key: str) -> float:
        """Return a finite number. Null counts as 0, and so does an unset key without a default."""
        value = self.get(key)
        if value is None:
            return 0.0
        try:
            number = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not math.isfinite(number):
            return float(self._refuse_type(key, "a number") or 0)
        return number

    def get_int(self, key: str) -> int:
        number = self.get_float(key)
        if number % 1 != 0:
            return int(self._refuse_type(key, "a whole number") or 0)
        return int(number)

    def get_positive_int(self, key: str) -> int:
        number = self.get_int(key)
        if number < 1:
            number = self._refuse_type(key, "at least 1") or 1
        return max(1, number)

    def get_str(self, key: str) -> str:
        """Return the value as a string. Null counts as the empty string."""
        value = self.get(key)
        if isinstance(value, list):
            value = self._refuse_type(key, "text")
        return "" if value is None else str(value)

    def get_paths(self, key: str) -> list[str]:
        """Return the paths of a key that holds one path or a list of them, with `~` expanded."""
        value = self.get(key)
        paths = value if isinstance(value, list) else [value]
        # Path.expanduser would raise an error for an unknown user.
        return [os.path.expanduser(str(path)) for path in paths if path]  # noqa: PTH111

    def get_choice(self, key: str, choices: Mapping[str, T]) -> T:
        """Return what `choices` maps the key's value to. Any other value is refused, and gives the first choice."""
        value = self.get_str(key)
        if value in choices:
            return choices[value]
        self.refuse(key, f"that is not supported.{did_you_mean(value, choices)} The choices are {', '.join(choices)}.")
        return next(iter(choices.values()))

    def get_subtree(self, section: str) -> dict[str, Any]:
        """Return the settings below `section` as nested dicts, without the keys that have their own table entries."""
        prefix = f"{expand_prefix(section)}."
        tree: dict[str, Any] = {}
        for key in self._overrides.names_by_key:
            if not key.startswith(prefix) or look_up(key) is not KEYS[f"{prefix}*"]:
                continue
            *parents, leaf = key.removeprefix(prefix).split(".")
            node = tree
            for parent in parents:
                node = node.setdefault(parent, {})
            node[leaf] = self.get(key)
        return tree

    def report_unread_keys(self) -> None:
        """Refuse, or list in a notice, each key that the script sets and the translation has not read."""
        # Resolve every value first, to learn which keys the interpolations refer to.
        values = {key: self._value(key) for key in self._overrides.names_by_key}
        names_by_reason: dict[str, list[str]] = defaultdict(list)
        for key, value in values.items():
            info = look_up(key)
            name = self._overrides.names_by_key[key][0]
            # A script's own variable, and the project and experiment names, have an effect through interpolations.
            is_variable = key in self._overrides.referenced_keys and (info is None or key.endswith("_name"))
            if key in self._read_keys or is_variable:
                continue

            if info is None:
                self.diagnostics.refusals.append(f"{name} is not a key of verl.{suggest_key(name)}")
            elif info.kind == "unsupported" and value is not None and value not in info.values:
                default = format_value(info.values[0])
                self.refuse(key, f"that is not supported: {info.description}. Remove it, or set it to {default}.")
            elif info.kind == "placement":
                names_by_reason["ignored, since rollgrove fits placement and memory use to this machine"].append(name)
            elif info.kind == "ignored":
                names_by_reason[f"ignored, since {info.description}"].append(name)
            else:
                names_by_reason["ignored, since they have no effect with the other settings"].append(name)

        for reason, names in names_by_reason.items():
            self.add_notice(f"these keys are {reason}: {', '.join(names)}")

    def _non_null_values(self, key: str) -> dict[str, Any]:
        """Return the value under each name that the script uses for a key, without the nulls."""
        values = {name: self._overrides.resolve(name) for name in self._overrides.names_by_key.get(key, ())}
        return {name: value for name, value in values.items() if value is not None}

    def _value(self, key: str) -> Any:
        """Return the script's value or verl's default. Aliases of the key that disagree are refused."""
        values = self._non_null_values(key)
        if not values:
            # Null under the canonical name is a value. Under an alias, it only says that the alias is not used.
            if key in self._overrides.names_by_key.get(key, ()):
                return None
            return self._overrides.interpolate(default_value(key))

        first = next(iter(values.values()))
        if any(value != first for value in values.values()):
            conflict = " and ".join(f"{name} is {format_value(value)}" for name, value in values.items())
            self.diagnostics.refusals.append(f"{conflict}, but they are one setting. Remove one, or make them agree.")
        return first

    def _refuse_type(self, key: str, expected: str) -> Any:
        """Record that the key's value is not what was expected, and return verl's default to go on with."""
        self.refuse(key, f"it should be {expected}.")
        return default_value(expand_prefix(key))
