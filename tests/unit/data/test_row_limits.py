"""Rows that are too long or can't be used."""

import itertools

import pytest
from support.chat_models import byte_tokenizer
from support.prompts import build

from rollgrove import InputError, load_config
from rollgrove.data import overlong, prompts
from rollgrove.data.rendering import PromptRenderer
from rollgrove.preflight.checks import run_preflight
from rollgrove.preflight.describe import describe_training
from rollgrove.preflight.user_objects import UserObjects

HUGE = f"begin {'word ' * 3_000_000}end"


@pytest.fixture
def tokenized_lengths(monkeypatch):
    """The number of characters in each call of the tokenizer."""
    lengths = []
    encode = PromptRenderer._encode

    def recording(self, texts):
        lengths.append(sum(map(len, texts)))
        assert sum(lengths) < 1_000_000
        return encode(self, texts)

    monkeypatch.setattr(PromptRenderer, "_encode", recording)
    return lengths


def test_a_huge_prompt_is_dropped_or_refused_without_being_tokenized_whole(tokenized_lengths):
    rows = [{"prompt": HUGE}, {"prompt": "Short."}]
    dataset = build(rows).dataset
    assert [prompt.row_index for prompt in dataset] == [1] and dataset.overlong == 1
    with pytest.raises(InputError, match=r"row 1 has a prompt of 15,000,\d+ characters"):
        build(rows, overlong="refuse")
    with pytest.raises(InputError, match=r"The shortest has 15,000,\d+ characters"):
        build(rows[:1])
    in_system_message = [{"role": "system", "content": HUGE}, {"role": "user", "content": "Short."}]
    with pytest.raises(InputError, match="even without its last user message"):
        build([{"prompt": in_system_message}], overlong="cut_left")
    assert tokenized_lengths


@pytest.mark.parametrize(("side", "kept"), [("left", "word end"), ("right", "begin wo"), ("middle", "begi end")])
def test_a_huge_prompt_is_cut_without_being_tokenized_whole(tokenized_lengths, side, kept):
    built = build([{"prompt": HUGE}], template=None, max_prompt_tokens=8, overlong=f"cut_{side}")
    assert built.texts == [kept] and built.dataset[0].text == HUGE
    assert "The rewards still see the whole text" in built.notices[0]


@pytest.mark.parametrize("side", ["left", "right", "middle"])
def test_cutting_in_pieces_keeps_the_same_tokens(monkeypatch, side):
    rows = [{"prompt": " ".join(map(str, range(count)))} for count in (120, 290, 2000)]
    settings = {"max_prompt_tokens": 501, "overlong": f"cut_{side}"}
    whole = build(rows, **settings).dataset
    monkeypatch.setattr(overlong, "_MAX_WHOLE_CHARACTERS", 400)
    monkeypatch.setattr(overlong, "_CHUNK_CHARACTERS", 300)
    in_pieces = build(rows, **settings).dataset
    assert (in_pieces.fingerprint, in_pieces.cut) == (whole.fingerprint, 2)


def test_a_long_text_with_few_tokens_is_kept():
    tokenizer = byte_tokenizer(None, special=["-" * 500])
    assert len(build([{"prompt": "-" * 250_000}], tokenizer=tokenizer).dataset[0].tokens) == 500


def preflight(project, rows, *overrides):
    project.write_rows("a.jsonl", rows)
    settings = {"data.train": "a.jsonl", "reward.functions": "last_number"}
    return run_preflight(load_config("config.yaml", settings, overrides), UserObjects())


def rows_with_faults():
    rows = [{"prompt": f"{n}+0=", "answer": n} for n in range(40)]
    rows[2]["answer"] = "seven"
    rows[8]["answer"] = ""
    rows[11]["prompt"] = None
    for row in rows[20:35]:
        row["answer"] = "unknown"
    return rows


def test_all_bad_rows_are_counted_and_named(project):
    with pytest.raises(InputError) as error:
        preflight(project, rows_with_faults())
    heading, *examples, cure = str(error.value).splitlines()
    assert "18 rows" in heading and "a.jsonl, lines 3, 9, 12, 21-35" in heading
    assert len(examples) == 4 and "line 9 has nothing in its column answer" in examples[1]
    assert "data.bad_rows=drop" in cure


def test_bad_rows_can_be_dropped(project):
    result = preflight(project, rows_with_faults(), "data.bad_rows=drop")
    assert [prompt.row_index for prompt in result.train_dataset] == sorted({*range(40)} - {2, 8, 11, *range(20, 35)})
    description = describe_training(result)
    assert "22 rows kept, 0 dropped, 18 dropped as unusable" in description and "lines 3, 9, 12, 21-35" in description
    with pytest.raises(InputError, match="15 rows that can't be used"):
        preflight(project, rows_with_faults()[20:35], "data.bad_rows=drop")


def test_ttrl_keeps_and_names_the_rows_with_unreadable_labels(project):
    rows = [{"prompt": "1+1=", "answer": answer} for answer in ("two", 2, "a pair")]
    result = preflight(project, rows, "ttrl.votes_per_prompt=4")
    assert len(result.train_dataset) == 3
    assert f"2 labels can't be read ({project.path}/a.jsonl, lines 1, 3)" in "".join(result.notices)


def test_all_overlong_rows_are_refused_even_if_bad_rows_are_dropped():
    rows = [{"prompt": text} for text in ("long enough", "a", "longer than that")]
    with pytest.raises(InputError, match=r"2 rows that can't be used \(data.train, rows 1, 3\)"):
        build(rows, template=None, max_prompt_tokens=5, overlong="refuse", bad_rows="drop")


def test_an_error_about_the_length_names_the_tools_that_add_to_it():
    with pytest.raises(InputError, match=r"tokens \(including the row's tools, which data.chat_columns can leave out"):
        build([{"prompt": "a", "tools": [{"name": "add"}]}], max_prompt_tokens=30)


def test_a_wrong_column_is_reported_without_reading_all_rows(monkeypatch):
    monkeypatch.setattr(prompts, "_MAX_EQUAL_FAULTS_AT_START", 50)
    with pytest.raises(InputError, match="The first 50 rows all have this fault"):
        build(itertools.repeat({"text": "a"}, 1000))


def test_a_list_of_alternative_answers_stays_a_list():
    dataset = build([{"prompt": "Half?", "answer": ["1/2", "0.5"]}], answer_column="answer").dataset
    assert dataset[0].answer == ["1/2", "0.5"]
