"""The table of verl's config keys, which is read from keys.yaml, and lookups in it."""

import re
from collections.abc import Container
from dataclasses import dataclass
from importlib.resources import files
from typing import Any, Literal

from rollgrove.config.yaml_text import parse_yaml
from rollgrove.utils.text import did_you_mean

TABLE = parse_yaml(files(__package__).joinpath("keys.yaml").read_text("utf-8"), "keys.yaml")


@dataclass(frozen=True)
class KeyInfo:
    """The table's entry for one key of verl. keys.yaml explains the four kinds.

    A "placement" key only affects speed, memory use or devices, which rollgrove chooses itself.
    """

    kind: Literal["translated", "unsupported", "placement", "ignored"]
    description: str = ""
    """The rollgrove setting that a translated key becomes, or the reason why a key is unsupported or ignored."""
    values: tuple[Any, ...] = ()
    """verl's default, if it is known. For an unsupported key, the other accepted values follow it."""


def expand_prefix(key: str) -> str:
    """Replace the abbreviation `arr.` with `actor_rollout_ref.`."""
    return re.sub(r"\barr\.", "actor_rollout_ref.", key)


def expand_braces(pattern: str) -> list[str]:
    """Return the keys that a pattern stands for. As in a shell, `a.{b,c}` stands for `a.b` and `a.c`."""
    innermost = re.search(r"\{([^{}]*)\}", pattern)
    if not innermost:
        return [expand_prefix(pattern)]

    keys = []
    for alternative in innermost[1].split(","):
        keys += expand_braces(pattern[: innermost.start()] + alternative + pattern[innermost.end() :])
    return list(dict.fromkeys(keys))


def _read_keys() -> dict[str, KeyInfo]:
    entries = [(pattern, KeyInfo("placement")) for pattern in TABLE["placement"]]
    for reason, patterns in TABLE["ignored"].items():
        entries += [(pattern, KeyInfo("ignored", reason)) for pattern in patterns]
    for pattern, (default, description) in TABLE["translated"].items():
        entries.append((pattern, KeyInfo("translated", description, (default,))))
    for reason, accepted_values in TABLE["unsupported"].items():
        for pattern, values in accepted_values.items():
            entries.append((pattern, KeyInfo("unsupported", reason, tuple(values))))
    return {key: info for pattern, info in entries for key in expand_braces(pattern)}


KEYS = _read_keys()
"""The entry for each canonical key. A key that ends in `.*` stands for a whole subtree."""

_CANONICAL_BY_ALIAS = {
    alias: expand_prefix(key) for key, pattern in TABLE["aliases"].items() for alias in expand_braces(pattern)
}


def canonical_key(name: str) -> str:
    """Return the name that the table uses for a key. Versions of verl have different names for some keys."""
    alias = _best_match(name, _CANONICAL_BY_ALIAS)
    if not alias:
        return name
    # If the alias is a subtree, the part of the name below that subtree is kept.
    suffix = name[len(alias.rstrip("*")) :]
    return _CANONICAL_BY_ALIAS[alias].rstrip("*") + suffix


def look_up(key: str) -> KeyInfo | None:
    """Return the entry for a canonical key, or None if verl has no such key."""
    match = _best_match(key, KEYS)
    return KEYS[match] if match else None


def default_value(key: str) -> Any:
    """Return verl's default for a canonical key, or None if the table has none."""
    info = look_up(key)
    return info.values[0] if info and info.values else None


def is_section(name: str) -> bool:
    """Return whether verl has keys below this name."""
    return any(known.startswith(f"{name}.") for known in (*KEYS, *_CANONICAL_BY_ALIAS))


def suggest_key(name: str) -> str:
    """Return " Did you mean ...?" for an unknown key, or an empty string if no key is similar."""
    known_names = [known.removesuffix(".*") for known in (*KEYS, *_CANONICAL_BY_ALIAS)]
    for known in known_names:
        if known.endswith(f".{name}"):  # the user left out a prefix
            return f" Did you mean {known}?"

    # Compare within the section first. Between whole names, the long common prefixes would outweigh the typo.
    section, _, leaf = name.rpartition(".")
    siblings = {known.removeprefix(f"{section}."): known for known in known_names if known.startswith(f"{section}.")}
    hint = did_you_mean(leaf, siblings)
    if hint:
        return hint.replace("mean ", f"mean {section}.")
    return did_you_mean(name, known_names)


def _best_match(name: str, patterns: Container[str]) -> str | None:
    """Return `name` if it is among the patterns, or else the deepest subtree pattern (`a.b.*`) that covers it."""
    if name in patterns:
        return name
    parts = name.split(".")
    for depth in range(len(parts), 0, -1):
        subtree = ".".join([*parts[:depth], "*"])
        if subtree in patterns:
            return subtree
    return None
