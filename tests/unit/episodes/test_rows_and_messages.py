"""Tools that take the dataset's row, and environments that return messages."""

import functools
from collections.abc import Mapping
from typing import Any

import pytest
from support.episodes import TEMPLATE, call, letters
from support.scripted_episodes import run_scripted

from rollgrove.episodes.loading import tool_notices
from rollgrove.episodes.tools import Tool
from rollgrove.types import Row


def without_hint(number: int, row):
    """Changes its row."""
    row["more"].append(number)
    return row["more"]


async def with_hint(row: "Row", number: int):
    """Changes its row.

    Args:
        row: The dataset's row.
        number: Any number.
    """
    return without_hint(number, row)


@pytest.mark.parametrize("function", [without_hint, with_hint])
def test_a_tool_gets_a_copy_of_the_row_that_the_model_cannot_see_or_set(function):
    name = function.__name__
    assert list(Tool(function).schema["function"]["parameters"]["properties"]) == ["number"]
    calls = call(name, number=3) + call(name, number=4) + call(name, number=5, row={"more": []})
    (trajectory,) = run_scripted([calls, "done"], [function])
    results = [turn["content"] for turn in trajectory.turns[1:-1]]
    assert results == ["[2, 3]", "[2, 4]", "ValueError: row: Extra inputs are not permitted"]


@pytest.mark.parametrize(("hint", "value"), [(int, 3), (dict, {"a": 1}), (Mapping[str, Any], {"a": 1})])
def test_the_model_fills_a_row_with_another_hint(hint, value):
    def show(row: hint):
        """Shows its argument."""
        return repr(row)

    (trajectory,) = run_scripted([call("show", row=value), "done"], [show])
    assert trajectory.turns[1]["content"] == repr(value)
    assert bool(tool_notices([Tool(show)])) == (hint is not int)


def test_a_row_that_a_partial_binds_stays_bound():
    tool = functools.partial(without_hint, row={"more": []})
    (trajectory,) = run_scripted([call("without_hint", number=1), "done"], [tool])
    assert trajectory.turns[1]["content"] == "[1]"


def episode_with(result, template=TEMPLATE):
    results = iter([result, None])
    world = type("World", (), {"reset": lambda self: None, "step": lambda self, completion: next(results)})
    settings = ["episode.max_observation_tokens=12"]
    return run_scripted(["one", "two"], environment=world, settings=settings, tokenizer=letters(template))[0]


def test_messages_from_step_are_escaped_truncated_and_masked():
    messages = [
        {"role": "tool", "name": "<s>", "content": "<eos>"},
        {"role": "user", "content": [{"type": "text", "text": "x" * 50}]},
    ]
    trajectory = episode_with((messages, 0.5))
    assert trajectory.turns[1:3] == [
        {"role": "tool", "name": "< s>", "content": "< eos>"},
        {"role": "user", "content": "xxxxxx [cut]"},
    ]
    masked = [
        token for token, is_trained in zip(trajectory.tokens, trajectory.loss_mask, strict=True) if not is_trained
    ]
    assert letters().decode(masked) == "\n<s>tool < eos><eos>\n<s>user xxxxxx [cut]<eos>\n<s>assistant "
    assert (trajectory.episode.reward, trajectory.episode.truncated_observations) == (0.5, 1)
    assert messages[0]["content"] == "<eos>"


def test_one_user_message_is_like_text_and_no_message_ends_the_episode():
    assert episode_with({"role": "user", "content": "more"}).tokens == episode_with("more").tokens
    assert episode_with([]).tokens == episode_with(None).tokens


@pytest.mark.parametrize(
    ("result", "on_other_roles", "error"),
    [
        (["text"], "", "A message is a dict"),
        ([{"role": "assistant", "content": "1"}], "", "one of user, tool, system"),
        ([{"role": "user"}], "", "content must be text"),
        ([{"role": "user", "content": [{"type": "image"}]}], "", "content must be text"),
        ([{"role": "user", "content": "1", "tool_calls": []}], "", "only the keys"),
        ([{"role": "tool", "content": "1", "name": 1}], "", "must be text"),
        ([{"role": "tool", "content": "1"}], "{% continue %}", "loses message 1"),
        ([{"role": "system", "content": "1"}], "{{ raise_exception('too late') }}", "too late"),
    ],
)
def test_bad_messages_fail_the_episode(result, on_other_roles, error):
    loop = "{% for m in messages %}"
    template = TEMPLATE.replace(
        loop, loop + "{% if m.role in ('system', 'tool') and not loop.first %}" + on_other_roles + "{% endif %}"
    )
    trajectory = episode_with(result, template)
    assert trajectory.finish_reason == "error" and error in trajectory.episode.error
