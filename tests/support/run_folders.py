"""Run folders for tests of the report. The product's own writers write them, from groups that a test makes up."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

from rollgrove.config import load_config
from rollgrove.monitor.report.page import write_report
from rollgrove.monitor.summary import summarise_run
from rollgrove.runs.folder import RunFolder
from rollgrove.runs.prompt_keys import prompt_key
from rollgrove.runs.prompt_scores import PromptScores, RowScores, prompt_scores_path, write_prompt_scores
from rollgrove.types import Group, Prompt, Score, Trajectory
from rollgrove.utils.thinking import find_format

_SETTINGS = {"model": {"path": "model"}, "data": {"train": "train.jsonl"}, "reward": {"functions": ["exact"]}}


def make_group(row, rewards, texts=None, prompt=None):
    """Return a scored group. A reward of None is a failure."""
    prompt = prompt or f"question {row}"
    texts = texts or [f"completion {index} of row {row}" for index in range(len(rewards))]
    trajectories = []
    for text in texts:
        thinking_format = find_format(text)
        parts = thinking_format.split(text) if thinking_format else None
        trajectories.append(Trajectory([1, 2], [-0.5] * 2, [True] * 2, [0] * 2, text, "stop", parts=parts))
    scores = [Score(reward, error="ValueError: no score" if reward is None else None) for reward in rewards]
    messages = [{"role": "user", "content": prompt}]
    return Group(Prompt(row, [3, 4], prompt, "42", {}, messages, "train"), trajectories, scores)


def write_run(path, *, metrics=(), groups=None, settings=None, plan=None, stop_reason="train.steps", megabytes=4.0):
    """Write a run folder and its report, and return the report's path. `groups` has a list for each step."""
    groups = groups or {}
    metrics = list(metrics) or [{"step": step, "reward/mean": 0.5, "prompts": len(groups[step])} for step in groups]
    steps = metrics[-1]["step"] if metrics else 0
    folder = RunFolder(Path(path))
    folder.begin(load_config(_SETTINGS, settings or {}), {"steps": steps, "code_digests": {}} | (plan or {}), None)
    folder.rewrite_metrics(metrics)
    for step, step_groups in groups.items():
        folder.log_samples("rollouts", step, step_groups, megabytes)
    if stop_reason:
        folder.write_summary(summarise_run(metrics, steps, stop_reason))
    write_report([folder.path], folder.report)
    return folder.report


def make_eval_groups(rewards_by_prompt, dataset="test", text="{prompt}: sample {index} got {reward}"):
    """Return one group for each (prompt, rewards), as the rows of an eval set."""
    groups = []
    for row, (prompt, rewards) in enumerate(rewards_by_prompt):
        texts = [text.format(prompt=prompt, index=index, reward=reward) for index, reward in enumerate(rewards)]
        group = make_group(row, rewards, texts, prompt)
        groups.append(replace(group, prompt=replace(group.prompt, dataset=dataset)))
    return groups


def write_evaluated_run(path, groups, *, has_scores=True, megabytes=4.0):
    """Write a run that has these eval groups by step, and return the path of its report.

    With `has_scores` it also has the prompt scores, in which a sample is correct if its reward is 1.
    """
    folder = RunFolder(write_run(path, metrics=[{"step": step, "eval/reward": 0.5} for step in groups]).parent)
    for step, step_groups in groups.items():
        folder.log_samples("eval", step, step_groups, megabytes)
        if has_scores:
            scores = PromptScores(list(map(_row_scores, step_groups)), {}, {})
            write_prompt_scores(prompt_scores_path(folder.path, step), scores)
    write_report([folder.path], folder.report)
    return folder.report


def _row_scores(group):
    key = prompt_key({"prompt": group.prompt.text, "answer": group.prompt.answer})
    correct = [None if reward is None else reward == 1 for reward in group.rewards]
    return RowScores(group.prompt.dataset, key, key, None, group.rewards, correct)


def write_branch(path, parent, step, own_metrics):
    """Write a branch, with its copy of the parent's metrics and evaluations up to `step`. Return its report's path."""
    parent = RunFolder(Path(parent))
    inherited = [record for record in parent.history() if record["step"] <= step]
    folder = RunFolder(write_run(path, metrics=[*inherited, *own_metrics]).parent)
    run_info = folder.read_run_info() | {"parent": {"path": str(parent.path.absolute()), "step": step}}
    (folder.path / "run.json").write_text(json.dumps(run_info))
    for eval_step, file in parent.list_steps("eval"):
        if eval_step <= step:
            (folder.path / "eval").mkdir(exist_ok=True)
            shutil.copy(file, folder.path / "eval")
    write_report([folder.path], folder.report)
    return folder.report


def report_content(path):
    """Return the data of each run in a report."""
    return json.loads(re.search(r'id="content">(.*?)</script>', Path(path).read_text("utf-8"))[1])["runs"]


def reported_outcome(run):
    """Return how the run ended according to its own report, after checking that summary.json says the same."""
    outcome = report_content(Path(run, "report.html"))[0]["outcome"]
    summary = json.loads(Path(run, "summary.json").read_text())
    assert (outcome["step"], outcome["checkpointStep"]) == (summary["stopped_at_step"], summary["checkpoint_step"])
    assert all(outcome[key] == summary[key] for key in ("phase", "signal", "error", "traceback"))
    return outcome
