"""Reward functions get the messages that TRL's own parser gives."""

import pytest
from support.chat_models import HELLO, TRL_TEMPLATES, byte_tokenizer
from trl.chat_template_utils import add_response_schema, parse_response

from rollgrove.compat.trl.messages import MessageParser

CALL = '<tool_call>\n{"name": "add", "arguments": {"amount": 3}}\n</tool_call>'
QWEN_TURNS = [
    "<think>\nmaybe 7\n</think>\n\n42<|im_end|>",
    "42<|im_end|>",
    "<think>\n\n</think>\n\nParis<|im_end|>",
    "<think>\nthe answer is 7, or",
    "<reasoning>a format that the prompt asks for</reasoning> 4<|im_end|>",
    f"<think>\nadd it\n</think>\n\nSo\n{CALL}\n{CALL}<|im_end|>",
    '<tool_call>\n{"name": "add"}\n</tool_call><|im_end|>',
    '<think>\nhm\n</think>\n\n<tool_call>\n{"name": "add", "argu',
    f'{CALL}\n<tool_call>\n{{"arguments": {{}}}}\n</tool_call><|im_end|>',
    "<|im_end|>",
]


def add(amount: int) -> int:
    """Add to the total.

    Args:
        amount: The number to add.
    """
    return amount


def qwen_tokenizer(name):
    return byte_tokenizer(TRL_TEMPLATES[name], special=["<|im_start|>"])


def prompt_of(tokenizer):
    return tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)


def parsed(tokenizer, text, tools=()):
    tokens = tokenizer.encode(text)
    turn = {"role": "assistant", "content": tokenizer.decode(tokens, skip_special_tokens=True)}
    (message,) = MessageParser(tokenizer, tools).parse([turn], prompt_of(tokenizer), tokens, [True] * len(tokens))
    return message


def parsed_by_trl(tokenizer, text, tools=()):
    return parse_response(tokenizer, tokenizer.encode(text), prompt_of(tokenizer), list(tools))


@pytest.mark.parametrize("template", ["qwen3", "qwen2_5"])
def test_a_tokenizer_with_a_response_template_or_a_run_with_tools(template):
    plain = qwen_tokenizer(template)
    parsing = add_response_schema(qwen_tokenizer(template))
    for text in QWEN_TURNS:
        assert parsed(parsing, text) == parsed_by_trl(parsing, text), text
        assert parsed(plain, text, [add]) == parsed_by_trl(parsing, text, [add]), text
    assert parsed(parsing, QWEN_TURNS[0]) == {"role": "assistant", "reasoning_content": "maybe 7", "content": "42"}


def test_calls_in_another_format_than_json():
    plain = qwen_tokenizer("qwen3_6")
    parsing = add_response_schema(qwen_tokenizer("qwen3_6"))
    call = "<tool_call>\n<function=add>\n<parameter=amount>\n3\n</parameter>\n</function>\n</tool_call>"
    text = f"add it\n</think>\n\nSo\n\n{call}<|im_end|>"
    message = parsed(plain, text, [add])
    assert message == parsed_by_trl(parsing, text, [add]) and message["tool_calls"]


def test_without_either_the_thinking_stays_in_the_content():
    assert parsed(qwen_tokenizer("qwen3"), QWEN_TURNS[0])["content"] == "<think>\nmaybe 7\n</think>\n\n42"


@pytest.mark.parametrize("has_template", [True, False])
def test_thinking_that_the_prompt_opens(has_template):
    tokenizer = qwen_tokenizer("qwen3_thinking_2507")
    if has_template:
        add_response_schema(tokenizer)
    for text, content in (("maybe 7\n</think>\n\n42<|im_end|>", "42"), ("maybe 7", "")):
        message = parsed(tokenizer, text, [add])
        assert message == {"role": "assistant", "reasoning_content": "maybe 7", "content": content}


def test_channels_that_special_tokens_mark():
    tokenizer = add_response_schema(byte_tokenizer(TRL_TEMPLATES["gptoss"], eos="<|return|>"))
    text = "<|channel|>analysis<|message|>maybe 7<|end|><|start|>assistant<|channel|>final<|message|>42<|return|>"
    message = parsed(tokenizer, text)
    assert message == parsed_by_trl(tokenizer, text) and message["content"] == "42"


def test_json_that_is_too_deep_to_parse_stays_text():
    text = f"<tool_call>{'[' * 2000}</tool_call>"
    assert parsed(add_response_schema(qwen_tokenizer("qwen3")), text) == {"role": "assistant", "content": text}


def test_each_turn_of_an_episode_is_parsed_after_its_own_prefix():
    tokenizer = add_response_schema(qwen_tokenizer("qwen3_thinking_2507"))
    result = {"role": "tool", "name": "add", "content": "3"}
    pieces = [
        (f"first\n</think>\n\n{CALL}<|im_end|>", True),
        ("\n<|im_start|>user\n3<|im_end|>\n<|im_start|>assistant\n<think>\n", False),
        ("second\n</think>\n\ndone<|im_end|>", True),
    ]
    tokens = [token for text, _ in pieces for token in tokenizer.encode(text)]
    loss_mask = [is_sampled for text, is_sampled in pieces for _ in tokenizer.encode(text)]
    turns = [{"role": "assistant", "content": "?"}, result, {"role": "assistant", "content": "?"}]

    first, middle, last = MessageParser(tokenizer, [add]).parse(turns, prompt_of(tokenizer), tokens, loss_mask)
    assert (first["reasoning_content"], first["content"]) == ("first", "")
    assert first["tool_calls"] == [{"type": "function", "function": {"name": "add", "arguments": {"amount": 3}}}]
    assert (middle, last) == (result, {"role": "assistant", "reasoning_content": "second", "content": "done"})
