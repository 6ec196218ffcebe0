"""Load a JSON Schema, and refuse every fault that would otherwise show only when some completion reaches it."""

import graphlib
import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import jsonschema
import regex
from jsonschema.protocols import Validator
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import specification_with

from rollgrove.rewards.builtin.json_text import parse_json
from rollgrove.rewards.builtin.schema_validation import make_validator
from rollgrove.utils.text import excerpt

# The first is the default.
_DIALECTS: tuple[type[Validator], ...] = (
    jsonschema.Draft202012Validator,
    jsonschema.Draft201909Validator,
    jsonschema.Draft7Validator,
    jsonschema.Draft6Validator,
    jsonschema.Draft4Validator,
)
_REFERENCE_KEYWORDS = ("$ref", "$dynamicRef", "$recursiveRef")

_Subschema = dict[str, Any]


class BadSchema(ValueError):
    """A schema that can't be used."""

    def __str__(self) -> str:
        return f"the schema {super().__str__()}"


def load_schema(schema: Any, check_formats: bool = True) -> Validator:
    """Return the validator for a schema, which is a mapping or JSON text. Raise `BadSchema` if it can't be used."""
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema)
    except (TypeError, ValueError, RecursionError) as error:
        raise BadSchema(f"is not JSON ({error}). Use only the values that JSON has") from None
    return _load_text(text, check_formats)


@lru_cache(maxsize=1024)
def _load_text(text: str, check_formats: bool) -> Validator:
    try:
        schema = parse_json(text)
    except ValueError as error:
        raise BadSchema(f"is not JSON ({error}). Give a mapping, or its text as json.dumps writes it") from None
    if not isinstance(schema, dict):
        raise BadSchema(f'is {excerpt(schema, 60)}, which is not a mapping. Write one such as {{"type": "object"}}')

    dialect = _dialect_of(schema, default=_DIALECTS[0])
    graph = _SchemaGraph(dialect, schema)
    if schema.keys() - {"$schema"} and not schema.keys() & dialect.VALIDATORS.keys():
        raise BadSchema(
            f"has only the keys {excerpt(list(schema), 100)}, which check nothing. Use keywords such as type and "
            "properties, or {} to accept any JSON"
        )
    _check_patterns(graph.subschemas)
    for subschema in graph.subschemas:
        if _dialect_of(subschema, default=dialect) is not dialect:
            raise BadSchema("has parts with different values of $schema. Use one draft for all of it")
        subschema.pop("$schema", None)  # at this key the library changes to its own class, which has no deadline
    return make_validator(dialect, schema, check_formats)


def _dialect_of(schema: _Subschema, default: type[Validator]) -> type[Validator]:
    if "$schema" not in schema:
        return default
    for dialect in _DIALECTS:
        if _without_scheme(dialect.META_SCHEMA["$schema"]) == _without_scheme(str(schema["$schema"])):
            return dialect
    raise BadSchema(
        f"has the $schema {excerpt(schema['$schema'], 100)}, which is not draft 4, 6, 7, 2019-09 or 2020-12. Name "
        "one of those, or remove the key"
    )


def _without_scheme(uri: str) -> str:
    return uri.partition("://")[2].removesuffix("#")


def _check_patterns(subschemas: list[_Subschema]) -> None:
    key_patterns = [pattern for subschema in subschemas for pattern in subschema.get("patternProperties", ())]
    value_patterns = [subschema["pattern"] for subschema in subschemas if "pattern" in subschema]
    for pattern in key_patterns + value_patterns:
        try:
            regex.compile(pattern)
        except regex.error as error:
            raise BadSchema(
                f"has the pattern {excerpt(pattern, 100)}, which is not a regular expression ({error}). Correct it"
            ) from None
    if key_patterns and any("unevaluatedProperties" in subschema for subschema in subschemas):
        raise BadSchema(
            "has both patternProperties and unevaluatedProperties, which can't be checked within a time limit. Use "
            "additionalProperties in place of unevaluatedProperties"
        )


class _SchemaGraph:
    """All parts of a schema, with their references resolved. Building it checks the parts and the references."""

    def __init__(self, dialect: type[Validator], schema: _Subschema) -> None:
        self.subschemas: list[_Subschema] = []
        self._dialect = dialect
        self._specification = specification_with(dialect.META_SCHEMA["$schema"])
        # For each subschema, those that apply to the same value and not to a part of it. All are given by `id`.
        self._same_value: dict[int, list[int]] = {}
        # The targets of references, each with the resolver for the references inside it.
        self._targets: list[tuple[Any, Any]] = []

        self._check_syntax(schema)
        self._visit(schema, Registry().resolver_with_root(self._specification.create_resource(schema)))
        while self._targets:
            target, resolver = self._targets.pop()
            if id(target) not in self._same_value:  # it is under a key that no draft knows, such as `components`
                self._check_syntax(target)
                self._visit(target, resolver)
        self._check_no_loop()

    def _check_syntax(self, schema: Any) -> None:
        try:
            self._dialect.check_schema(schema, format_checker=None)
        except jsonschema.SchemaError as error:
            path = "/".join(["#", *map(str, error.absolute_path)])
            raise BadSchema(f"is not a valid JSON Schema: {error.message[:200]}. Correct it at {path}") from None
        except RecursionError:
            raise BadSchema("is nested too deeply. Move its inner parts to $defs") from None

    def _visit(self, subschema: Any, resolver: Any) -> None:
        if not isinstance(subschema, dict) or id(subschema) in self._same_value:
            return
        self.subschemas.append(subschema)
        keywords = [keyword for keyword in _REFERENCE_KEYWORDS if keyword in self._dialect.VALIDATORS]
        targets = [self._resolve(subschema[keyword], resolver) for keyword in keywords if keyword in subschema]
        in_place = list(self._applied_in_place(subschema))
        self._same_value[id(subschema)] = [id(other) for other in targets + in_place]
        for child in [*self._specification.subresources_of(subschema), *in_place]:
            if isinstance(child, dict):
                self._visit(child, resolver.in_subresource(self._specification.create_resource(child)))

    def _resolve(self, reference: Any, resolver: Any) -> Any:
        try:
            resolved = resolver.lookup(reference)
        except (Unresolvable, AttributeError, TypeError, ValueError):  # the last three come from malformed references
            raise BadSchema(
                f"has the reference {excerpt(reference, 100)}, which is not inside the schema. No URL or file is "
                "read: copy that part into $defs, and refer to it as #/$defs/NAME"
            ) from None
        self._targets.append((resolved.contents, resolved.resolver))
        return resolved.contents

    def _applied_in_place(self, subschema: _Subschema) -> Iterator[Any]:
        """Yield the children of a subschema that apply to the same value as it does."""
        for keyword, value in subschema.items():
            if ("if" if keyword in ("then", "else") else keyword) not in self._dialect.VALIDATORS:
                continue
            if keyword in ("allOf", "anyOf", "oneOf"):
                yield from value
            elif keyword in ("dependentSchemas", "dependencies"):
                yield from value.values()
            elif keyword in ("not", "if", "then", "else"):
                yield value

    def _check_no_loop(self) -> None:
        try:
            graphlib.TopologicalSorter(self._same_value).prepare()
        except graphlib.CycleError:
            raise BadSchema(
                "has references that form an endless loop. A part may refer to itself only for a part of the value, "
                "as under properties or items"
            ) from None
