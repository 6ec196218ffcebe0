"""The table of verl's keys, and looking a key up in it."""

import re
from dataclasses import dataclass
from importlib.resources import files
from typing import Any, Literal, TypeVar

from rollgrove.config.yaml_text import parse_yaml
from rollgrove.utils.text import did_you_mean

T = TypeVar("T")

TABLE = parse_yaml(files(__package__).joinpath("keys.yaml").read_text("utf-8"), "keys.yaml")


@dataclass(frozen=True)
class Key:
    kind: Literal["translated", "unsupported", "placement", "inert"]
    text: str = ""
    """What it becomes, or why it doesn't."""
    values: tuple[Any, ...] = ()
    """verl's default if it is known, and for an unsupported key the other values that are accepted."""


def in_full(key: str) -> str:
    return re.sub(r"\barr\.", "actor_rollout_ref.", key)


def expand(pattern: str) -> list[str]:
    if not (innermost := re.search(r"\{([^{}]*)\}", pattern)):
        return [in_full(pattern)]
    options = (pattern[: innermost.start()] + each + pattern[innermost.end() :] for each in innermost[1].split(","))
    return list(dict.fromkeys(key for option in options for key in expand(option)))


_ENTRIES = [
    *((pattern, Key("placement")) for pattern in TABLE["placement"]),
    *((pattern, Key("inert", why)) for why, patterns in TABLE["inert"].items() for pattern in patterns),
    *((pattern, Key("translated", text, (default,))) for pattern, (default, text) in TABLE["translated"].items()),
    *(
        (pattern, Key("unsupported", why, tuple(values)))
        for why, accepted in TABLE["unsupported"].items()
        for pattern, values in accepted.items()
    ),
]
KEYS = {name: key for pattern, key in _ENTRIES for name in expand(pattern)}
_SPELLINGS = {other: in_full(name) for name, pattern in TABLE["spellings"].items() for other in expand(pattern)}


def usual_name(name: str) -> str:
    if not (found := _closest(name, _SPELLINGS)):
        return name
    return _SPELLINGS[found].rstrip("*") + name[len(found.rstrip("*")) :]


def look_up(name: str) -> Key | None:
    """`name` is a usual name."""
    return KEYS[found] if (found := _closest(name, KEYS)) else None


def is_section(name: str) -> bool:
    return any(known.startswith(f"{name}.") for known in (*KEYS, *_SPELLINGS))


def suggestion(name: str) -> str:
    names = [known.removesuffix(".*") for known in (*KEYS, *_SPELLINGS)]
    # By whole names, the long prefixes would decide.
    section, _, leaf = name.rpartition(".")
    siblings = {known[len(section) + 1 :]: known for known in names if known.startswith(f"{section}.")}
    longer = [known for known in names if known.endswith(f".{name}")]
    if not longer and (hint := did_you_mean(leaf, siblings)):
        return hint.replace("mean ", f"mean {section}.")
    return did_you_mean(name, names) if not longer else f" Did you mean {longer[0]}?"


def _closest(name: str, table: dict[str, T]) -> str | None:
    parts = name.split(".")
    subtrees = (".".join([*parts[:depth], "*"]) for depth in range(len(parts), 0, -1))
    return next((each for each in (name, *subtrees) if each in table), None)
