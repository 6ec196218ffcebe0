"""A `ChatFormat` for any chat template, and tools and calls to test it with."""

import functools

from rollgrove.config.data import DataConfig
from rollgrove.data.rendering import PromptRenderer
from rollgrove.episodes.chat_format import ChatFormat
from rollgrove.episodes.tools import ToolCall
from rollgrove.model.loading.source import ModelSource
from rollgrove.model.loading.turn_format import DummyChat, find_thinking_formats, find_turn_end
from support.chat_models import TRL_TEMPLATES, byte_tokenizer, markers_in

EOS = "<eos>"
QUESTION = {"role": "user", "content": "QUESTION"}
# One template for each way of writing a call.
FAMILY_TEMPLATES = [
    *("qwen3", "llama3_1", "smollm2", "qwen3_5_think", "qwen3_coder_v2", "glm4moe", "glm5", "gemma4", "gptoss"),
    *("mistral_large_4", "deepseekv4_1_flash", "lfm2_2_5", "lfm2_2_5_v3", "olmo3_instruct", "muse_spark", "inkling"),
]
# Markers that real vocabularies have as one token, and that `markers_in` does not find in the template.
_OTHER_MARKERS = {
    "gemma": ['<|"|>'],
    "lfm2": ["<|tool_call_start|>", "<|tool_call_end|>"],
    "deepseekv4": ["\uff5cDSML\uff5c"],
    "gptoss": ["<|constrain|>"],
}


def family_cases(markers):
    """Return the pairs of a template and `markers`. Without tokens, the end of Inkling's turns can't be found."""
    return [(name, markers) for name in FAMILY_TEMPLATES if (name, markers) != ("inkling", "plain")]


def tool(name, required=(), **types):
    properties = {key: {"type": kind, "description": "A value."} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


TOOLS = [
    tool("run", ["code"], code="string", zip="string", n="integer", x="number", flag="boolean", options="object"),
    tool("get-time"),
]
CODE = "    if a < b and c[\"k\"] != {}:\n        print('\u00e9\\n', f(x), end='')  # <b>\U0001f600</b>\n"
OPTIONS = {"list": [1, "two, 'b'", None, {"deep": [True]}], "empty": {}, "a key": "12"}
CALLS = [
    ToolCall("run", {"code": CODE, "zip": "12345", "n": -3, "x": 1.5e-7, "flag": False, "options": OPTIONS}),
    ToolCall("get-time", {}),
    ToolCall("run", {"code": "", "zip": "true"}),
]


def entries(calls):
    return [
        {"id": f"call0000{index}", "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for index, call in enumerate(calls)
    ]


def results(calls):
    return [
        {"role": "tool", "name": call.name, "tool_call_id": f"call0000{index}", "content": f'RESULT "{index}"\nok'}
        for index, call in enumerate(calls)
    ]


def source_of(tokenizer, name="tiny"):
    """Return a model source without weights, with the stop tokens and thinking formats that a run would find."""
    chat = DummyChat(tokenizer, {})
    turn_end = find_turn_end(chat)
    stop_ids = turn_end.token_ids | {tokenizer.eos_token_id}
    formats = find_thinking_formats(tokenizer, chat)
    return ModelSource(name, None, tokenizer, stop_ids, 0, None, None, False, turn_end.text, formats)


def chat_format_of(source):
    return ChatFormat(source, PromptRenderer(source.tokenizer, DataConfig(train="arithmetic")))


@functools.cache
def real_source(name, markers="special"):
    """Return the source for a template of trl. Its markers are "special" tokens, "added" tokens or "plain" text.

    A token at which the model stops is a token in each case.
    """
    template = TRL_TEMPLATES[name]
    tags = markers_in(template) + [tag for family, tags in _OTHER_MARKERS.items() if family in name for tag in tags]
    if markers == "special":
        return source_of(byte_tokenizer(template, EOS, tags), name)
    special = real_source(name)
    tokenizer = byte_tokenizer(template, EOS, [])
    tokenizer.add_tokens(tags if markers == "added" else special.tokenizer.convert_ids_to_tokens(special.stop_ids))
    return source_of(tokenizer, name)


@functools.cache
def real_format(name, markers="special"):
    """Return the format for `TOOLS` with a template of trl, and its tokenizer."""
    source = real_source(name, markers)
    return chat_format_of(source).for_tools(TOOLS), source.tokenizer
