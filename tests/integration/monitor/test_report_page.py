"""The report's page, as a user reads and operates it. The main tests run in Firefox as well as in Chromium."""

import json
import random
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from support import browsers
from support.damage import write_zeros
from support.episodes import letters
from support.models import tiny_model
from support.paths import TESTS
from support.project import signal_at
from support.run_folders import make_group, write_run

import rollgrove
from rollgrove.errors import Interrupted
from rollgrove.learner.worker import LearnerWorker
from rollgrove.monitor.report import page as report_page
from rollgrove.monitor.report.page import write_report
from rollgrove.runs import lock
from rollgrove.types import Episode, Vote
from rollgrove.utils.thinking import CompletionParts

MARKUP = '<img src=x onerror="document.title=1">'
TEMPLATE = "Solve the following problem step by step, and put the final answer in a box. " * 5
VERSION_1 = TESTS / "stored"

in_both_browsers = pytest.mark.parametrize("page", ["chromium", "firefox"], indirect=True)


@pytest.fixture(scope="module")
def chromium():
    with browsers.chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def firefox():
    with browsers.firefox() as browser:
        yield browser


@pytest.fixture
def page(request, tmp_path, monkeypatch):
    browser = request.getfixturevalue(getattr(request, "param", "chromium"))
    monkeypatch.chdir(tmp_path)
    yield browser
    assert not browser.problems and not browser.count("img")


def compare(*names):
    write_report([Path(name) for name in names], Path("compared.html"))
    return "compared.html"


def report_as_version_1(path):
    """Return the report of a copy of a run, whose samples have only the fields that the first release saved."""
    path = shutil.copytree(path, "older")
    stored = VERSION_1 / "format-1/parts/rollouts/step-000001.jsonl"
    old_fields = {*json.loads(stored.read_text().splitlines()[0]), "turns"}
    for file in Path(path).glob("rollouts/*"):
        samples = [json.loads(line) for line in file.read_text().splitlines()]
        file.write_text("".join(json.dumps({key: s[key] for key in s if key in old_fields}) + "\n" for s in samples))
    return compare(path)


@in_both_browsers
def test_the_top_of_the_page_has_the_error_its_step_and_the_checkpoint(page, project):
    def fail_in_step_two(record):
        if record["step"] == 2:
            raise ValueError(MARKUP)

    with pytest.raises(Exception, match="onerror"):
        project.train("train.steps=5", callback=fail_in_step_two)
    page.open("run/report.html")
    assert page.text(".headline") == "Failed at step 2, while running the callbacks"
    assert MARKUP in page.text(".cause") and "checkpoint of step 2" in page.text(".resume")
    assert page.each(".outcome", "node.getBoundingClientRect().bottom < innerHeight") == [True]
    page.click(".outcome summary")
    assert "in fail_in_step_two" in page.text(".outcome details pre")


def test_the_top_of_the_page_names_the_signal(page, project, monkeypatch):
    signal_at(monkeypatch, LearnerWorker, "train", 1, signal.SIGUSR1)
    with pytest.raises(Interrupted):
        project.train()
    page.open("run/report.html")
    assert page.text(".headline") == "Stopped by SIGUSR1 at step 1, while training"
    assert "no checkpoint" in page.text(".resume") and not page.count(".outcome details")


def test_only_an_intact_checkpoint_is_offered_and_damaged_lines_are_noted(page, project, monkeypatch):
    signal_at(monkeypatch, LearnerWorker, "train", 3)
    with pytest.raises(Interrupted):
        project.train("train.steps=5", "checkpoint={every: 1, keep: 2}")
    write_zeros(Path("run/checkpoints/step-000002/tensors-0000.safetensors"))
    write_zeros(Path("run/metrics.jsonl"), position=0)
    page.open(compare("run"))
    assert "checkpoint of step 1" in page.text(".resume") and "step-000002 is damaged" in page.text(".damage")
    assert "metrics.jsonl has damaged lines" in page.text("#omitted")

    write_zeros(Path("run/checkpoints/step-000001/tensors-0000.safetensors"))
    page.open(compare("run"))
    assert "no checkpoint" in page.text(".resume") and "step-000001 is damaged" in page.text(".damage")


def test_a_killed_run_is_told_from_an_active_one(page, monkeypatch):
    write_run("run", groups={step: [make_group(0, [0, 1])] for step in (1, 2, 3)}, stop_reason=None)
    shutil.copytree(VERSION_1 / "49cc34d/sync/checkpoints", "run/checkpoints")
    Path("run/logs").mkdir()
    Path("run/logs/rollgrove.log").write_text("step 4: rollouts finished\nstep 4: training started\n")
    with monkeypatch.context() as patch:
        patch.setattr(lock, "_HEARTBEAT_SECONDS", 0.3)
        with lock.locked(Path("run")):
            page.open(compare("run"))
    assert "In progress" in page.text(".top") and not page.count(".outcome")

    program = "import os, pathlib; from rollgrove.runs.lock import locked\n"
    program += "with locked(pathlib.Path('run')): os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    monkeypatch.setattr(lock, "_HEARTBEAT_SECONDS", 0.01)
    page.open(compare("run"))
    assert page.text(".headline") == "Killed after step 3" and "checkpoint of step 2" in page.text(".resume")
    page.click(".outcome summary")
    assert page.text(".outcome pre").endswith("step 4: training started")


@in_both_browsers
def test_a_thinned_step_has_its_worst_its_best_and_its_failed_and_says_how_many(page, monkeypatch):
    groups = [make_group(row, [0.4, 0.6], ["x" * 3000] * 2) for row in range(32)]
    groups[29] = make_group(29, [0.5, -7], ["x" * 3000, "the worst" + "x" * 3000])
    groups[30] = make_group(30, [9, 0.5], ["the best" + "x" * 3000, "x" * 3000])
    groups[31] = make_group(31, [0.5, None], ["x" * 3000] * 2)
    monkeypatch.setattr(report_page, "_MAX_CONTENT_BYTES", 300_000)
    page.open(write_run("run", groups=dict.fromkeys((1, 2, 3), groups), megabytes=0.145))

    num_saved = len(Path("run/rollouts/step-000003.jsonl").read_text().splitlines()) // 2
    page.fill("[name=firstStep]", "3")
    num_shown = page.count(".row")
    assert 3 < num_shown < num_saved < 32
    assert page.texts(".groups h3") == [f"Step 3: {num_shown} of 32 groups"]
    assert f"log.rollout_mb let the run save {num_saved}" in page.text(".title")
    for order, start in (("worst", "the worst"), ("best", "the best")):
        page.select("[name=order]", order)
        assert page.text(".completion").startswith(start) and f"{num_shown} of 32 groups" in page.text(".title")
    page.click("[name=failed]")
    assert page.count(".row") == 1 and page.text(".error") == "ValueError: no score"


def test_an_episode_shows_the_conversation_as_the_model_saw_it(page, project):
    observation = " ".join(f"line {number}" for number in range(20))
    openings = iter(range(100))

    class Game:
        def reset(self, row):
            if row["kind"] == "adds":
                return "You are in a cellar."
            return [{"role": "user", "content": f"A new game, number {next(openings)}. {MARKUP}"}]

        def step(self, completion):
            return observation, len(completion)

    tokenizer = letters()
    model = tiny_model(vocab_size=len(tokenizer))
    rows = [{"prompt": f"row that {kind}", "kind": kind} for kind in ("adds", "replaces")]
    settings = {
        "train.steps": 1,
        "data.system_prompt": "Be brief.",
        "rollout": {"samples_per_prompt": 2, "max_new_tokens": 300, "stop": list("abcdefghijklmnopqrstuvwxyz")},
        "episode": {"max_turns": 2, "max_turn_tokens": 60},
    }
    rollgrove.train("config.yaml", settings, data=rows, environment=Game, model=model, tokenizer=tokenizer)
    page.open("run/report.html")

    page.fill("[name=text]", "cellar")
    assert page.texts(".opening .turn") == ["system\nBe brief.", "user\nrow that adds\n\nYou are in a cellar."]
    assert page.texts(".completion .given pre") == [observation] * 2
    page.click(".rendered summary")
    sample = next(sample for sample in project.samples("run") if sample["row_index"] == 0)
    assert page.texts(".rendered pre") == [tokenizer.decode(sample["prompt_tokens"])]

    page.fill("[name=text]", "A new game")
    shown = page.texts(".sample .opening .turn:last-of-type pre")
    assert sorted(shown) == [f"A new game, number {number}. {MARKUP}" for number in (0, 1)]
    assert "row that replaces" not in page.text("#samples")

    page.open(report_as_version_1("run"))
    assert "saved only the row's prompt" in page.text(".body") and page.count(".completion .turn") == 6


def test_a_truncated_prompt_is_shown_as_the_model_saw_it(page, project):
    rows = [{"prompt": "123456789+1="}]
    project.train("train={steps: 1, prompts_per_step: 1}", "data={max_prompt_tokens: 8, overlong: cut_left}", data=rows)
    page.open("run/report.html")
    assert "cut or changed" in page.text(".rendered summary") and page.text(".rendered pre").startswith("<user>89+1=")


def test_a_long_episode_has_every_turn_whole(page):
    turns = [{"role": ("assistant", "tool")[index % 2], "content": f"{index} " * 1500 + "end"} for index in range(45)]
    group = make_group(0, [1])
    group.trajectories[0].episode = Episode(group.prompt.tokens, turns)
    page.open(write_run("run", groups={1: [group]}))
    assert page.texts(".completion pre") == [turn["content"] for turn in turns]


def test_a_comparison_shows_where_long_values_differ_and_names_changed_code(page):
    prompt = " ".join(f"Rule {number} applies." for number in range(300))
    code = {"grade": "aaaa1111", "brevity": "cccc3333"}
    changed_prompt = prompt.replace("Rule 150 applies", "Rule 150 lapses").replace("Rule 280 ", f"Rule {MARKUP} ")
    write_run("a", settings={"data.system_prompt": prompt}, plan={"code_digests": code})
    write_run("b", settings={"data.system_prompt": changed_prompt}, plan={"code_digests": code | {"grade": "bbbb2222"}})
    page.open(compare("a", "b"))
    assert page.texts("#differences th") == ["data.system_prompt", "The code of grade"]
    assert [text.strip() for text in page.texts("#differences mark")] == ["applies", "280", "lapses", MARKUP]
    assert "Rule 150 lapses" in page.text("#differences") and len(page.text("#differences")) < 1500


def test_each_figure_of_a_stopped_run_names_its_steps(page):
    metrics = [{"step": step, "reward/mean": step % 2 + (step > 20)} for step in range(1, 28)]
    for step, reward in ((10, 0.25), (20, 0.5)):
        metrics[step - 1] |= {"eval/reward": reward, "eval/test_id": 1}
    page.open(write_run("run", metrics=metrics, plan={"steps": 100}, stop_reason="interrupted"))
    steps, training, evaluation, *_ = (" ".join(text.split()) for text in page.texts(".tiles dd"))
    assert steps == "27 of 100"
    assert training == "0.6 steps 1\N{EN DASH}5 → 1.6 steps 23\N{EN DASH}27"
    assert evaluation == "0.25 step 10 → 0.5 step 20 Not evaluated after step 20"


@in_both_browsers
def test_long_completions_are_whole_and_wide_with_their_thinking_folded(page):
    thinking = "Let me think again. " * 2000
    response = " ".join(f"Sentence {number}." for number in range(1000))
    texts = [f"<think>{thinking}</think>{response}", "<think>never done\n", "analysismaybe 7final42"]
    groups = [make_group(row, [1, 0, 0], texts, f"{TEMPLATE}What is {row}00 squared? {TEMPLATE}") for row in range(6)]
    groups[0].trajectories[2].parts = CompletionParts("maybe 7", "42")  # its markers were special tokens
    page.open(write_run("run", groups={1: groups}))

    assert [f"What is {row}00 squared?" in text[:40] for row, text in enumerate(page.texts(".preview"))] == [True] * 6
    assert min(page.each(".sample", "node.offsetWidth")) > 0.95 * page.each("#samples", "node.offsetWidth")[0]
    assert page.texts(".completion pre") == [response, "42"]
    assert page.each(".completion", "node.scrollHeight <= node.clientHeight") == [True] * 3
    assert "ended before its thinking did" in page.texts(".sample")[1]
    page.click(".thinking summary")
    assert page.texts(".thinking pre") == [f"<think>{thinking}</think>"]
    page.click("[name=thinking]")
    assert len(page.texts(".thinking pre")) == 3


def test_the_thinking_of_version_1_samples_is_found_in_their_text(page):
    write_run("run", groups={1: [make_group(0, [0, 1], ["<think>a guess</think>Paris", "Rome"])]})
    page.open(report_as_version_1("run"))
    assert page.texts(".completion pre") == ["Paris", "Rome"] and page.count(".thinking") == 1


def test_the_order_sorts_the_groups_and_their_cards(page):
    page.open(write_run("run", groups={1: [make_group(0, [0.5, 0.7]), make_group(1, [0.6, None, 0.9, 0.1])]}))
    page.select("[name=order]", "worst")
    assert page.texts(".preview") == ["question 1", "question 0"]
    assert page.texts(".sample header b") == ["reward 0.1", "reward 0.6", "reward 0.9", "failed"]
    page.select("[name=order]", "best")
    assert page.texts(".sample header b") == ["reward 0.9", "reward 0.6", "reward 0.1", "failed"]


def write_steps_of_different_heights():
    def groups_of(step):
        return [make_group(row, [0, 2 / 3], ["line\n" * (200 if step % 2 else 1)] * 2) for row in range(12)]

    return write_run("run", groups={step: groups_of(step) for step in range(1, 6)})


def selected_group(page):
    return page.text(".title span").replace(" · train, row_index", ", row")


@in_both_browsers
def test_stepping_keeps_the_place_and_the_focus(page):
    page.open(write_steps_of_different_heights())
    page.js("document.querySelector('.groups').scrollIntoView()")
    page.click(".row", 1)
    place = page.js("scrollY")
    for key, expected in [
        ("ArrowDown", "Step 5, row 2"),
        ("ArrowLeft", "Step 4, row 2"),
        ("ArrowUp", "Step 4, row 1"),
        ("ArrowRight", "Step 5, row 1"),
        ("ArrowRight", "Step 5, row 1"),
    ]:
        page.press(key)
        assert (selected_group(page), page.js("scrollY")) == (expected, place)
        assert page.js("document.activeElement.matches('.row[aria-pressed=true]')")

    for selector, index, expected in [(".previous", 0, "Step 4, row 1"), (".history button", 0, "Step 1, row 1")]:
        page.click(selector, index)
        assert (selected_group(page), page.js("scrollY")) == (expected, place)
        assert page.js(f"document.activeElement.matches('{selector}')")
    page.press("ArrowRight")
    assert (selected_group(page), page.js("scrollY")) == ("Step 2, row 1", place)
    assert page.js("document.activeElement.matches('.history [aria-pressed=true]')")
    page.reload()
    assert selected_group(page) == "Step 2, row 1"


@in_both_browsers
def test_filters_find_rounded_rewards_and_survive_a_reload(page):
    page.open(write_steps_of_different_heights())
    fields = {"text": "line", "firstStep": "3", "lastStep": "3", "lowestReward": "0.667", "highestReward": "0.667"}
    for name, text in fields.items():
        page.fill(f"[name={name}]", text)
    page.select("[name=order]", "best")
    page.click(".row", 4)
    page.press("ArrowLeft")  # a filter for one step moves along
    page.click("nav a")
    page.reload()

    shown = dict(page.each("#samples input, #samples select", "[node.name, node.value]"))
    assert (fields | {"firstStep": "2", "lastStep": "2", "order": "best"}).items() <= shown.items()
    assert (page.count(".row"), selected_group(page)) == (12, "Step 2, row 4")
    assert page.texts(".sample:not(.dimmed) header b") == ["reward 0.667"]


def test_a_mistyped_address_still_shows_the_report(page):
    fragment = "#group=9-x&order=upward&run=7&smoothing=much&chart=constructor&firstStep=abc"
    page.open(write_steps_of_different_heights(), fragment=fragment)
    assert (page.count(".row"), selected_group(page)) == (60, "Step 5, row 0")


def test_a_ttrl_group_has_its_tally_and_its_label(page):
    votes = ["1/2", "7", "0.5", None, "1/2", "7"]
    vote = Vote("1/2", votes, 3, 0, {"label_accuracy": 0.0}, tally=[("1/2", 3), ("7", 2)], label=7)
    labelled = replace(make_group(0, [1, 0]), vote=vote)
    unlabelled = replace(make_group(1, [1, 0]), vote=replace(vote, metrics={}, label=None))
    page.open(write_run("run", groups={1: [labelled, unlabelled]}))
    assert [text.split() for text in page.texts(".tally li")] == [
        ["1/2", "majority", "3"],
        ["7", "2"],
        ["no", "answer", "1"],
    ]
    assert page.text(".label") == "True label: 7 The majority is wrong."
    page.click(".row", 1)
    assert page.count(".tally li") == 3 and not page.count(".label")


def test_version_1_runs_give_a_whole_report(page):
    shutil.copytree(VERSION_1 / "49cc34d/sync", "stopped")
    shutil.copytree(VERSION_1 / "format-1/parts", "votes")
    page.open(compare("stopped"))
    assert page.text(".headline") == "Interrupted after step 2" and "checkpoint of step 2" in page.text(".resume")
    assert "Step 2: 2 of 2 groups" in page.texts(".groups h3") and page.count(".sample") and page.count("canvas")

    page.open(compare("votes"))
    page.select("[name=kind]", "training")
    assert sum(map(int, page.texts(".tally b"))) == 4 and not page.count(".label")

    write_run("new", plan={"reward_code": "another kind", "code_digests": {"digits": "aaaa"}})
    page.open(compare("stopped", "new"))
    assert not [name for name in page.texts("#differences th") if "code of" in name]
    assert not {"model.export_dtype", "data.chat_columns"} & set(page.texts("#differences th"))  # newer, at defaults
    assert page.text("#differences .warning").endswith("can't be compared by function.")


def legend(page):
    return [f"{name} {value}" for name, value in zip(page.texts(".u-label"), page.texts(".u-value"), strict=True)]


def test_scores_that_are_not_comparable_are_separate_curves(page):
    changes = {1: {}, 2: {}, 3: {"eval/version": 2}, 4: {"eval/version": 2, "eval/test_id": 8}}
    metrics = [
        {"step": step, "eval/reward": step, "eval/pass@1": step / 10, "eval/test_id": 7} | change
        for step, change in changes.items()
    ]
    page.open(write_run("run", metrics=metrics))
    assert legend(page) == [
        "eval/reward (other data or settings) 3 at step 3",
        "eval/reward 4 at step 4",
        "eval/pass@1 (version 1) 0.2 at step 2",
        "eval/pass@1 (other data or settings) 0.3 at step 3",
        "eval/pass@1 0.4 at step 4",
    ]
    assert "version 1" in page.text("#warnings") and page.count("[name=metric] option") == 1

    page.open(write_run("old", metrics=metrics[:2]))
    assert len(legend(page)) == 2 and not page.count("#warnings")


def test_the_metrics_that_explain_a_bad_run_have_charts(page):
    shown = ["reward/varies/format", "length/unfinished_thinking", "eval/source/aime/acc", "episode/tool_errors"]
    record = dict.fromkeys([*shown, "eval/rows"], 0.5) | {"step": 1, "episode/truncated_observations": 0}
    page.open(write_run("run", metrics=[record]))
    assert legend(page) == [f"{name} 0.5 at step 1" for name in shown]


def write_noisy_runs(count):
    noise = random.Random(0)
    names = [f"sweep-with-a-rather-long-name-lr-{index}" for index in range(count)]
    for index, name in enumerate(names):
        rewards = [noise.random() for _ in range(60)]
        metrics = [
            {"step": step, "reward/mean": reward, f"reward/parts/grader{index}": reward, "lr": 1e-6}
            | {"eval/reward": 0.5, "eval/pass@1": 0.5, "eval/reward_stderr": 0.0123}
            for step, reward in enumerate(rewards, start=1)
        ]
        settings = {"train.lr": (index + 1) * 1e-6, "data.system_prompt": "x" * 200 + str(index)}
        write_run(name, metrics=metrics, settings=settings, groups={1: [make_group(0, [0, 1], ["y" * 500] * 2)]})
    return compare(*names)


@in_both_browsers
def test_smoothing_calms_a_noisy_curve_and_stays_after_a_reload(page):
    def line_pixels():
        """Return how many opaque pixels the reward's chart has. A jagged line is longer than a calm one."""
        page.wait_for_drawing()
        is_opaque = "(value, at) => at % 4 === 3 && value > 200"
        return page.js(f"({browsers.PIXELS})(document.querySelector('canvas')).filter({is_opaque}).length")

    page.open(write_noisy_runs(1))
    noisy = line_pixels()
    page.js("document.querySelector('[name=smoothing]').focus()")
    page.press("End")
    smoothed = line_pixels()
    assert 200 < smoothed < noisy / 3
    page.reload()
    assert page.text("output") == "0.99" and line_pixels() < noisy / 3


def test_nine_runs_have_distinct_lines_and_each_chart_once(page):
    page.open(write_noisy_runs(9))
    assert page.texts("figcaption b") == ["Reward", "Evaluation"]
    page.select("[name=metric]", "lr")
    assert not {"lr", "reward/mean"} & set(page.each("[name=metric] option", "node.value"))
    page.reload()
    assert page.texts("figcaption b")[2:] == ["lr"]

    page.wait_for_drawing()
    backgrounds = page.each(".overview .swatch", "node.style.background")
    colours = {background.split("rgb(")[1].split(")")[0] for background in backgrounds}
    assert len(colours) == 9
    assert all(page.js(f"({browsers.PAINTED})(document.querySelector('canvas'), [{colour}])") for colour in colours)


@pytest.mark.parametrize(("page", "width"), [("chromium", 360), ("chromium", 820), ("firefox", 500)], indirect=["page"])
def test_nothing_is_clipped_on_a_narrow_screen(page, width):
    page.open(write_noisy_runs(9), width)
    page.each("details", "(node.open = true)")
    sticks_out = "node.getBoundingClientRect().right > innerWidth || node.scrollWidth > node.clientWidth + 1"
    boxes = "main :is(table, .table, td, th, pre, figure, .u-legend, .row, .sample, select)"
    assert set(page.each(boxes, f"{sticks_out} ? node.outerHTML.slice(0, 200) : null")) == {None}
    assert page.js("document.documentElement.scrollWidth <= innerWidth")
