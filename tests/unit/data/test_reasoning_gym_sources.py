import datetime
import weakref

import psutil
import pytest
from support.gym import gym_rows, open_source, shared_generator  # noqa: F401

from rollgrove import InputError
from rollgrove.config.paths import make_paths_absolute
from rollgrove.data.readers.sources import source_names
from rollgrove.data.reasoning_gym import reader
from rollgrove.utils import extras

pytestmark = pytest.mark.slow

SMALL = "chain_sum:max_terms=2:max_digits=1"  # it has 200 different questions


def questions(source, key="data.train", notices=None):
    return [row["question"] for row in gym_rows(source, key, notices)]


def test_the_splits_share_no_question_even_if_the_task_has_few():
    notices = []
    train = questions(SMALL, notices=notices)
    test = questions(f"{SMALL}:seed=7", "data.eval", notices)
    assert len(set(train + test)) == len(train) + len(test) > 190
    assert 25 < len(test) < 55
    assert f"has {len(train)} rows and not 2,000" in notices[0] and f"has {len(test)} rows and not 200" in notices[1]


def test_the_other_split_can_be_named_and_gets_a_notice():
    notices = []
    assert questions("gcd:test:size=3", notices=notices) == questions("gcd:size=3", "data.eval", notices)
    assert notices == ["data.train has the test split of gcd, so eval questions may be trained on."]


def test_neighbouring_seeds_are_independent_and_a_size_only_cuts():
    first = questions("gcd:size=50:seed=1")
    assert len(first) == 50 and set(first).isdisjoint(questions("gcd:size=50:seed=2"))
    assert questions("gsm_symbolic:size=3") == questions("gsm_symbolic:size=9")[:3]


def test_options_get_the_types_that_the_task_declares():
    (row,) = gym_rows("time_intervals:size=1:min_time='08:30':min_date=2001-02-03:task_types=[date]")
    assert row["task_options"]["min_time"] == datetime.time(8, 30)
    assert row["task_options"]["min_date"] == datetime.date(2001, 2, 3)
    assert row["metadata"]["task_type"] == "date" and row["data_source"] == "time_intervals"


def test_questions_that_no_answer_could_match_are_skipped():
    notices = []
    rows = gym_rows("ab:size=30:length=2", notices=notices)
    assert rows and all(row["answer"] for row in rows) and "the gold answer is empty" in notices[0]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("chain_sun", "has no task chain_sun. Did you mean chain_sum?"),
        ("zzzzzz", "Its tasks are ab, acre"),
        ("chain_sum:max_term=3", "has no option max_term. Did you mean max_terms?"),
        ("chain_sum:max_terms=many", "max_terms is 'many', but it should be a valid integer"),
        ("chain_sum:max_terms=1", "max_terms must be >= min_terms"),
        ("chain_sum:size=0", "size is 0, but should be a whole number"),
        ("chain_sum:size=5,seed=2", "Write it as reasoning-gym:TASK"),
        ("chain_sum:seed=1:seed=2", "sets seed twice"),
        ("chain_sum:validation", "Write it as reasoning-gym:TASK"),
        ("chain_sum/train", "Write it as reasoning-gym:TASK"),
        ("composite", "composite can't be used"),
        ("codeio", "codeio can't be used"),
    ],
)
def test_a_wrong_source_is_refused_when_it_is_opened(source, message):
    with pytest.raises(InputError) as error:
        open_source(source)
    assert str(error.value).startswith(f"data.train has reasoning-gym:{source}. ") and message in str(error.value)


def test_options_under_which_every_draw_fails_are_refused():
    with pytest.raises(InputError, match="makes no usable question"):
        gym_rows("time_intervals:task_types=[date]:min_date=2001-01-01:max_date=2001-01-02")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(extras.MODULES, "reasoning-gym", "not_installed")
    with pytest.raises(InputError, match=r"needs the `reasoning-gym` extra.*pip install"):
        open_source("gcd")


def test_a_new_process_makes_the_same_rows_and_ends_at_its_deadline(monkeypatch):
    # These iterate over sets of strings, or draw from a global random generator.
    tasks = ["polynomial_multiplication", "isomorphic_strings", "ransom_note", "word_ladder", "list_functions"]
    sources = [f"{task}:size=12" for task in tasks]
    expected = list(map(gym_rows, sources))

    monkeypatch.setenv("PYTHONHASHSEED", "123")
    monkeypatch.setattr(reader, "_generators", weakref.WeakSet())
    monkeypatch.setattr(reader, "_SECONDS_PER_DRAW", 2)
    children = set(psutil.Process().children())
    slow = open_source("chain_sum:min_terms=100000000:max_terms=100000000")
    assert list(map(gym_rows, reversed(sources))) == expected[::-1]
    with pytest.raises(InputError, match="has made no question in 2 s"):
        next(slow)
    assert set(psutil.Process().children()) <= children


def test_a_source_is_not_a_path_and_is_named_by_its_task(tmp_path):
    (tmp_path / "reasoning-gym").mkdir()
    sources = ["reasoning-gym:gcd:size=5", "reasoning-gym:gcd:seed=1", "reasoning-gym:puzzle24:operators=['/']"]
    tree = {"data": {"eval": list(sources)}}
    make_paths_absolute(tree, tmp_path)
    assert tree["data"]["eval"] == sources
    assert source_names(sources) == ["gcd", "gcd-2", "puzzle24"]
