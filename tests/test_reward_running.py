"""How reward functions are called, in worker processes and in the trainer's own."""

import asyncio
import json
import os
import re
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
import yaml
from parts import config_with

from rollgrove import InputError, RunError
from rollgrove.rewards.failures import FailureLimit
from rollgrove.rewards.functions import load_rewards
from rollgrove.rewards.scorer import Scorer
from rollgrove.runtime import Runtime
from rollgrove.types import Group, Prompt, Score, Trajectory

PROMPT = Prompt(3, [1, 2], "2+2?", "4", {"level": 5})
both_ways = pytest.mark.parametrize("workers", [0, 2])


def scores(entries, texts=("a", "bb"), **settings):
    """An entry is a function, or a function with its options."""
    entries = [entry if isinstance(entry, tuple) else (entry, {}) for entry in entries]
    given = {f"given:f{number}": function for number, (function, _) in enumerate(entries)}
    listed = [{"function": name, **options} for name, (_, options) in zip(given, entries, strict=True)]
    config = config_with({"reward": {"functions": listed, **settings}})
    replies = [Trajectory(tokens=[7] * len(text), text=text, finish_reason="stop") for text in texts]

    async def main():
        async with Scorer(load_rewards(config, given, PROMPT.row), None, config.reward) as scorer:
            return await scorer.score(PROMPT, replies)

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

    names = {"text": "completion", "level": "row.level", "truth": "answer", "absent": "row.a.b", "spare": "prompt"}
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
        async def __call__(self, **given):
            return len(given["tokens"]) > 1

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
        (lambda answer: 0, {}, "never sees the reply"),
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

    result = scores([stuck], ["hang"] * 3 + ["fine"], workers=workers, timeout_s=0.5)
    assert [(score.reward, score.timed_out) for score in result] == [(None, True)] * 3 + [(1, False)]
    assert not psutil.Process().children()


def test_a_worker_that_dies_or_spins_in_c_is_replaced():
    def fatal(completion):
        return {"die": lambda: os._exit(7), "spin": lambda: 9**9**9, "exit": sys.exit}.get(completion, lambda: 1)()

    died, spun, exited, fine = scores([fatal], ["die", "spin", "exit", "fine"], workers=1, timeout_s=1)
    assert "exit status 7" in died.error and spun.timed_out and "SystemExit" in exited.error and fine.reward == 1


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

    # The last ones wait longer than the time-out for their turn.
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


def test_a_function_that_cannot_be_sent_names_the_way_out():
    lock = threading.Lock()
    with pytest.raises(InputError, match=r"reward\.workers=0"):
        scores([lambda completion: lock.locked()])


def outcomes(failed, fine):
    return Group(PROMPT, [Trajectory()] * (failed + fine), [Score(None, error="boom")] * failed + [Score(1)] * fine)


def test_the_failure_rate_is_over_the_step_and_the_ones_before():
    def stops(samples, groups, history=()):
        limit = FailureLimit(0.25, samples, [{"samples/scored": 64, "reward/failed": failed} for failed in history])
        try:
            for group in groups:
                limit.check(outcomes(*group))
        except RunError:
            return True
        return False

    assert not stops(64, [(16, 0), (0, 48)]) and stops(64, [(16, 0), (1, 47)])
    assert not stops(64, [(40, 24)], [0, 0, 0]) and stops(64, [(40, 24)], [0, 20, 20])
    assert not stops(64, [(40, 24)], [64, 0, 0, 0])
    assert not stops(8, [(7, 1)]) and stops(8, [(8, 0)])
    assert not stops(2048, [(16, 0)] * 3) and stops(2048, [(16, 0)] * 4)


def test_an_edit_during_the_run_does_not_reach_a_replaced_worker(project):
    code = "import os\ndef digits(completion):\n    if not os.path.exists('edited'):\n        open('edited', 'w')\n"
    code += "        open('rewards.py', 'w').close()\n        os._exit(1)\n    return 5\n"
    (project.path / "rewards.py").write_text(code)
    assert [line["reward/mean"] for line in project.train("reward.workers=1").metrics] == [5, 5]


@both_ways
def test_a_reward_that_always_raises_stops_the_run_with_traceback_and_sample(project, workers):
    (project.path / "rewards.py").write_text("def digits(completion, row):\n    return row['absent']\n")
    with pytest.raises(RunError) as error:
        project.train(f"reward.workers={workers}", "train.steps=50")
    for part in ('rewards.py", line 2', "KeyError: 'absent'", "prompt: '", "reply: '"):
        assert part in str(error.value)
    assert project.lines("run/metrics.jsonl") == []


def test_failed_samples_are_left_out_and_counted(project, capsys):
    run = project.train("reward.max_failure_rate=0.9", reward=lambda tokens: tokens[-1] / (tokens[0] % 3))
    samples = project.lines("run/rollouts/step-000001.jsonl")
    failed = [line for line in samples if line["reward"] is None]
    assert 0 < len(failed) == run.metrics[0]["reward/failed"] < 8
    assert all(line["advantage"] is None and "ZeroDivisionError" in line["reward_error"] for line in failed)
    assert run.metrics[0]["reward/mean"] == pytest.approx(sum(s["reward"] or 0 for s in samples) / (8 - len(failed)))
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_a_reward_that_breaks_midway_loses_no_step(project):
    calls = iter(range(24))
    with pytest.raises(RunError):
        project.train("train.steps=9", "reward.max_failure_rate=0", reward=lambda completion: next(calls))
    assert [path.name for path in (project.path / "run/checkpoints").iterdir()] == ["step-000003"]


def test_a_reward_file_can_import_its_neighbours_and_a_module_can_be_named(project):
    (project.path / "lib").mkdir()
    (project.path / "lib/neighbour_of_reward.py").write_text("BONUS = 5")
    (project.path / "lib/main.py").write_text("from neighbour_of_reward import BONUS\ndef f(completion): return BONUS")
    (project.path / "module_in_cwd.py").write_text("def g(completion): return 2")
    run = project.train("reward.workers=1", "reward.functions=['lib/main.py:f', 'module_in_cwd:g']")
    assert run.metrics[0]["reward/mean"] == 7


def test_a_file_that_fails_to_import_is_explained(project):
    (project.path / "rewards.py").write_text("\nimport absent_package")
    with pytest.raises(InputError, match=r"\(line 2\): ModuleNotFoundError: No module named 'absent_package'"):
        project.train()


@pytest.mark.slow
def test_a_closure_in_a_script_without_a_main_guard(project):
    script = "import rollgrove\nprint('once')\nk = 3\nrun = rollgrove.train('config.yaml', ['reward.workers=2'], "
    script += "reward=lambda completion: k)\nassert run.metrics[0]['reward/mean'] == 3"
    (project.path / "script.py").write_text(script)
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (done.stdout + done.stderr).count("once") == 1


def test_a_reward_that_was_written_for_another_trainer(project, capsys):
    def zipped(completions, answer, **kwargs):
        assert len(answer) == len(completions) and answer[0] == answer[-1]
        return [len(completion) / len(each) for completion, each in zip(completions, answer, strict=True)]

    def by_keyword(completions, **kwargs):
        return [a == b for a, b in zip(completions, kwargs["answer"], strict=False)]

    for reward in (zipped, by_keyword, lambda completions, answer: [*zip(completions, answer, strict=False)]):
        with pytest.raises(InputError, match="seems to expect answer as a list") as refusal:
            project.train(reward=reward)
    cure = yaml.safe_load(re.search(r"arguments: \{.*\}", str(refusal.value))[0])
    sound = [
        lambda completions, answer, tokens: [a == answer or len(b) for a, b in zip(completions, tokens, strict=True)],
        lambda completions, **_: [0] * len(completions),
        "last_number",
    ]
    assert project.train(reward=[{"function": zipped, **cure}, *sound]).metrics[0]["reward/failed"] == 0
    assert "notice" not in capsys.readouterr().out

    doubtful = [lambda completion, ground_truth=None: 0, lambda completions, answer, **_: [0] * len(completions)]
    project.train("output=doubtful", reward=doubtful)
    assert re.search(
        r"(?s)ground_truth, which keeps its default.*seems to expect answer as a list", capsys.readouterr().out
    )
    with pytest.raises(InputError, match=r"rewards\.py:function"):
        project.train("reward.functions=rewards.py")
