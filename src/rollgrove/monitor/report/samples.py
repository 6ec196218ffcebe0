"""Turning the saved lines of one group into the form that the page shows. web/cards.js and group-panel.js read it."""

import itertools
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any

from rollgrove.monitor.plotted_metrics import is_number
from rollgrove.monitor.report.encoding import display_number, display_text, embedded_size, exact_number
from rollgrove.monitor.report.images import images_content
from rollgrove.runs.samples import thinking_fields
from rollgrove.runs.thinning import Candidate, prioritize
from rollgrove.types import JsonRecord
from rollgrove.utils.thinking import find_format

# A group that is too large first loses samples, and only then parts of its texts: one whole completion tells more than
# two halves. Each attempt is a number of samples and a number of characters for each text.
_WHOLE_TEXT = 10**9
_ATTEMPTS = (
    *((num_samples, _WHOLE_TEXT) for num_samples in (64, 32, 16, 8, 4)),
    *((4, max_chars) for max_chars in (64_000, 32_000, 16_000, 8000, 4000, 2000, 1000, 400, 100)),
)
_MAX_REWARD_FIELDS = 20
_MAX_SHORT_TEXT_CHARS = 300
_MAX_ANSWER_CHARS = 4000


def as_candidate(name: str, records: Sequence[JsonRecord]) -> Candidate:
    """Return what thinning needs to know about a group, or about a single sample."""
    rewards = [record["reward"] for record in records if is_number(record.get("reward"))]
    return Candidate(name, rewards, has_failure=any(record.get("reward_error") is not None for record in records))


def is_version_1(record: JsonRecord) -> bool:
    """Return whether the first release saved this sample. It then has no messages, tally or fields for thinking."""
    return "step_groups" not in record


def group_content(records: Sequence[JsonRecord], max_bytes: float) -> dict[str, Any]:
    """Return a group with as much of its samples as fits into about `max_bytes`."""
    priorities = prioritize([as_candidate(str(index), [record]) for index, record in enumerate(records)])
    sample_order = [*priorities.essential, *priorities.others]
    for num_samples, max_chars in _ATTEMPTS:
        group = _group_content(records, sorted(sample_order[:num_samples]), max_chars)
        if embedded_size(group) <= max_bytes:
            break
    return group


def standalone_sample(records: Sequence[JsonRecord], index: int) -> dict[str, Any]:
    """Return one whole sample of a group, to be shown without the others. Its `opening` also has the gold answer."""
    record = records[index]
    messages = _opening_content(record if "messages" in record else records[0], _WHOLE_TEXT)["messages"]
    images = images_content(record, in_opening=True)
    sample = _sample_content(records, index, _WHOLE_TEXT)
    forks = dicts_in(record, "forks")
    if forks:  # The question is in the first branch. The last one may begin with a summary.
        sample["lastOpening"] = {"messages": messages, **images}
        images = images_content(forks[0], in_opening=True)
        messages = _opening_content(forks[0], _WHOLE_TEXT)["messages"]
    # Under TTRL, `answer` is the majority vote.
    gold_answer = display_text(record.get("label", record.get("answer")), _MAX_ANSWER_CHARS)
    return sample | {
        "opening": {"messages": messages, "answer": gold_answer, **images},
        "dataset": display_text(record.get("dataset"), max_chars=80),
        "row": display_text(record.get("row_index"), max_chars=20),
    }


def _group_content(records: Sequence[JsonRecord], shown_indices: Sequence[int], max_chars: int) -> dict[str, Any]:
    first = records[0]
    rewards = as_candidate("", records).rewards
    opening = _opening_content(first, max_chars)
    # The page needs the row's prompt to find the group in other steps. It is usually the last message already.
    prompt = display_text(first.get("prompt"), max_chars)
    group = {
        "task": display_text(first.get("task"), max_chars=200),
        "dataset": display_text(first.get("dataset"), max_chars=80),
        "row": display_text(first.get("row_index"), max_chars=20),
        "prompt": None if prompt == opening["messages"][-1]["text"] else prompt,
        "opening": opening,
        "byAgent": "branch" in first or None,
        "answer": display_text(first.get("answer"), min(max_chars, _MAX_ANSWER_CHARS)),
        "vote": _vote_content(records) if "votes_cast" in first else None,
        "size": len(records),
        "meanReward": display_number(statistics.fmean(rewards)) if rewards else None,
        "numFailed": sum(record.get("reward_error") is not None for record in records) or None,
        "samples": [_sample_content(records, index, max_chars) for index in shown_indices],
    }
    return _without_none(group)


def _sample_content(records: Sequence[JsonRecord], index: int, max_chars: int) -> dict[str, Any]:
    record = records[index]
    turns = dicts_in(record, "turns")
    # A later sample has messages only if they differ from those of the first. So may those of each branch.
    has_own_opening = bool(dicts_in(record, "forks")) or (index > 0 and "messages" in record)
    if images_content(record, in_opening=True) != images_content(records[0], in_opening=True):
        has_own_opening = True  # Different images can have the same tokens.
        record = {**{name: records[0].get(name) for name in ("messages", "rendered_prompt")}, **record}
    sample: dict[str, Any] = {
        "index": index,
        "reward": exact_number(record.get("reward")),
        "advantage": display_number(record.get("advantage")),
        "finish": display_text(record.get("finish_reason"), max_chars=20),
        "tokens": _length(record),
        "isPenalized": bool(record.get("penalized")) or None,
        "forks": [_fork_content(fork, max_chars) for fork in dicts_in(record, "forks")] or None,
        "untrainedTokens": get_or_empty(record, "loss_mask", list).count(0) or None,
        "opening": _opening_content(record, max_chars) if has_own_opening else None,
        "vote": display_text(record.get("vote"), _MAX_SHORT_TEXT_CHARS),
        "error": display_text(record.get("reward_error"), max_chars),
        "fields": _reward_fields_content(record) or None,
        **images_content(record, in_opening=False),
    }
    finds_thinking = is_version_1(record)
    if "turns" in record:
        sample["turns"] = [_message_content(turn, max_chars, finds_thinking) for turn in turns]
    else:
        sample["completion"] = _text_content(record.get("text"), record, max_chars, finds_thinking)
    if "branch" in record and record.get("text") and not (turns and record["text"] == turns[-1].get("content")):
        sample["returned"] = display_text(record["text"], max_chars)
    return _without_none(sample)


def _length(record: JsonRecord) -> int:
    """Return the number of tokens, as in `length/mean`. For an agent, those are the sampled ones of all branches."""
    if "branch" not in record:
        return len(get_or_empty(record, "tokens", list))
    return sum(get_or_empty(branch, "loss_mask", list).count(1) for branch in [*dicts_in(record, "forks"), record])


def _fork_content(record: JsonRecord, max_chars: int) -> dict[str, Any]:
    """Return a branch of an agent's episode, other than the last one."""
    return {
        "opening": _opening_content(record, max_chars),
        "turns": [_message_content(turn, max_chars, finds_thinking=False) for turn in dicts_in(record, "turns")],
        "tokens": _length(record),
        **images_content(record, in_opening=False),
    }


def _opening_content(record: JsonRecord, max_chars: int) -> dict[str, Any]:
    """Return the messages that came before the completion, and their text in the chat template."""
    messages = dicts_in(record, "messages") or [{"role": "user", "content": record.get("prompt")}]
    rendered = record.get("rendered_prompt") or None  # An agent may fail before its first request.
    if rendered == messages[-1].get("content"):  # there is no chat template
        rendered = None
    opening = {
        "messages": [_message_content(message, max_chars, finds_thinking=False) for message in messages],
        "rendered": display_text(rendered, max_chars),
        **images_content(record, in_opening=True),
    }
    return _without_none(opening)


def _message_content(message: JsonRecord, max_chars: int, finds_thinking: bool) -> dict[str, Any]:
    role = display_text(message.get("role"), max_chars=20)
    content = {
        "role": role,
        "name": display_text(message.get("name"), max_chars=80),
        "toolCalls": display_text(message.get("tool_calls"), max_chars),
        **_text_content(message.get("content"), message, max_chars, finds_thinking and role == "assistant"),
    }
    return _without_none(content)


def _text_content(text: Any, fields: JsonRecord, max_chars: int, finds_thinking: bool) -> dict[str, Any]:
    """Return a text as its `thinking` and the remaining `text`.

    `fields` has what `thinking_fields` saved. With `finds_thinking`, the markers in the text decide instead.
    """
    if not isinstance(text, str):
        return {"text": display_text(text, max_chars) or ""}
    thinking_format = find_format(text) if finds_thinking else None
    if thinking_format:
        fields = thinking_fields(text, thinking_format.split(text))

    thinking = None
    response_start = fields.get("response_start")
    if isinstance(response_start, int):
        thinking = text[:response_start]
        text = text[response_start:]
    elif "thinking_unfinished" in fields:
        thinking = fields.get("reasoning")
        text = fields.get("response", text)
    content = {
        "thinking": display_text(thinking, max_chars),
        "isUnfinished": bool(fields.get("thinking_unfinished")) or None,
        "text": display_text(text, max_chars) or "",
    }
    return _without_none(content)


def _vote_content(records: Sequence[JsonRecord]) -> dict[str, Any]:
    """Return a TTRL group's votes by answer, and its true label."""
    first = records[0]
    cast = exact_number(first.get("votes_cast"))
    if "tally" in first:
        tally = [(entry.get("answer"), entry.get("votes")) for entry in dicts_in(first, "tally")]
        counted = cast
    else:
        # The first release saved only the votes of the trained samples, and not which answers are equivalent.
        tally = list(Counter(str(record["vote"]) for record in records if record.get("vote") is not None).most_common())
        counted = len(records)
    matches_label = first.get("answer_matches_label")
    return {
        "forAnswer": exact_number(first.get("votes_for_answer")),
        "cast": cast,
        "counted": counted,
        "tally": [[display_text(answer, _MAX_SHORT_TEXT_CHARS), exact_number(votes)] for answer, votes in tally],
        "label": display_text(first.get("label"), _MAX_SHORT_TEXT_CHARS),
        "matchesLabel": matches_label if isinstance(matches_label, bool) else None,
    }


def _reward_fields_content(record: JsonRecord) -> list[list[Any]]:
    """Return [name, value] for each reward field of a sample."""
    fields = []
    for name, value in itertools.islice(get_or_empty(record, "reward_fields", dict).items(), _MAX_REWARD_FIELDS):
        shown_value = value if is_number(value) else display_text(value, max_chars=2000)
        fields.append([display_text(name, max_chars=80), shown_value])
    return fields


def _without_none(content: dict[str, Any]) -> dict[str, Any]:
    """Leave out the entries that are None, to save space."""
    return {name: value for name, value in content.items() if value is not None}


def dicts_in(record: JsonRecord, key: str) -> list[JsonRecord]:
    return [item for item in get_or_empty(record, key, list) if isinstance(item, dict)]


def get_or_empty(record: JsonRecord, key: str, container_type: type) -> Any:
    """Return `record[key]` if it has the given type, and an empty container of that type otherwise."""
    value = record.get(key)
    return value if isinstance(value, container_type) else container_type()
