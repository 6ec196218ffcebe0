"""The report and `compare` on real runs with tasks, a curriculum or SFT, and on the metrics of distillation."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from support import browsers
from support.run_folders import make_group, report_content, write_branch, write_run

import rollgrove
from rollgrove.monitor.report.page import write_report
from rollgrove.types import Score

# The tasks sums and never share their eval rows, and only their rewards tell them apart.
REWARDS = """
from pathlib import Path

def correct(completion):
    return float(Path("trained").exists())

def never(completion):
    return 0.0

def letters(completion):
    return 2.5 + Path("trained").exists()
"""
SUMS = {"train": "train.jsonl", "eval": "test.jsonl"}
TASKS = [
    {"name": "sums", "weight": 2, "data": SUMS, "reward": {"functions": ["more.py:correct"]}},
    {"name": "never", "data": SUMS, "reward": {"functions": ["more.py:never"]}},
    {
        "name": "words",
        "data": {"train": "words.jsonl", "eval": "words.jsonl"},
        "reward": {"functions": ["more.py:letters"]},
    },
]


@pytest.fixture(scope="module")
def page():
    with browsers.chromium() as browser:
        yield browser


@pytest.fixture
def train(project):
    """A function that trains with other sections of the config. The rewards rise after the first step."""
    Path("more.py").write_text(REWARDS)
    project.write_rows("words.jsonl", [{"prompt": word, "completion": word} for word in ("ab", "ba", "aa")])
    config = yaml.safe_load(Path("config.yaml").read_text())
    config = {"model": config["model"], "train": config["train"] | {"prompts_per_step": 4}}

    def mark_as_trained(record):
        if record["step"]:
            Path("trained").touch()

    def train(output, *overrides, **sections):
        Path("trained").unlink(missing_ok=True)
        if "algorithm" not in sections:
            sections = {"rollout": {"samples_per_prompt": 2, "max_new_tokens": 2}} | sections
            overrides = ("reward.workers=0", *overrides)
        return rollgrove.train(config | sections, [f"output={output}", *overrides], callback=mark_as_trained)

    return train


def open_report(page, *names):
    write_report([Path(name) for name in names], Path("page.html"))
    page.open("page.html")


def chart_legends(page):
    titles = page.texts("figcaption b")
    labels = page.each("figure", "[...node.querySelectorAll('.u-label')].slice(1).map((label) => label.textContent)")
    return dict(zip(titles, labels, strict=True))


def test_the_report_of_a_mix_with_a_curriculum_goes_by_task(page, train):
    train("mix", "curriculum={}", tasks=TASKS)
    open_report(page, "mix")
    assert [" ".join(row.replace("\N{EN DASH}", "-").split()) for row in page.texts(".tasks tbody tr")] == [
        "sums 4 50% of all 0.5 steps 1-2 Biased by the curriculum 0 ±0 step 0 → 1 ±0 step 2 1 steps 1-2",
        "never 2 25% of all 0 steps 1-2 Biased by the curriculum 0 ±0 step 0 → 0 ±0 step 2 1 steps 1-2",
        "words 2 25% of all 3 steps 1-2 Biased by the curriculum 2.5 ±0 step 0 → 3.5 ±0 step 2 1 steps 1-2",
    ]
    page.select("[name=metric]", "tasks/*/entropy")
    legends = chart_legends(page)
    for title in ("Reward", "Evaluation", "Prompts in range", "entropy"):
        assert legends[f"{title} by task"] == ["sums", "never", "words"]
    assert "curriculum/solved" in legends["Prompt pool"]
    assert not [name for name in page.texts("[name=metric] option") if name.startswith("tasks/sums")]

    page.select("#samples [name=task]", "never")
    assert page.texts(".groups .set-name") == ["never"] * 12

    def counts(task):
        page.select("[name=changeTask]", task)
        return page.texts(".kinds b")

    expected = [["5", "0", "3", "0"], ["5", "0", "0", "0"], ["0", "0", "0", "0"], ["0", "0", "3", "0"]]
    assert [counts(task) for task in ("", "sums", "never", "words")] == expected
    shutil.rmtree("mix/prompt_scores")  # The verdicts are now inferred from the samples.
    open_report(page, "mix")
    assert [counts(task) for task in ("", "sums", "never", "words")] == expected
    assert not page.problems


def test_mixes_and_a_run_of_one_task_are_compared_task_by_task(page, train):
    tasks = [TASKS[0], TASKS[2]]
    train("mix", tasks=tasks)
    train("shorter", "tasks.words.rollout.max_new_tokens=1", tasks=tasks)
    train("single", data=SUMS, reward=TASKS[0]["reward"])

    def rewards(comparison):
        differences = [each for each in comparison.differences if each.metric == "reward"]
        return [(each.task, each.prompts, each.difference, each.comparable) for each in differences]

    comparison = rollgrove.compare("mix:0", "shorter")
    assert rewards(comparison) == [(None, 8, 1, False), ("sums", 5, 1, True), ("words", 3, 1, False)]
    assert [each.task for each in comparison.differences if each.metric == "pass@1"] == ["sums"]
    assert comparison.settings == {"tasks.words.rollout.max_new_tokens": [2, 1]}
    text = " ".join(str(comparison).split())
    assert "task words 3 3.500 ± 0.000" in text and "shorter reward in task sums 5 5 0 +1.000" in text
    assert "In the task words: mix:0 and shorter were evaluated differently (rollout.max_new_tokens)" in text

    comparison = rollgrove.compare("single:0", "mix")
    assert rewards(comparison) == [("sums", 5, 1, True)]
    assert comparison.settings == {"tasks": [[], ["sums", "words"]], "tasks.sums.weight": [None, 2]}
    assert "The task words of mix has no counterpart in single:0" in " ".join(comparison.notes)
    open_report(page, "single", "mix")
    assert chart_legends(page)["Evaluation: sums"] == ["single", "mix"]

    Path("more.py").write_text(REWARDS.replace("float(Path", "1.0 * (Path"))
    train("edited", data=SUMS, reward=TASKS[0]["reward"])
    comparison = rollgrove.compare("mix", "edited")
    assert rewards(comparison) == [("sums", 5, 0, False)] and "The code of sums/correct" in comparison.settings


def test_sft_and_distillation_show_their_own_measures_and_no_rewards(page, train):
    data = {"train": "words.jsonl", "eval": "words.jsonl", "chat_template": False}
    run = train("sft", algorithm={"name": "sft"}, data=data)
    open_report(page, "sft")
    assert page.texts(".tiles dt") == ["Steps", "Training loss", "Held-out loss", "Tokens trained", "Time"]
    assert page.texts("figcaption b")[:2] == ["Training loss", "Held-out loss"]
    saved = run.path / "rollouts/step-000002.jsonl"
    num_trained = sum(yaml.safe_load(saved.read_text().splitlines()[0])["loss_mask"])
    assert page.text(".sample header") == f"training data {num_trained} tokens in the loss sequence 0"
    assert "reward" not in page.text("#samples").lower() and not page.count("#changes")

    comparison = rollgrove.compare("sft:0", "sft")
    assert not comparison.differences and len(comparison.notes) == 1 and "no paired difference" in comparison.notes[0]
    assert f"finished 2 3 {run.summary['eval_loss_after']:.3f}" in " ".join(str(comparison).split())

    metrics = [{"step": step, "teacher/kl": 1 / step, "loss": 0.1} for step in (1, 2)]
    group = replace(make_group(0, [0, 0]), scores=[Score(None)] * 2)
    write_run("distill", metrics=metrics, groups={1: [group]}, plan={"algorithm": {"advantage": "none"}})
    open_report(page, "distill")
    assert page.texts(".tiles dt") == ["Steps", "KL from the teacher", "Tokens generated", "Time"]
    assert page.texts("figcaption b") == ["KL from the teacher"] and "reward" not in page.text("#samples").lower()


def test_every_task_keeps_its_main_curves_and_a_branch_finds_its_parent(tmp_path):
    names = [f"tasks/{task}/{name}" for task in range(150) for name in ("prompts", "entropy", "reward/mean")]
    metrics = [{"step": step, **dict.fromkeys(names, 1)} for step in (1, 2)]
    parent = write_run(tmp_path / "parent", metrics=metrics).parent
    branch = write_branch(tmp_path / "branch", parent, 2, []).parent
    # The parent has evaluated the step of the fork only later.
    write_run(tmp_path / "later", metrics=[metrics[0], metrics[1] | {"tasks/0/eval/reward": 1}])
    write_report([tmp_path / "later", branch], tmp_path / "page.html")
    first, second = report_content(tmp_path / "page.html")
    assert {f"tasks/{task}/reward/mean" for task in range(150)} < first["curves"].keys()
    assert second["parent"]["lastSharedStep"] == 2
