"""The schema as a flat table of dotted keys."""

from collections.abc import Iterator
from typing import Any, get_args, get_origin

from pydantic.fields import FieldInfo

from rollgrove.config.base import Section
from rollgrove.config.schema import Config


def _leaves(annotation: Any) -> Iterator[Any]:
    """The plain types inside unions, tuples and `Annotated`."""
    yield annotation
    for argument in get_args(annotation):
        yield from _leaves(argument)


def _walk(section: type[Section], prefix: str) -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        yield prefix + name, field
        for inner in _leaves(field.annotation):
            if isinstance(inner, type) and issubclass(inner, Section):
                yield from _walk(inner, f"{prefix}{name}.")


FIELDS = dict(_walk(Config, ""))
SECTIONS = [key for key in Config.model_fields if any(other.startswith(f"{key}.") for other in FIELDS)]
KEYS = [key for key in FIELDS if key not in SECTIONS]
ENTRIES = ("ttrl.extractor", "episode.environment")
"""Each takes a function's name, or a mapping with that and its kwargs."""

FUNCTION_KEYS = (*ENTRIES, "reward.functions", "episode.tools", "algorithm.advantage", "algorithm.loss")
"""Those that can name a function in a file."""


def takes_text(key: str) -> bool:
    """Whether a bare command-line value for this key is text, even if it looks like a number."""
    return key in KEYS and (key in ("reward.functions", *ENTRIES) or str in _leaves(FIELDS[key].annotation))


def takes_structure(key: str) -> bool:
    """Whether it also takes a list or a mapping."""
    return key in ENTRIES or any(get_origin(leaf) in (tuple, dict) for leaf in _leaves(FIELDS[key].annotation))
