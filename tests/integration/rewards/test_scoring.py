"""How reward functions are called, in worker processes and in the trainer's own."""

import asyncio
import json
import logging
import os
import re
import sys
import threading
import time

import numpy as np
import psutil
import pytest
from support.components import config_with
from support.rewards import both_ways

from rollgrove import InputError, RunError
from rollgrove.rewards.failures import FailureLimit
from rollgrove.rewards.functions import load_rewards
from rollgrove.rewards.scorer import Scorer
from rollgrove.types import Group, Prompt, Score, Trajectory
from rollgrove.utils.runtime import Runtime

PROMPT = Prompt(3, [1, 2], "2+2?", "4", {"level": 5})


def scores(entries, texts=("a", "bb"), **settings):
    """Score the texts. An entry is a function, or a pair of a function and its options."""
    entries = [entry if isinstance(entry, tuple) else (entry, {}) for entry in entries]
    user_functions = {f"given:f{number}": function for number, (function, _) in enumerate(entries)}
    listed = [{"function": name, **options} for name, (_, options) in zip(user_functions, entries, strict=True)]
    config = config_with({"reward": {"functions": listed, **settings}})
    completions = [Trajectory(tokens=[7] * len(text), text=text, finish_reason="stop") for text in texts]

    async def main():
        async with Scorer(load_rewards(config, user_functions, PROMPT.row), None, config.reward) as scorer:
            return await scorer.score(PROMPT, completions)

    return Runtime().run(main()).scores


def rewards(*arguments, **options):
    return [score.reward for score in scores(*arguments, **options)]


@both_ways
def test_parameters_are_filled_by_name(workers):
    def echo(row, finish_reason, tokens, answer, prompt, completion, extra, *, unfilled=9):
        return {
            "score": 1,
            "saw": json.dumps([completion, prompt, answer, row, tokens, finish_reason, extra, unfilled]),
        }

    score = scores([(echo, {"kwargs": {"extra": [8]}})], workers=workers)[1]
    assert json.loads(score.fields["f0/saw"]) == ["bb", "2+2?", "4", {"level": 5}, [7, 7], "stop", [8], 9]


@both_ways
def test_arguments_fill_parameters_of_other_names(workers):
    def one(text, level, truth, absent):
        return {"score": 1, "saw": json.dumps([text, level, truth, absent])}

    def many(texts, levels, answer="unfilled"):
        return [{"score": 1, "saw": json.dumps([texts, levels, answer])}] * 2

    names = {"text": "completion", "level": "row.level", "truth": "answer", "absent": "row.a.b", "unused": "prompt"}
    entries = [(one, {"arguments": names}), (many, {"arguments": {"texts": "completions", "levels": ["row.level"]}})]
    fields = scores(entries, workers=workers)[1].fields
    assert json.loads(fields["f0/saw"]) == ["bb", 5, "4", None]
    assert json.loads(fields["f1/saw"]) == [["a", "bb"], [5, 5], "unfilled"]
    with pytest.raises(InputError, match="Did you mean completion"):
        scores([(one, {"arguments": names | {"text": "complexion"}})])


@both_ways
def test_kinds_of_function_combine_by_weight(workers):
    async def awaited(completion):
        return np.float32(0.5)

    class Callable:
        async def __call__(self, **kwargs):
            return len(kwargs["tokens"]) > 1

    entries = [
        (lambda completion: len(completion), {"weight": 10}),
        (lambda completions, tokens: np.array([len(completions), len(tokens[1])]), {"weight": -1}),
        awaited,
        Callable(),
        (lambda completion: awaited(completion), {"weight": 0}),
        lambda completion: None,
    ]
    first, second = scores(entries, workers=workers)
    assert (first.reward, second.reward) == (8.5, 19.5)
    assert first.fields == {"f0": 1, "f1": 2, "f2": 0.5, "f3": 0, "f4": 0.5, "f5": None}


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), "1", [1], {"points": 1}, {"score": "x"}, 10**400, 1j])
def test_what_is_not_a_finite_number_is_a_failure_and_not_zero(bad):
    first, second = scores([lambda completion: bad if completion == "a" else 1, lambda completion: 1], workers=0)
    assert (first.reward, second.reward) == (None, 2) and "f0 failed: it returned" in first.error


def test_none_is_no_failure_and_a_short_list_is_one():
    assert [(s.reward, s.error) for s in scores([lambda completion: None], workers=0)] == [(None, None)] * 2
    assert all("for 2 completions" in score.error for score in scores([lambda completions: [1]], workers=0))


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda completion, level: 0, {}, r"row\['level'\]"),
        (lambda completoin: 0, {}, "Did you mean completion?"),
        (lambda completion, /: 0, {}, "by position only"),
        (lambda answer: 0, {}, "never sees the completion"),
        (lambda completion, completions: 0, {}, "nothing fills"),
        (lambda completion, scale=1: 0, {"kwargs": {"scael": 2}}, "Did you mean scale?"),
        (lambda completion, answer: 0, {"kwargs": {"answer": 2}}, "filled from each sample"),
        (lambda completion: 0, {"concurrency": 2}, "is not async"),
    ],
)
def test_a_function_that_cannot_be_called_is_refused(function, options, message):
    with pytest.raises(InputError, match=message):
        scores([(function, options)])


@both_ways
def test_a_function_that_never_returns_on_more_samples_than_workers(workers):
    def stuck(completion):
        if completion == "hang":
            threading.Event().wait()
        return 1

    children_before = set(psutil.Process().children())  # the warm server, if an earlier test has started it
    result = scores([stuck], ["hang"] * 3 + ["fine"], workers=workers, timeout_s=0.5)
    assert [(score.reward, score.timed_out) for score in result] == [(None, True)] * 3 + [(1, False)]
    assert not set(psutil.Process().children()) - children_before


def test_a_worker_that_dies_or_spins_in_c_is_replaced():
    def fatal(completion):
        return {"die": lambda: os._exit(7), "spin": lambda: 9**9**9, "exit": sys.exit}.get(completion, lambda: 1)()

    died, spun, exited, fine = scores([fatal], ["die", "spin", "exit", "fine"], workers=1, timeout_s=1)
    assert "exit status 7" in died.error and spun.timed_out and "SystemExit" in exited.error and fine.reward == 1


def test_the_log_shows_a_worker_that_hangs_and_its_replacement(caplog):
    caplog.set_level(logging.INFO, "rollgrove")
    scores([lambda completion: completion != "hang" or time.sleep(100)], ["hang", "fine"], workers=1, timeout_s=1)
    first_pid, second_pid = re.findall(r"starting a reward worker \(pid (\d+)\) for f0", caplog.text)
    assert f"(pid {first_pid}) gave no result within 1 s" in caplog.text
    assert f"(pid {second_pid}) is ready after" in caplog.text


def test_workers_call_on_their_main_thread():
    parent = os.getpid()
    assert rewards(
        [lambda completion: threading.current_thread() is threading.main_thread() and os.getpid() != parent]
    ) == [1, 1]


@both_ways
def test_async_functions_run_together_up_to_their_limit(workers):
    state = {"running": 0, "most": 0}

    async def crowd(completion):
        state["running"] += 1
        await asyncio.sleep(0.2)
        state["most"] = max(state["most"], state["running"])
        state["running"] -= 1
        return state["most"]

    # The last ones wait longer than the timeout for a free slot.
    assert rewards([(crowd, {"concurrency": 3})], ["x"] * 21, workers=workers, timeout_s=1)[-1] == 3


@both_ways
def test_one_slow_async_call_fails_alone(workers):
    async def slow(completion):
        await asyncio.sleep(100 if completion == "a" else 0)
        return 1

    first, second = scores([slow], workers=workers, timeout_s=0.3)
    assert first.timed_out and second.reward == 1


def test_an_async_function_that_blocks_its_loop_is_ended():
    async def blocking(completion):
        time.sleep(100)  # noqa: ASYNC251

    assert all(score.timed_out for score in scores([blocking], timeout_s=0.1))


def test_in_process_functions_keep_state_but_cannot_change_the_samples():
    seen = []

    def stateful(tokens, row):
        seen.append((len(tokens), dict(row)))
        tokens.clear()
        row.clear()
        return 0

    scores([stateful, stateful], ["ab"], workers=0)
    assert seen == [(2, {"level": 5})] * 2


def group_with(failed, fine):
    return Group(PROMPT, [Trajectory()] * (failed + fine), [Score(None, error="boom")] * failed + [Score(1)] * fine)


def test_the_failure_rate_is_over_the_step_and_the_ones_before():
    def stops(samples, groups, history=()):
        limit = FailureLimit(0.25, samples, [{"samples/scored": 64, "reward/failed": failed} for failed in history])
        try:
            for group in groups:
                limit.check(group_with(*group))
        except RunError:
            return True
        return False

    assert not stops(64, [(16, 0), (0, 48)]) and stops(64, [(16, 0), (1, 47)])
    assert not stops(64, [(40, 24)], [0, 0, 0]) and stops(64, [(40, 24)], [0, 20, 20])
    assert not stops(64, [(40, 24)], [64, 0, 0, 0])
    assert not stops(8, [(7, 1)]) and stops(8, [(8, 0)])
    assert not stops(2048, [(16, 0)] * 3) and stops(2048, [(16, 0)] * 4)
