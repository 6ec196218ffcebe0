"""Merging a script's overrides, and resolving OmegaConf's interpolations (`${...}`) in their values.

A refusal is an error about a setting. Refusals are collected, and raised together after the translation.
"""

import os
import re
import time
from collections.abc import Iterable
from typing import Any

from rollgrove.compat.diagnostics import Diagnostics
from rollgrove.compat.verl.hydra_arguments import DELETE
from rollgrove.compat.verl.keys import canonical_key, default_value, is_section, look_up
from rollgrove.errors import InputError
from rollgrove.utils.text import excerpt

_INNERMOST_INTERPOLATION = re.compile(r"(?<!\\)\$\{([^{}]*)\}")
_MISSING = object()


def format_value(value: Any) -> str:
    """Return a setting's value as messages show it."""
    return "null" if value is None else excerpt(value, 100)


class MergedOverrides:
    """The values that a script sets, after later overrides have replaced earlier ones.

    A "name" is a dotted key as the script writes it, which may be an alias. A "key" is the canonical name.
    The `chain` parameters hold the names that are being resolved, outermost first, so that a cycle is noticed.
    """

    def __init__(self, overrides: Iterable[tuple[str, Any]], diagnostics: Diagnostics) -> None:
        self._diagnostics = diagnostics
        self.raw_values: dict[str, Any] = {}
        """The value of each name, with its interpolations unresolved."""
        self.names_by_key: dict[str, list[str]] = {}
        self.referenced_keys: set[str] = set()
        """The keys that an interpolation has referred to so far."""
        for name, value in overrides:
            self._apply(name, value)
        for name in self.raw_values:
            self.names_by_key.setdefault(canonical_key(name), []).append(name)

    def resolve(self, name: str, chain: tuple[str, ...] = ()) -> Any:
        """Return the value of a name. If an interpolation fails, record a refusal and return verl's default."""
        try:
            return self.interpolate(self.raw_values[name], (*chain, name))
        except InputError as error:
            if chain:
                raise  # the outermost name reports it
            self._diagnostics.refusals.append(f"{name} is {format_value(self.raw_values[name])}, but {error}")
            return default_value(canonical_key(name))

    def interpolate(self, value: Any, chain: tuple[str, ...] = ()) -> Any:
        """Return `value` with its interpolations replaced. A lone `${key}` keeps the type of that key's value."""
        if isinstance(value, list):
            return [self.interpolate(item, chain) for item in value]
        if not isinstance(value, str):
            return value

        while match := _INNERMOST_INTERPOLATION.search(value):
            result = self._evaluate(match[1].strip(), chain)
            if match[0] == value:
                return result
            text = "null" if result is None else str(result)
            escaped = text.replace("${", "\\${")  # inserted text must not be interpolated again
            value = value[: match.start()] + escaped + value[match.end() :]
        return value.replace("\\${", "${")

    def _apply(self, name: str, value: Any) -> None:
        """Apply one override. A dict is merged key by key. Any other value replaces the earlier ones.

        Those are the values of `name` itself, of its parent sections and of the keys inside it.
        """
        if isinstance(value, dict):
            for child, child_value in value.items():
                self._apply(f"{name}.{child}", child_value)
            return
        if name.endswith("._target_"):  # the class that Hydra would instantiate, which is not a setting
            return

        for earlier in list(self.raw_values):
            if earlier == name or earlier.startswith(f"{name}.") or name.startswith(f"{earlier}."):
                del self.raw_values[earlier]
        clears_section = value is None and is_section(name)
        if value is not DELETE and not clears_section:
            self.raw_values[name] = value

    def _evaluate(self, expression: str, chain: tuple[str, ...]) -> Any:
        """Return the value of the text inside `${...}`: `key`, `now:format`, or `resolver:name[,fallback]`."""
        if ":" in expression:
            resolver, _, arguments = expression.partition(":")
        else:
            resolver = "oc.select"
            arguments = expression
        if resolver == "now":
            return time.strftime(arguments)

        name, comma, fallback = (part.strip().strip("'\"") for part in arguments.partition(","))
        if resolver == "oc.env":
            value = os.environ.get(name, _MISSING)
        elif resolver == "oc.select":
            value = self._select(name, chain)
        else:
            raise InputError(f"the resolver {resolver} is not supported. Compute the value in the script.")

        if value is not _MISSING:
            return value
        if not comma:
            raise InputError(f"{name} has no value. Set it too.")
        return None if fallback == "null" else fallback

    def _select(self, name: str, chain: tuple[str, ...]) -> Any:
        """Return the value of the setting that an interpolation refers to: the script's, verl's default or _MISSING."""
        leading_dots = len(name) - len(name.lstrip("."))
        if leading_dots:  # a relative reference, in which each dot goes up one level
            name = ".".join([*chain[-1].split(".")[:-leading_dots], name[leading_dots:]])
        if name in chain:
            raise InputError(f"{name} refers to itself.")

        key = canonical_key(name)
        self.referenced_keys.add(key)
        candidates = [alias for alias in self.names_by_key.get(key, ()) if alias not in chain]
        if candidates:
            return self.resolve(name if name in candidates else candidates[0], chain)
        info = look_up(key)
        if info and info.values:
            return self.interpolate(info.values[0], (*chain, key))
        return _MISSING
