"""Reading and writing YAML without the surprises of YAML 1.1.

Here `1e-6` is a number, `no` and `1:30` are strings, and a duplicate key is an error.
"""

import re
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import yaml

from rollgrove.errors import InputError

_TAG = "tag:yaml.org,2002:"
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*(_[0-9]{3})*)",
    "float": r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[-+]?[0-9]+[eE][-+]?[0-9]+"
    r"|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)",
    "merge": r"<<",
}
# A small file can expand to a huge tree through YAML aliases.
_MAX_VALUES = 100_000
# A space that YAML takes for a letter, in an indentation or after a colon. Text from a web page often has them.
_UNUSUAL_SPACE = re.compile(r"(?m)(^ *|:)[\u00a0\u202f\u3000]")
# In double quotes, \boxed begins with a backspace, \frac with a form feed, and \times with a tab.
_GARBLED_LATEX = re.compile(r"[\x07\x08\x0b\x0c\x1b][a-z]{2,}|\t(?:imes|ext\{|heta)")


class _Loader(yaml.SafeLoader):
    """A loader that rejects duplicate keys, and recognizes only the scalars in `_SCALARS`."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """A dumper that quotes every string which `_Loader` or YAML 1.1 would read as another type."""


_Loader.yaml_implicit_resolvers = {}
for _name, _pattern in _SCALARS.items():
    for _yaml_class in (_Loader, _Dumper):
        _yaml_class.add_implicit_resolver(_TAG + _name, re.compile(f"(?:{_pattern})$"), None)


def parse_yaml(text: str, origin: str) -> Any:
    """Parse YAML text. `origin` names its source in error messages."""
    try:
        return _expand_aliases(yaml.load(text, _Loader), iter(range(_MAX_VALUES)))
    except yaml.MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark and "\n" in text else ""
        hint = _hint(text, error)
        raise InputError(f"{origin}{where} is not valid YAML: {error.problem}.{hint}") from None
    except (RecursionError, StopIteration):
        raise InputError(f"{origin} is too large or too deeply nested to be a config.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{origin} is not valid YAML: {str(error).splitlines()[0]}.") from None


def _hint(text: str, error: yaml.MarkedYAMLError) -> str:
    """Return a sentence on the likely cause of a syntax error, or nothing."""
    if "'\\t'" in str(error.problem):
        return " Indent with spaces, not tabs."
    if text.lstrip().startswith("```"):
        return " Remove the Markdown code fence."
    if "escape" in str(error.problem):
        return " Put text that has backslashes, such as LaTeX, in single quotes."
    space = _UNUSUAL_SPACE.search(text)
    if space:
        line = text.count("\n", 0, space.start()) + 1
        return f" Line {line} has a no-break or wide space. Replace it with a plain one."
    return ""


def escape_notices(settings: Mapping[str, Any]) -> list[str]:
    """Return a notice for each setting in which the start of a LaTeX command was read as an escape.

    This is not an error, because the saved configs of existing runs can have such text.
    """
    notices = []
    for key, value in settings.items():
        garbled = _GARBLED_LATEX.search(value) if isinstance(value, str) else None
        if garbled:
            notices.append(
                f"{key} has {garbled[0]!r}, which is LaTeX whose backslash was read as an escape. Put the text in "
                "single quotes in YAML, or in a raw string in Python."
            )
    return notices


def _expand_aliases(value: Any, budget: Iterator[int]) -> Any:
    """Return a deep copy in which YAML aliases share nothing, so that an override changes only one place.

    `budget` limits the number of values: each takes one item from it. StopIteration is raised when it is empty.
    """
    next(budget)
    if isinstance(value, dict):
        return {key: _expand_aliases(item, budget) for key, item in value.items()}
    if isinstance(value, list):
        return [_expand_aliases(item, budget) for item in value]
    return value


def dump_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False)
