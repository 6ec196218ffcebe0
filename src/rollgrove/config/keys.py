"""The config schema as a flat table of dotted keys, such as `train.lr`."""

from collections.abc import Iterator
from typing import Any, get_args, get_origin

from pydantic.fields import FieldInfo

from rollgrove.config.base import Section
from rollgrove.config.schema import Config


def _nested_types(annotation: Any) -> Iterator[Any]:
    """Yield a type annotation, and every type inside its unions, tuples and `Annotated`."""
    yield annotation
    for argument in get_args(annotation):
        yield from _nested_types(argument)


def _walk_fields(section: type[Section], prefix: str) -> Iterator[tuple[str, FieldInfo]]:
    """Yield the dotted key and the definition of every field in a section and its subsections."""
    for name, field in section.model_fields.items():
        yield prefix + name, field
        for inner in _nested_types(field.annotation):
            if isinstance(inner, type) and issubclass(inner, Section):
                yield from _walk_fields(inner, f"{prefix}{name}.")


FIELDS = dict(_walk_fields(Config, ""))
"""All fields by dotted key, including the sections."""

SECTIONS = [key for key in Config.model_fields if any(other.startswith(f"{key}.") for other in FIELDS)]
"""The top-level sections, such as `train`."""

KEYS = [key for key in FIELDS if key not in SECTIONS]
"""All dotted keys except the top-level sections."""

FUNCTION_ENTRY_KEYS = ("ttrl.extractor", "episode.environment", "episode.agent")
"""The keys that take one `FunctionEntry`: a function's or class's name, or a mapping with `function` and `kwargs`."""

FUNCTION_KEYS = (*FUNCTION_ENTRY_KEYS, "reward.functions", "episode.tools", "algorithm.advantage", "algorithm.loss")
"""The keys whose values can refer to a function in a file, as `file.py:function`."""


def takes_text(key: str) -> bool:
    """Return whether an unquoted command-line value for this key is a string, even if it looks like a number."""
    if key not in KEYS:
        return False
    return key in ("reward.functions", *FUNCTION_ENTRY_KEYS) or str in _nested_types(FIELDS[key].annotation)


def takes_structure(key: str) -> bool:
    """Return whether this key accepts a list or a mapping."""
    if key in FUNCTION_ENTRY_KEYS:
        return True
    return any(get_origin(inner) in (tuple, dict) for inner in _nested_types(FIELDS[key].annotation))
