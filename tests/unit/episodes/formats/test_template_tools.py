"""Chat templates that are not in the trl package: response templates, older Mistral, and what is refused."""

import copy
import itertools
from unittest import mock

import pytest
from support.chat_formats import (
    CALLS,
    EOS,
    QUESTION,
    TOOLS,
    chat_format_of,
    entries,
    real_format,
    real_source,
    results,
    source_of,
)
from support.chat_models import CHATML, TRL_TEMPLATES, byte_tokenizer
from support.scripted_episodes import run_scripted

from rollgrove import InputError
from rollgrove.episodes import calculator
from rollgrove.episodes.tools import ToolCall

# Like that of Mistral 7B v0.3: the tools precede the last user message, and ids have nine characters.
OLD_MISTRAL = (
    "{% set last = (messages | selectattr('role', 'eq', 'user') | list)[-1] %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% if tools and m is sameas last %}[AVAILABLE_TOOLS]{{ tools | tojson }}"
    "[/AVAILABLE_TOOLS]{% endif %}[INST]{{ m.content }}[/INST]"
    "{% elif m.tool_calls %}[TOOL_CALLS] [{% for c in m.tool_calls %}"
    "{% if c.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
    "{{ (c.function | tojson)[:-1] }}, \"id\": \"{{ c.id }}\"}{{ '' if loop.last else ', ' }}{% endfor %}]<eos>"
    "{% elif m.role == 'tool' %}{% if m.tool_call_id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
    "[TOOL_RESULTS]{{ m.content }} {{ m.tool_call_id }}[/TOOL_RESULTS]"
    "{% else %}{{ m.content }}<eos>{% endif %}{% endfor %}"
)
INVENTED = CHATML.replace(
    "{{ message.content }}",
    "{{ message.content }}{% for c in message.tool_calls or [] %}"
    "<|use|>{{ c.function.name }}<|with|>{{ c.function.arguments | tojson }}<|done|>{% endfor %}",
)
RESPONSE_TEMPLATE = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "tool_calls": {
            "open_pattern": r"<\|use\|>(?P<name>[\w-]+)<\|with\|>",
            "close": "<|done|>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "<|im_end|>", "content": "text"},
    },
}


def test_a_response_template_describes_a_new_format():
    tokenizer = byte_tokenizer(INVENTED)
    tokenizer.response_template = RESPONSE_TEMPLATE
    chat = chat_format_of(source_of(tokenizer)).for_tools(TOOLS)
    prompt = chat.prompt_tokens([QUESTION])
    turn = {"role": "assistant", "content": "<think>Hm.</think>Now.", "tool_calls": entries(CALLS)}
    rest = chat.prompt_tokens([QUESTION, turn, *results(CALLS)])[len(prompt) :]
    tokens = rest[: rest.index(tokenizer.eos_token_id) + 1]

    parsed = chat.parse_turn(prompt, tokens)
    assert (parsed.content, parsed.reasoning, parsed.tool_calls) == ("Now.", "Hm.", CALLS)
    assert tokens + chat.tokens_between_turns(tokens, results(CALLS), entries(CALLS)) == rest
    assert chat.parse_turn(prompt, tokenizer.encode("Now.<|use|>ru"), is_partial=True).content == "Now."
    (malformed,) = chat.parse_turn(prompt, tokenizer.encode("<|use|>run<|with|>{<|done|>")).tool_calls
    assert '<|use|>NAME<|with|>{"KEY": "VALUE"}<|done|>' in malformed.problem


def test_a_response_template_marks_the_thinking_and_the_content():
    tokenizer = byte_tokenizer(INVENTED)
    marked = {
        "thinking": {"open": "((", "close_pattern": r"\)\)\s*", "content": "text"},
        "content": {"open": "<say>", "close": "</say>", "content": "text"},
    }
    tokenizer.response_template = RESPONSE_TEMPLATE | {"fields": RESPONSE_TEMPLATE["fields"] | marked}
    chat = chat_format_of(source_of(tokenizer)).for_tools(TOOLS)
    call = "<|use|>get-time<|with|>{}<|done|>"
    text = f"((Hm.))<say>Now.</say>{call}"

    parsed = chat.parse_turn([], tokenizer.encode(text))
    expected = tokenizer.parse_response(text, prefix="")
    assert (parsed.reasoning, parsed.content) == (expected["thinking"], expected["content"])
    assert parsed.tool_calls == [CALLS[1]]
    assert not chat.parse_turn([], tokenizer.encode(f"(({call}))")).tool_calls


@pytest.mark.parametrize(
    ("name", "is_lossless"),
    [
        *[(name, True) for name in ("qwen3", "gptoss", "gemma4")],
        *[(name, False) for name in ("qwen3_coder", "glm4moe", "lfm2_2_5", "llama3_1")],
    ],
)
def test_the_tokenizers_own_parsing_reads_the_calls_unless_it_changes_values(name, is_lossless):
    from trl.chat_template_utils import add_response_schema  # importing trl takes seconds

    tokenizer = copy.deepcopy(real_source(name).tokenizer)
    add_response_schema(tokenizer)
    chat = chat_format_of(source_of(tokenizer)).for_tools(TOOLS)
    family, _ = real_format(name)
    prompt = chat.prompt_tokens([QUESTION])
    assert chat.call_opening(prompt, None) == family.call_opening(prompt, None)

    with mock.patch.object(tokenizer, "parse_response", wraps=tokenizer.parse_response) as parse_response:
        for call in CALLS:
            turn = {"role": "assistant", "content": "", "tool_calls": entries([call])}
            rest = chat.prompt_tokens([QUESTION, turn, *results([call])])[len(prompt) :]
            tokens = list(itertools.takewhile(lambda token: token not in real_source(name).stop_ids, rest))
            assert chat.parse_turn([], tokens).tool_calls == [call]
            cut_off = tokens[: len(tokens) // 2]
            assert chat.parse_turn([], cut_off) == family.parse_turn([], cut_off)
    assert parse_response.called == is_lossless


def test_older_mistral_gets_its_ids_and_its_tools_where_it_wants_them():
    tokenizer = byte_tokenizer(OLD_MISTRAL, EOS)
    chat = chat_format_of(source_of(tokenizer)).for_tools(TOOLS)
    calls = [entry | {"id": f"call_{entry['id']}"} for entry in entries(CALLS)]
    answers = [result | {"tool_call_id": call["id"]} for result, call in zip(results(CALLS), calls, strict=True)]
    prompt = chat.prompt_tokens([QUESTION])
    rest = chat.prompt_tokens([QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}, *answers])
    rest = rest[len(prompt) :]
    tokens = rest[: rest.index(tokenizer.eos_token_id) + 1]

    assert chat.parse_turn(prompt, tokens).tool_calls == CALLS
    assert tokens + chat.tokens_between_turns(tokens, answers, calls) == rest
    assert chat.tokens_between_turns(tokens, [QUESTION]) == prompt


@pytest.mark.parametrize(
    ("tokenizer", "reason"),
    [
        (lambda: byte_tokenizer(INVENTED), "writes a tool call as '<|use|>NAME"),
        (lambda: byte_tokenizer(CHATML), "does not write tool calls"),
        (lambda: byte_tokenizer(TRL_TEMPLATES["gptoss"], "<|return|>", []), "no stop token after a tool call"),
    ],
)
def test_other_templates_are_refused_by_name_but_work_without_tools(tokenizer, reason):
    chat = chat_format_of(source_of(tokenizer(), "org/model"))
    with pytest.raises(InputError) as error:
        chat.for_tools(TOOLS)
    assert "org/model" in str(error.value) and reason in str(error.value)
    assert chat.for_tools([]).prompt_tokens([QUESTION])


def test_an_episode_runs_the_calls_of_an_xml_format():
    tokenizer = byte_tokenizer(TRL_TEMPLATES["qwen3_coder"], special=["<|im_start|>"])
    call = "<tool_call>\n<function=calculator>\n<parameter=expression>\n42\n</parameter>\n</function>\n</tool_call>"
    (trajectory,) = run_scripted([call + "<tool_call>?", "Done."], [calculator], tokenizer=tokenizer)
    good, bad = (turn["content"] for turn in trajectory.turns[1:3])
    assert good == "42" and "<parameter=KEY>" in bad
    assert (trajectory.episode.tool_calls, trajectory.episode.tool_errors) == (2, 1)


def test_the_llama_and_hermes_forms_are_both_accepted_by_json_templates():
    tokenizer = byte_tokenizer(TRL_TEMPLATES["qwen2_5"])
    chat = chat_format_of(source_of(tokenizer)).for_tools(TOOLS)
    parsed = chat.parse_turn([], tokenizer.encode(' {"name": "run", "parameters": {"n": 1}}\n'))
    assert (parsed.content, parsed.tool_calls) == ("", [ToolCall("run", {"n": 1})])
