"""Give a type to an argument that is written as bare text. Only the tool's schema tells the number 42 from "42"."""

from collections.abc import Mapping
from typing import Any

from rollgrove.episodes.formats.literals import read_literal

_JSON_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}


def properties_of(parameters: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the schema of each parameter. The schema comes from a client, so it may have any shape."""
    properties = parameters.get("properties")
    return properties if isinstance(properties, Mapping) else {}


def typed_argument(text: str, key: str, parameters: Mapping[str, Any]) -> Any:
    """Return the value of the argument `key`. Text that does not fit its type stays text, for the tool to reject."""
    allowed_types = _allowed_types(properties_of(parameters).get(key), parameters)
    if allowed_types == {"string"}:
        return text
    try:
        value = read_literal(text)
    except ValueError:
        return text
    if isinstance(value, str) or ("string" in allowed_types and allowed_types.isdisjoint(_JSON_TYPES[type(value)])):
        return text
    return value


def _allowed_types(schema: Any, root: Mapping[str, Any]) -> set[str]:
    """Return the names of the JSON types that a schema allows. The set is empty if the schema does not say."""
    types: set[str] = set()
    pending = [schema]
    seen = set()  # references can form a cycle
    while pending:
        schema = pending.pop()
        if not isinstance(schema, Mapping) or id(schema) in seen:
            continue
        seen.add(id(schema))
        types.update(name for name in _listed(schema, "type") if isinstance(name, str))
        for value in _listed(schema, "enum") + _listed(schema, "const"):
            types.update(_JSON_TYPES.get(type(value), ()))
        if schema.get("nullable"):  # transformers marks an optional parameter in this way
            types.add("null")
        pending += _listed(schema, "anyOf") + _listed(schema, "oneOf") + _listed(schema, "allOf")
        pending += [_resolve(str(reference), root) for reference in _listed(schema, "$ref")]
    return types


def _listed(schema: Mapping[str, Any], key: str) -> list[Any]:
    value = schema.get(key, [])
    return value if isinstance(value, list) else [value]


def _resolve(reference: str, root: Mapping[str, Any]) -> Any:
    """Return the part of `root` that a reference such as `#/$defs/Color` points to, or None."""
    schema: Any = root
    for key in reference.split("/")[1:]:
        schema = schema.get(key) if isinstance(schema, Mapping) else None
    return schema
