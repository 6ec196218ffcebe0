"""YAML without the surprises of version 1.1: `1e-6` is a number, `no` and `1:30` are text, no key comes twice."""

import re
from collections.abc import Hashable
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
_MAX_VALUES = 100_000


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes whatever either version of YAML would read as something other than text."""


_Loader.yaml_implicit_resolvers = {}
for _name, _pattern in _SCALARS.items():
    for _side in (_Loader, _Dumper):
        _side.add_implicit_resolver(_TAG + _name, re.compile(f"(?:{_pattern})$"), None)


def parse_yaml(text: str, origin: str) -> Any:
    try:
        return _unshared(yaml.load(text, _Loader), iter(range(_MAX_VALUES)))
    except yaml.MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark and "\n" in text else ""
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise InputError(f"{origin}{where} is not valid YAML: {error.problem}.{hint}") from None
    except (RecursionError, StopIteration):
        raise InputError(f"{origin} is too large or too deeply nested to be a config.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{origin} is not valid YAML: {str(error).splitlines()[0]}.") from None


def _unshared(value: Any, allowance: Any) -> Any:
    """Copy what anchors share, so that an override changes one place only."""
    next(allowance)
    if isinstance(value, dict):
        return {key: _unshared(item, allowance) for key, item in value.items()}
    return [_unshared(item, allowance) for item in value] if isinstance(value, list) else value


def dump_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False)
