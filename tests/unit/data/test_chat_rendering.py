"""The prompt holds all that the row says, and nothing else."""

import io
import json
from datetime import datetime
from unittest import mock

import pyarrow
import pyarrow.parquet
import pytest
from support.chat_formats import source_of
from support.chat_models import CHATML, TRL_TEMPLATES, byte_tokenizer
from support.prompts import build, prompt_texts
from tokenizers import processors

from rollgrove import InputError
from rollgrove.data.chat_template import ChatTemplate
from rollgrove.data.prompts import AnswerUsage
from rollgrove.episodes.chat_format import ChatFormat

QUESTION = {"role": "user", "content": "When?"}


def tool(name, argument):
    parameters = {"type": "object", "properties": {argument: {"type": "string", "description": "Where."}}}
    return {"type": "function", "function": {"name": name, "description": "Looks it up.", "parameters": parameters}}


TIDE = tool("get_tide", "target")
MOON = tool("get_moon", "city")


def reference(template, messages, **options):
    options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
    return byte_tokenizer(template).apply_chat_template(messages, tokenize=False, **options)


def through_parquet(rows):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return pyarrow.parquet.read_table(file)


STORAGE = {
    "lists": lambda rows: rows,
    "parquet": lambda rows: through_parquet(rows).to_pylist(),
    "pandas": lambda rows: through_parquet(rows).to_pandas().to_dict("records"),
    "json": lambda rows: [row | {"tools": json.dumps(row["tools"])} for row in rows],
    "list of json": lambda rows: [row | {"tools": list(map(json.dumps, row["tools"]))} for row in rows],
    "python literal": lambda rows: [{"prompt": row["prompt"], "Tools": str(row["tools"])} for row in rows],
}


@pytest.mark.parametrize("storage", STORAGE)
def test_each_row_gets_its_own_tools_however_they_are_stored(storage):
    toolsets = [[TIDE], [MOON, TIDE], []]
    rows = STORAGE[storage]([{"prompt": [QUESTION], "tools": tools} for tools in toolsets])
    template = TRL_TEMPLATES["llama3_1"]  # it writes instructions even for an empty list of tools
    assert prompt_texts(rows, template) == [reference(template, [QUESTION], tools=tools or None) for tools in toolsets]


@pytest.mark.parametrize("name", ["qwen2_5", "gptoss", "gemma4", "gemma3", "phi4_mini", "smolvlm"])
def test_a_bare_schema_reaches_the_prompt_with_any_template(name):
    (text,) = prompt_texts([{"prompt": "When?", "tools": [TIDE["function"]]}], TRL_TEMPLATES[name])
    assert "get_tide" in text and "target" in text and "When?" in text


def test_a_function_as_a_tool():
    def get_tide(port: str):
        """Looks it up.

        Args:
            port: Where.
        """

    assert prompt_texts([{"prompt": "When?", "tools": [get_tide]}]) == [reference(CHATML, [QUESTION], tools=[get_tide])]


def test_documents_and_template_settings_of_a_row():
    template = "{% for document in documents or [] %}[{{ document.text }}]{% endfor %}{{ style }}{{ effort }}" + CHATML
    rows = [
        {"prompt": "When?", "documents": [{"title": "A", "text": "At six."}], "chat_template_kwargs": {"style": "S"}},
        {"prompt": "When?", "documents": '["At ten."]', "chat_template_kwargs": {"style": None}},
    ]
    plain = reference(CHATML, [QUESTION])
    settings = {"chat_template_kwargs": {"style": "usual", "effort": "!"}}
    assert prompt_texts(rows, template, **settings) == [f"[At six.]S!{plain}", f"[At ten.]usual!{plain}"]
    assert prompt_texts(rows, template, chat_columns=[], **settings) == [f"usual!{plain}"] * 2


def test_hiding_the_labels_leaves_the_tools_whole():
    built = build([{"prompt": "When?", "tools": [TIDE]}], answers=AnswerUsage(hidden=True))
    assert built.texts == [reference(CHATML, [QUESTION], tools=[TIDE])]
    assert built.dataset[0].template_variables == {"tools": [TIDE]}


DESCRIBED = [{"role": "system", "content": json.dumps(TIDE)}, QUESTION]


@pytest.mark.parametrize(
    ("row", "notice"),
    [
        ({"tools": ["hammer", "saw"]}, "not JSON schemas"),
        ({"tools": '[{"name": "cut off'}, "not JSON schemas"),
        ({"prompt": DESCRIBED, "tools": [TIDE]}, "already has the schemas"),
        ({"documents": [{"text": "At six."}]}, "sets 'documents', which the model's chat template never reads"),
        ({"chat_template_kwargs": {"thinking": False}}, "Did you mean enable_thinking?"),
        ({"chat_template_kwargs": {"tokenize": True}}, "sets 'tokenize'"),
        ({"chat_template_kwargs": "fast"}, "not a mapping"),
        ({"enable_thinking": False}, "the column enable_thinking is not in the prompt"),
        ({"system": "Be brief."}, "the column system is not in the prompt"),
        (
            {"prompt": [{"role": "developer", "content": "Be brief."}, QUESTION]},
            "content of a message with the role 'd",
        ),
        ({"prompt": [QUESTION | {"name": "Ada"}]}, "the name of a message"),
        (
            {"prompt": [QUESTION, {"role": "assistant", "content": "Six.", "reasoning_content": "Hm."}, QUESTION]},
            "the reasoning of a message",
        ),
    ],
)
def test_what_does_not_reach_the_prompt_gets_a_notice(row, notice):
    row = {"prompt": [QUESTION]} | row
    built = build([{"prompt": "Plain."}, row, row], TRL_TEMPLATES["qwen3"])
    assert built.texts[1] == reference(TRL_TEMPLATES["qwen3"], row["prompt"])
    (said,) = built.notices
    assert said.startswith("in 2 rows of data.train (first at data.train, row 2)") and notice in said


def test_tools_that_have_no_place_in_the_prompt():
    rows = [{"prompt": "When?", "tools": [TIDE]}]
    base_model = build(rows, template=None)
    assert base_model.texts == ["When?"] and "omits the row's tools" in base_model.notices[0]

    with_episode_tools = build(rows, tools=[MOON])
    assert with_episode_tools.texts == [reference(CHATML, [QUESTION], tools=[MOON])]
    assert "episode.tools lacks" in with_episode_tools.notices[0]
    assert build(rows, tools=[TIDE]).notices == []

    (filled_in,) = prompt_texts(rows, prompt_template="{tools} {prompt}")
    assert filled_in.count("get_tide") == 1


def conversation(arguments, result="At six."):
    call = {"type": "function", "id": "call00001", "function": {"name": "get_tide", "arguments": arguments}}
    assistant = {"role": "assistant", "content": "", "tool_calls": [call]}
    return [QUESTION, assistant, {"role": "tool", "name": "get_tide", "content": result}]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_coder", "llama3_1", "deepseekv3"])
def test_earlier_tool_calls_give_one_prompt_however_they_are_stored(name):
    rows = [{"prompt": conversation({"port": "Kiel"})}, {"prompt": conversation({"city": "Bonn"})}]
    as_text = {"prompt": conversation('{"port": "Kiel"}')}
    stored = [rows[0], as_text, STORAGE["parquet"](rows)[0], STORAGE["pandas"](rows)[0]]
    (text,) = set(prompt_texts(stored, TRL_TEMPLATES[name]))
    assert "Kiel" in text and "city" not in text and '\\"' not in text


def test_an_empty_list_of_calls_and_a_result_that_is_data():
    earlier_turn = [QUESTION, {"role": "assistant", "content": "Six."}, QUESTION]
    with_empty_calls = [message | {"tool_calls": []} for message in earlier_turn]
    template = TRL_TEMPLATES["llama3_1"]
    assert prompt_texts([{"prompt": with_empty_calls}], template) == [reference(template, earlier_turn)]
    assert '{"hour": 6}' in prompt_texts([{"prompt": conversation({}, {"hour": 6})}])[0]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "gemma3", "deepseek_r1_distill"])
def test_the_model_continues_a_last_assistant_message(name):
    template = TRL_TEMPLATES[name]
    messages = [QUESTION, {"role": "assistant", "content": "It is at"}]
    built = build([{"prompt": messages}], template)
    assert built.texts == [reference(template, messages, continue_final_message=True)]
    assert built.texts[0].endswith("It is at") and built.dataset[0].text == "When?"
    assert "the model continues it" in built.notices[0]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "deepseek_r1_distill"])
@pytest.mark.parametrize("prefill", ["<think>\nFirst,", "<think>\nEasy.\n</think>\n\nIt is"])
def test_a_prefill_keeps_its_thinking_and_gets_no_second_one(name, prefill):
    (text,) = prompt_texts([{"prompt": [QUESTION, {"role": "assistant", "content": prefill}]}], TRL_TEMPLATES[name])
    assert text.endswith(prefill) and text.count("<think>") == 1


def test_an_empty_prefill_and_a_cut_one():
    empty = [QUESTION, {"role": "assistant", "content": ""}]
    assert prompt_texts([{"prompt": empty}], TRL_TEMPLATES["qwen3"]) == [reference(TRL_TEMPLATES["qwen3"], [QUESTION])]
    long = [{"role": "user", "content": "x" * 99}, {"role": "assistant", "content": "It is"}]
    (text,) = prompt_texts([{"prompt": long}], max_prompt_tokens=30, overlong="cut_right")
    assert text.endswith("x<|im_end|>\n<|im_start|>assistant\nIt is")


def test_one_user_message_without_a_template_is_its_text():
    rows = [{"prompt": [QUESTION]}]
    assert prompt_texts(rows, template=None) == prompt_texts(rows, chat_template=False) == ["When?"]
    with pytest.raises(InputError, match="as one user message"):
        build([{"prompt": DESCRIBED}], template=None)


def test_text_that_begins_with_the_bos_token_gets_no_second_one():
    tokenizer = byte_tokenizer(None)
    bos = [("<bos>", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=bos)
    assert build([{"prompt": "<bos>a"}, {"prompt": "a"}], tokenizer=tokenizer).texts == ["<bos>a", "<bos>a"]


def test_an_episode_renders_every_turn_with_the_variables_of_its_row():
    row = {"prompt": "When?", "tools": [TIDE], "chat_template_kwargs": {"enable_thinking": False}}
    template = TRL_TEMPLATES["qwen3"]
    built = build([row], template)
    prompt = built.dataset[0]
    chat = ChatFormat(source_of(built.tokenizer), built.setup.renderer).for_prompt(prompt)

    after_reset = built.tokenizer.decode(chat.prompt_after_reset(prompt.messages, "Go.", 99)[1])
    opening = [{"role": "user", "content": "When?\n\nGo."}]
    assert after_reset == reference(template, opening, tools=[TIDE], enable_thinking=False)
    assert built.tokenizer.decode(chat.tokens_between_turns([], [QUESTION])).endswith("</think>\n\n")


MENTIONS = (
    "{# comment #}{{ 'literal' }}{% set local = 1 %}{{ local }}"
    "{% for item in messages %}{{ item.attribute }}{% endfor %}"
    "{% if enable_thinking %}{% set thinking = 1 %}{% else %}{% set thinking = 2 %}{% endif %}{{ thinking }}"
    "{% set effort = effort | default('low') %}{% generation %}{{ inside }}{% endgeneration %}"
    "{% if tools %}{% set style = 'terse' %}{% endif %}{{ style }}"
)


@pytest.mark.parametrize("name", ["comment", "literal", "local", "item", "attribute", "thinking", "messages", "able"])
def test_a_setting_that_the_template_only_mentions_is_refused(name):
    with pytest.raises(InputError, match=f"has {name}, which the model's chat template never reads") as error:
        build([{"prompt": "When?"}], MENTIONS + CHATML, chat_template_kwargs={name: False})
    assert "enable_thinking" in str(error.value)


def test_the_settings_that_a_template_reads_are_accepted():
    kwargs = {"enable_thinking": True, "effort": "high", "inside": "I", "style": "S"}
    assert prompt_texts([{"prompt": "When?"}], MENTIONS + CHATML, chat_template_kwargs=kwargs)[0].startswith(
        "literal11IS"
    )


def test_a_boolean_in_quotes_gets_a_notice():
    built = build([{"prompt": "When?"}], TRL_TEMPLATES["qwen3"], chat_template_kwargs={"enable_thinking": "false"})
    assert "Remove the quotes" in built.notices[0]


DATED = {name: TRL_TEMPLATES[name] for name in ("llama3_2", "gptoss", "gptoss_training", "muse_glimmer")}
DATED["every code"] = "  {% set f = '%A, %-d %B ' + '%Y 100%% %H:%M' %}\n{{ strftime_now(f) }}" + CHATML


@pytest.mark.parametrize("name", DATED)
def test_a_fixed_date_gives_the_text_of_that_day(name):
    date = datetime(2031, 7, 4, 5, 6)
    with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
        clock.now.return_value = date
        expected = reference(DATED[name], [QUESTION])
    assert "2031" in expected
    assert ChatTemplate(byte_tokenizer(DATED[name]), {}).render([QUESTION], date) == expected
