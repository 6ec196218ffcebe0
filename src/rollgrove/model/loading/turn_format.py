"""Find out how a model ends an assistant turn and how it marks its thinking, from its tokenizer and chat template.

A model's EOS token is often not the token with which its chat template ends a turn, for example after SFT of a base
model. So the template renders a few dummy conversations, and the text around the assistant's message is examined.
"""

import contextlib
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from rollgrove.types import Message
from rollgrove.utils.thinking import KNOWN_FORMATS, ThinkingFormat, find_format

# The contents of the dummy messages.
_QUESTION = "ROLLGROVE0QUESTION"
_THOUGHT = "ROLLGROVE0THOUGHT"
_REPLY = "ROLLGROVE0REPLY"
_NEXT_MESSAGE = "ROLLGROVE0NEXT"
# Chat templates read a message's thinking from one of these keys.
_THINKING_KEYS = ("reasoning_content", "reasoning", "thinking")

_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_THINKING_WORD = re.compile(r"think|thought|reason|analysis|scratch|(?<![a-z])cot(?![a-z])", re.IGNORECASE)
_ANSWER_WORD = re.compile(r"^(?!.*tool).*(final|answer|response|solution)", re.IGNORECASE)
# The usual spellings of a closing token: </x>, <|end_x|>, <|x_stop|> or <x|>.
_CLOSING = re.compile(r"/|end|stop|close|suffix|^<[^|]*\|>$", re.IGNORECASE)


@dataclass(frozen=True)
class TurnEnd:
    """What a chat template writes at the end of an assistant turn."""

    token_ids: frozenset[int] = frozenset()
    text: str | None = None
    """The marker, if the tokenizer has no single token for it."""


class DummyChat:
    """A chat template applied to dummy conversations. A conversation that the template refuses gives empty text."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, template_kwargs: Mapping[str, Any]) -> None:
        self.tokenizer = tokenizer
        self._template_kwargs = template_kwargs

    def generation_prompt(self) -> str:
        """Return the text from the end of the user's message to the first token that the model generates."""
        return self._render([], add_generation_prompt=True).partition(_QUESTION)[2]

    def assistant_turn(self, *, with_thinking: bool) -> str:
        """Return the text after the user's message, in a conversation that ends with the assistant's reply."""
        thinking = dict.fromkeys(_THINKING_KEYS, _THOUGHT) if with_thinking else {}
        return self._render([{"role": "assistant", "content": _REPLY, **thinking}]).partition(_QUESTION)[2]

    def after_reply(self, next_role: str) -> str:
        """Return the text between the assistant's reply and a message that follows it."""
        messages = [{"role": "assistant", "content": _REPLY}, {"role": next_role, "content": _NEXT_MESSAGE}]
        between, next_message, _ = self._render(messages).partition(_REPLY)[2].partition(_NEXT_MESSAGE)
        return between if next_message else ""

    def after_calls(self) -> str:
        """Return the text from the first argument on, in a conversation that ends with two tool calls."""
        function = {"name": "f", "arguments": {"x": _REPLY}}
        calls = [{"id": f"call0000{index}", "type": "function", "function": function} for index in range(2)]
        return self._render([{"role": "assistant", "content": "", "tool_calls": calls}]).partition(_REPLY)[2]

    def _render(self, replies: list[Message], *, add_generation_prompt: bool = False) -> str:
        messages = [{"role": "user", "content": _QUESTION}, *replies]
        # The templates of vision models take the content only as a list of parts.
        as_parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
        options = {**self._template_kwargs, "add_generation_prompt": add_generation_prompt, "tokenize": False}
        conversation: Any
        for conversation in (messages, as_parts):
            with contextlib.suppress(Exception):  # a template can raise anything
                text = str(self.tokenizer.apply_chat_template(conversation, **options))
                if _QUESTION in text:
                    return text
        return ""


def find_turn_end(chat: DummyChat) -> TurnEnd:
    """Return the tokens, or else the text, with which the chat template ends an assistant turn."""
    before_reply, _, at_end = chat.assistant_turn(with_thinking=True).partition(_REPLY)
    before_user = chat.after_reply("user")
    # The first added token after the user's message may close that message. The others open the assistant's turn.
    turn_openers = _added_token_ids(chat.tokenizer, chat.generation_prompt())[1:]
    ids_at_end = _closing_token_ids(chat.tokenizer, at_end, turn_openers)
    ids_before_user = _closing_token_ids(chat.tokenizer, before_user, turn_openers)

    shared_ids = [token for token in ids_at_end if token in ids_before_user]
    if shared_ids:  # of several, the earlier ones close only a part of the turn
        token_ids = {shared_ids[-1]}
    else:
        # The last turn has an ending of its own (gpt-oss, OLMo), or a turn ends only where the next one opens (GLM).
        ids_before_tool = _closing_token_ids(chat.tokenizer, chat.after_reply("tool"), turn_openers)
        token_ids = {*ids_at_end[-1:], *ids_before_user[:1], *ids_before_tool[:1]}
    if token_ids:
        token_ids -= _ids_between_thinking_and_reply(chat.tokenizer, before_reply)
        if ids_at_end:
            token_ids |= _own_ending_of_calls(chat, token_ids)
        return TurnEnd(frozenset(token_ids))

    closing_tag = _TAG.match(at_end.strip())
    if closing_tag:
        return TurnEnd(text=closing_tag[0])
    if any(map(str.isalpha, before_user)):  # the next turn's header, such as "\nUser:"
        return TurnEnd(text=before_user.rstrip())
    return TurnEnd()


def _own_ending_of_calls(chat: DummyChat, usual_ids: set[int]) -> set[int]:
    """Return the token that ends a turn with tool calls in place of the usual ones, as in gpt-oss and Gemma 4."""
    text = chat.after_calls().rstrip()
    token_ids = _added_token_ids(chat.tokenizer, text)
    if not token_ids or not usual_ids.isdisjoint(token_ids):
        return set()
    last = token_ids[-1]
    ends_each_call = token_ids.count(last) > 1
    if ends_each_call or not text.endswith(str(chat.tokenizer.decode([last]))):
        return set()
    return {last}


def _added_token_ids(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    added_tokens = tokenizer.added_tokens_decoder
    token_ids = tokenizer.encode(text, add_special_tokens=False)
    return [token for token in token_ids if token in added_tokens and _is_marker(tokenizer, token)]


def _is_marker(tokenizer: PreTrainedTokenizerBase, token: int) -> bool:
    """Return whether an added token is markup. Some vocabularies also have runs of whitespace as added tokens."""
    # GPT-2's vocabulary has one token for both unknown text and the end of a text.
    is_unknown = token == tokenizer.unk_token_id != tokenizer.eos_token_id
    return not is_unknown and not str(tokenizer.decode([token])).isspace()


def _closing_token_ids(tokenizer: PreTrainedTokenizerBase, text: str, turn_openers: Sequence[int]) -> list[int]:
    """Return the added tokens that `text` begins with, up to the first ordinary word or the first of `turn_openers`."""
    markers = set(_added_token_ids(tokenizer, text)) - set(turn_openers)
    token_ids = tokenizer.encode(text, add_special_tokens=False)
    visible_ids = [token for token in token_ids if str(tokenizer.decode([token])).strip()]
    return list(itertools.takewhile(markers.__contains__, visible_ids))


def _ids_between_thinking_and_reply(tokenizer: PreTrainedTokenizerBase, before_reply: str) -> set[int]:
    """Return the added tokens that end the thinking. They can't end the turn, even if they also end other messages."""
    _, thought, between = before_reply.partition(_THOUGHT)
    if not thought and any(known.end.fullmatch(before_reply) for known in KNOWN_FORMATS):
        between = before_reply
    return set(_added_token_ids(tokenizer, between))


def find_thinking_formats(tokenizer: PreTrainedTokenizerBase, chat: DummyChat | None) -> tuple[ThinkingFormat, ...]:
    """Return the well-known thinking formats, followed by any that only this model has."""
    own_formats = [
        _format_of_template(chat) if chat else None,
        _format_of_response_template(tokenizer),
        _format_of_vocabulary(tokenizer),
    ]
    return (*KNOWN_FORMATS, *(own for own in own_formats if own))


def _format_of_template(chat: DummyChat) -> ThinkingFormat | None:
    """Return the markers that the chat template writes around a message's thinking, unless they are well known."""
    turn = chat.assistant_turn(with_thinking=True)
    before_thought, _, rest = turn.partition(_THOUGHT)
    end, reply, _ = rest.partition(_REPLY)
    if not reply or not end.strip() or find_format(turn):
        return None

    generation_prompt = chat.generation_prompt()
    start = before_thought.removeprefix(generation_prompt).strip()
    if start and before_thought.startswith(generation_prompt):
        return ThinkingFormat.from_tags(start, end.strip())
    # The generation prompt itself opens the thinking, with its last tag.
    tags = _TAG.findall(before_thought)
    if tags and before_thought.rstrip().endswith(tags[-1]):
        return ThinkingFormat.from_tags(tags[-1], end.strip())
    return None


def _format_of_response_template(tokenizer: PreTrainedTokenizerBase) -> ThinkingFormat | None:
    """Return the markers of the thinking in the tokenizer's `response_template`, unless they are well known."""
    template: Any = getattr(tokenizer, "response_template", None)
    try:
        field = next(template["fields"][key] for key in _THINKING_KEYS if key in template["fields"])
        start, end = (_marker_of_field(field, key) for key in ("open", "close"))
    except (StopIteration, KeyError, TypeError, re.error):
        return None
    # A pattern that only looks ahead is no marker, and the text of a group would end up in the split completion.
    if any(marker.groups or marker.match("") or "(?=" in marker.pattern for marker in (start, end)):
        return None
    return None if find_format(start.pattern.replace("\\", "")) else ThinkingFormat(start, end)


def _marker_of_field(field: Mapping[str, Any], key: str) -> re.Pattern[str]:
    if f"{key}_pattern" in field:
        return re.compile(field[f"{key}_pattern"], re.DOTALL)
    return _any_of([field[key]] if isinstance(field[key], str) else field[key])


def _format_of_vocabulary(tokenizer: PreTrainedTokenizerBase) -> ThinkingFormat | None:
    """Return the format that the names of the added tokens suggest, such as `<|think|>` with `<|/think|>`."""
    tags = [token.content for token in tokenizer.added_tokens_decoder.values() if _TAG.fullmatch(token.content)]
    thinking_tags = [tag for tag in tags if _THINKING_WORD.search(tag) and not find_format(tag)]
    starts = [tag for tag in thinking_tags if not _CLOSING.search(tag)]
    ends = [tag for tag in thinking_tags if _CLOSING.search(tag)]
    if not ends:  # then the thinking lasts until the answer is opened
        ends = [tag for tag in tags if _ANSWER_WORD.search(tag) and not _CLOSING.search(tag)]
    if not starts or not ends:
        return None
    return ThinkingFormat(_any_of(starts), _any_of(ends))


def _any_of(tags: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, tags)))
