"""A program that was written for an earlier release keeps working: the public interface may only grow.

tests/stored/api-*.json hold the interface of each release, as tests/stored/write_api.py recorded it. If a test here
fails, change the source, and never those files.
"""

import contextlib
import importlib
import json
import runpy
from pathlib import Path

import pytest

import rollgrove

STORED = Path(__file__).parents[1] / "stored"
RELEASES = {path.stem: json.loads(path.read_text()) for path in sorted(STORED.glob("api-*.json"))}
each_release = pytest.mark.parametrize("release", RELEASES.values(), ids=RELEASES.keys())


@pytest.fixture(scope="module")
def recorder():
    """The functions of write_api.py, by name."""
    return runpy.run_path(str(STORED / "write_api.py"))


def parameter_breaks(old, new):
    """The ways in which a call that fits the `old` parameters can fail, or mean something else, with the `new` ones."""
    breaks = []
    kept = set()
    for position, parameter in enumerate(old):
        kind, _, name_and_default = parameter.partition(" ")
        accepted = [parameter]
        if kind in ("keyword_only", "positional_only"):
            accepted.append(f"positional_or_keyword {name_and_default}")
        candidates = new[position : position + 1] if kind.startswith("positional") else new
        # A required parameter may get a default.
        matches = [each for each in candidates if each in accepted or each.partition("=")[0] in accepted]
        kept.update(matches)
        if not matches:
            breaks.append(f"{parameter} is gone, has moved or has another default")
    for parameter in new:
        if parameter not in kept and "=" not in parameter and not parameter.startswith("var_"):
            breaks.append(f"{parameter} is new and has no default")
    return breaks


def object_breaks(old, new):
    """The same for a whole function or class, as `describe_object` describes it."""
    breaks = parameter_breaks(old.get("parameters", []), new.get("parameters", []))
    if old.get("async") != new.get("async"):
        breaks.append("it has changed between a plain function, an async function and an attribute")
    breaks += [f"it is no longer a {base}" for base in old.get("bases", []) if base not in new.get("bases", [])]
    for name, member in old.get("members", {}).items():
        if name not in new.get("members", {}):
            breaks.append(f"{name} is gone")
        else:
            breaks += [f"{name}: {each}" for each in object_breaks(member, new["members"][name])]
    return breaks


@pytest.mark.parametrize(
    ("new", "is_compatible"),
    [
        (lambda a, b=1, c=3, *, d=4, key=2: None, True),
        (lambda a=0, b=1, key=2, **more: None, True),
        (lambda renamed, b=1, *, key=2: None, False),
        (lambda a, inserted=0, b=1, *, key=2: None, False),
        (lambda a, b=10, *, key=2: None, False),
        (lambda a, b, *, key=2: None, False),
        (lambda a, *, b=1, key=2: None, False),
        (lambda a, b=1: None, False),
        (lambda a, b=1, *, key=2, required: None, False),
    ],
)
def test_the_comparison_allows_only_additions(recorder, new, is_compatible):
    old = recorder["describe_object"](lambda a, b=1, *, key=2: None)
    assert (object_breaks(old, recorder["describe_object"](new)) == []) == is_compatible


def test_the_first_release_is_recorded():
    assert "api-49cc34d" in RELEASES


@each_release
def test_exports(release):
    assert isinstance(rollgrove.__version__, str)
    for module, names in release["exports"].items():
        assert set(names) <= set(importlib.import_module(module).__all__), module


@each_release
def test_functions_and_classes(release, recorder):
    breaks = []
    for name, old in release["objects"].items():
        new = recorder["describe_object"](recorder["resolve"](name))
        breaks += [f"{name}: {each}" for each in object_breaks(old, new)]
    assert breaks == []


@each_release
def test_commands_and_flags(release, recorder):
    for line, old in release["commands"].items():
        new = recorder["describe_command"](line)
        assert set(old["flags"]) <= set(new["flags"]), line
        count = len(old["arguments"])
        assert new["arguments"][:count] == old["arguments"], line
        assert all(argument.startswith("[") for argument in new["arguments"][count:]), line


@each_release
def test_config_defaults_presets_and_recipes(release, recorder):
    for case in release["config"]["cases"]:
        old = release["config"]["defaults"] | case["changed"]
        old = {key: value for key, value in old.items() if key not in case["absent"]}
        config = rollgrove.load_config(case["recipe"] or recorder["SMALLEST_CONFIG"], case["overrides"])
        new = recorder["settings_of"](config)
        assert {key: new.get(key, "no such key") for key in old} == old, (case["recipe"], case["overrides"])


@each_release
def test_every_config_key_can_be_set(release, recorder):
    spelled_out = rollgrove.load_config(release["config"]["every_key"])
    by_default = rollgrove.load_config(recorder["SMALLEST_CONFIG"], recorder["OPTIONAL_SECTIONS"])
    assert recorder["settings_of"](spelled_out) == recorder["settings_of"](by_default)


@pytest.mark.slow
@each_release
def test_results_and_the_parameters_of_user_functions(release, recorder, tmp_path):
    with contextlib.chdir(tmp_path):
        new = recorder["describe_results"]()
    missing = {name: sorted(set(keys) - set(new[name])) for name, keys in release["results"].items()}
    assert {name: keys for name, keys in missing.items() if keys} == {}
