"""The metrics and the saved lines of an agent's episodes, and their readers."""

import json
import math
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.components import config_with
from support.forks import agent_group
from support.models import TOKENS, tiny_tokenizer
from support.run_folders import make_group, report_content, write_run

from rollgrove.compat.trl.metrics import sample_metrics
from rollgrove.data.sft.stored_samples import read_stored_sample
from rollgrove.errors import InputError
from rollgrove.monitor.comparison.saved_samples import rows_from_samples
from rollgrove.monitor.trial_text import describe_groups
from rollgrove.orchestrator.metrics import batch_metrics
from rollgrove.orchestrator.questions import find_questions
from rollgrove.orchestrator.trial.failures import find_failures
from rollgrove.orchestrator.trial.records import group_record
from rollgrove.preflight.saved_samples import filter_saved_samples
from rollgrove.rewards.recording import RecordingScorer
from rollgrove.runs.prompt_keys import prompt_key
from rollgrove.runs.samples import group_key, sample_lines
from rollgrove.types import RolloutBatch
from rollgrove.utils.redaction import Redactor
from rollgrove.utils.runtime import Runtime


def saved_text(*groups):
    return "".join(sample_lines(1, groups, math.inf, Redactor()))


def saved(*groups):
    return [json.loads(line) for line in saved_text(*groups).splitlines()]


def test_metrics_count_all_branches():
    group = agent_group()
    group.trajectories[0].episode.forks[0].versions = [-2] * 4
    metrics = batch_metrics(1, RolloutBatch([group]), config_with())
    expected = {"tokens/generated": 10, "length/max": 7, "samples/scored": 4, "staleness/mean": 0.6}
    expected |= {"episode/turns": 7 / 4, "episode/forks": 2 / 4, "episode/penalized": 1, "episode/failed": 1}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    assert sample_metrics([group], [])["completions/max_length"] == 7


def test_each_branch_is_a_line():
    group = agent_group()
    group.advantages = [0.9, 0.0, -0.9, None]
    lines = saved(group)
    assert [(line["sample"], line["branch"]) for line in lines] == [(0, 0), (0, 1), (0, 2), (1, 0), (2, 0), (3, 0)]
    assert {(line["advantage"], line["reward"], line["text"]) for line in lines[:3]} == {(0.9, 1, "it is 42")}
    assert [sum(line["loss_mask"]) for line in lines[:3]] == [3, 1, 3]
    assert [line["messages"][0]["content"] for line in lines[:4]] == ["hi", "in short", "in short", "hi"]
    assert [line["sample"] for line in lines if line.get("penalized")] == [2]


def test_a_prompt_is_recognized_whatever_the_agent_has_sent(tmp_path):
    groups = [agent_group("It is 9:00."), agent_group("It is 9:01.")]
    single_turn_key = group_key(make_group(0, [1], prompt="question"), Redactor())
    assert {group_key(group, Redactor()) for group in groups} == {single_turn_key}
    assert set(map(prompt_key, saved(*groups))) == {single_turn_key}

    (tmp_path / "step.jsonl").write_text(saved_text(groups[0]))
    (row,), _ = rows_from_samples(SimpleNamespace(scores={"rows": 1}), tmp_path / "step.jsonl")
    assert (row.prompt_key, row.rewards) == (single_turn_key, [1, 0, -1, None])

    groups.append(agent_group())
    groups[1].trajectories[0].episode.prompt = [9]
    groups[2].prompt = replace(groups[2].prompt, row={"level": 2})
    assert find_questions(config_with(["episode.agent=agent.py:run"]), [], groups) == [[0, 1], [2]]


def test_the_report_counts_an_episode_once(tmp_path):
    (run,) = report_content(write_run(tmp_path / "run", groups={1: [agent_group(), agent_group()]}))
    (step,) = run["steps"]
    assert [(group["size"], group["meanReward"]) for group in step["groups"]] == [(4, 0)] * 2
    forked = step["groups"][0]["samples"][0]
    assert (forked["tokens"], forked["returned"]) == (7, "it is 42")
    assert [fork["turns"][-1]["text"] for fork in forked["forks"]] == ["a summary", "first try"]


def test_try_shows_the_branches_and_names_the_agent():
    group = agent_group()
    scorer = RecordingScorer([], None, config_with().reward)
    Runtime().run(scorer.score(group.prompt, group.trajectories))
    record = group_record(group, True, scorer, str, Redactor())
    assert [sample["length"] for sample in record["samples"]] == [7, 2, 1, 0]
    assert record["rendered_prompt"] == "[4, 5]"

    text = " ".join(describe_groups([record]).split())
    assert "branch 2 of 3 user: 'in short' assistant: 'one' user: 'again' assistant: 'first try' branch 3" in text
    assert text.count("the agent returned") == 1 and "0 tokens, agent failed" in text
    (failure,) = find_failures([group], scorer, [])
    assert (failure.setting, failure.error) == ("episode.agent", "ValueError: no key")


@pytest.mark.parametrize(("min_reward", "num_rows", "notice"), [("null", 5, "4 saved samples"), (1, 3, "keeps 1 of")])
def test_sft_takes_each_branch_and_counts_each_episode(min_reward, num_rows, notice):
    config = config_with(["algorithm.name=sft", "reward=null", f"data.min_reward={min_reward}"])
    records = [SimpleNamespace(row=line, location=SimpleNamespace(file="a")) for line in saved(agent_group())]
    notices = []
    assert len(list(filter_saved_samples(records, config, notices.append))) == num_rows
    assert notice in notices[0] and "all of their 1 group" in notices[1]


def test_sft_checks_the_vocabulary_by_a_reply_and_not_by_what_the_agent_returned():
    tokenizer = tiny_tokenizer()
    line = saved(agent_group())[1]
    record = SimpleNamespace(row=line, location=Path("a"))
    with pytest.raises(InputError, match="another vocabulary"):
        read_stored_sample(record, 0, tokenizer, len(TOKENS), print)
    line["turns"][-1]["content"] = tokenizer.decode([14])
    (demonstration,) = read_stored_sample(record, 0, tokenizer, len(TOKENS), print).demonstrations
    assert demonstration.loss_mask == [False] * 4 + [True]
