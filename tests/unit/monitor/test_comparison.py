"""`compare` on run folders that the product's own writers have written, from scores that a test makes up."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from support.paths import ROOT
from support.run_folders import make_group
from typer.testing import CliRunner

import rollgrove
from rollgrove import InputError, cli, load_config
from rollgrove.orchestrator.eval_metrics import PromptResults, score_metrics
from rollgrove.orchestrator.metrics import reward_metrics
from rollgrove.orchestrator.score_record import collect_prompt_scores
from rollgrove.rewards.functions import load_rewards
from rollgrove.runs.folder import RunFolder
from rollgrove.runs.prompt_scores import prompt_scores_path, write_prompt_scores
from rollgrove.types import Score

SETTINGS = {"model": {"path": "model"}, "data": {"train": "train.jsonl"}, "reward": {"functions": ["exact"]}}
STORED = ROOT / "tests/stored/49cc34d"


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def groups_of(rewards, prompts=None, dataset="test", template="{}", first_row=0):
    """Return a group for each reward or list of rewards. A reward of None is a failure."""
    groups = []
    for index, (values, prompt) in enumerate(zip(rewards, prompts or range(len(rewards)), strict=True), first_row):
        values = values if isinstance(values, list) else [values]
        group = make_group(index, values, prompt=template.format(f"question {prompt}"))
        row = {"question": prompt, "index": index}
        group.prompt = replace(group.prompt, tokens=list(group.prompt.text.encode()), row=row, dataset=dataset)
        group.scores = [
            score if value is None else Score(float(value), {"exact": float(value >= 1)})
            for score, value in zip(group.scores, values, strict=True)
        ]
        groups.append(group)
    return groups


def write(name, evaluations, settings=None, *, code=None, megabytes=4.0, older=False, stop_reason="train.steps"):
    """Write a run. `evaluations` has the groups of each step, or just those of step 10."""
    config = load_config(SETTINGS, settings or {})
    rewards = load_rewards(config, {}, [])
    plan = {"code_digests": code or {}}
    folder = RunFolder(Path(name).absolute())
    folder.begin(config, plan, None)
    for step, groups in (evaluations if isinstance(evaluations, dict) else {10: evaluations}).items():
        scores = score_metrics([PromptResults(group.rewards, None, None) for group in groups])
        metrics = {f"eval/{key}": value for key, value in scores.items()} | reward_metrics(groups, "eval")
        folder.log_metrics({"step": step, "eval/rows": len(groups), "eval/test_id": len(groups), **metrics})
        folder.log_samples("eval", step, groups, megabytes)
        if not older:
            scores = collect_prompt_scores(config, rewards, groups, plan)
            write_prompt_scores(prompt_scores_path(folder.path, step), scores)
    if stop_reason:
        folder.write_summary({"stop_reason": stop_reason})
    return folder


def compared(*runs):
    """Return the differences by their metric, and the printed text on one line."""
    comparison = rollgrove.compare(*runs)
    overall = {difference.metric: difference for difference in comparison.differences if difference.dataset is None}
    return overall, " ".join(str(comparison).split())


def test_the_command_prints_settings_scores_and_differences_as_text_and_as_json():
    write("a", groups_of([0] * 30 + [1] * 10), {"train.lr": 1e-5})
    write("b", groups_of([0] * 10 + [1] * 29 + [0]), {"train.lr": 2e-5}, stop_reason="failed")
    write("c", groups_of([0] * 29 + [1] * 11), {"train.lr": 2e-5}, stop_reason=None)

    text = " ".join(CliRunner().invoke(cli.app, ["compare", "a", "b", "c"]).stdout.split())
    assert "Settings that differ train.lr [1] 1e-05 [2] [3] 2e-05 Paired" in text
    assert "[1] a finished 10 40 0.250 ± 0.069 [2] b failed 10 40 0.725 ± 0.071 [3] c killed 10 40 0.275" in text
    assert "b reward 40 20 1 +0.475 [" in text and "higher: the interval excludes zero c reward 40 1 0 +0.025" in text
    assert "includes zero: this may be noise" in text and "seed to seed" in text and "1 in 20" in text

    content = json.loads(CliRunner().invoke(cli.app, ["compare", "a", "b", "c", "--json"]).stdout)
    assert content == rollgrove.compare([Path("a"), "b", "c"]).as_json()
    assert content["settings"] == {"train.lr": [1e-5, 2e-5, 2e-5]}
    assert [(run["step"], run["scores"]["reward"]) for run in content["runs"]] == [(10, 0.25), (10, 0.725), (10, 0.275)]
    rewards = [entry for entry in content["differences"] if entry["metric"] == "reward"]
    assert [(entry["run"], entry["includes_zero"]) for entry in rewards] == [("b", False), ("c", True)]


@pytest.mark.parametrize("older", [(False, False), (True, False), (False, True), (True, True)])
def test_prompts_are_paired_by_content_and_copies_are_one_prompt(older):
    write("a", groups_of([[0, 0], [1, 1], [0, 1], [1, 1], [0, 0]], "xxyzw"), older=older[0])
    write("b", groups_of([1, 0, 1, 0, 0], "vzyxx", dataset="renamed", first_row=50), older=older[1])
    differences, text = compared("a", "b")
    reward = differences["reward"]
    assert (reward.prompts, reward.prompts_higher, reward.prompts_lower) == (3, 1, 2)
    assert (reward.baseline_mean, reward.run_mean) == pytest.approx((2 / 3, 1 / 3))
    assert "share only 3 prompts, of 4 and 4" in text and "rough guide" in text


def test_copies_do_not_narrow_the_interval():
    for name, copies in (("once", 1), ("often", 8)):
        prompts = [0, 1, 2, 3] * copies
        write(name, {0: groups_of([0, 0, 1, 1] * copies, prompts), 5: groups_of([1, 1, 1, 0] * copies, prompts)})
    once = compared("once:0", "once")[0]["reward"]
    assert replace(compared("often:0", "often")[0]["reward"], run="once", baseline="once:0") == once


def test_the_same_text_with_another_gold_answer_is_another_prompt():
    other = groups_of([1, 1])
    for group in other:
        group.prompt = replace(group.prompt, answer="43", row={**group.prompt.row, "answer": "43"})
    write("a", groups_of([0, 0]))
    write("b", other)
    differences, text = compared("a", "b")
    assert not differences and "share no eval prompts" in text


def test_tasks_that_an_environment_hides_behind_one_text_stay_apart():
    for name, rewards in (("a", [0, 0, 1]), ("b", [1, 0, 1])):
        write(name, groups_of(rewards, template="Guess my number"), {"episode.environment": "RunningTotal"})
    assert compared("a", "b")[0]["reward"].prompts == 3


def test_each_eval_set_has_its_own_difference():
    write("a", groups_of([0, 0], "ab", "easy") + groups_of([1, 1, 0], "cde", "hard"))
    write("b", groups_of([1, 1, 0, 1, 0], "abcde"))
    rewards = [entry for entry in rollgrove.compare("a", "b").differences if entry.metric == "reward"]
    assert {entry.dataset: entry.difference for entry in rewards} == {None: 0.2, "easy": 1, "hard": -1 / 3}


@pytest.mark.parametrize("older", [False, True])
def test_failed_samples_are_left_out(older):
    write("a", groups_of([[1, 1], [1, 1], [0, 0]]), older=older)
    write("b", groups_of([[1, None], [None, None], [0, 0]]), older=older)
    differences, text = compared("a", "b")
    assert {(entry.prompts, entry.difference) for entry in differences.values()} == {(2, 0)}
    assert "b has 3 samples on which a reward function failed" in text and "1 prompt on which one of them" in text

    write("c", groups_of([None] * 3), older=older)
    differences, text = compared("a", "c")
    assert not differences and "an interval needs 2 prompts" in text


@pytest.mark.parametrize(("megabytes", "reason"), [(0.002, "would be biased"), (0, "no saved samples")])
def test_thinned_samples_are_never_paired(megabytes, reason):
    write("a", groups_of([0] * 20))
    write("b", groups_of([0] * 19 + [1]), megabytes=megabytes)
    reward = compared("a", "b")[0]["reward"]
    assert (reward.prompts, reward.difference) == (20, 0.05)

    shutil.rmtree("b/prompt_scores")
    differences, text = compared("a", "b")
    assert not differences and reason in text and "0.050 ± 0.050" in text


WITH_PENALTY = [{"function": "exact"}, {"function": "regex", "kwargs": {"pattern": "x"}, "weight": 0.1}]


@pytest.mark.parametrize(
    ("settings", "code", "comparable", "note"),
    [
        ({"eval.samples_per_prompt": 4, "rollout.temperature": 0.5}, {"loss mine": "2"}, ["reward", "pass@1"], ""),
        ({"eval.temperature": 0.5}, {}, [], "evaluated differently (eval.temperature)"),
        ({"rollout.max_new_tokens": 7}, {}, [], "evaluated differently (rollout.max_new_tokens)"),
        ({"rollout.thinking_tags": ["<a>", "</a>"]}, {}, [], "evaluated differently (rollout.thinking_tags)"),
        ({"data.overlong": "cut_left"}, {}, [], "evaluated differently (data.overlong, data.max_prompt_tokens)"),
        ({"data.max_prompt_tokens": 9, "ttrl": {}}, {}, ["reward", "pass@1"], ""),
        ({"ttrl.extractor": "last_number"}, {}, [], "evaluated differently (ttrl.extractor)"),
        ({}, {"extractor find": "2"}, [], "evaluated differently (the code of extractor find)"),
        ({}, {"tool add": "2"}, [], "evaluated differently (the code of tool add)"),
        ({"reward.functions": WITH_PENALTY}, {}, ["pass@1"], "different rewards (reward.functions)"),
        ({}, {"exact": "2"}, [], "different rewards (the code of exact)"),
    ],
)
def test_what_makes_scores_not_comparable(settings, code, comparable, note):
    common_code = {"loss mine": "1", "tool add": "1", "extractor find": "1", "exact": "1"}
    write("a", groups_of([0, 1]), {"eval.temperature": 1}, code=common_code)
    write("b", groups_of([1, 1]), {"eval.temperature": 1} | settings, code=common_code | code)
    differences, text = compared("a", "b")
    assert len(differences) == 2 and [name for name in differences if differences[name].comparable] == comparable
    assert note in text and ("not comparable" in text) == bool(note)
    assert all(f"The code of {name} [1] hash 1 [2] hash 2" in text for name in code)


def test_the_same_rows_are_paired_under_another_prompt_template():
    write("a", groups_of([0, 1]))
    write("b", groups_of([1, 1], template="{} Think."), {"data.prompt_template": "{prompt} Think."})
    differences, text = compared("a", "b")
    assert differences["reward"].difference == 0.5 and "evaluated differently (data.prompt_template)" in text


def test_an_older_run_does_not_say_how_it_evaluated_before_a_resume():
    write("a", {0: groups_of([0, 1]), 5: groups_of([1, 1, 1])}, older=True)
    differences, text = compared("a:0", "a")
    assert not differences["reward"].comparable and "settings of that time were not saved" in text
    assert "a:0 was resumed with other eval data or settings" in text


def test_the_scores_that_a_branch_has_inherited_are_named_as_its_parents():
    folder = write("branch", {5: groups_of([0, 1]), 10: groups_of([1, 1])})
    run_info = folder.read_run_info() | {"parent": {"path": "/runs/trunk", "step": 5}}
    Path("branch/run.json").write_text(json.dumps(run_info))
    (note,) = [note for note in rollgrove.compare("branch:5", "branch").notes if "parent" in note]
    assert note.startswith("branch:5 branched from /runs/trunk after step 5")


def test_steps_and_the_best_step_need_no_checkpoint():
    folder = write("a", {0: groups_of([0, 0]), 5: groups_of([1, 1]), 10: groups_of([0, 1])})
    folder.log_metrics({"step": 11})
    Path("a/best.json").write_text('{"format": 1, "step": 5, "metric": "eval/reward", "value": 1}')
    assert [run.step for run in rollgrove.compare("a:0", "a:best", "a").runs] == [0, 5, 10]
    for name in ("a:best", "a:5"):
        assert f"{name} is step 5, which was selected as the best by eval/reward" in compared("a:0", name)[1]
    text = compared("a:0", "a")[1]
    assert "selected" not in text and "trained to step 11, but its last evaluation is of step 10" in text


def test_a_run_that_is_still_training():
    with write("a", {0: groups_of([0, 0]), 5: groups_of([0, 1])}, stop_reason=None).locked():
        with Path("a/metrics.jsonl").open("a") as file:
            file.write('{"step": 10, "eval/reward": 0.')
        run = rollgrove.compare("a:0", "a").runs[1]
    assert (run.status, run.step) == ("running", 5)


def test_a_run_without_an_evaluation_has_only_its_training_reward():
    write("a", groups_of([0, 1]))
    write("b", {}).log_metrics({"step": 1, "reward/mean": 0.25})
    for runs in ("ab", "ba"):
        differences, text = compared(*runs)
        assert not differences and "b has no evaluation" in text and "is 0.25" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a"], "at least 2 runs"),
        (["a", "a:7"], "no evaluation of step 7. Evaluated steps: 0, 10."),
        (["a", "a:best"], "checkpoint.keep_best"),
        (["a", "a:last"], "Write a number or best"),
        (["a", "nothing"], "nothing is neither a run nor a result"),
        (["a", "a/config.yaml"], "neither a run nor a result"),
    ],
)
def test_bad_arguments(arguments, message):
    write("a", {0: groups_of([0, 0]), 10: groups_of([0, 1])})
    result = CliRunner().invoke(cli.app, ["compare", *arguments, "--json"])
    assert (result.exit_code, result.stdout) == (2, "") and message in result.stderr


@pytest.mark.parametrize(
    ("content", "message"), [('{"format": 2}', "newer rollgrove"), ('{"format": 1}', "damaged"), ("{", "damaged")]
)
def test_a_file_of_prompt_scores_that_cannot_be_read(content, message):
    prompt_scores_path(write("a", groups_of([0, 1])).path, 10).write_text(content)
    with pytest.raises(InputError, match=message):
        rollgrove.compare("a", "a")


def test_no_secret_and_no_control_code_is_printed_or_stored():
    secret = "sk-" + "A1b2" * 10
    write("a", groups_of([0, 1]))
    write("b", groups_of([0, 1]), {"data.system_prompt": "\x1b[2J\nhi", "data.chat_template_kwargs.api_key": secret})
    comparison = rollgrove.compare("a", "b")
    everything = (
        str(comparison) + json.dumps(comparison.as_json()) + Path("b/prompt_scores/step-000010.json").read_text()
    )
    assert secret not in everything and "\x1b" not in everything and r"\x1b[2J\nhi" in str(comparison)
    assert comparison.settings["data.chat_template_kwargs.api_key"] == [None, "<secret>"]


def test_runs_and_evaluations_of_the_first_release():
    (evaluation,) = STORED.glob("ppo/evaluations/*")
    comparison = rollgrove.compare(f"{STORED / 'sync'}:0", STORED / "ppo", evaluation)
    baseline, *others = (run.scores["reward"] for run in comparison.runs)
    assert [entry.difference for entry in comparison.differences] == [reward - baseline for reward in others]
    assert all(entry.comparable for entry in comparison.differences)
    assert comparison.settings["algorithm.name"] == ["grpo", "ppo", "ppo"]


def test_the_first_release_saved_the_first_rows_whatever_their_rewards():
    shutil.copytree(STORED / "sync", "sync")
    metrics = Path("sync/metrics.jsonl")
    metrics.write_text(metrics.read_text().replace('"eval/prompts": 2', '"eval/prompts": 9'))
    differences, text = compared("sync:0", "sync")
    assert differences["reward"].prompts == 2 and "only the first 2 of its 9 eval rows" in text
