"""Tool calls and their results on the chat templates of the trl package, against what transformers renders."""

import json

import pytest
from support.chat_formats import (
    CALLS,
    FAMILY_TEMPLATES,
    QUESTION,
    TOOLS,
    chat_format_of,
    entries,
    family_cases,
    real_format,
    real_source,
    results,
)
from support.chat_models import TRL_TEMPLATES

from rollgrove.data.cells import BadRow
from rollgrove.data.rendering import common_prefix_length
from rollgrove.episodes.tools import ToolCall
from rollgrove.model.detokenizer import Detokenizer
from rollgrove.rollout.requests import RequestState
from rollgrove.types import GenerationRequest, SamplingParams

TEMPLATES = [name for name in TRL_TEMPLATES if not name.endswith("_training")]
ONE_CALL_PER_TURN = {"gptoss", "llama3_1", "llama3_2"}
WRITES_NO_CALLS = {"lfm2", "lfm2_v3"}
WITHOUT_TOOLS = (
    *("cohere", "deepseek_r1", "deepseekv3", "gemma3", "idefics", "llama3_1_v2", "llava", "mistral_v", "olmo3_think"),
    *("phi", "qwen2_5_vl", "qwen2_base", "smol"),
)
LFM_CALLS = "<|tool_call_start|>[{}]<|tool_call_end|>"


def render(tokenizer, messages, **options):
    """Return the text after the question. The templates of vision models take the content only as a list of parts."""
    options |= {"tokenize": False, "add_generation_prompt": True}
    as_parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    try:
        text = tokenizer.apply_chat_template(messages, **options)
    except Exception:
        text = ""
    if "QUESTION" not in text:
        text = tokenizer.apply_chat_template(as_parts, **options)
    return text.partition("QUESTION")[2]


def written_in_words(calls):
    text = "\n".join(f"<tool_call>{json.dumps(vars_of(call), ensure_ascii=False)}</tool_call>" for call in calls)
    responses = "\n".join(f"<tool_response>{result['content']}</tool_response>" for result in results(calls))
    return [QUESTION, {"role": "assistant", "content": text}, {"role": "user", "content": responses}]


def vars_of(call):
    return {"name": call.name, "arguments": call.arguments}


def reference_conversation(name, calls, *, is_native, thought=None):
    """Return the messages that the template must be given for a turn with `calls` and their results."""
    if not is_native:
        return written_in_words(calls)
    if name in WRITES_NO_CALLS:
        texts = [f"{call.name}({', '.join(f'{k}={v!r}' for k, v in call.arguments.items())})" for call in calls]
        return [QUESTION, {"role": "assistant", "content": LFM_CALLS.format(", ".join(texts))}, *results(calls)]
    thinking = dict.fromkeys(["reasoning_content", "reasoning", "thinking"], thought) if thought else {}
    return [QUESTION, {"role": "assistant", "content": "", "tool_calls": entries(calls), **thinking}, *results(calls)]


def continuation(name, tokenizer, calls, *, is_native):
    """Return the text from the generation prompt up to the next one, for a model that thinks if the prompt lets it."""
    options = {"tools": TOOLS} if is_native else {}
    prompt = render(tokenizer, [QUESTION], **options)
    for thought in ("THOUGHT", None):
        whole = render(tokenizer, reference_conversation(name, calls, is_native=is_native, thought=thought), **options)
        if whole.startswith(prompt):
            return whole.removeprefix(prompt)
    # The generation prompt has thinking markers that a finished turn lacks.
    start = whole.rindex("<", 0, common_prefix_length(prompt, whole) + 1)
    return ("THOUGHT</think>" if prompt.rstrip().endswith("<think>") else "") + whole[start:]


def sample(source, prompt, tokens):
    """Return the turn of a model that writes `tokens` until the sampler stops it."""
    detokenizer = Detokenizer(source.tokenizer, source.stop_ids, source.end_of_turn_text, source.thinking_formats)
    request = GenerationRequest(prompt, 1, SamplingParams(len(tokens) + 1), (0,))
    (state,) = RequestState(request, detokenizer).samples
    state.extend(tokens, [0.0] * len(tokens), 0)
    assert state.finished
    return state.trajectory


def check_round_trip(name, markers):
    source = real_source(name, markers)
    chat, tokenizer = real_format(name, markers)
    prompt = chat.prompt_tokens([QUESTION])
    is_native = "You can use these tools" not in tokenizer.decode(prompt)
    assert is_native == (not name.startswith(WITHOUT_TOOLS) and name not in {"gemma", "llama3", "mistral", "qwen2"})

    for calls in [[call] for call in CALLS] if name in ONE_CALL_PER_TURN else [CALLS]:
        text = continuation(name, tokenizer, calls, is_native=is_native)
        turn = sample(source, prompt, tokenizer.encode(text))
        assert "RESULT" not in tokenizer.decode(turn.tokens)
        parsed = chat.parse_turn(prompt[-64:], turn.tokens)
        assert (parsed.content, parsed.reasoning) == ("", "THOUGHT" if "THOUGHT" in text else "")
        assert json.dumps(list(map(vars_of, parsed.tool_calls)), sort_keys=True) == json.dumps(
            list(map(vars_of, calls)), sort_keys=True
        )
        assert chat.tool_calls(prompt, turn) == calls

        between = chat.tokens_between_turns(turn.tokens, results(calls), entries(calls))
        assert tokenizer.decode(turn.tokens + between) == text
        # An episode's results have no ids, and a stop string may have ended the turn before its stop token.
        without_ids = [{key: result[key] for key in ("role", "name", "content")} for result in results(calls)]
        unfinished = turn.tokens[: -2 if name == "cohere2" else -1]  # Cohere ends a turn with two tokens
        assert tokenizer.decode(unfinished + chat.tokens_between_turns(unfinished, without_ids)) == text

        turn_message = {"role": "assistant", "content": "", "tool_calls": entries(calls)}
        history = tokenizer.decode(chat.prompt_tokens([QUESTION, turn_message, *results(calls)]))
        expected = reference_conversation(name, calls, is_native=is_native)
        assert history.partition("QUESTION")[2] == render(tokenizer, expected, tools=TOOLS if is_native else None)


@pytest.mark.parametrize("name", TEMPLATES)
def test_calls_are_parsed_back_and_the_results_follow_as_the_template_writes_them(name):
    check_round_trip(name, "special")


@pytest.mark.parametrize(("name", "markers"), [*family_cases("added"), *family_cases("plain")])
def test_markers_need_not_be_special_tokens(name, markers):
    check_round_trip(name, markers)


def check_openings(name):
    chat, tokenizer = real_format(name)
    prompt = chat.prompt_tokens([QUESTION])
    is_native = "You can use these tools" not in tokenizer.decode(prompt)
    call = ToolCall("run", {"code": "1"})
    text = continuation(name, tokenizer, [call], is_native=is_native)
    turn = tokenizer.decode(sample(real_source(name), prompt, tokenizer.encode(text)).tokens)

    for choice, next_word in (("run", "code"), (None, "run")):
        forced = chat.call_opening(prompt[-64:], choice)
        parsed = chat.parse_turn(prompt[-64:], tokenizer.encode(turn[turn.rindex(next_word) :]), forced=forced)
        assert (parsed.content, parsed.reasoning, parsed.tool_calls) == ("", "", [call])


@pytest.mark.parametrize("name", [*FAMILY_TEMPLATES, "deepseek_r1_distill", "gemma4_v10", "lfm2", "qwen3_5_nothink"])
def test_a_forced_opening_leaves_only_the_name_or_the_arguments_to_the_model(name):
    check_openings(name)


def test_an_opening_closes_the_thinking_as_the_template_does():
    chat, tokenizer = real_format("qwen3_5_think")
    prompt = chat.prompt_tokens([QUESTION])
    assert tokenizer.decode(chat.call_opening(prompt, None)) == "\n</think>\n\n<tool_call>\n<function="
    assert tokenizer.decode(chat.call_opening(prompt, "get-time")).endswith("<function=get-time>\n")


def check_loose_requests(name):
    tokenizer = real_source(name).tokenizer
    plain = chat_format_of(real_source(name))
    bare = plain.for_tools([{"type": "function", "function": {"name": "get-time"}}])
    description = tokenizer.decode(bare.prompt_tokens([QUESTION]))
    assert "get-time" in description
    assert ("You can use these tools" in description) == ("You can use" in decoded_prompt(name))

    calls = [ToolCall("run", {"code": "FIRST"}), ToolCall("run", {"code": "SECOND"})]
    turn = {"role": "assistant", "content": "Look.", "reasoning_content": "Hm.", "tool_calls": entries(calls)}
    answer = {"role": "assistant", "content": "ANSWER"}
    for chat in (bare, plain.for_tools([])):
        text = tokenizer.decode(chat.prompt_tokens([QUESTION, turn, *results(calls), answer, QUESTION]))
        assert [text.count(word) for word in ("FIRST", "SECOND", "RESULT ", "ANSWER")] == [1, 1, 2, 1]

        reply = tokenizer.encode("ANSWER")
        later = chat.tokens_between_turns(reply, [QUESTION, turn, *results(calls), answer, QUESTION])
        assert tokenizer.decode(later).count("RESULT ") == 2
        assert "get-time" not in tokenizer.decode(later)


def decoded_prompt(name):
    chat, tokenizer = real_format(name)
    return tokenizer.decode(chat.prompt_tokens([QUESTION]))


@pytest.mark.parametrize("name", [*FAMILY_TEMPLATES, "gemma3", "mistral", "lfm2"])
def test_a_history_is_written_whole_whatever_tools_the_request_has(name):
    check_loose_requests(name)


@pytest.mark.parametrize(("name", "header"), [("glm5", "<|observation|>"), ("gemma4", "<|tool_response>")])
def test_the_header_of_the_results_is_added_if_the_model_stopped_with_another_token(name, header):
    chat, tokenizer = real_format(name)
    assert tokenizer.decode(chat.tokens_between_turns([tokenizer.eos_token_id], results(CALLS))).startswith(header)


def test_other_messages_between_turns():
    chat, tokenizer = real_format("qwen3")
    system = {"role": "system", "content": "Be brief."}
    assert tokenizer.decode(chat.tokens_between_turns([], [])) == "<|im_end|>\n<|im_start|>assistant\n"
    assert "<|im_start|>system\nBe brief.<|im_end|>" in tokenizer.decode(chat.tokens_between_turns([], [system]))
    with pytest.raises(BadRow, match="later system message"):
        real_format("gptoss")[0].tokens_between_turns([], [system, QUESTION])

    chat, tokenizer = real_format("gemma3")  # its roles must alternate
    text = tokenizer.decode(chat.tokens_between_turns([], [*results(CALLS[:1]), QUESTION], entries(CALLS[:1])))
    assert "</tool_response>\n\nQUESTION<end_of_turn>" in text
