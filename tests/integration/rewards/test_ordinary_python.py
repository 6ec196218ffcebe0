"""A reward works as it does under plain Python, unless it takes the one answer for TRL's list of answers."""

import asyncio
import collections
import functools
import itertools
import json
import multiprocessing
import os
import pickle
import signal
import sqlite3
import subprocess
import sys
import threading
import time

import pytest
import yaml
from support.components import config_with

from rollgrove import InputError
from rollgrove.rewards.functions import load_rewards
from rollgrove.rewards.scorer import Scorer
from rollgrove.rewards.signature_checks import signature_notices
from rollgrove.runs import lock
from rollgrove.types import Prompt, Trajectory
from rollgrove.utils.runtime import Runtime, gather


def score_groups(functions, answers, texts, workers=0):
    """Score the texts against all answers at once. A function is an object, or its name in a config."""
    objects = {f"given:f{number}": function for number, function in enumerate(functions) if callable(function)}
    entries = [f"given:f{number}" if callable(function) else function for number, function in enumerate(functions)]
    config = config_with({"reward": {"functions": entries, "workers": workers, "timeout_s": 60}})
    rewards = load_rewards(config, objects, ())
    trajectories = [Trajectory(tokens=[7], text=text, finish_reason="stop") for text in texts]

    async def main():
        async with Scorer(rewards, None, config.reward) as scorer:
            return await gather(scorer.score(Prompt(0, [1], "?", answer, {}), trajectories) for answer in answers)

    return Runtime().run(main())


def scores(functions, answer="42", texts=("1", "42", "24", "x"), workers=0):
    """Return each function's rewards for the texts."""
    (group,) = score_groups(functions, [answer], texts, workers)
    assert [score.error for score in group.scores] == [None] * len(texts)
    return [[score.fields[name] for score in group.scores] for name in group.scores[0].fields]


def not_copyable(function):
    """Wrap a function so that it is tested in this process, which saves the start of a worker."""
    wrapped = functools.partial(function)
    wrapped.lock = threading.Lock()
    return wrapped


def prefilled(completions, answer):
    rewards = [0.0] * len(completions)
    for index, (completion, gold) in enumerate(zip(map(str.strip, completions), answer, strict=False)):
        rewards[index] = float(completion == gold)
    return rewards


def answer_first(completions, answer):
    rewards = [0.0] * len(completions)
    for index, gold in enumerate(answer):
        rewards[index] = float(completions[index] == gold)
    return rewards


def normalised_first(completions, answer):
    golds = [gold.strip() for gold in answer]
    return [completion == gold for completion, gold in zip(completions, golds, strict=False)]


def forgiving(completions, answer):
    rewards = []
    for index, completion in enumerate(completions):
        try:
            rewards.append(int(completion) == int(answer[index]))
        except (ValueError, IndexError):
            rewards.append(0)
    return rewards


async def awaited(completions, **kwargs):
    return [completion == gold for completion, gold in zip(completions, kwargs["answer"], strict=False)]


@functools.cache
def digits_of(answer):
    return [letter for letter in answer if letter.isdigit()]


def takes_both_forms(completions, answer):
    golds = [answer] * len(completions) if type(answer) is str else answer
    return [completion == gold for completion, gold in zip(completions, golds, strict=False)]


PAIRING = [
    lambda completions, answer: [text == gold for text, gold in zip(completions, answer, strict=False)],
    lambda completions, answer: [text == gold for gold, text in zip(answer, completions, strict=True)],
    lambda completions, **kwargs: [text == kwargs["answer"][index] for index, text in enumerate(completions)],
    lambda completions, answer: [completions[index] == gold for index, gold in enumerate(answer)],
    lambda completions, answer: map(str.__eq__, completions, answer),
    prefilled,
    answer_first,
    normalised_first,
    forgiving,
    awaited,
]
HONEST = [
    lambda completions, answer: [text == gold for text, gold in zip(completions, itertools.repeat(answer))],
    lambda completions, answer: [sum(map(str.__eq__, text, answer)) for text in completions],
    lambda completions, answer: [len(set(text) & set(answer)) for text in completions],
    lambda completions, answer: [text[0] == answer[0] or text[-1] == answer[-1] for text in completions],
    lambda completions, answer: [collections.Counter(text) == collections.Counter(answer) for text in completions],
    lambda completions, answer: [any(letter in text for letter in answer) for text in completions],
    lambda completions, answer: [text in [answer[i] for i in range(len(answer))] for text in completions],
    lambda completions, answer: [len(yaml.safe_dump(answer))] * len(completions),
    lambda completions, **kwargs: [type(pickle.loads(pickle.dumps(kwargs["answer"]))) is str] * len(completions),
    lambda completions, answer: (len(json.dumps(answer)) for _ in completions),
    lambda completions, answer: [len(digits_of(answer))] * len(completions),
    takes_both_forms,
]
# Fewer letters than the group has completions, as many, and more.
ANSWERS = ["7", "42", "1234", "123456"]


@pytest.mark.parametrize("answer", ANSWERS)
def test_pairing_completions_with_letters_is_caught(answer):
    for function in PAIRING:
        with pytest.raises(InputError, match=r"seems to expect answer as a list.*answer: \[answer\]"):
            scores([not_copyable(function)], answer)


def test_pairing_is_caught_in_a_worker_and_in_a_group_of_one():
    with pytest.raises(InputError, match="one letter of the answer"):
        scores(
            [lambda completions, answer: [completions[i] == answer[i] for i in range(len(completions))]],
            texts=["4"],
            workers=1,
        )


@pytest.mark.parametrize("answer", ANSWERS)
def test_honest_uses_of_the_letters_score_as_in_a_plain_call(answer):
    texts = ["1", "42", "24", "x"]
    digits_of.cache_clear()
    scored = scores(list(map(not_copyable, HONEST)), answer, texts)
    assert scored == [list(function(completions=texts, answer=answer)) for function in HONEST]


def test_a_reward_with_state_gets_each_group_once():
    seen = []

    def counts_letters(completions, answer):
        seen.append(str(answer))
        return [len(set(answer))] * len(completions)

    def needs_numbers(completions, answer):
        seen.append(str(answer))
        return [int(completion) for completion in completions]

    for function in (counts_letters, needs_numbers):
        seen.clear()
        score_groups([function], ["42", "123"], ["1", "x"])
        assert seen == ["42", "123"]


def test_all_waiting_groups_get_a_plain_string_if_a_library_needs_one():
    groups = score_groups([lambda completions, answer: [len(yaml.safe_dump(answer))]], ["1", "22", "333"], ["x"])
    assert [group.scores[0].reward for group in groups] == [4, 5, 6]


def test_an_ordinary_failure_is_not_repeated_in_this_process(capsys):
    calls_here = []

    def looks_up(completion):
        calls_here.append(completion)
        return {"known": 1}[completion]

    (group,) = score_groups([looks_up], ["42"], ["other", "known", "other"], workers=1)
    assert [score.reward for score in group.scores] == [None, 1, None]
    assert calls_here == [] and "notice" not in capsys.readouterr().err

    (group,) = score_groups([looks_up], ["42"], ["other"] * 4, workers=1)
    assert calls_here == ["other"] and all("KeyError" in score.error for score in group.scores)


def test_an_annotation_says_what_a_function_expects():
    calls = []

    def text(completions, answer: str, **_):
        calls.append(type(answer))
        return [len(set(answer))] * len(completions)

    def first_of_list(completions, answer: list[str]):
        return [completion == answer[0] for completion in completions]

    assert scores([text]) == [[2] * 4] and calls == [str]
    with pytest.raises(InputError, match="as a list"):
        scores([first_of_list])
    config = config_with({"reward.functions": ["given:a", "given:b"]})
    rewards = load_rewards(config, {"given:a": text, "given:b": first_of_list}, ())
    assert [len(signature_notices(reward)) for reward in rewards] == [0, 1]


def test_what_cannot_be_copied_to_a_worker_runs_in_this_process(capsys):
    thread_lock = threading.Lock()
    numbers = (number for number in itertools.count())
    database = sqlite3.connect(":memory:")
    parent = os.getpid()

    def with_alarm(completion):
        with thread_lock:
            signal.signal(signal.SIGALRM, signal.signal(signal.SIGALRM, signal.SIG_IGN))
        return 3

    def with_empty_cell(completion):
        return never_assigned if completion == "never" else os.getpid() != parent

    functions = [
        lambda completion: next(numbers),
        lambda completion: database.execute("select length(?)", [completion]).fetchone()[0],
        with_alarm,
        with_empty_cell,
    ]
    assert scores(functions, workers=1) == [[0, 1, 2, 3], [1, 2, 2, 1], [3] * 4, [1] * 4]
    notices = capsys.readouterr().err
    assert notices.count("runs in the trainer's process") == 3 and notices.count("your program's own thread") == 2
    database.close()
    if not functions:
        never_assigned = 0


def test_a_function_that_a_worker_cannot_load_runs_in_this_process():
    class Client:
        def __reduce__(self):
            return int, ("only works where it was made",)

        def __call__(self, completion):
            return len(completion)

    assert scores([Client()], workers=1) == [[1, 2, 2, 1]]


def test_async_habits():
    loops = set()

    async def on_one_loop(completion):
        loops.add(asyncio.get_running_loop())
        return len(loops)

    functions = [lambda completion: on_one_loop(completion), lambda completion: asyncio.run(asyncio.sleep(0, 5))]
    assert scores(functions) == [[1] * 4, [5] * 4]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_forked_child_can_be_terminated(workers):
    def with_time_limit(completion):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[30])
        child.start()
        child.terminate()
        child.join()
        return child.exitcode

    assert scores([with_time_limit], texts=["a"], workers=workers) == [[-signal.SIGTERM]]


def test_a_forked_child_does_not_keep_the_run_folder_locked(tmp_path):
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[30])
    try:
        with lock.locked(tmp_path):
            child.start()
        with lock.locked(tmp_path):
            assert child.is_alive()
    finally:
        child.kill()
        child.join()


POOL_FILE = """
import multiprocessing
from own_helpers import BONUS

def length(text):
    return len(text) + BONUS

def score(completions):
    with multiprocessing.get_context({method!r}).Pool(1) as pool:
        return pool.map(length, completions)
"""


def test_reward_files_have_their_own_neighbours_and_can_start_pools(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for method, bonus in (("fork", 10), ("spawn", 20)):
        (tmp_path / method).mkdir()
        (tmp_path / method / "own_helpers.py").write_text(f"BONUS = {bonus}")
        (tmp_path / method / f"with_{method}.py").write_text(POOL_FILE.format(method=method))
    functions = [f"{tmp_path}/{method}/with_{method}.py:score" for method in ("fork", "spawn")]
    assert scores(functions, texts=["a"], workers=1) == [[11], [21]]


SCRIPT = """
import multiprocessing
import graded
from rollgrove import load_config
from rollgrove.rewards.functions import load_rewards
from rollgrove.rewards.scorer import Scorer
from rollgrove.types import Prompt, Trajectory
from rollgrove.utils.runtime import Runtime

def length(text):
    return len(text)

def by_name(completion):
    return globals()["length"](completion) + 1

def pooled(completions):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.map(length, completions)

async def main():
    functions = {"given:pooled": pooled, "given:graded": graded.score, "given:by_name": by_name}
    reward = {"functions": list(functions), "workers": 1}
    config = load_config({"model": {"path": "m"}, "data": {"train": "d"}, "reward": reward})
    async with Scorer(load_rewards(config, functions, ()), None, config.reward) as scorer:
        group = await scorer.score(Prompt(0, [1], "?", None, {}), [Trajectory(text="abc")])
    print(group.scores[0].fields)

graded.POINTS = 7
Runtime().run(main())
"""


def test_a_scripts_own_functions_and_settings_reach_its_rewards(tmp_path):
    (tmp_path / "graded.py").write_text("POINTS = 1\ndef score(completion):\n    return POINTS\n")
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert done.stdout == "{'pooled': 3.0, 'graded': 7.0, 'by_name': 4.0}\n", done.stderr
