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
from support.forks import agent_group
from support.models import tiny_model
from support.paths import TESTS
from support.project import signal_at
from support.run_folders import make_eval_groups, make_group, write_branch, write_evaluated_run, write_run

import rollgrove
from rollgrove.errors import Interrupted
from rollgrove.learner.worker import LearnerWorker
from rollgrove.monitor.report import page as report_page
from rollgrove.monitor.report.page import write_report
from rollgrove.runs import lock
from rollgrove.runs.folder import RunFolder
from rollgrove.types import Episode, Score, Vote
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


def test_the_branches_of_an_episode_are_in_one_card(page):
    page.open(write_run("run", groups={1: [agent_group()]}))
    assert page.count(".sample") == 4
    assert page.texts(".fork > summary") == ["Branch 1 of 3 (3 tokens)", "Branch 2 of 3 (1 token)"]
    cards = " ".join(page.texts(".sample"))
    assert "second try" in cards and "it is 42" in cards and "for an exception" in cards and "first try" not in cards
    page.click(".fork:nth-of-type(2) > summary")
    assert "first try" in " ".join(page.texts(".sample"))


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


# What was learned and lost


def evaluations(steps, **rewards_by_prompt):
    """Return eval groups by step. Each keyword is a prompt, with its samples' rewards at each of the steps."""
    return {
        step: make_eval_groups([(prompt, rewards[index]) for prompt, rewards in rewards_by_prompt.items()])
        for index, step in enumerate(steps)
    }


def change_counts(page):
    """Return the numbers of prompts that were learned, were lost, scored higher and scored lower."""
    return [int(text) for text in page.texts(".kinds b")]


def changed_prompts(page):
    return [" ".join(text.split()) for text in page.texts(".changed")]


@in_both_browsers
def test_learned_and_lost_prompts_are_side_by_side_and_work_by_keyboard(page):
    groups = evaluations(
        (0, 5, 10),
        early=[[0], [1], [1]],
        late=[[0], [0], [1]],
        forgotten=[[1], [1], [0]],
        known=[[1], [1], [1]],
        hard=[[0], [0], [0]],
        crashed=[[1], [1], [None]],
    )
    groups[10][1].trajectories[0].text = MARKUP
    page.open(write_evaluated_run("run", groups))
    assert change_counts(page) == [2, 1, 0, 0]
    assert page.text(".coverage") == (
        "The counts cover 5 prompts. Of these, 2 scored the same (1 right, 1 wrong). Left out: 1 prompt whose reward "
        "failed or is missing on one side."
    )
    assert changed_prompts(page) == ["early wrong → right", "late wrong → right"]
    assert page.texts(".example pre") == ["early: sample 0 got 0", "early: sample 0 got 1"]
    (left, top), (right, other_top) = page.each(".side", "[node.offsetLeft, node.offsetTop]")
    assert top == other_top and right > left + 400

    page.click(".changed")
    sample_in_browser = page.text(".title span")
    page.press("ArrowDown")
    page.reload()
    assert page.texts(".example pre") == ["late: sample 0 got 0", MARKUP]
    page.click(".changed", 1)
    page.press("ArrowLeft")
    assert page.texts(".side h3") == ["Step 0", "Step 5"] and changed_prompts(page) == ["early wrong → right"]
    assert page.js("document.activeElement.matches('.changed')") and page.text(".title span") == sample_in_browser

    page.select("[name=from]", "0-5")
    page.select("[name=to]", "0-10")
    page.js("document.querySelector('.learned').focus()")
    page.press("Tab")
    page.press("Enter")
    page.reload()
    assert change_counts(page) == [1, 1, 0, 0] and changed_prompts(page) == ["forgotten right → wrong"]
    assert page.texts(".side h3") == ["Step 5", "Step 10"] and page.texts(".result") == ["Correct", "Wrong"]

    page.open("run/report.html", width=500, fragment="#from=7-x&to=0-6&change=gone&set=x&prompt=none")
    (left, top), (right, other_top) = page.each(".side", "[node.offsetLeft, node.offsetTop]")
    assert left == right and other_top > top and change_counts(page) == [2, 1, 0, 0]
    assert page.js("document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.parametrize("has_scores", [True, False])
def test_runs_are_paired_by_content_and_a_prompt_is_right_by_most_of_its_samples(page, has_scores):
    before = make_eval_groups([("copied", [0, 0]), ("copied", [1, 0]), ("tied", [0, 0]), ("gone", [1, 1])])
    before += make_eval_groups([("flaky", [1, 1])], dataset="extra")
    after = make_eval_groups([("flaky", [None, 0])], dataset="extra")
    after += make_eval_groups([("tied", [0, 1]), ("copied", [0, 1]), ("new", [0, 0]), ("copied", [1, 1])])
    write_evaluated_run("a", {3: before}, has_scores=has_scores)
    write_evaluated_run("b", {7: after})
    page.open(compare("a", "b"))
    assert change_counts(page) == [1, 1, 1, 0] and changed_prompts(page) == ["copied test 1/4 → 3/4"]
    assert "cover 3 prompts. Left out: 2 prompts that only one" in page.text(".coverage")
    assert page.texts(".side h3") == ["a · Step 3", "b · Step 7"]
    assert page.texts(".example pre") == ["copied: sample 0 got 0", "copied: sample 1 got 1"]

    page.select("[name=set]", "extra")
    page.reload()
    assert change_counts(page) == [0, 1, 0, 0] and page.texts(".example pre")[1] == "flaky: sample 1 got 0"
    assert page.texts(".result")[1] == "0 of 1 sample correct, and 1 more without a score. This one is wrong."


def test_a_real_run_counts_what_its_grader_says_and_not_its_reward(page, project):
    def reward(tokens):
        return {"score": len(set(tokens)) / 7, "acc": tokens[0] % 2 == 0}

    project.write_rows("test.jsonl", [{"prompt": f"{number}+1="} for number in range(24)])
    project.train("data.eval=test.jsonl", "eval.temperature=1", "train={steps: 2, lr: 0.1}", reward=reward)
    first, last = (
        [each["tokens"][0] % 2 == 0 for each in project.lines(f"run/eval/step-00000{n}.jsonl")] for n in "02"
    )
    pairs = list(zip(first, last, strict=True))
    expected = [pairs.count((False, True)), pairs.count((True, False)), 0, 0]
    page.open("run/report.html")
    assert change_counts(page) == expected and sum(expected) > 0


def test_graded_rewards_are_compared_by_their_mean_and_episodes_show_their_turns(page):
    groups = evaluations((0, 1), rises=[[0.2, 0.4], [0.5, 1]], falls=[[1, 1], [0.9, 0.7]])
    turns = [{"role": "assistant", "content": "a guess"}, {"role": "tool", "content": "too low"}]
    groups[0][0].trajectories[0].episode = Episode([3, 4], turns)
    groups[1][0] = make_eval_groups([("rises", [0.5, 1])], text="<think>hmm</think>got {reward}")[0]
    page.open(write_evaluated_run("run", groups, has_scores=False))
    assert change_counts(page) == [0, 0, 1, 1] and changed_prompts(page) == ["rises 0.3 → 0.75"]
    assert "For 2 prompts, the rewards don't say what is correct" in page.text(".coverage")
    assert page.texts(".example pre") == ["a guess", "too low", "got 1"]
    page.click("[name=changeThinking]")
    assert page.texts(".example .thinking pre") == ["<think>hmm</think>"]


def test_version_1_runs_have_their_changes(page):
    groups = evaluations((0, 1), paid_for_form=[[0], [1]], solved=[[0], [1]])
    for group, fields in zip([*groups[0], *groups[1]], [(0, 0), (0, 0), (1, 0), (0, 1)], strict=True):
        group.scores[0] = Score(group.rewards[0], dict(zip(("boxed", "math"), fields, strict=True)))
    page.open(write_evaluated_run("run", groups, has_scores=False))
    assert changed_prompts(page) == ["solved wrong → right"] and "if it got 1 from math" in page.text(".coverage")

    page.open(compare(VERSION_1 / "49cc34d/sync"))  # its mean reward falls from 2 to 1.5
    assert change_counts(page) == [0, 0, 0, 1] and page.count(".side") == 2


@pytest.mark.parametrize("megabytes", [4, 0.1])
def test_thinning_changes_no_count_and_drops_no_single_side(page, monkeypatch, megabytes):
    def groups_at(step):
        right_rows = [range(2), range(2, 42), range(2, 82)][step]
        rows = [(f"question {row}", [int(row in right_rows)]) for row in range(100)]
        return make_eval_groups(rows, text="{prompt} got {reward} " + "x" * 900)

    monkeypatch.setattr(report_page, "_MAX_CONTENT_BYTES", 300_000)
    groups = {step: groups_at(step) for step in range(3)}
    page.open(write_evaluated_run("run", groups, megabytes=megabytes))
    for first, last, counts in [(0, 2, [80, 2, 0, 0]), (1, 2, [40, 0, 0, 0]), (0, 1, [40, 2, 0, 0])]:
        page.open("run/report.html", fragment=f"#from=0-{first}&to=0-{last}")
        num_listed = page.count(".changed")
        assert change_counts(page) == counts and 0 < num_listed < counts[0] and not page.count(".coverage .warning")
        assert page.text(".listed").startswith(f"The list has {num_listed} of these {counts[0]} prompts.")
        page.click(".changed", num_listed - 1)
        prompt = page.text(".pair .opening pre")
        assert [text.rstrip(" x") for text in page.texts(".example pre")] == [f"{prompt} got 0", f"{prompt} got 1"]

    if megabytes == 4:
        page.click(".lost")  # the many gains have not pushed out the few losses
        assert page.count(".changed") == 2
    else:
        page.open(write_evaluated_run("older", groups, has_scores=False, megabytes=megabytes))
        num_saved = len(Path("older/eval/step-000000.jsonl").read_text().splitlines())
        assert f"has {num_saved} of 100 rows at step 0" in page.text(".coverage .warning")


# Branches and the best step


def training_metrics(first, last, reward):
    """Return records whose evaluation, at every second step, scores a tenth of the step plus `reward`."""
    records = [{"step": step, "reward/mean": reward, "tokens/generated": 10} for step in range(first, last + 1)]
    for record in records:
        if record["step"] % 2 == 0:
            record["eval/reward"] = reward + record["step"] / 10
    return records


def write_family():
    write_run("base", metrics=training_metrics(1, 8, reward=1))
    write_branch("child", "base", 3, training_metrics(4, 8, reward=2))
    write_branch("sibling", "base", 5, training_metrics(6, 7, reward=3))
    write_branch("grandchild", "child", 6, training_metrics(7, 10, reward=4))


def drawn_lines(page, chart=0):
    """Return the label of each line of a chart, with the first and the last step that it has."""
    lines = page.js(f"""plots[{chart}].series.slice(1).map(({{ label }}, index) =>
        [label, plots[{chart}].data[0].filter((_, at) => plots[{chart}].data[index + 1][at] != null)])""")
    return [(label, steps[0], steps[-1]) for label, steps in lines]


def test_branches_and_their_parents_are_one_line_that_forks(page):
    write_family()
    page.open(compare("grandchild", "base", "sibling", "child"))
    assert drawn_lines(page) == [("grandchild", 6, 10), ("base", 1, 8), ("sibling", 5, 7), ("child", 3, 8)]
    assert drawn_lines(page, chart=1)[2:] == [("sibling", 4, 6), ("child", 2, 8)]  # from the last evaluation before
    assert page.texts(".parent")[0] == "grandchild is a branch of child, from step 6."

    page.open(compare("base", "grandchild"))
    assert drawn_lines(page) == [("base", 1, 8), ("grandchild (inherited)", 3, 6), ("grandchild", 6, 10)]

    Path("base").rename("moved")
    write_run("base", metrics=training_metrics(1, 8, reward=9))
    page.open(compare("moved", "child"))
    assert drawn_lines(page) == [("moved", 1, 8), ("child", 3, 8)] and "branch of moved," in page.text(".parent")
    page.open(compare("base", "child", "sibling"))
    assert drawn_lines(page) == [
        ("base", 1, 8),
        ("child (inherited)", 1, 3),
        ("child", 3, 8),
        ("sibling (inherited)", 3, 5),
        ("sibling", 5, 7),
    ]
    assert "is not in this report" in page.text(".parent")


@in_both_browsers
def test_a_branch_alone_names_its_deleted_parent_and_counts_only_its_own_steps(page):
    write_family()
    shutil.rmtree("base")
    page.open(compare("sibling"))
    assert page.text(".parent").startswith("This run is a branch of base, from step 5.")
    assert legend(page)[:2] == ["reward/mean (inherited) 1 at step 5", "reward/mean 3 at step 7"]
    steps, training, evaluation, tokens, _ = (" ".join(text.split()) for text in page.texts(".tiles dd"))
    assert (steps, training) == ("7 of 7 5 of them inherited", "3 steps 6\N{EN DASH}7")
    assert evaluation.startswith("1.4 step 4, inherited → 3.6 step 6") and tokens == "20 steps 6\N{EN DASH}7"


def test_a_branch_is_compared_with_where_it_began_and_its_copies_are_listed_once(page):
    write_evaluated_run("base", evaluations((0, 2, 4), first=[[0], [1], [1]], second=[[0], [0], [0]]))
    write_branch("child", "base", 2, [{"step": 4, "eval/reward": 1}])
    RunFolder(Path("child")).log_samples("eval", 4, make_eval_groups([("first", [1]), ("second", [1])]), 4)
    page.open(compare("child"))
    assert page.texts(".side h3") == ["Step 2 (inherited)", "Step 4"] and change_counts(page) == [1, 0, 0, 0]
    page.open(compare("base", "child"))
    assert page.each("[name=to] option", "node.value") == ["0-0", "0-2", "0-4", "1-4"]


def test_the_best_step_is_marked_as_selected_on_that_set(page):
    def painted_pixels():
        return page.js(f"({browsers.PIXELS})(document.querySelector('canvas')).filter((value) => value > 200).length")

    page.open(write_evaluated_run("run", evaluations((0, 2, 4), first=[[0], [1], [0]])))
    without_ring = painted_pixels()
    assert not page.count(".best, .best-marks")
    Path("run/best.json").write_text(json.dumps({"format": 1, "step": 2, "metric": "eval/reward", "value": 0.5}))
    page.open(compare("run"))
    assert painted_pixels() > without_ring + 20
    assert page.text(".best-marks") == "Best: step 2. Selected on this evaluation set, so it is optimistic."
    assert "Best step 2 eval/reward 0.5. Selected on this evaluation set" in page.text(".tiles")
    assert page.each("[name=to] option", "node.text") == ["step 0", "step 2 (best)", "step 4"]

    Path("run/best.json").write_text("{")
    page.open(compare("run"))
    assert "The best step is not marked" in page.text("#omitted") and not page.count(".best-marks")
