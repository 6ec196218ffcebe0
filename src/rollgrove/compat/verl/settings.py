"""A script's settings over verl's defaults. Whatever is set and never read is accounted for."""

import math
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from rollgrove.compat.diagnostics import Diagnostics
from rollgrove.compat.verl.keys import KEYS, in_full, is_section, look_up, suggestion, usual_name
from rollgrove.compat.verl.overrides import DELETE
from rollgrove.errors import InputError
from rollgrove.utils.text import did_you_mean, excerpt

T = TypeVar("T")

_INNERMOST = re.compile(r"(?<!\\)\$\{([^{}]*)\}")
_UNSET = object()


class Settings:
    """Keys are given by their usual names, and may begin with `arr.` as in the table."""

    def __init__(self, changes: Iterable[tuple[str, Any]]) -> None:
        self.diagnostics = Diagnostics({name: key.text for name, key in KEYS.items() if key.kind == "translated"})
        self._written: dict[str, Any] = {}
        self._spellings: dict[str, list[str]] = defaultdict(list)
        self._read: set[str] = set()
        self._referred_to: set[str] = set()
        for name, value in changes:
            self._write(name, value)
        for name in self._written:
            self._spellings[usual_name(name)].append(name)

    def refuse(self, key: str, why: str) -> None:
        self.diagnostics.refusals.append(f"{self.quote(key)}, but {why}")

    def notice(self, text: str) -> None:
        self.diagnostics.notices.append(text)

    def quote(self, key: str) -> str:
        """The key as the script spells it, with its value."""
        key = in_full(key)
        if not self.is_set(key):
            return f"{key} is {_shown(self._value(key))}" + " by default" * (key not in self._written)
        name = next(name for name in self._spellings[key] if self._resolved(name) is not None)
        return f"{name} is {_shown(self._resolved(name))}"

    def is_set(self, key: str) -> bool:
        return any(self._resolved(name) is not None for name in self._spellings.get(in_full(key), ()))

    def get(self, key: str) -> Any:
        self._read.add(in_full(key))
        return self._value(in_full(key))

    def flag(self, key: str) -> bool:
        value = self.get(key)
        if isinstance(value, str) and value.lower() in ("true", "false"):  # as from the environment
            return value.lower() == "true"
        return bool(value if value in (True, False, None) else self._wrong(key, "true or false"))

    def number(self, key: str) -> float:
        """Null, like an unset key without a default, is 0."""
        value = self.get(key)
        try:
            number = math.nan if isinstance(value, bool) else float(0 if value is None else value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        return number if math.isfinite(number) else float(self._wrong(key, "a number") or 0)

    def whole(self, key: str) -> int:
        return int(number if (number := self.number(key)) % 1 == 0 else self._wrong(key, "a whole number") or 0)

    def count(self, key: str) -> int:
        return max(1, number if (number := self.whole(key)) > 0 else self._wrong(key, "at least 1") or 1)

    def text(self, key: str) -> str:
        value = self.get(key)
        value = self._wrong(key, "text") if isinstance(value, list) else value
        return "" if value is None else str(value)

    def choice(self, key: str, meanings: Mapping[str, T]) -> T:
        if (value := self.text(key)) not in meanings:
            hint = did_you_mean(value, meanings)
            self.refuse(key, f"that is not supported.{hint} The choices are {', '.join(meanings)}.")
        return meanings.get(value, next(iter(meanings.values())))

    def subtree(self, prefix: str) -> dict[str, Any]:
        """What is set below `prefix`, apart from the keys with entries of their own."""
        tree: dict[str, Any] = {}
        prefix = f"{in_full(prefix)}."
        for key in [key for key in self._spellings if key.startswith(prefix) and look_up(key) is KEYS[f"{prefix}*"]]:
            *parents, leaf = key.removeprefix(prefix).split(".")
            node = tree
            for parent in parents:
                node = node.setdefault(parent, {})
            node[leaf] = self.get(key)
        return tree

    def account_for_the_rest(self) -> None:
        left: dict[str, list[str]] = defaultdict(list)
        values = {key: self._value(key) for key in list(self._spellings)}
        for key, value in values.items():
            entry, name = look_up(key), self._spellings[key][0]
            if key in self._read or (key in self._referred_to and (entry is None or key.endswith("_name"))):
                continue
            if entry is None:
                self.diagnostics.refusals.append(f"{name} is not a key of verl.{suggestion(name)}")
            elif entry.kind == "unsupported" and value is not None and value not in entry.values:
                self.refuse(key, f"that is not supported: {entry.text}. Leave it out, or at {_shown(entry.values[0])}.")
            elif entry.kind == "placement":
                left["placement only, which is fitted to this machine instead"].append(name)
            elif entry.kind == "inert":
                left[f"inert, since {entry.text}"].append(name)
            else:
                left["inert with these settings"].append(name)
        self.diagnostics.notices += [f"{why}: {', '.join(names)}" for why, names in left.items()]

    def _write(self, name: str, value: Any) -> None:
        if isinstance(value, dict):
            for inner, item in value.items():
                self._write(f"{name}.{inner}", item)
        elif not name.endswith("._target_"):
            for other in [
                key for key in self._written if f"{key}.".startswith(f"{name}.") or name.startswith(f"{key}.")
            ]:
                del self._written[other]
            if value is not DELETE and not (value is None and is_section(name)):
                self._written[name] = value

    def _value(self, key: str) -> Any:
        names = self._spellings.get(key, [])
        values = {name: value for name in names if (value := self._resolved(name)) is not None}
        first = next(iter(values.values()), None)
        if any(value != first for value in values.values()):
            both = " and ".join(f"{name} is {_shown(value)}" for name, value in values.items())
            self.diagnostics.refusals.append(f"{both}, but they are one setting. Remove one, or make them agree.")
        # Null under an old spelling only says that the spelling is not used.
        return first if values or key in names else self._interpolated(self._default(key), ())

    def _resolved(self, name: str, within: tuple[str, ...] = ()) -> Any:
        try:
            return self._interpolated(self._written[name], (*within, name))
        except InputError as error:
            if within:
                raise
            self.diagnostics.refusals.append(f"{name} is {_shown(self._written[name])}, but {error}")
            return self._default(usual_name(name))

    def _interpolated(self, value: Any, within: tuple[str, ...]) -> Any:
        if isinstance(value, list):
            return [self._interpolated(item, within) for item in value]
        while isinstance(value, str) and (match := _INNERMOST.search(value)):
            found = self._look_up_reference(match[1].strip(), within)
            if match[0] == value:
                return found
            inserted = ("null" if found is None else str(found)).replace("${", "\\${")
            value = value[: match.start()] + inserted + value[match.end() :]
        return value.replace("\\${", "${") if isinstance(value, str) else value

    def _look_up_reference(self, reference: str, within: tuple[str, ...]) -> Any:
        resolver, _, arguments = reference.partition(":") if ":" in reference else ("oc.select", "", reference)
        name, comma, fallback = (part.strip().strip("'\"") for part in arguments.partition(","))
        if resolver == "now":
            return time.strftime(arguments)
        if resolver not in ("oc.env", "oc.select"):
            raise InputError(f"the resolver {resolver} is not supported. Compute the value in the script.")
        found = os.environ.get(name, _UNSET) if resolver == "oc.env" else self._referred(name, within)
        if found is _UNSET and not comma:
            raise InputError(f"{name} has no value. Set it too.")
        return found if found is not _UNSET else None if fallback == "null" else fallback

    def _referred(self, name: str, within: tuple[str, ...]) -> Any:
        if dots := len(name) - len(name.lstrip(".")):
            name = ".".join([*within[-1].split(".")[:-dots], name[dots:]])
        if name in within:
            raise InputError(f"{name} refers to itself.")
        self._referred_to.add(key := usual_name(name))
        others = [each for each in self._spellings.get(key, ()) if each not in within]
        if others:
            return self._resolved(name if name in others else others[0], within)
        entry = look_up(key)
        return self._interpolated(entry.values[0], (*within, key)) if entry and entry.values else _UNSET

    def _wrong(self, key: str, wanted: str) -> Any:
        self.refuse(key, f"it should be {wanted}.")
        return self._default(in_full(key))

    @staticmethod
    def _default(key: str) -> Any:
        entry = look_up(key)
        return entry.values[0] if entry and entry.values else None


def _shown(value: Any) -> str:
    return "null" if value is None else excerpt(value, 100)
