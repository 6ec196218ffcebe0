"""Where an assistant turn ends, and which part of it is thinking, on real and on invented chat templates."""

import contextlib
import random

import jinja2
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.chat_models import CHATML, HELLO, TRL_TEMPLATES, byte_tokenizer

from rollgrove.model.detokenizer import Detokenizer
from rollgrove.model.loading.turn_format import DummyChat, find_thinking_formats, find_turn_end
from rollgrove.rollout.requests import RequestState
from rollgrove.types import GenerationRequest, SamplingParams

EOS = "<eos>"
# The token that ends a turn in each family, read from its template. EOS is always another one.
END_OF_TURN = {
    "cohere": "<|END_OF_TURN_TOKEN|>",
    "deepseek": "<\uff5cend\u2581of\u2581sentence\uff5c>",
    "diffusion_gemma": "<turn|>",
    "gemma4": "<turn|>",
    "gemma": "<end_of_turn>",
    "glm": "<|user|>",
    "gptoss": "<|return|>",
    "idefics": "<end_of_utterance>",
    "smolvlm": "<end_of_utterance>",
    "inkling": "<|content_model_end_sampling|>",
    "laguna": "</assistant>",
    "llama": "<|eot_id|>",
    "llava": "</s>",
    "mistral": EOS,
    "muse": "<|eot|>",
    "phi3": "<|end|>",
    "phi4_mini": "<|end|>",
    "": "<|im_end|>",
}
TEXTS = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="<[\u25c1"), max_size=20)


def detokenizer_for(tokenizer):
    chat = DummyChat(tokenizer, {})
    turn_end = find_turn_end(chat)
    stop_ids = turn_end.token_ids | {tokenizer.eos_token_id}
    return Detokenizer(tokenizer, stop_ids, turn_end.text, find_thinking_formats(tokenizer, chat))


def sample(detokenizer, prompt, continuation, stop=(), in_chunks=False):
    """Return the trajectory of a model that writes `continuation`, and is cut off there unless it has stopped."""
    encode = detokenizer.tokenizer.encode
    tokens = encode(continuation)
    request = GenerationRequest(encode(prompt), 1, SamplingParams(len(tokens), stop=stop), (0,))
    (state,) = RequestState(request, detokenizer).samples
    size = 3 if in_chunks else 1
    for start in range(0, len(tokens), size):
        if not state.finished:
            chunk = tokens[start : start + size]
            state.extend(chunk, [0.0] * len(chunk), 0)
    return state.trajectory


def render(tokenizer, messages, **options):
    """Apply the chat template. Those of vision models take the content only as a list of parts."""
    as_parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    with contextlib.suppress(jinja2.TemplateError):
        text = tokenizer.apply_chat_template(messages, tokenize=False, **options)
        if messages[-1]["content"] in text:
            return text
    return tokenizer.apply_chat_template(as_parts, tokenize=False, **options)


def test_trl_has_templates_to_test():
    assert len(TRL_TEMPLATES) > 50


@pytest.mark.parametrize("name", [name for name in TRL_TEMPLATES if not name.endswith("_training")])
def test_a_turn_of_a_real_template_ends_at_its_end_of_turn_and_is_split_from_its_thinking(name):
    tokenizer = byte_tokenizer(TRL_TEMPLATES[name], EOS)
    detokenizer = detokenizer_for(tokenizer)
    end = next(token for family, token in END_OF_TURN.items() if name.startswith(family))
    prompt = render(tokenizer, HELLO, add_generation_prompt=True)
    rng = random.Random(name)

    for _ in range(3):
        thought, reply = (f"{word} {rng.randrange(10**6)} \u00e9\n{rng.random()}" for word in ("maybe", "surely"))
        thinking = dict.fromkeys(["reasoning_content", "reasoning", "thinking"], thought)
        whole = render(tokenizer, [*HELLO, {"role": "assistant", "content": reply, **thinking}])
        if whole.startswith(prompt):
            turn = whole.removeprefix(prompt)
        elif prompt.rstrip().endswith("<think>"):  # the template drops the thinking of finished turns
            turn = f"{thought}</think>{whole[whole.index(reply) :]}"
        else:
            turn = whole[whole.index(reply) :]
        turn = turn.partition(end)[0].removesuffix(EOS) + end

        trajectory = sample(detokenizer, prompt, f"{turn}\nand the next turn")
        assert trajectory.finish_reason == "stop"
        assert tokenizer.decode(trajectory.tokens) == turn
        assert trajectory.response.strip() == reply
        assert trajectory.reasoning == (thought if thought in turn else "")

        if thought in turn:
            cut_off = sample(detokenizer, prompt, turn.partition(thought)[0] + thought)
            assert (cut_off.finish_reason, cut_off.reasoning, cut_off.response) == ("length", thought, "")


PLAIN = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
ENDINGS = [
    (detokenizer_for(byte_tokenizer(CHATML, EOS)), "<|im_end|>"),
    (detokenizer_for(byte_tokenizer(CHATML, EOS)), EOS),
    (detokenizer_for(byte_tokenizer(CHATML, EOS, special=[])), "<|im_end|>"),
    (detokenizer_for(byte_tokenizer(PLAIN, EOS)), "\nuser:"),
]


@given(st.sampled_from(ENDINGS), TEXTS, TEXTS, st.booleans())
def test_a_turn_ends_at_its_marker_whether_or_not_that_is_a_token(ending, reply, next_turn, in_chunks):
    detokenizer, end = ending
    trajectory = sample(detokenizer, "hi", f"{reply}{end}{next_turn}.", in_chunks=in_chunks)
    assert (trajectory.text, trajectory.response, trajectory.finish_reason) == (reply, reply, "stop")
    assert detokenizer.tokenizer.decode(trajectory.tokens) == reply + end


def test_glm_also_ends_a_turn_where_a_tool_result_would_follow():
    tokenizer = byte_tokenizer(TRL_TEMPLATES["glm4moe"], EOS)
    tokens = tokenizer.convert_ids_to_tokens(list(find_turn_end(DummyChat(tokenizer, {})).token_ids))
    assert set(tokens) == {"<|user|>", "<|observation|>"}


def test_the_end_of_a_thinking_channel_is_not_the_end_of_the_turn():
    template = (
        "{% for m in messages %}<|start|>{{ m.role }}{% if m.role == 'assistant' %}<|channel|>final{% endif %}"
        "<|message|>{{ m.content }}<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
    )
    turn = "<|channel|>analysis<|message|>maybe 7<|end|><|start|>assistant<|channel|>final<|message|>42<eos>"
    trajectory = sample(detokenizer_for(byte_tokenizer(template, EOS)), "hi", turn)
    assert (trajectory.reasoning, trajectory.response) == ("maybe 7", "42")


@pytest.mark.parametrize(
    "start, end",
    [
        ("<think>", "</think>"),
        ("<|think|>", "<|/think|>"),
        ("<|start_reasoning|>", "<|end_reasoning|>"),
        ("<|thought_begin|>", "<|thought_end|>"),
        ("<|analysis|>", "<|final|>"),
        ("<|thinking|>", "<|answer|>"),
    ],
)
def test_thinking_between_special_tokens_is_kept_apart_and_the_completion_is_unchanged(start, end):
    tokenizer = byte_tokenizer(special=["<|im_start|>", start, end])
    trajectory = sample(detokenizer_for(tokenizer), "hi", f"{start}maybe 7{end}42<|im_end|>")
    assert (trajectory.text, trajectory.reasoning, trajectory.response) == ("maybe 742", "maybe 7", "42")


@pytest.mark.parametrize("generation_prompt, opening", [("", "<|aside|>"), ("<|aside|>", "")])
def test_thinking_markers_are_learned_from_the_chat_template(generation_prompt, opening):
    aside = "{% if message.reasoning_content %}<|aside|>{{ message.reasoning_content }}<|aloud|>{% endif %}"
    template = CHATML.replace("{{ message.content }}", aside + "{{ message.content }}")
    tokenizer = byte_tokenizer(template.replace("assistant\n", f"assistant\n{generation_prompt}"))
    prompt = render(tokenizer, HELLO, add_generation_prompt=True)
    trajectory = sample(detokenizer_for(tokenizer), prompt, f"{opening}maybe 7<|aloud|>42<|im_end|>")
    assert (trajectory.reasoning, trajectory.response) == ("maybe 7", "42")
    assert sample(detokenizer_for(tokenizer), prompt, f"{opening}maybe 7").response == ""


@pytest.mark.parametrize(
    "prompt, is_open",
    [
        ("<|im_start|>assistant\n<think>\n", True),
        ("<|im_start|>assistant\n<think>\nLet me see.", True),
        ("Use <think> </think> tags. User: 1+1? Assistant: <think>", True),
        ("Let me solve this <think>", True),
        ("<|im_start|>assistant\n<think>\n\n</think>\n\n", False),
        ("<|im_start|>user\nBegin with:\n<think><|im_end|>\n<|im_start|>assistant\n", False),
        ("Begin with:\n<think><|im_start|>assistant\n", False),
        ("Put your thoughts in <think> tags.\nQ: 1+1?\nA:", False),
    ],
)
def test_a_completion_is_unfinished_thinking_only_if_the_prompt_has_opened_it(prompt, is_open):
    trajectory = sample(detokenizer_for(byte_tokenizer()), prompt, "2<|im_end|>")
    assert (trajectory.reasoning, trajectory.response) == (("2", "") if is_open else ("", "2"))


def test_the_response_ends_with_the_stop_string():
    detokenizer = detokenizer_for(byte_tokenizer(special=["<think>", "</think>"]))
    trajectory = sample(detokenizer, "hi", "<think>7</think><answer>42</answer> and on", stop=("</answer>",))
    assert (trajectory.reasoning, trajectory.response) == ("7", "<answer>42</answer>")


@pytest.mark.parametrize(
    "prompt, response",
    [
        ("You may start with: <think>. What is 6 * 7?", "42"),
        ("Show your work in (<think>) tags. 6 * 7 =", "42"),
        ("user: Begin with\n<think>\nWhat is 6 * 7?\nassistant:", "42"),
        ("user: What is 6 * 7?\nassistant: <think>\nStep 1:", ""),
    ],
)
def test_a_prompt_without_special_tokens_may_only_mention_the_marker(prompt, response):
    assert sample(detokenizer_for(byte_tokenizer(None, EOS)), prompt, f"42{EOS}").response == response


@pytest.mark.parametrize("start, end", [("<|scratchpad|>", "<|/scratchpad|>"), ("<|cot_start|>", "<|cot_end|>")])
def test_other_names_for_thinking_among_the_special_tokens(start, end):
    detokenizer = detokenizer_for(byte_tokenizer(None, EOS, [start, end]))
    assert sample(detokenizer, "?", f"{start}maybe 7{end}42{EOS}").parts == ("maybe 7", "42", False)
