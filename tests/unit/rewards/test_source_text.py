"""A function's hash changes with its own source text, and with nothing else."""

import functools
import itertools

import pytest

from rollgrove.compat.trl.environments import as_tool
from rollgrove.compat.trl.rewards import Reward
from rollgrove.rewards import regex
from rollgrove.rewards.source_text import find_source

SCRIPT = """
import functools, time

STARTED = time.time_ns()
LIMIT = 10
STEPS = 2

def clean(text):
    return text.strip()

def logged(function):
    def wrapper(completion):
        return function(completion)
    return wrapper

def plain(completion, scale=1):
    return scale * (len(clean(completion)) < LIMIT) + 0 * STARTED

decorated = logged(plain)
cached = functools.cache(plain)
bound = functools.partial(plain, scale=2)
other, anonymous = lambda completion: STEPS, lambda completion: plain(completion)

class Base:
    def score(self, completion):
        return plain(completion)

class Scorer(Base):
    def __call__(self, completion):
        return self.score(completion)

instance = Scorer()
method = instance.score
"""
NAMES = ["plain", "decorated", "cached", "bound", "anonymous", "instance", "method"]
EDITS = [("< LIMIT", "> LIMIT"), ("strip", "lower"), ("LIMIT = 10", "LIMIT = 11")]


@pytest.fixture
def texts(tmp_path):
    numbers = itertools.count()

    def texts(source):
        path = tmp_path / f"script{next(numbers)}.py"
        path.write_text(source)
        script = {"__name__": "script", "__file__": str(path)}
        exec(compile(source, path, "exec"), script)
        functions = [script[name] for name in NAMES]
        functions += [Reward(script["bound"], "name", None), as_tool(script["plain"])]
        return [find_source(function).texts for function in functions]

    return texts


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_to_the_function_or_to_what_it_names_is_seen_through_every_wrapper(texts, edit):
    assert all(before != after for before, after in zip(texts(SCRIPT), texts(SCRIPT.replace(*edit)), strict=True))


def test_other_lines_and_the_values_of_globals_do_not_count(texts):
    edited = "# A comment\n\n" + SCRIPT.replace("STEPS = 2", "STEPS = 4").replace(
        "completion: STEPS", "completion: -STEPS"
    )
    assert texts(SCRIPT) == texts(edited)


def test_a_built_in_reward_counts_only_by_its_options():
    assert find_source(functools.partial(regex, pattern="a")).texts == ["pattern='a'"]


def test_functions_without_source_are_legal_and_told_apart():
    first, second = (find_source(eval(f"lambda completion: {number}")) for number in (1, 2))
    assert first.texts == second.texts == [] and first.state != second.state
