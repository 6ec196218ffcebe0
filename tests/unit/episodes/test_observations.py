"""What tools and environments receive, and what the model reads of their results."""

import asyncio
import contextvars
import itertools
import logging

import numpy as np
import pandas as pd
import pytest
import torch
from support.chat_models import CHATML, byte_tokenizer
from support.episodes import call, letters
from support.scripted_episodes import episode_setup, run_scripted

from rollgrove import InputError
from rollgrove.config.rollout import EpisodeConfig
from rollgrove.episodes import RunningTotal
from rollgrove.episodes.tools import result_text
from rollgrove.episodes.truncation import truncation_warnings
from rollgrove.utils.thinking import ThinkingFormat

THINKING = ThinkingFormat.from_tags("<plan>", "</plan>")


def tool_results(trajectory):
    return [turn["content"] for turn in trajectory.turns if turn["role"] == "tool"]


def test_the_calls_of_a_turn_run_in_order():
    notes = []

    async def write(text: str):
        """Write a note."""
        await asyncio.sleep(0.05)
        notes.append(text)

    def read():
        """Read the notes."""
        return notes

    (trajectory,) = run_scripted([call("write", text="a") + call("read"), "."], [write, read])
    assert tool_results(trajectory) == ["null", '["a"]']


def test_generators_and_errors_of_several_lines_reach_the_model():
    def few():
        """Count."""
        yield from range(3)

    async def later():
        """Count."""
        yield "a"

    def endless():
        """Count."""
        return itertools.count()

    def build():
        """Compile."""
        raise ValueError("it failed:\nline 3 has no colon")

    tools = [few, later, endless, build]
    (trajectory,) = run_scripted(["".join(call(tool.__name__) for tool in tools), "."], tools)
    results = tool_results(trajectory)
    assert results[:2] == ["[0, 1, 2]", '["a"]']
    assert results[2].startswith("[0, 1, 2, 3") and results[2].endswith("[cut]")
    assert results[3] == "ValueError: it failed:\nline 3 has no colon"
    assert trajectory.episode.tool_errors == 1


def test_results_that_are_not_plain_json():
    assert result_text({"count": np.int64(3)}) == '{"count": 3}'
    assert result_text(np.arange(2000)) == str(list(range(2000)))
    assert "555" in result_text(pd.DataFrame({"a": range(2000)}))
    assert result_text({(0, 1): "wall"}) == "{(0, 1): 'wall'}"


def test_an_episodes_sync_environment_and_tools_share_context_variables():
    current = contextvars.ContextVar("world")

    class World:
        def reset(self):
            self.items = []
            current.set(self)

        def step(self, completion):
            return None

    def add(item: int):
        """Add an item."""
        current.get().items.append(item)

    trajectories = run_scripted([call("add", item="SAMPLE"), "."], [add], World, samples=3)
    assert [trajectory.environment.items for trajectory in trajectories] == [[0], [1], [2]]


@pytest.mark.parametrize(
    ("text", "count"), [("x" * 30, 0), ("<eos>", 0), ("a [cut]", 0), ("x" * 31, 3), ("x" * 999, 3)]
)
def test_truncated_observations_are_counted(text, count):
    class World:
        def reset(self):
            return text

        def step(self, completion):
            return text if completion == "more" else None

    def echo():
        """Echo."""
        return text

    (trajectory,) = run_scripted([call("echo"), "more", "."], [echo], World, ["episode.max_observation_tokens=30"])
    assert (trajectory.finish_reason, trajectory.episode.truncated_observations) == ("stop", count)


def test_the_truncation_warning_comes_at_once_and_then_seldom():
    records = [{"episode/truncated_observations": step % 2} for step in range(104)]
    warned = [end for end in range(1, 105) if list(truncation_warnings(records[:end], EpisodeConfig()))]
    assert warned == [2, 102]


def test_step_can_take_the_thinking_and_the_response_apart():
    class World:
        def reset(self): ...

        def step(self, text, response, *, reasoning):
            self.received = (text, reasoning, response)

    (trajectory,) = run_scripted(["<plan>1</plan>2"], environment=World, thinking=THINKING)
    assert trajectory.environment.received == ("<plan>1</plan>2", "1", "2")


def test_the_first_parameter_of_step_is_the_completion_under_any_name():
    class World:
        def reset(self): ...

        def step(self, response):
            self.received = response

    (trajectory,) = run_scripted(["<plan>1</plan>2"], environment=World, thinking=THINKING)
    assert trajectory.environment.received == "<plan>1</plan>2"
    (notice,) = episode_setup(letters(), environment=World)[0].environment.notices
    assert "write step(self, completion, response)" in notice

    World.step = lambda self, completion, thought: None
    with pytest.raises(InputError, match="filled by name from reasoning, response"):
        episode_setup(letters(), environment=World)


@pytest.mark.parametrize(
    ("script", "reward"),
    [(["7<plan>8?</plan>", "<plan>8</plan>9"], 1), (["<plan>7</plan>No idea"], 0), (["<plan>7"], 0)],
)
def test_the_running_total_is_read_outside_the_thinking(script, reward):
    (trajectory,) = run_scripted(script, environment=RunningTotal, thinking=THINKING)
    assert trajectory.environment_reward == reward


@pytest.mark.parametrize(
    ("reward", "total"), [(np.True_, 1), (torch.tensor(0.5), 0.5), (np.ones(2), None), ("1", None)]
)
def test_any_single_number_is_a_reward_and_a_failing_close_is_logged(caplog, reward, total):
    class World:
        def reset(self): ...

        def step(self, completion):
            return None, reward

        def close(self):
            raise OSError("the container is gone")

    caplog.set_level(logging.INFO, "rollgrove")
    (trajectory,) = run_scripted(["x"], environment=World)
    assert trajectory.environment_reward == total
    assert (trajectory.finish_reason == "error") == (total is None)
    assert "the container is gone" in caplog.text


def test_only_the_tokens_that_structure_a_chat_are_broken_up():
    tokenizer = byte_tokenizer(CHATML + "{# [RESULT] <turn> #}", special=["<|im_start|>"])
    tokenizer.add_tokens(["<td>", "</td>", "<=", "[1]", "<turn>", "[RESULT]", "<|user|>", "</think>", "<tool_call>"])
    chat = episode_setup(tokenizer)[0].chat
    assert chat.sanitize("<td>x <= y [1]</td>", 100) == "<td>x <= y [1]</td>"
    markers = "<|im_end|><turn>[RESULT]<|user|></think><tool_call>"
    assert chat.sanitize(markers, 100) == "< |im_end|>< turn>[ RESULT]< |user|>< /think>< tool_call>"
