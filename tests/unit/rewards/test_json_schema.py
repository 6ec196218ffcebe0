import copy
import datetime
import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import jsonschema
import pyarrow as pa
import pytest
from support.components import config_with
from support.rewards import score_trajectories

from rollgrove import InputError
from rollgrove.rewards import json_schema
from rollgrove.rewards.builtin import schema_validation
from rollgrove.rewards.builtin.structured_output import explain_zeros
from rollgrove.rewards.functions import load_rewards
from rollgrove.types import Score, Trajectory

PERSON = {"type": "object", "properties": {"age": {"type": "integer"}}, "required": ["age"]}
GOOD = '{"age": 31}'
DRAFT_4 = "http://json-schema.org/draft-04/schema#"
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
DRAFT_2019 = "https://json-schema.org/draft/2019-09/schema"
DRAFT_2020 = "https://json-schema.org/draft/2020-12/schema"


def score(text, schema=PERSON, **options):
    return json_schema(text, schema=schema, **options)["score"]


def load(**kwargs):
    return load_rewards(config_with({"reward.functions": {"function": "json_schema", "kwargs": kwargs}}), {}, ())


@pytest.mark.parametrize(
    ("text", "bare", "fenced", "embedded"),
    [
        (f" {GOOD}\n", 1, 1, 1),
        (f"<think>{{}}</think> {GOOD}", 1, 1, 1),
        (f"<think>{GOOD}</think> no", 0, 0, 0),
        (f"<think>{GOOD}", 0, 0, 0),
        (f"```json\n{GOOD}\n```", 0, 1, 1),
        (f"\n```JSON \r\n{GOOD}\r\n```\r\n", 0, 1, 1),
        ('```\n{"age": 1, "note": "``` }"}\n```', 0, 1, 1),
        (f"```json\n{GOOD}", 0, 0, 1),
        (f"```python\n{GOOD}\n```", 0, 0, 1),
        (f"Here [1]:\n```json\n{GOOD}\n```", 0, 0, 1),
        (f"```json\n{GOOD}\n```\nUse it:\n```python\nx = {{}}\n```", 0, 0, 1),
        (f"```json\n{{}}\n```\n```json\n{GOOD}\n```", 0, 0, 1),
        (f"```json\n{GOOD}\n```\n```json\n{{}}\n```", 0, 0, 0),
        (f"It is {GOOD}.", 0, 0, 1),
        (f"{{}} or {GOOD}", 0, 0, 0),
        (f'{{"person": {GOOD}, "na', 0, 0, 0),
        (json.dumps(GOOD), 0, 0, 0),
        ('{"age": "31"}', 0, 0, 0),
        ("", 0, 0, 0),
    ],
)
def test_what_counts_as_the_json(text, bare, fenced, embedded):
    assert [score(text, extract=extract) for extract in ("bare", "fenced", "embedded")] == [bare, fenced, embedded]
    assert score(text) == fenced


@pytest.mark.parametrize(
    "text",
    ["NaN", "[-Infinity]", "1e999", '[{"a": 1, "a": 1}]', "[1,]", "{'a': 1}", '"a\nb"', "\x00", "9" * 5000,
     "[" * 51 + "]" * 51, "[" * 100_000, "`" * 100_000 + "!", "```\n" * 50_000],
    ids=lambda text: ascii(text[:20]),
)  # fmt: skip
@pytest.mark.parametrize("extract", ["fenced", "embedded"])
def test_what_is_not_strict_json_scores_0(text, extract):
    result = json_schema(text, schema={}, extract=extract)
    assert (result["score"], result["is_json"]) == (0, 0)


def test_the_deepest_value_fits_a_recursive_schema():
    tree = {"anyOf": [{"type": "null"}, {"allOf": [{"type": "array", "items": {"$ref": "#/$defs/tree"}}]}]}
    schema = {"$ref": "#/$defs/tree", "$defs": {"tree": tree}}
    assert [score("[" * 50 + leaf + "]" * 50, schema) for leaf in ("null", "1")] == [1, 0]


def test_a_violation_is_explained_in_text_that_can_be_saved():
    result = json_schema(r'{"\ud800": ["\ud800"]}', schema={"additionalProperties": {"items": {"type": "null"}}})
    assert result == {"score": 0, "is_json": 1, "reason": r"'\ud800' is not of type 'null' (at $['\ud800'][0])"}


def test_zeros_are_explained_by_what_most_samples_lack():
    def explain(*texts):
        results = [json_schema(text, schema=PERSON) for text in texts]
        return explain_zeros("a", [Score(0, {f"a/{key}": each[key] for key in each}) for each in results])

    assert "'age' is a required property" in explain("no", "{}", "{}")
    assert "extract: embedded" in explain("no", "no", "{}")


def test_a_truncated_completion_counts_unless_a_stop_is_required():
    assert score(GOOD, finish_reason="length") == 1
    assert [score(GOOD, finish_reason=reason, require_stop=True) for reason in ("stop", "length")] == [1, 0]


@pytest.mark.parametrize(
    ("prefill", "text", "expected"),
    [('Sure: {"age":', " 31}", 1), ("```json\n", f"{GOOD}\n```", 1), ("Sure:", GOOD, 1), ("[", GOOD, 0), (GOOD, "", 0)],
)
def test_a_response_may_complete_the_prefill(prefill, text, expected):
    messages = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": prefill}]
    trajectory = Trajectory([0], text=text, finish_reason="stop")
    (result,) = score_trajectories("json_schema", [trajectory], messages=messages, kwargs={"schema": PERSON}, workers=0)
    assert result.reward == expected


@pytest.mark.parametrize("draft", [DRAFT_4, DRAFT_7, DRAFT_2019, DRAFT_2020])
def test_verdicts_equal_those_of_the_stock_library(draft):
    number = {"type": "number", "multipleOf": 2}
    keyed = {"properties": {"a": {"pattern": "^x+$"}}, "patternProperties": {"^b": number, "c$": {"minimum": 3}}}
    schemas = [
        keyed,
        keyed | {"additionalProperties": False},
        keyed | {"additionalProperties": {"$ref": "#"}},
        {"not": {"pattern": "y"}, "multipleOf": 0.5},
        {"$ref": "#/definitions/number", "definitions": {"number": number}, "maximum": 2},
        {"$ref": "#/components/number", "components": {"number": number}},
        {"dependencies": {"a": ["bc"], "bc": {"required": ["d"]}}, "type": "object"},
        {"allOf": [{"properties": {"a": number}}], "unevaluatedProperties": False},
    ]
    leaves = ["xx", "xy", 2, 4, 2.5, 2.25, True, None, [], {"a": "y"}]
    values = leaves + [{key: leaf} for key in ("a", "bc", "d") for leaf in leaves]
    verdicts = set()
    for schema, value in itertools.product(schemas, values):
        schema = schema | {"$schema": draft}
        expected = jsonschema.validators.validator_for(schema)(schema).is_valid(value)
        assert score(json.dumps(value), schema) == expected, (schema, value)
        verdicts.add(expected)
    assert verdicts == {True, False}


def test_multiples_are_decimal():
    assert [score(text, {"multipleOf": 0.01}) for text in ("19.99", "19.995", "9" * 400)] == [1, 0, 1]


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date", "2024-02-29", "2023-02-29"),
        ("date-time", "2024-02-29t10:00:00.5+01:00", "2024-02-29T10:00:00"),
        ("time", "23:59:00Z", "25:00:00Z"),
        ("email", "ana@example.com", "ana"),
        ("uri", "https://example.com/a%20b?c=1", "example.com/a b"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000", "123e4567"),
        ("ipv4", "192.0.2.1", "192.0.2.256"),
        ("ipv6", "2001:db8::1", "2001:db8"),
    ],
)
def test_formats(name, good, bad):
    assert [score(json.dumps(value), {"format": name}) for value in (good, bad, 1)] == [1, 0, 1]
    assert score(json.dumps(bad), {"format": name}, check_formats=False) == 1


def test_other_formats_are_not_checked_even_if_the_library_could():
    assert score('"("', {"format": "regex"}) == 1


SLOW_PATTERN = "^(a|aa)+$"
SLOW_TEXT = "a" * 80 + "!"
BRANCH = {"items": {"$ref": "#"}, "type": "array"}


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"not": {"pattern": SLOW_PATTERN}}, json.dumps(SLOW_TEXT)),
        ({"patternProperties": {SLOW_PATTERN: {}}}, json.dumps({SLOW_TEXT: 1})),
        ({"additionalProperties": False, "patternProperties": {SLOW_PATTERN: {}}}, json.dumps({SLOW_TEXT: 1})),
        ({"$schema": DRAFT_7, "items": {"$ref": "#"}, "pattern": SLOW_PATTERN}, json.dumps([SLOW_TEXT])),
        ({"anyOf": [BRANCH, BRANCH]}, "[" * 45 + "1" + "]" * 45),
    ],
)
def test_a_check_that_would_take_years_scores_0(schema, text, monkeypatch):
    monkeypatch.setattr(schema_validation, "_MAX_CPU_SECONDS", 0.05)
    assert json_schema(text, schema=schema) == {"score": 0, "is_json": 1, "reason": "checking it takes over 0.05 s"}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ("{'type': 'object'}", "is not JSON"),
        ({"const": datetime.date(2024, 1, 1)}, "is not JSON"),
        ("[]", "not a mapping"),
        ({"properties": {"a": {"type": "str"}}}, "Correct it at #/properties/a/type"),
        ({"name": "person", "schema": PERSON}, "check nothing"),
        ({"$schema": "https://example.invalid/mine", "type": "object"}, "not draft 4"),
        ({"items": {"$schema": DRAFT_4}}, "one draft"),
        ({"properties": {"a": {"pattern": "("}}}, "not a regular expression"),
        ({"patternProperties": {"a": {}}, "unevaluatedProperties": False}, "Use additionalProperties"),
        ({"properties": {"a": {"$ref": "#/$defs/absent"}}}, "not inside the schema"),
        ({"$ref": "#/allOf/x", "allOf": [{}]}, "not inside the schema"),
        ({"$ref": "#/parts/a", "parts": {"a": {"$ref": "#absent"}}}, "not inside the schema"),
        ({"$schema": DRAFT_7, "dependencies": {"a": ["b"], "b": {"$ref": "#/absent"}}}, "not inside the schema"),
        ({"$ref": "#/parts/a", "parts": {"a": {"type": "str"}}}, "not a valid JSON Schema"),
        ({"$ref": "#/title", "title": "text"}, "not a valid JSON Schema"),
        ({"$ref": "#"}, "endless loop"),
        ({"items": {"anyOf": [{"type": "null"}, {"not": {"$ref": "#/items"}}]}}, "endless loop"),
    ],
)
def test_a_bad_schema_is_refused_and_is_never_a_0(schema, message):
    with pytest.raises(ValueError, match=message):
        json_schema("not even JSON", {"schema": schema})
    if "date" not in repr(schema):  # a config can't hold a date
        with pytest.raises(InputError, match=message):
            load(schema=schema)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [({"schema": {}, "column": "a"}, "both set"), ({"extract": "all"}, "'bare', 'fenced' or 'embedded'")],
)
def test_options_are_checked(kwargs, message):
    with pytest.raises(InputError, match=message):
        load(**kwargs)


@pytest.mark.parametrize(
    "schema",
    [
        {"$id": "https://example.invalid/a", "$ref": "b", "$defs": {"b": {"$id": "b", **PERSON}}},
        {"$ref": "#person", "$defs": {"a": {"$anchor": "person", **PERSON}}},
        {"$dynamicRef": "#person", "$defs": {"a": {"$dynamicAnchor": "person", **PERSON}}},
        PERSON | {"examples": [{"$ref": "only data"}], "$schema": "https://json-schema.org/draft-07/schema"},
        {"properties": {"$ref": {}, "$schema": {}, "pattern": {"pattern": r"\p{L}"}}, "required": ["age"]},
    ],
)
def test_references_inside_the_schema_work(schema):
    before = copy.deepcopy(schema)
    assert [score(text, schema) for text in (GOOD, "{}")] == [1, 0]
    assert schema == before


@pytest.fixture
def schema_server():
    """Yield the URL of a loopback server that has a schema at every path, and the paths that were requested."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(PERSON).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


def test_no_reference_is_fetched(schema_server, tmp_path, monkeypatch):
    url, requests = schema_server
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    file = tmp_path / "person.json"
    file.write_text(json.dumps(PERSON))
    for schema in (
        {"$ref": f"{url}/person"},
        {"$dynamicRef": f"{url}/person#a"},
        {"$id": f"{url}/root", "properties": {"a": {"$ref": "person"}}},
        {"$schema": f"{url}/draft", "type": "object"},
        {"$ref": file.as_uri()},
    ):
        with pytest.raises(InputError, match=r"not inside the schema|not draft 4"):
            load(schema=schema)
        with pytest.raises(ValueError, match=r"not inside the schema|not draft 4"):
            score(GOOD, schema)
    unchecked = schema_validation.make_validator(jsonschema.Draft202012Validator, {"$ref": f"{url}/person"}, True)
    with pytest.raises(Exception, match="Unresolvable"):
        schema_validation.first_violation(unchecked, {})
    assert requests == []

    with pytest.warns(DeprecationWarning, match="remote references"):  # the server does see the stock library
        assert not jsonschema.Draft202012Validator({"$ref": f"{url}/person"}).is_valid({})
    assert requests == ["/person"]


def test_the_schema_in_a_row():
    other = {"type": "object", "properties": {"name": {"const": "Ana"}, "age": {"const": 5}}, "maxProperties": 2}
    table = pa.Table.from_pylist([{"schema": PERSON}, {"schema": other}])
    from_arrow = table.to_pylist()[0]
    assert from_arrow["schema"]["properties"] == {"age": {"type": "integer", "const": None}, "name": None}
    for row, column in [
        ({"schema": PERSON}, None),
        ({"schema": json.dumps(PERSON)}, None),
        (from_arrow, None),
        (table.to_pandas().to_dict("records")[0], None),
        ({"schema": other, "info": {"shape": PERSON}}, "info.shape"),
    ]:
        assert [json_schema(text, row, column=column)["score"] for text in (GOOD, "{}")] == [1, 0]
    assert json_schema(GOOD, {"schema": other}, schema=PERSON)["score"] == 1
    assert [json_schema(text, {"schema": {"const": None}})["score"] for text in ("null", "1")] == [1, 0]
    with pytest.raises(ValueError, match=r"no schema in the column schema\. Did you mean schemas"):
        json_schema(GOOD, {"schemas": PERSON})
