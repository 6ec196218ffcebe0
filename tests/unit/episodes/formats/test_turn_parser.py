"""Splitting a turn into content, thinking and calls: malformed calls, streaming, and the cost of hostile text."""

import random
import time

import pytest
from support.chat_formats import QUESTION, chat_format_of, family_cases, real_format, real_source, tool

from rollgrove.episodes.formats.argument_types import typed_argument
from rollgrove.episodes.formats.literals import read_literal
from rollgrove.episodes.formats.turn_parser import ParsedTurn
from rollgrove.episodes.tools import ToolCall

TIME = ToolCall("get-time", {})
QWEN_TIME = "<tool_call>\n<function=get-time>\n</function>\n</tool_call>"
DSML = "\uff5cDSML\uff5c"


def parse(name, text, markers="special", **options):
    chat, tokenizer = real_format(name, markers)
    return chat.parse_turn([], tokenizer.encode(text), **options)


@pytest.mark.parametrize(
    ("name", "text", "term"),
    [
        ("qwen3", '<tool_call>{"name": "run"</tool_call>', "is JSON of the form"),
        ("llama3_1", '{"name": "run", "parameters": {', "is JSON of the form"),
        ("qwen3_5_think", '<tool_call>{"name": "run", "arguments": {}}</tool_call>', "<function=NAME>"),
        ("qwen3_5_think", "<tool_call><function=run><parameter=n>1<parameter=x>2</parameter></function>", "KEY"),
        ("glm5", "<tool_call>run<arg_key>n</arg_key><arg_value>1</arg_value>", "<arg_key>"),
        ("glm5", "<tool_call></tool_call>", "<arg_key>"),
        ("gemma4", '<|tool_call>call:run{code:<|"|>1}<tool_call|>', "call:NAME"),
        ("gemma4", "<|tool_call>call:run{x:1e999}<tool_call|>", "call:NAME"),
        ("gptoss", " to=functions.run<|channel|>commentary json<|message|>[1]", "to=functions.NAME"),
        ("mistral_large_4", "[TOOL_CALLS]run[ARGS]{", "[ARGS]"),
        ("deepseekv4_1_flash", f"<{DSML} calls></{DSML} calls>", "invoke"),
        ("lfm2_2_5_v3", "<|tool_call_start|>[run(code=open('made', 'w'))]<|tool_call_end|>", "[NAME("),
        ("lfm2_2_5", "<|tool_call_start|>[run(code='a)]<|tool_call_end|>", "[NAME("),
        ("olmo3_instruct", f"<function_calls>run(options={'[' * 5000})</function_calls>", "<function_calls>"),
        ("muse_spark", ' to=run<|message|><atem:function_calls><atem:invoke name="run">', "atem:invoke"),
        ("inkling", 'run<|content_invoke_tool_json|>{"args": {}}<|end_message|>', '"args"'),
    ],
    ids=lambda value: value[:30],
)
def test_a_malformed_call_stays_in_the_content_and_its_problem_shows_the_format(name, text, term):
    parsed = parse(name, text)
    (call,) = parsed.tool_calls
    assert term in call.problem
    assert parsed.content == text


@pytest.mark.parametrize("markers", ["special", "added"])
def test_text_thinking_and_calls_are_told_apart(markers):
    text = f"<think>Or {QWEN_TIME}?</think>Now.\n{QWEN_TIME}<tool_call>?</tool_call>\n{QWEN_TIME}Done.<|im_end|>"
    parsed = parse("qwen3_5_think", text, markers)
    assert parsed.content == "Now.\n<tool_call>?</tool_call>\nDone."
    assert parsed.reasoning == ("Or \n<function=get-time>\n\n?" if markers == "special" else f"Or {QWEN_TIME}?")
    assert [call.name for call in parsed.tool_calls] == ["get-time", "", "get-time"]


def test_markers_inside_an_argument_are_a_part_of_it():
    code = "<think>a</parameter>b</think>"
    text = f"<tool_call>\n<function=run>\n<parameter=code>\n{code}\n</parameter>\n</function>\n</tool_call>"
    assert parse("qwen3_5_think", text) == ParsedTurn("", "", [ToolCall("run", {"code": code})])


@pytest.mark.parametrize("markers", ["special", "added", "plain"])
def test_gpt_oss_as_the_model_writes_it(markers):
    thinking = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    preamble = "<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant"
    call = "<|channel|>commentary to=functions.get-time <|constrain|>json<|message|>{}<|call|>"
    assert parse("gptoss", thinking + preamble + call, markers) == ParsedTurn("One moment.", "Hm.", [TIME])
    assert parse("gptoss", f"{thinking}<|channel|>final<|message|>Hi.<|return|>", markers) == ParsedTurn("Hi.", "Hm.")


def test_a_plain_turn_is_its_decoded_text_and_without_tools_nothing_is_a_call():
    assert parse("qwen3", ' {"name": "Ada"}<|im_start|> \n<|im_end|>') == ParsedTurn(' {"name": "Ada"} \n')
    source = real_source("qwen3_5_think", "added")
    parsed = chat_format_of(source).for_tools([]).parse_turn([], source.tokenizer.encode(f" {QWEN_TIME}"))
    assert parsed == ParsedTurn(f" {QWEN_TIME}")


def test_stop_strings_cut_only_the_sampled_text():
    assert parse("qwen3", "one two three", stop=["three", " two"]).content == "one"
    assert parse("qwen3", "one<|im_start|>user", stop=["<|im_start|>user"]).content == "one"
    chat, tokenizer = real_format("qwen3")
    forced = chat.call_opening([], "get-time")
    assert chat.parse_turn([], tokenizer.encode("}}\n"), forced=forced, stop=["\n"]).tool_calls == [TIME]


def test_a_partial_turn_holds_back_only_what_may_change():
    assert parse("qwen3", "<think>a b</thi", "plain", is_partial=True) == ParsedTurn("", "a b")
    assert parse("qwen3", "<think>a</think>Hi <b> <tool", "plain", is_partial=True) == ParsedTurn("Hi <b>", "a")
    assert parse("qwen3", "Hello ST", stop=["STOP"], is_partial=True) == ParsedTurn("Hello")
    assert parse("gptoss", "<|channel|>final<|message|>Hello.", is_partial=True) == ParsedTurn("Hello.")


def pieces_of(name):
    """Return the markers of a template's turns, whole calls, and some text."""
    chat, tokenizer = real_format(name)
    example = chat._template_tools.example or '<tool_call>{"name": "run", "arguments": {}}</tool_call>'
    tags = [token for token in tokenizer.get_added_vocab() if token in example]
    thinking = {
        "gptoss": ["<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"],
        "muse_spark": [" to=self<|message|>", "<|eom|><|start|>assistant", " to=user<|message|>"],
        "inkling": ["<|content_thinking|>", "<|end_message|><|message_model|>", "<|content_text|>"],
        "gemma4": ["<|channel>thought", "<channel|>"],
    }.get(name, ["<think>", "</think>", "[THINK]"])
    text = [" ", "\n", "a", "to", "\u00e9\U0001f600", "<", "{", "ST", "OP", "<bos>"]
    return [example, example[: len(example) // 2], *tags, *thinking * 2, *text]


@pytest.mark.parametrize(("name", "markers"), [*family_cases("special"), *family_cases("plain")])
def test_every_partial_turn_is_a_prefix_of_the_whole_turn(name, markers, turns=8):
    chat, tokenizer = real_format(name, markers)
    rng = random.Random(name)
    pieces = pieces_of(name)
    prompt = chat.prompt_tokens([QUESTION])[-64:]
    for _ in range(turns):
        tokens = tokenizer.encode("".join(rng.choices(pieces, k=7)))
        tokens = [token for token in tokens if token not in real_source(name, markers).stop_ids]
        context = rng.choice([[], prompt])
        stop = rng.choice([[], ["STOP", "O"], ["\n<"]])
        whole = chat.parse_turn(context, tokens, stop=stop)
        for length in range(len(tokens) + 1):
            partial = chat.parse_turn(context, tokens[:length], stop=stop, is_partial=True)
            assert whole.content.startswith(partial.content), tokenizer.decode(tokens)
            assert whole.reasoning.startswith(partial.reasoning), tokenizer.decode(tokens)
            assert not partial.tool_calls


@pytest.mark.parametrize(
    ("name", "start", "repeated"),
    [
        ("qwen3", "", "<tool_call></tool_call></think>"),
        ("qwen3_5_think", "<tool_call><function=run><parameter=code>", "</parameter>    "),
        ("lfm2_2_5", "<|tool_call_start|>[run(code='", "', "),
        ("inkling", "", "a"),
    ],
)
def test_the_time_grows_linearly_with_hostile_text(name, start, repeated):
    chat, tokenizer = real_format(name)

    def cpu_seconds(count):
        tokens = tokenizer.encode(start) + tokenizer.encode(repeated) * count
        begin = time.thread_time()
        chat.parse_turn([], tokens)
        return time.thread_time() - begin

    # Quadratic time would give a factor of 256.
    assert min(cpu_seconds(4800) for _ in range(2)) < 60 * cpu_seconds(300)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "null", "null"),
        ({"type": "string", "nullable": True}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "array"}, "['a', (1, True)]", ["a", [1, True]]),
        ({"$ref": "#/$defs/Size"}, "1", "1"),
        ({"$ref": "#/properties/x"}, "1", 1),
        ({}, '"quoted"', '"quoted"'),
        ({"type": {}, "anyOf": 3}, "[1]", [1]),
    ],
)
def test_the_schema_gives_bare_text_its_type(schema, text, value):
    parameters = tool("f")["function"]["parameters"] | {"properties": {"x": schema}}
    result = typed_argument(text, "x", parameters | {"$defs": {"Size": {"enum": ["1", "2"]}}})
    assert (result, type(result)) == (value, type(value))


def test_literals_are_read_as_python_writes_them():
    value = {"a'": ["\x00\t\\n\"'", "\u2028\U000e0001\u00e9", -1e-30, None], "": {}}
    assert read_literal(repr(value)) == value
