"""The saved samples: which groups are kept, and the fields that the report needs."""

import json
import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.run_folders import make_group

from rollgrove.rewards.voting import VoteTally
from rollgrove.runs.samples import sample_lines
from rollgrove.runs.thinning import Candidate, prioritize
from rollgrove.types import Episode
from rollgrove.utils.redaction import Redactor


def saved(groups, max_bytes=math.inf, redact=None):
    text = "".join(sample_lines(1, groups, max_bytes, redact or Redactor(), decode=str))
    return [json.loads(line) for line in text.splitlines()]


@given(
    rewards=st.lists(st.lists(st.none() | st.floats(-9, 9), min_size=1, max_size=3), min_size=1, max_size=10),
    max_bytes=st.integers(1, 12_000),
)
def test_any_limit_keeps_whole_groups_with_the_worst_the_best_and_a_failure(rewards, max_bytes):
    samples = saved([make_group(row, group_rewards) for row, group_rewards in enumerate(rewards)], max_bytes)
    rows = sorted({sample["row_index"] for sample in samples})
    kept = [sample["reward"] for sample in samples]
    assert kept == [reward for row in rows for reward in rewards[row]]
    assert len(rows) <= 3 or sum(len(json.dumps(sample)) + 1 for sample in samples) <= max_bytes
    assert {sample["step_groups"] for sample in samples} == {len(rewards)}

    everything = [reward for group_rewards in rewards for reward in group_rewards]
    numbers = [reward for reward in everything if reward is not None]
    assert not numbers or {min(numbers), max(numbers)} <= set(kept)
    assert (None in kept) == (None in everything)


def test_failures_come_before_ordinary_groups_and_then_the_same_prompts_in_every_step():
    candidates = [Candidate(f"row {row}", [row], has_failure=row in (4, 5, 6)) for row in range(12)]
    essential, others = prioritize(candidates)
    assert essential[:2] == [0, 11] and {essential[2], *others[:2]} == {4, 5, 6}

    equals = [Candidate(f"row {row}", [0, 1], has_failure=False) for row in range(12)]
    orders = [[step[index].name for index in prioritize(step).others] for step in (equals, equals[::-1])]
    assert orders[0] == orders[1]


@pytest.mark.parametrize(
    ("text", "response"),
    [
        ("<think>the key is swordfish-123</think>\n\n42 swordfish-123\n", "42 <secret>\n"),
        ("<think>no end", ""),
    ],
)
def test_thinking_is_marked_by_an_offset_into_the_redacted_text(text, response):
    (sample,) = saved([make_group(0, [1], [text])], redact=Redactor({"api_key": "swordfish-123"}))
    assert sample["text"][sample["response_start"] :] == response and "reasoning" not in sample
    assert sample["thinking_unfinished"] == (not response)


def test_thinking_in_the_middle_of_a_response_is_saved_apart():
    (sample,) = saved([make_group(0, [1], ["It is <think>maybe 7</think> 42"])])
    assert (sample["reasoning"], sample["response"]) == ("maybe 7", "It is\n42") and "response_start" not in sample


def test_an_opening_is_saved_once_unless_it_differs():
    group = make_group(0, [1, 1, 1], ["<think>hm</think>go"] * 3)
    group.prompt = replace(group.prompt, messages=[{"role": "assistant", "content": "", "tool_calls": [{"x": {1}}]}])
    turns = [{"role": "assistant", "content": "<think>hm</think>go"}, {"role": "user", "content": "</think>"}]
    for trajectory in group.trajectories:
        trajectory.episode = Episode(group.prompt.tokens, turns, turn_parts={0: trajectory.parts})
    group.trajectories[2].episode.prompt = [9]
    group.trajectories[2].episode.messages_after_reset = [{"role": "user", "content": "another"}]

    first, second, third = saved([group])
    assert first["messages"][0]["tool_calls"] == '[{"x": "{1}"}]' and "messages" not in second
    assert (third["messages"][0]["content"], third["rendered_prompt"]) == ("another", "[9]")
    assert [turn.get("response_start") for turn in first["turns"]] == [17, None]


def test_equivalent_answers_share_an_entry_of_the_tally():
    tally = VoteTally(["7", "1/2", "0.5", None], clusters=[0, 1, 1, None], failures=[None] * 4)
    assert tally.counts() == [("1/2", 2), ("7", 1)]
