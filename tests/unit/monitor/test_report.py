from dataclasses import replace

import pytest
from support.run_folders import make_eval_groups, make_group, write_evaluated_run, write_run

from rollgrove.monitor.report.changes import changes_content
from rollgrove.monitor.report.curves import build_curves
from rollgrove.monitor.report.differences import find_differences
from rollgrove.monitor.report.encoding import embedded_size
from rollgrove.monitor.report.figures import evaluation_figures, training_figures
from rollgrove.monitor.report.groups import select_groups
from rollgrove.monitor.report.reported_run import open_run
from rollgrove.monitor.report.samples import group_content
from rollgrove.monitor.report.verdicts import infer_verdicts
from rollgrove.runs.folder import RunFolder
from rollgrove.runs.prompt_scores import prompt_scores_path, read_prompt_scores, write_prompt_scores


@pytest.mark.parametrize("length", [1, 2, 3, 50, 51, 999])
def test_a_downsampled_curve_keeps_its_first_and_last_point(length):
    curves, _ = build_curves([{"step": n, "x": n * n, "y": None} for n in range(length)], max_bytes=0)
    steps, values = curves["x"]
    assert steps == sorted(set(steps)) and len(steps) <= 52 and (length > 50 or len(steps) == length)
    assert (values[0], values[-1]) == (0, pytest.approx((length - 1) ** 2, rel=1e-4))


@pytest.mark.parametrize(
    ("num_steps", "windows"),
    [(0, []), (3, [(1, 3)]), (4, [(1, 2), (3, 4)]), (30, [(1, 5), (26, 30)]), (5000, [(1, 50), (4951, 5000)])],
)
def test_training_figures_are_means_over_windows(num_steps, windows):
    figures = training_figures([{"step": step, "reward/mean": step} for step in range(1, num_steps + 1)])
    assert figures == [{"value": (first + last) / 2, "firstStep": first, "lastStep": last} for first, last in windows]


def test_evaluation_figures_compare_only_the_same_evaluation():
    history = [{"step": step, "eval/reward": 0.5, "eval/test_id": step > 0} for step in (0, 10, 20, 30)]
    assert [figure["lastStep"] for figure in evaluation_figures(history)] == [10, 30]
    assert [figure["lastStep"] for figure in evaluation_figures(history[:2])] == [10]


def differences(tmp_path, *runs):
    folders = [RunFolder(write_run(tmp_path / str(index), **run).parent) for index, run in enumerate(runs)]
    return {row["name"]: row["values"] for row in find_differences(folders)["rows"]}


@pytest.mark.parametrize(
    "values",
    [
        ["Be brief.", "Be brief. "],
        ["word " * 2000 + middle + "word " * 2000 for middle in ("", "not ", "never ")],
        ["字" * 5000 + middle + "字" * 5000 for middle in "甲乙"],
        [f"{first} {'so ' * 900}{second} {'so ' * 900}{third}" for first, second, third in ("aaa", "aba", "bab")],
    ],
)
def test_values_that_differ_anywhere_look_different(tmp_path, values):
    rows = differences(tmp_path, *({"settings": {"data.system_prompt": value}} for value in values))
    shown = ["".join(text for text, _ in value["pieces"]).strip() for value in rows["data.system_prompt"]]
    assert len(set(shown)) == len(values) and max(map(len, shown)) < 500


def test_changed_data_and_changed_closures_are_differences_and_a_new_name_is_none(tmp_path):
    plans = [{"data_fingerprint": digest, "value_digests": {"grade": digest}} for digest in "aab"]
    rows = differences(tmp_path, *({"plan": plan, "settings": {"log.name": f"run {id(plan)}"}} for plan in plans))
    assert list(rows) == ["The training rows, or their tokens", "The closure, defaults or attributes of grade"]
    assert all([value["runs"] for value in values] == [[0, 1], [2]] for values in rows.values())


def test_other_eval_data_does_not_hide_that_the_training_rows_have_changed(tmp_path):
    runs = [{"plan": {"data_fingerprint": name}, "settings": {"data.eval": f"{name}.jsonl"}} for name in "ab"]
    assert list(differences(tmp_path, *runs)) == ["data.eval", "The training rows, or their tokens"]


@pytest.mark.parametrize("other", [{"answer_columns": []}, {"settings": {"ttrl.votes_per_prompt": 64}}])
def test_another_use_of_the_answers_is_no_change_of_the_training_rows(tmp_path, other):
    first = {"plan": {"data_fingerprint": "a", "answer_columns": ["answer"]}}
    plan = {"data_fingerprint": "b", "answer_columns": other.get("answer_columns", ["answer"])}
    rows = differences(tmp_path, first, {"plan": plan, "settings": other.get("settings")})
    assert "The training rows, or their tokens" not in rows


def test_a_large_group_loses_ordinary_samples_before_any_text():
    rewards = [0.5] * 97 + [-1, 2, None]
    records = [{"text": "x" * 1000, "reward": r, "reward_error": "failed" if r is None else None} for r in rewards]
    for max_bytes, num_samples in ((1e6, 64), (6000, 4)):
        group = group_content(records, max_bytes)
        assert (group["size"], len(group["samples"]), group["meanReward"]) == (100, num_samples, 0.5)
        assert [sample.get("reward") for sample in group["samples"][-3:]] == [-1, 2, None]
        assert {sample["completion"]["text"] for sample in group["samples"]} == {"x" * 1000}
    assert "characters left out" in group_content(records, 3000)["samples"][0]["completion"]["text"]


def test_a_long_run_keeps_the_steps_with_the_extreme_rewards_and_with_failures(tmp_path):
    metrics = [{"step": step, "reward/mean": {37: 0, 58: 1}.get(step, 0.5)} for step in range(1, 101)]
    metrics[76]["reward/failed"] = 1
    groups = {record["step"]: [make_group(0, [0, 1], ["x" * 1000] * 2)] for record in metrics}
    folder = RunFolder(write_run(tmp_path / "run", metrics=metrics, groups=groups).parent)
    steps, notes = select_groups(folder, metrics, max_bytes=50_000)
    assert {1, 37, 58, 77, 100} < {step["step"] for step in steps} and embedded_size(steps) <= 50_000
    assert f"from {len(steps)} of 100 saved steps" in notes[0]


def test_a_downsampled_branch_and_its_parent_meet_at_the_fork():
    for last_step in (700, 2000):
        history = [{"step": step, "x": step * step} for step in range(1, last_step)]
        curves, _ = build_curves(history, max_bytes=0, kept_steps=[123])
        assert dict(zip(*curves["x"], strict=True))[123] == 123 * 123 and len(curves["x"][0]) < 60


@pytest.mark.parametrize(
    ("fields", "metrics", "expected"),
    [
        ([{"style": 0.3, "math": 1}, {"style": 1, "math": 0}], {}, [True, False]),
        ([{"score": 2, "score/acc": 1}, {"score": 1}], {}, [True, False]),
        ([{"first": 1, "second": 1}, {"first": 1, "second": -1}], {"eval/pass@1": 0.5}, [True, False]),
        ([{"first": 1, "second": 1}, {"first": 1, "second": 0}], {}, [None, None]),
        ([{"judge": 1}, {"judge": 0.5}], {}, [None, None]),
        ([{"boxed": 1}, {"boxed": 0}], {"eval/version": 2}, [None, None]),  # the run itself has found no grader
    ],
)
def test_the_verdicts_of_older_samples_follow_the_rules_of_pass_at_k(fields, metrics, expected):
    group = [{"reward": 1, "reward_fields": each} for each in fields]
    assert infer_verdicts([group], metrics)[0] == [expected]


def changes_of(*paths, max_bytes=1e6):
    return changes_content([open_run(path) for path in paths], max_bytes)


def rewrite_scores(run, step, change_row):
    """Replace each row of a step's prompt scores with `change_row(index, row)`."""
    path = prompt_scores_path(run, step)
    scores = read_prompt_scores(path)
    write_prompt_scores(path, replace(scores, rows=[change_row(*item) for item in enumerate(scores.rows)]))


@pytest.mark.parametrize("has_scores", [True, False])
def test_tasks_that_an_environment_hides_behind_one_text_are_separate_prompts(tmp_path, has_scores):
    rewards = {0: [0, 0, 1], 1: [0, 1, 0]}
    groups = {step: make_eval_groups([("Guess.", [reward]) for reward in rewards[step]]) for step in rewards}
    run = write_evaluated_run(tmp_path / "run", groups, has_scores=has_scores).parent
    RunFolder(run).rewrite_metrics([{"step": step, "eval/prompts": 3, "eval/rows": 3} for step in rewards])
    for step in rewards if has_scores else ():
        rewrite_scores(run, step, lambda index, row: replace(row, question=index, row_key=f"secret {index}"))
    examples = [prompt.get("examples", {}).values() for prompt in changes_of(run)["prompts"]]
    shown = [[(side[0]["row"], side[0]["isCorrect"]) for side in sides] for sides in examples]
    assert shown == [[], [("1", False), ("1", True)], [("2", True), ("2", False)]]


def test_a_row_is_found_under_another_prompt_template(tmp_path):
    for name, reward in (("a", 0), ("b", 1)):
        write_evaluated_run(tmp_path / name, {0: make_eval_groups([(f"Template {name}: 1+1", [reward])])})
        rewrite_scores(tmp_path / name, 0, lambda _, row: replace(row, row_key="1+1"))
    (prompt,) = changes_of(tmp_path / "a", tmp_path / "b")["prompts"]
    assert prompt["opening"]["messages"][0]["text"] == "Template a: 1+1"
    assert prompt["examples"]["1-0"][0]["opening"]["messages"][0]["text"] == "Template b: 1+1"


def test_many_long_evaluations_fit_and_the_best_step_is_among_them(tmp_path):
    def groups_at(step):
        return make_eval_groups([(f"row {row}", [int(row < step)]) for row in range(40)], text="x" * 3000)

    run = write_evaluated_run(tmp_path / "run", {step: groups_at(step) for step in range(40)}).parent
    (run / "best.json").write_text('{"format": 1, "step": 13, "metric": "eval/reward", "value": 1}')
    prompt_scores_path(run, 39).write_text("damaged")
    content = changes_of(run, max_bytes=20_000)
    steps = [evaluation["step"] for evaluation in content["evaluations"]]
    assert embedded_size(content) <= 20_000 and content["numSaved"] == 40
    assert {0, 8, 13, 16, 24, 32, 39} <= set(steps) and len(steps) < 40
    shown = [prompt["examples"] for prompt in content["prompts"] if "examples" in prompt]
    assert shown and all({"0-0", "0-39"} <= set(examples) for examples in shown)
