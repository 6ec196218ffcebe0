"""The formats of SFT rows, their loss mask, their length limits and their faults."""

import csv
import json
from datetime import datetime

import pytest
from support.chat_models import CHATML, TRL_TEMPLATES, byte_tokenizer
from support.prompts import build
from support.sft_data import assistant, build_sft, trained_texts, trained_turns, user
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rollgrove.data import rendering
from rollgrove.data.builtin import built_in_rows
from rollgrove.errors import InputError

ROW = {"prompt": "hi", "completion": "yo"}
CHAT = [user("a"), assistant("b"), user("c"), assistant("d")]
CALL = {"type": "function", "function": {"name": "double", "arguments": '{"x": 2}'}}
CALLING = [user("a"), assistant(None, tool_calls=[CALL]), {"role": "tool", "content": "4"}, assistant("d")]


def sequences(built):
    return [built.tokenizer.decode(item.tokens) for item in built.dataset[0].demonstrations]


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        (ROW, {}),
        ({"prompt": [user("hi")], "completion": [assistant("yo")]}, {}),
        ({"prompt": "hi", "completion": assistant("yo")}, {}),
        ({"prompt": "hi", "Completion": json.dumps([assistant("yo")])}, {}),
        ({"prompt": "hi", "completion": "yo<|im_end|>\n"}, {}),
        ({"messages": [user("hi"), assistant([{"type": "text", "text": "yo"}])]}, {}),
        ({"messages": [user("hi"), assistant("yo"), user("bye")]}, {}),
        ({"question": "hi", "extra": {"reply": "yo"}}, {"completion_column": "extra.reply"}),
    ],
)
def test_all_formats_give_the_prompt_of_rl_and_then_the_completion(row, settings):
    built = build_sft([row], **settings)
    prompt = built.dataset[0]
    for_rl = build([{"prompt": "hi"}]).dataset[0]
    assert (prompt.tokens, prompt.text, prompt.messages) == (for_rl.tokens, for_rl.text, for_rl.messages)
    assert trained_turns(prompt.demonstrations) == [(for_rl.tokens, built.tokenizer.encode("yo<|im_end|>"))]
    assert prompt.demonstrations[0].loss_mask[-1] and not for_rl.demonstrations


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": CHAT}, ["b", "d"]),
        ({"prompt": CHAT[:3], "completion": "d"}, ["d"]),
        ({"prompt": "a", "completion": CHAT[1:]}, ["b", "d"]),
        ({"prompt": CHAT[:2], "completion": CHAT[2:]}, ["d"]),
        ({"messages": [assistant("Hello"), *CHAT]}, ["b", "d"]),
        ({"messages": [*CHAT, user("e"), assistant("f", weight=0), user("g"), assistant("h")]}, ["b", "d", "h"]),
        ({"prompt": "a", "completion": 142.0}, ["142"]),
        ({"prompt": "a", "completion": '[{"content": 1}]'}, ['[{"content": 1}]']),
        ({"prompt": "a", "completion": '{"role": "chef"}'}, ['{"role": "chef"}']),
    ],
)
def test_which_turns_are_trained(row, expected):
    built = build_sft([row])
    assert trained_texts(built) == [f"{text}<|im_end|>" for text in expected]
    assert built.dataset.num_demonstrations == 1


def test_messages_in_a_csv_cell(tmp_path):
    with (tmp_path / "rows.csv").open("w") as file:
        csv.writer(file).writerows([["messages"], [json.dumps(CHAT)], [repr(CHAT)]])
    built = build_sft(tmp_path / "rows.csv")
    assert trained_texts(built, 0) == trained_texts(built, 1) == ["b<|im_end|>", "d<|im_end|>"]


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
def test_a_template_that_drops_earlier_thoughts_gives_a_sequence_for_each_turn(key):
    messages = [user("a"), assistant("b", **{key: "one"}), user("c"), assistant("d", **{key: "two"})]
    built = build_sft([{"messages": messages}], TRL_TEMPLATES["qwen3"])
    start = "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n"
    first, second = "<think>\none\n</think>\n\nb<|im_end|>", "<think>\ntwo\n</think>\n\nd<|im_end|>"
    history = f"{start}b<|im_end|>\n<|im_start|>user\nc<|im_end|>\n<|im_start|>assistant\n"
    assert sequences(built) == [start + first, history + second]
    assert trained_texts(built) == [first, second]
    (notice,) = built.notices
    assert "in 1 row" in notice and "becomes several sequences" in notice

    dataset = built.dataset
    assert dataset.num_demonstrations == 2
    assert dataset.longest_demonstration == len(built.tokenizer.encode(history + second))
    assert dataset.trained_tokens == len(built.tokenizer.encode(first + second))


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "qwen3_5_think"])
@pytest.mark.parametrize(
    ("turn", "thought"),
    [
        (assistant("b", reasoning_content="hm"), "hm"),
        (assistant("<think>hm</think>b"), "hm"),
        (assistant("hm\n</think>\n\nb"), "hm"),
        (assistant("b"), ""),
    ],
)
def test_thinking_that_the_generation_prompt_opens_is_continued_and_closed(name, turn, thought):
    built = build_sft([{"messages": [user("a"), turn]}], TRL_TEMPLATES[name])
    assert built.texts[0].endswith("<think>\n")
    assert trained_texts(built)[0].startswith(f"{thought}\n</think>\n\nb<")


def test_what_the_template_leaves_out_gets_a_notice():
    built = build_sft([{"messages": [user("a"), assistant("b", reasoning_content="hm")] * 2}])
    (notice,) = built.notices
    assert "in 1 row" in notice and "leaves out the assistant's reasoning" in notice
    messages = [user("a"), assistant("b"), {"role": "tool", "content": "4"}, assistant("d")]
    (notice,) = build_sft([{"messages": messages}], TRL_TEMPLATES["phi3"]).notices
    assert "leaves the content of a message with the role 'tool' out" in notice


@pytest.mark.parametrize("name", ["smollm2", "qwen2_5"])
def test_the_tools_of_an_episode_are_described_and_their_calls_are_trained(name):
    tool = {"type": "function", "function": {"name": "double", "description": "Doubles it."}}
    built = build_sft([{"messages": CALLING}], TRL_TEMPLATES[name], tools=[tool])
    call, reply = (text.replace("\n", "") for text in trained_texts(built))
    assert call == '<tool_call>{"name": "double", "arguments": {"x": 2}}</tool_call><|im_end|>'
    assert reply == "d<|im_end|>"
    assert "Doubles it." in built.texts[0]
    assert "<tool_response>4</tool_response>" in sequences(built)[0].replace("\n", "")


def test_a_turn_that_ends_with_text_or_with_nothing():
    turns = "{% for m in messages %}{{ m.role | title }}: {{ m.content }}\n{% endfor %}"
    built = build_sft([{"messages": CHAT}], turns + "{% if add_generation_prompt %}Assistant:{% endif %}")
    assert sequences(built) == ["User: a\nAssistant: b\nUser: c\nAssistant: d\nUser:"]
    assert trained_texts(built) == [" b\nUser:", " d\nUser:"]
    assert trained_texts(build_sft([ROW], "{% for m in messages %}{{ m.content }}\n{% endfor %}")) == ["yo<|im_end|>"]


def test_a_system_prompt_that_moves_to_the_last_user_message():
    template = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[INST]{{ messages[0].content if loop.last }}"
        "{{ m.content }}[/INST]{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
    )
    built = build_sft([{"messages": CHAT}], template, system_prompt="S")
    assert sequences(built) == ["[INST]Sa[/INST]b<|im_end|>", "[INST]a[/INST]b<|im_end|>[INST]Sc[/INST]d<|im_end|>"]


def test_a_template_whose_turns_do_not_follow_its_generation_prompt_is_refused():
    with pytest.raises(InputError, match="does not begin with the generation prompt"):
        build_sft([ROW], CHATML.replace("<|im_start|>assistant", "<|im_start|>model"))


def sentencepiece_tokenizer():
    """Return a base model's tokenizer, which puts a space before a text and merges a space with the next letter."""
    vocabulary = {token: index for index, token in enumerate(["</s>", "▁", "a", "b", "▁b", "\n"])}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "b")]))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


@pytest.mark.parametrize(
    ("prompt", "completion", "context", "reply"),
    [("a", " b", "▁ a", "▁b </s>"), ("a", "b", "▁ a", "b </s>"), ("a ", "b b", "▁ a ▁", "b ▁b </s>")],
)
def test_a_base_model_gets_text_and_eos_and_no_token_spans_the_boundary(prompt, completion, context, reply):
    built = build_sft([{"prompt": prompt, "completion": completion}], tokenizer=sentencepiece_tokenizer())
    (turn,) = trained_turns(built.dataset[0].demonstrations)
    assert [" ".join(built.tokenizer.convert_ids_to_tokens(tokens)) for tokens in turn] == [context, reply]


def test_a_long_conversation_is_rendered_in_linear_time(monkeypatch):
    rendered = []
    render = rendering.ChatTemplate.render

    def counting(self, messages, *arguments, **options):
        rendered.extend(messages)
        return render(self, messages, *arguments, **options)

    monkeypatch.setattr(rendering.ChatTemplate, "render", counting)
    messages = [message for number in range(100) for message in (user(f"q{number}"), assistant(f"a{number}"))]
    built = build_sft([{"messages": messages}])
    assert sequences(built) == [built.tokenizer.apply_chat_template(messages, tokenize=False).rstrip()]
    assert trained_texts(built) == [f"a{number}<|im_end|>" for number in range(100)]
    assert len(rendered) < 8 * len(messages)


def test_the_short_cut_gives_way_to_a_template_that_rewrites_only_old_turns():
    template = CHATML.replace("message.content", "message.content if loop.revindex < 8 else 'old'")
    messages = CHAT * 4
    built = build_sft([{"messages": messages}], template)
    contexts = [context for context, _ in trained_turns(built.dataset[0].demonstrations)]
    options = {"add_generation_prompt": True, "return_dict": False}
    assert contexts == [built.tokenizer.apply_chat_template(messages[:end], **options) for end in range(1, 16, 2)]


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"prompt": "a"}, {}, "nothing to train on: no column completion"),
        ({"prompt": "a", "completion": " "}, {}, "its column completion is empty"),
        ({"prompt": CHAT[:3], "completion": None}, {}, "its column completion is empty"),
        ({"prompt": "a", "Response": "b"}, {}, "set data.completion_column=Response"),
        ({"prompt": "a", "output": "b", "answer": "c"}, {}, "set data.completion_column=output"),
        ({"prompt": "a", "messages": CHAT}, {}, "set data.prompt_column=messages"),
        ({"messages": CHAT, "reply": "b"}, {"completion_column": "replay"}, "Did you mean reply?"),
        ({"messages": [*CHAT[:3], {"role": "Assistant", "content": "d"}]}, {}, "the role 'Assistant'"),
        ({"messages": [user("a")]}, {}, "nothing to train on"),
        ({"messages": [assistant("a")]}, {}, "without a user's message"),
        ({"messages": [user("a"), assistant(" ")]}, {}, "an empty assistant's message"),
        ({"messages": [*CHAT, assistant("e")]}, {}, "two assistant's messages in a row"),
        ({"prompt": CHAT[:2], "completion": "e"}, {}, "two assistant's messages in a row"),
        ({"messages": [user("a"), assistant("b", weight=0.5)]}, {}, "the weight 0.5"),
        ({"prompt": "a", "completion": [user("b")]}, {}, "without an assistant's message"),
        ({"prompt": "a", "completion": ["b", "c"]}, {}, "neither text nor messages"),
        ({"prompt": "a", "completion": "b<|im_end|>c"}, {}, "where sampling would stop"),
        ({"prompt": "a", "completion": "b\udcff"}, {}, "not valid text"),
        ({"messages": CALLING}, {}, "a tool call that the model's chat template does not write"),
        ({"messages": [user("a"), assistant("b", tool_calls=["f"])]}, {}, "not a list of calls"),
        ({"messages": CHAT}, {"chat_template": False}, "several turns, but data.chat_template is false"),
    ],
)
def test_a_row_that_can_not_be_trained_is_named(row, settings, message):
    good = {"prompt": "hi", settings.get("completion_column", "completion"): "yo"}
    if "prompt" not in row:
        good["messages"] = good.pop("prompt")
    with pytest.raises(InputError) as error:
        build_sft([good, row], **settings)
    assert str(error.value).startswith("data.train, row 2 has") and message in str(error.value)
    assert len(build_sft([good, row], bad_rows="drop", **settings).dataset) == 1


def test_with_rewards_an_eval_row_needs_an_answer_and_no_completion():
    rows = [{"prompt": "a", "answer": "1"}, {"prompt": CHAT[:3], "answer": "2"}, ROW | {"answer": "3"}]
    built = build_sft(rows, as_eval=True)
    found = [(prompt.text, prompt.answer, len(prompt.demonstrations)) for prompt in built.dataset]
    assert found == [("a", "1", 0), ("c", "2", 0), ("hi", "3", 1)]
    assert "in 2 rows of data.eval" in built.notices[0]
    with pytest.raises(InputError, match="no answer column"):
        build_sft([ROW], as_eval=True)


def test_a_sequence_that_is_too_long_is_never_cut():
    length = build_sft([ROW]).dataset.longest_demonstration
    rows = [ROW, ROW | {"completion": "yoo"}, ROW | {"completion": "y" * 100_000}]
    for settings in ({"positions": length}, {"max_sequence_tokens": length, "overlong": "cut_left"}):
        built = build_sft(rows, **settings)
        assert (len(built.dataset), built.dataset.overlong_sequences, built.dataset.overlong) == (1, 2, 0)
        assert f"row 2 has {length + 1} tokens with its completion" in built.notices[0]
    with pytest.raises(InputError, match=r"(?s)2 rows that can't be used.*more than data.max_sequence_tokens"):
        build_sft(rows, max_sequence_tokens=length, overlong="refuse")
    with pytest.raises(InputError, match="more than the model's context length"):
        build_sft([ROW], positions=length - 1)
    with pytest.raises(InputError, match="the model has only 50 positions"):
        build_sft([ROW], positions=50, max_sequence_tokens=51)


def test_a_cut_prompt_is_the_context_of_its_completion():
    settings = {"max_prompt_tokens": 25, "overlong": "cut_right"}
    rows = [{"messages": [user("a" * 50), *CHAT[1:]]}]
    built = build_sft(rows, **settings)
    prompt = built.dataset[0]
    assert len(prompt.tokens) == 25 and trained_turns(prompt.demonstrations)[0][0] == prompt.tokens
    assert trained_texts(built) == ["b<|im_end|>", "d<|im_end|>"]
    with pytest.raises(InputError, match="can't be cut"):
        build_sft(rows, TRL_TEMPLATES["qwen3"], **settings)


def test_the_fingerprint_covers_the_trained_tokens_and_the_mask_but_not_the_date(monkeypatch):
    row = ROW | {"other": "yo!"}
    assert build_sft([row]).dataset.fingerprint != build_sft([row], completion_column="other").dataset.fingerprint

    template = "{{ strftime_now('%Y') }}" + TRL_TEMPLATES["qwen3"]
    today = build_sft([{"messages": CHAT}], template)
    monkeypatch.setattr(rendering, "datetime", type("Past", (), {"now": lambda: datetime(1999, 1, 1)}))
    earlier = build_sft([{"messages": CHAT}], template)
    assert all(text.startswith("1999") for text in sequences(earlier))
    assert earlier.dataset.fingerprint == today.dataset.fingerprint


def test_a_prompt_template_fills_the_prompt_but_not_with_the_completion():
    built = build_sft([{"messages": CHAT}], prompt_template="Q: {prompt}")
    assert built.dataset[0].text == "Q: a" and sequences(built)[0].count("Q: ") == 1
    with pytest.raises(InputError, match="would give its completion away"):
        build_sft([ROW], prompt_template="{prompt} {Completion}")


def test_a_model_without_an_end_of_text_token_is_refused():
    tokenizer = byte_tokenizer(None)
    tokenizer.eos_token = None
    with pytest.raises(InputError, match="no end-of-text token"):
        build_sft([ROW], tokenizer=tokenizer)


def test_a_dataset_stamps_its_task_on_its_prompts():
    dataset = build_sft([ROW]).dataset
    assert dataset[0].task is None
    dataset.task = "maths"
    assert dataset[0].task == dataset[:1][0].task == "maths"


@pytest.mark.parametrize("split", ["train", "test"])
def test_the_built_in_completions_belong_to_the_same_split_as_for_rl(split):
    rows = built_in_rows(f"builtin:arithmetic-sft/{split}")
    completions = [row.pop("completion") for row in rows]
    assert rows == built_in_rows(f"builtin:arithmetic/{split}")
    assert all(text.endswith(f" = {row['answer']}.") for text, row in zip(completions, rows, strict=True))
