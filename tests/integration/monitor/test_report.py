"""Reports of real runs, in a real browser."""

import contextlib
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect
from support.browsers import PAINTED, chromium
from support.models import tiny_model, tiny_tokenizer
from support.project import configure
from support.run_folders import report_content as content
from typer.testing import CliRunner

import rollgrove
from rollgrove import cli
from rollgrove.monitor import run_logger
from rollgrove.runs import lock

HOSTILE = '</script><img src=x onerror="document.title=1"><!--'
# The colours of the first two runs.
BLUE, ORANGE = [0x2F, 0x7E, 0xD8], [0xE0, 0x7B, 0x22]


def report(*arguments):
    return CliRunner().invoke(cli.app, ["report", *map(str, arguments)])


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def browse(browser):
    @contextlib.contextmanager
    def opened(path, width=1300):
        browser.open(path, width)
        yield browser.page
        assert browser.js("document.documentElement.scrollWidth") <= width
        assert not browser.problems and not browser.count("img") and browser.page.title().endswith("rollgrove")

    return opened


def hostile_run(project, *overrides, **objects):
    """One of the model's tokens is HOSTILE, and the user's texts have it too."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([HOSTILE])
    project.write_rows("train.jsonl", [{"prompt": f"{n}+1= {HOSTILE}", "answer": HOSTILE} for n in range(4)])

    def reward(tokens):
        if tokens[0] == 5:
            raise ValueError(HOSTILE)
        return {"score": len(set(tokens)) / 6, HOSTILE: 1.0, "why": HOSTILE}

    settings = ["train.steps=6", "data.eval=test.jsonl", "eval.every=2", f"log.name={HOSTILE}", *overrides]
    return project.train(
        *settings, model=tiny_model(vocab_size=len(tokenizer)), tokenizer=tokenizer, reward=reward, **objects
    )


@pytest.mark.slow
def test_a_runs_own_report(project, browse):
    run = hostile_run(project, "algorithm.kl_coef=0.1", "rollout.samples_per_prompt=8")
    samples = project.samples("run")
    with browse(run.report_path) as page:
        expect(page.locator("h1")).to_have_text(HOSTILE)
        expect(page.locator("#plan")).to_contain_text("2 prompts × 8 = 16 samples")
        expect(page.locator("#warnings")).to_contain_text(f"ValueError: {HOSTILE}")
        expect(page.locator("#time")).to_contain_text("Learning")
        for title in (
            "Reward",
            "Evaluation",
            "Reward parts",
            "Length",
            "Entropy",
            "KL",
            "Log-prob gap",
            "Failed rewards",
        ):
            figure = page.locator("figure", has=page.get_by_text(title, exact=True))
            assert figure.locator("canvas").evaluate(PAINTED, BLUE), title
        expect(page.locator("figure", has_text="Staleness")).to_have_count(0)

        page.select_option("[name=kind]", "training")
        expect(page.locator(".groups button")).to_have_count(12)
        rewards = [sample["reward"] for sample in samples if sample["reward"] is not None]
        for order, pick in (("Worst completion first", min), ("Best completion first", max)):
            page.select_option("[name=order]", order)
            expect(page.locator(".sample header b").first).to_have_text(f"reward {pick(rewards):.3g}")
        hostile_sample = next(sample for sample in samples if HOSTILE in sample["text"] and len(sample["tokens"]) > 3)
        page.fill("[name=text]", max(hostile_sample["text"].split("\n"), key=len))
        page.fill("[name=firstStep]", str(hostile_sample["step"]))
        page.fill("[name=lastStep]", str(hostile_sample["step"]))
        page.locator(".groups button", has_text=hostile_sample["prompt"][:4]).click()
        assert hostile_sample["text"] in page.locator(".sample:not(.dimmed) .completion pre").all_text_contents()
        expect(page.locator(".sample")).to_have_count(8)

        for name in ("text", "firstStep", "lastStep"):
            page.fill(f"[name={name}]", "")
        page.fill("[name=highestReward]", "0.4")
        low = {(sample["step"], sample["row_index"]) for sample in samples if (sample["reward"] or 1) <= 0.4}
        assert 0 < len(low) < 12
        expect(page.locator(".groups button")).to_have_count(len(low))

        row = int(re.search(r"row_index (\d+)", page.locator(".title").text_content())[1])
        prompt_steps = sorted({sample["step"] for sample in samples if sample["row_index"] == row})
        expect(page.locator(".history button")).to_have_text([re.compile(f"step {step}") for step in prompt_steps])
        page.locator(".history button").first.click()
        expect(page.locator(".title")).to_contain_text(f"Step {prompt_steps[0]} ")
        page.fill("[name=text]", "in no completion")
        expect(page.locator(".sample")).to_have_count(0)


@pytest.mark.slow
def test_runs_with_votes_and_turns_overlay_on_a_phone(project, browse):
    class Echo:
        def reset(self):
            return None

        def step(self, completion):
            return HOSTILE, len(completion)

    project.train("output=votes", "ttrl.votes_per_prompt=8", "reward.functions=last_number", "train.lr=2e-3")
    project.train(
        "output=turns", "rollout.max_new_tokens=200", "episode.max_turns=2", "rollout.max_staleness=1", environment=Echo
    )
    assert report("votes", "turns").stdout.strip() == str(project.path / "report.html")
    with browse("report.html", width=380) as page:
        reward = page.locator("figure", has=page.get_by_text("Reward", exact=True)).locator("canvas")
        assert reward.evaluate(PAINTED, BLUE) and reward.evaluate(PAINTED, ORANGE)
        expect(page.locator("#curves")).to_contain_text("ttrl/majority_ratio")
        stale = page.locator("figure", has=page.get_by_text("staleness/max", exact=True))
        assert stale.locator("canvas").evaluate(PAINTED, ORANGE)
        expect(page.locator("#differences tr", has_text="train.lr").locator("pre")).to_have_text(["0.002", "0.001"])
        expect(page.locator("#differences")).not_to_contain_text("seed")
        page.select_option("[name=run]", "0")
        expect(page.locator(".sample footer").first).to_contain_text(re.compile("voted|abstained"))
        expect(page.locator("#samples")).to_contain_text(re.compile(r"\d of 8 votes"))
        page.select_option("[name=run]", "1")
        page.fill("[name=text]", "onerror")
        expect(page.locator(".completion .given pre").first).to_have_text(HOSTILE)


@pytest.mark.slow
def test_five_thousand_steps_fit_and_the_report_says_what_it_left_out(project, browse):
    run = project.train("data.eval=test.jsonl")
    record, sample = run.metrics[-1], project.samples("run")[0]
    project.write_rows(
        "run/metrics.jsonl", [record | {"step": n, "logprob_gap": 9 * (n == 1234)} for n in range(1, 5001)]
    )
    group = [sample | {"row_index": n // 8, "sample": n % 8, "text": "<汉> " * 700, "reward": n} for n in range(32)]
    project.write_rows("group.jsonl", group)
    for step in range(1, 5001):
        for kind in ("rollouts", "eval")[: 1 + (step % 10 == 0)]:
            (path := run.path / kind / f"step-{step:06}.jsonl").unlink(missing_ok=True)
            path.hardlink_to("group.jsonl")
    shutil.copytree("run", "copy", copy_function=lambda source, target: Path(target).hardlink_to(source))
    assert report("run").exit_code == report("run", "copy").exit_code == 0
    assert all(10e6 < path.stat().st_size < 20e6 for path in (run.report_path, Path("report.html")))
    (shown,) = content(run.report_path)
    training = [step for step in shown["sampleSteps"] if step["kind"] == "training"]
    steps = [step["step"] for step in training]
    assert (steps[0], steps[-1], max(shown["curves"]["logprob_gap"][1])) == (1, 5000, 9) and len(steps) > 15
    assert all(any(first < step <= first + 1000 for step in steps) for first in range(1, 4000, 1000))
    for step in training:
        rewards = [sample["reward"] for group in step["groups"] for sample in group["samples"]]
        assert (min(rewards), max(rewards)) == (0, 31)
    with browse(run.report_path) as page:
        expect(page.locator("#omitted")).to_contain_text(re.compile("up to 3 steps.*of 5,000 saved steps"))


def test_a_run_in_progress_with_a_line_cut_short(project, monkeypatch):
    monkeypatch.setattr(lock, "_HEARTBEAT_SECONDS", 0.3)

    def look(record):
        shutil.copytree("run", "copy")
        for name in ("copy/metrics.jsonl", "copy/rollouts/step-000001.jsonl"):
            with Path(name).open("a") as file:
                file.write('{"step": 2, "rew')
        assert report("run", "copy").exit_code == 0
        return True

    project.train(callback=look)
    for run, status in zip(content("report.html"), ("running", "killed"), strict=True):
        (step,) = run["sampleSteps"]
        assert (run["outcome"]["status"], run["step"], run["steps"], len(step["groups"])) == (status, 1, 2, 2)
    assert content("run/report.html")[0]["outcome"]["status"] == "callback"


def test_a_failed_run_has_a_report_and_a_failed_report_fails_no_run(project, monkeypatch, capsys):
    with pytest.raises(rollgrove.RunError):
        project.train("output=failed", reward=lambda completion: 1 / 0)
    assert content("failed/report.html")[0]["outcome"]["status"] == "failed"
    monkeypatch.setattr(run_logger, "write_report", lambda *_, **__: 1 / 0)
    assert project.train().summary["steps"] == 2 and "report.html was not written" in capsys.readouterr().err


def test_a_resume_removes_its_old_report_and_no_other_file(project, capsys):
    path, seen = project.train("train.steps=1").report_path, []
    project.train("train.steps=2", callback=lambda _: seen.append(path.exists()))
    assert seen == [False] and content(path)[0]["step"] == 2
    path.write_text("my notes")
    project.train("train.steps=3")
    assert path.read_text() == "my notes" and "is not a report" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent"], "absent is not a run folder"),
        (["."], "such as run"),
        (["run", "-o", "train.jsonl"], "is not a report. Nothing was changed"),
        (["run", "-o", "run"], "is not a report"),
        (["run", "-o", "train.jsonl/x.html"], "can't be written"),
    ],
)
def test_bad_arguments(project, arguments, message):
    project.train("train.steps=1")
    result = report(*arguments)
    assert result.exit_code == 2 and message in result.stderr and len(project.lines("train.jsonl")) == 6


def test_real_branches_fork_in_the_report_and_are_named_by_compare(project, browser):
    def lines(chart):
        """Return the steps of each line of a chart, by its label."""
        return browser.js(f"""Object.fromEntries(plots[{chart}].series.slice(1).map(({{ label }}, index) =>
            [label, plots[{chart}].data[0].filter((_, at) => plots[{chart}].data[index + 1][at] != null)]))""")

    configure(project, "data.eval=test.jsonl", "eval.every=2", "train.steps=4", "checkpoint={every: 1, keep: null}")
    project.train("output=base")
    project.train("output=child", "train.lr=0.05", branch_from="base:2")
    # The grandchild has the settings of base. It evaluates step 3, which its parent has not.
    project.train("output=grandchild", "checkpoint.keep_best=eval/reward", branch_from="child:3")

    assert report("base", "child", "grandchild", "-o", "family.html").exit_code == 0
    browser.open("family.html")
    assert browser.texts(".parent") == [
        "child is a branch of base, from step 2.",
        "grandchild is a branch of child, from step 3.",
    ]
    assert lines(0) == {"base": [1, 2, 3, 4], "child": [2, 3, 4], "grandchild": [3, 4]}
    assert lines(1) == {"base": [0, 2, 4], "child": [2, 4], "grandchild (inherited)": [2, 3], "grandchild": [3, 4]}

    comparison = rollgrove.compare("base", "grandchild:best")
    assert browser.text(".best-marks").startswith(f"Best: step {comparison.runs[1].step}.")
    assert "train.lr" not in comparison.settings
    for grandchild in ("grandchild", rollgrove.evaluate("grandchild")):
        notes = " ".join(rollgrove.compare("base", grandchild).notes)
        assert "child after step 3. The settings shown apply from step 4." in notes
