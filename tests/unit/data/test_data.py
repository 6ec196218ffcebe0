import csv
import gzip
import io
import json
import logging
from pathlib import Path

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from support.models import TOKENS, save_tiny, tiny_tokenizer
from support.paths import SHARED_DATA

from rollgrove import InputError, load_config
from rollgrove.data.readers import json_files
from rollgrove.preflight.checks import run_preflight
from rollgrove.preflight.describe import describe_training
from rollgrove.preflight.user_objects import UserObjects, collect_user_objects
from rollgrove.utils import progress_bar

CLEAN = [("1+2, é?", "3"), ('"ab"; 20+5\n=', "025"), ("100+42=", "142")]
ROWS = [{"prompt": prompt, "answer": answer} for prompt, answer in CLEAN]


def preflight(source, *overrides, user_objects=None):
    user_objects = user_objects or UserObjects()
    settings = {"data.train": source, "reward.functions": "exact"}
    return run_preflight(load_config("config.yaml", settings, overrides, user_objects.overrides), user_objects)


def read(source, *overrides, user_objects=None):
    return [
        (prompt.text, prompt.answer)
        for prompt in preflight(source, *overrides, user_objects=user_objects).train_dataset
    ]


def rendered(source, *overrides):
    return ["".join(TOKENS[token] for token in prompt.tokens) for prompt in preflight(source, *overrides).train_dataset]


def write(name, content, encoding="utf-8"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content.encode(encoding) if isinstance(content, str) else content)
    return name


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def csv_text(delimiter=",", header=("prompt", "answer"), rows=CLEAN):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return text.getvalue()


def parquet(rows):
    content = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), content)
    return content.getvalue()


def chat(text):
    return [{"role": "user", "content": text}]


TEXTS = {
    "a.jsonl": jsonl(ROWS),
    "a.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "a.csv": csv_text(),
    "a.tsv": csv_text("\t"),
    "semicolons.csv": csv_text(";"),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("name", TEXTS)
def test_every_format_in_every_encoding(project, name, encoding):
    assert read(write(name, TEXTS[name], encoding)) == CLEAN
    assert read(write(f"{name}.gz", gzip.compress(TEXTS[name].replace("\n", "\r\n").encode(encoding)))) == CLEAN


VARIANTS = {
    "a.parquet": parquet(ROWS),
    "lines-named.json": jsonl(ROWS),
    "array-named.jsonl": json.dumps(ROWS),
    "no-suffix": jsonl(ROWS),
    "blank-lines.jsonl": "\n" + jsonl(ROWS).replace("\n", "\n  \n"),
    "numbers.jsonl": jsonl([ROWS[0] | {"answer": 3}, ROWS[1], ROWS[2] | {"answer": 142.0}]),
    "case.jsonl": jsonl(
        [{"Question": p, "ANSWER ": f" {a} "} for p, a in CLEAN[:2]] + [{"question": "100+42=", "answer": 142}]
    ),
    "chat.jsonl": jsonl({"messages": chat(p), "ground_truth": a} for p, a in CLEAN),
    "parts.jsonl": jsonl({"prompt": chat([{"type": "text", "text": p}]), "solution": a} for p, a in CLEAN),
    "math.jsonl": jsonl({"problem": p, "solution": "long", "answer": a} for p, a in CLEAN),
    "verl.parquet": parquet(
        [{"prompt": chat(p), "reward_model": {"style": "rule", "ground_truth": a}} for p, a in CLEAN]
    ),
    "title.csv": "Question\nExported today, by me\n\n" + csv_text(header=("Question", "Final Answer")),
    "title-padded.csv": "sep=;\nMy prompts;;\n"
    + csv_text(";", ("Prompt", "Answer", ""), [(*row, "") for row in CLEAN]),
    "blank-rows.csv": csv_text(rows=[("", ""), CLEAN[0], (), CLEAN[1], ("prompt", "answer"), CLEAN[2], (" ", "")]),
    "index.csv": csv_text(header=("", "prompt", "answer"), rows=[(n, *row) for n, row in enumerate(CLEAN)]),
    "chat.csv": csv_text(rows=[(json.dumps(chat(p)), a) for p, a in CLEAN]),
    "pandas-chat.csv": csv_text(rows=[(chat(p), a) for p, a in CLEAN]),
    "wordy-title.csv": "Quiz, question, and answer set\n" + csv_text(),
    "tabs.txt": csv_text("\t"),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_file_as_people_save_it(project, name):
    assert read(write(name, VARIANTS[name])) == CLEAN


def test_tables_without_quoting(project):
    assert read(write("a.tsv", 'prompt\tanswer\n"ab" or "c"\t1\n5" + 1"\t6\n')) == [
        ('"ab" or "c"', "1"),
        ('5" + 1"', "6"),
    ]
    assert read(write("a.csv", 'prompt, answer\n"1, 2", 3\n4 , 5\n')) == [("1, 2", "3"), ("4", "5")]


def test_a_float32_answer_and_a_plain_folder(project):
    pyarrow.parquet.write_table(
        pyarrow.table({"prompt": ["1"], "answer": pyarrow.array([0.1], "float32")}), "a.parquet"
    )
    assert read("a.parquet") == [("1", "0.1")]
    with pytest.raises(InputError, match="a plain folder"):
        read(str(Path(write("folder/train.csv", csv_text())).parent))


def test_an_array_is_read_in_pieces(project, monkeypatch):
    monkeypatch.setattr(json_files, "_CHUNK_CHARACTERS", 7)
    assert read(write("a.json", TEXTS["a.json"])) == CLEAN


def test_lists_and_globs_number_their_rows_in_order(project):
    write("parts/2.csv", csv_text(rows=CLEAN[1:2]))
    write("parts/1.jsonl", jsonl(ROWS[:1]))
    write("last.parquet", parquet(ROWS[2:]))
    data = preflight(["parts/*", "last.parquet"]).train_dataset
    assert [(p.row_index, p.text, p.answer) for p in data] == [(n, *row) for n, row in enumerate(CLEAN)]


def test_python_objects_and_dataset_folders(project, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", project.path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    dataset = datasets.Dataset.from_list(ROWS)
    for rows in (ROWS, iter(ROWS), dataset, dataset.to_iterable_dataset(), [Path(write("a.csv", csv_text()))]):
        assert read("unused", user_objects=collect_user_objects(None, None, {"data.train": rows}, None)) == CLEAN
    for wrong in (datasets.DatasetDict(train=dataset), dataset.to_pandas()):
        with pytest.raises(InputError, match="should be rows"):
            read("unused", user_objects=collect_user_objects(None, None, {"data.train": wrong}, None))
    dataset.save_to_disk("saved")
    assert read("saved") == CLEAN

    # A folder laid out as on the hub goes through the same call as a hub name.
    files = (
        "- config_name: main\n  data_files:\n  - {split: train, path: a.parquet}\n  - {split: test, path: b.parquet}\n"
    )
    write("repo/README.md", f"---\nconfigs:\n{files}---\n")
    write("repo/a.parquet", parquet(ROWS[:2]))
    write("repo/b.parquet", parquet(ROWS[2:]))
    assert (read("repo"), read("repo:test"), read("repo:main:test")) == (CLEAN[:2], CLEAN[2:], CLEAN[2:])
    assert len(preflight("repo", "data.eval=repo").inputs.eval_datasets[0]) == 1
    with pytest.raises(InputError, match="has the splits train, test"):
        read("repo:dev")


def test_a_hub_name_is_passed_to_the_datasets_library(project, monkeypatch):
    def load(name, subset):
        if name != "org/sums":
            raise ConnectionError("no such dataset")
        return {"train": ROWS[:1], "hard": ROWS if subset == "main" else []}

    monkeypatch.setattr(datasets, "load_dataset", load)
    assert (read("org/sums"), read("org/sums:main:hard")) == (CLEAN[:1], CLEAN)
    with pytest.raises(InputError, match=r"org/other.*no such dataset"):
        read("org/other")
    with pytest.raises(InputError, match="no such file"):
        read("data/train.jsonl")


def test_loading_a_hub_dataset_is_logged(project, monkeypatch, caplog):
    monkeypatch.setattr(datasets, "load_dataset", lambda name, subset: {"train": ROWS})
    with caplog.at_level(logging.INFO, logger="rollgrove.data"):
        read("org/sums")
    assert "loading the dataset org/sums for data.train started" in caplog.text
    assert "loading the dataset org/sums for data.train finished in" in caplog.text


DEEP = "[" * 100 + "]" * 100
BAD = {
    "no-answer.jsonl": (jsonl([*ROWS, {"prompt": "1"}]), "no-answer.jsonl, line 4 has nothing in its column answer"),
    "empty-answer.csv": (
        csv_text(rows=[*CLEAN, ("1", " ")]),
        "empty-answer.csv, line 6 has nothing in its column answer",
    ),
    "nan.parquet": (
        parquet([{"prompt": "1", "answer": a} for a in (1.0, float("nan"))]),
        "nan.parquet, row 2 has nothing",
    ),
    "null.json": (
        json.dumps([*ROWS, {"prompt": None, "answer": 1}]),
        "null.json, row 4 has nothing in its column prompt",
    ),
    "unlabelled.jsonl": (jsonl([{"prompt": "1"}]), "data.answer_column"),
    "unknown.csv": (csv_text(header=("Frage", "answer")), "has no prompt column among ['Frage', 'answer']"),
    "two-prompts.jsonl": (jsonl([{"question": "1", "problem": "2", "answer": 1}]), "data.prompt_column=question"),
    "two-answers.jsonl": (jsonl([ROWS[0] | {"ground_truth": 2}]), "answer and ground_truth"),
    "mixed.jsonl": (
        jsonl([ROWS[0] | {"solution": "x"}, {"prompt": "1", "solution": "x"}]),
        "line 2 would take its answer",
    ),
    "twice.csv": ("prompt,answer,answer\n1,2,3\n", "names the column 'answer' twice"),
    "comma.csv": ("prompt,answer\n1, 2 and 3,6\n", "line 2 has more cells"),
    "quote.csv": ('prompt,answer\n1,2\n"3,4\n5,6\n', "line 3 has a misplaced or unclosed quote"),
    "latex.jsonl": ('{"prompt": "\\sqrt", "answer": 1}', "must be doubled"),
    "escape.jsonl": ('{"prompt": "\\frac{1}{2}", "answer": 1}', "backslash was read as an escape"),
    "extra-column.csv": ("prompt,answer,\nWhat is 1, 2,3,\n", "line 2 has more cells"),
    "wrapped.json": (json.dumps({"data": ROWS}, indent=1), "opens an object of several lines"),
    "a.parquet.gz": (gzip.compress(parquet(ROWS)), "unpack it"),
    "cut-off.json": (json.dumps(ROWS)[:-1], "Is the file complete?"),
    "broken.json": (json.dumps(ROWS)[:-9], "row 3 is not JSON"),
    "two-arrays.json": (json.dumps(ROWS) * 2, "goes on after the end"),
    "scalar.jsonl": (jsonl([ROWS[0], "text"]), "line 2 is 'text', but a row is an object"),
    "stray-byte.jsonl": (
        jsonl(ROWS).encode() + b'{"prompt": "\xff", "answer": 1}',
        "line 4 has bytes that are not valid",
    ),
    "open-call.jsonl": (
        jsonl([{"prompt": [*chat("1"), {"role": "assistant", "tool_calls": [{"name": "f"}]}], "answer": 2}]),
        "the assistant's tool call",
    ),
    "image.jsonl": (jsonl([{"prompt": chat([{"type": "image"}]), "answer": 2}]), "Only text"),
    "empty.jsonl": ("", "has no rows"),
    "header.csv": ("prompt,answer\n", "has no rows"),
    "book.xlsx": (b"PK\x03\x04", "workbook"),
    "half.jsonl.gz": (gzip.compress(jsonl(ROWS).encode())[:-20], "damaged or incomplete"),
    "half.parquet": (parquet(ROWS)[:-20], "damaged or incomplete"),
    "deep.jsonl": (f'{{"prompt": "1", "answer": 1, "x": {DEEP}}}', "line 1 is nested more than 64"),
    "deeper.json": ("[" * 100_000, "row 1 is nested more than 64"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_reported_by_file_and_row(project, name):
    with pytest.raises(InputError) as error:
        read(write(name, BAD[name][0]))
    assert BAD[name][1] in str(error.value)


@pytest.mark.parametrize(
    ("name", "opening", "unit"),
    [
        ("a.jsonl", '{"prompt": "', "a"),
        ("a.json", '[{"prompt": "', "a"),
        ("a.csv", 'prompt,answer\n"', "a" * 99 + "\n"),
    ],
)
@pytest.mark.slow
def test_an_endless_row_is_refused_at_the_limit(project, name, opening, unit):
    packed = gzip.compress(opening.encode()) + gzip.compress(unit.encode() * (10**7 // len(unit))) * 2000  # 20 GB
    with pytest.raises(InputError, match="larger than 16 MB"):
        read(write(f"{name}.gz", packed))


def test_columns_can_be_named_and_the_plan_says_which_it_took(project):
    write("a.jsonl", jsonl({"question": "no", "Frage": p, "meta": {"gold": a}} for p, a in CLEAN))
    options = "data.prompt_column=frage", "data.answer_column=meta.gold"
    assert read("a.jsonl", *options) == CLEAN
    assert "prompts from 'Frage', answers from 'meta.gold'" in describe_training(preflight("a.jsonl", *options))
    with pytest.raises(InputError, match="Did you mean question"):
        read("a.jsonl", "data.prompt_column=questoin")


def test_a_decimal_comma_gets_a_notice(project):
    assert "1,5" in preflight(write("a.csv", "prompt;answer\n3/2;1,5\n")).notices[-1]


def test_a_ground_truth_answer_that_the_grader_cannot_read(project):
    write("a.jsonl", jsonl([*ROWS, {"prompt": "1", "answer": "seven"}]))
    with pytest.raises(InputError, match=r"line 4 has the answer 'seven', which the reward last_number can't read"):
        preflight("a.jsonl", "reward.functions=last_number")


def test_a_functions_parameters_are_checked_against_the_columns(project):
    write("a.jsonl", jsonl([ROWS[0] | {"level": 3}]))
    write("f.py", "def one(completion, level=0): ...\ndef two(completion, tier): ...")
    with pytest.raises(InputError, match=r"read row\['level'\]"):
        preflight("a.jsonl", "reward.functions=f.py:one")
    with pytest.raises(InputError, match=r"tier, which nothing fills.*row has \['prompt', 'answer', 'level'\]"):
        preflight("a.jsonl", "reward.functions=f.py:two")


def test_one_reward_serves_text_and_chat(project):
    def reward(completion, prompt, answer):
        return len(completion.strip(prompt)) + int(answer)

    project.write_rows("chat.jsonl", [row | {"prompt": chat(row["prompt"])} for row in project.lines("train.jsonl")])
    project.train(reward=reward)
    project.train("data.train=chat.jsonl", "output=chat", reward=reward)
    assert project.metrics_without_timings("run") == project.metrics_without_timings("chat")


def test_system_prompt_template_and_chat_arguments(project):
    write("a.jsonl", jsonl([{"question": "1+2", "Level": 3.0, "answer": "3"}]))
    folder = save_tiny(project.path / "thinker")
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template += "{% if think %}?{% endif %}"
    tokenizer.save_pretrained(folder)
    options = "data.system_prompt=abc", "data.prompt_template=d{level} {prompt}=", "model.path=thinker"
    assert rendered("a.jsonl", *options, "data.chat_template_kwargs.think=true") == [
        "<user>abc<eos><user>d3 1+2=<eos><assistant>?"
    ]
    assert rendered("a.jsonl", "data.chat_template=false") == ["1+2"]
    template = r"data.prompt_template='{prompt} \boxed{} \boxed{{}} \boxed{{answer}} {\"a\": 1}'"
    assert read("a.jsonl", template)[0][0] == r"1+2 \boxed{} \boxed{} \boxed{answer} {\"a\": 1}"
    assert read("a.jsonl", "data.prompt_template={question}?")[0][0] == "1+2?"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([r"data.prompt_template='{prompt} in \boxed{answer}'"], "would give its answer away"),
        (["data.prompt_template='{promt}'"], "Did you mean prompt?"),
        (["data.prompt_template=Solve it"], "all prompts would be the same"),
        (["data.system_prompt=a"], "system message of its own"),
        (["data.system_prompt=a", "data.chat_template=false"], "data.system_prompt is set, but"),
        (["data.chat_template=false"], "has chat messages as its prompt"),
        (["data.chat_template_kwargs={thinking: true}"], "never reads"),
        (["data.max_prompt_tokens=5", "data.overlong=refuse"], "line 1 has a prompt of 11 tokens"),
        (["data.max_prompt_tokens=5", "data.overlong=cut_left"], "even without its last user message"),
    ],
)
def test_settings_that_cannot_work_on_the_rows(project, overrides, message):
    write("a.jsonl", jsonl([{"prompt": [{"role": "system", "content": "000"}, *chat("123")], "answer": 1}]))
    with pytest.raises(InputError) as error:
        preflight("a.jsonl", *overrides)
    assert message in str(error.value)


@pytest.mark.parametrize(("side", "kept"), [("left", "6789"), ("right", "0123"), ("middle", "0189")])
def test_truncation_keeps_the_chat_template(project, side, kept):
    write("a.jsonl", jsonl([{"prompt": "0123456789", "answer": 1}, {"prompt": "12", "answer": 1}]))
    options = "data.max_prompt_tokens=7", f"data.overlong=cut_{side}"
    assert rendered("a.jsonl", *options) == [f"<user>{kept}<eos><assistant>", "<user>12<eos><assistant>"]
    assert rendered("a.jsonl", *options, "data.chat_template=false", "data.max_prompt_tokens=4")[0] == kept
    assert "1 cut to 7 tokens" in describe_training(preflight("a.jsonl", *options))
    assert [prompt.row_index for prompt in preflight("a.jsonl", options[0]).train_dataset] == [1]


def test_a_prompt_that_has_its_chat_template_already(project):
    write("a.jsonl", jsonl([{"prompt": "<user>1+2<eos><assistant>", "answer": 3}]))
    assert "already has the chat template's <user>" in preflight("a.jsonl").notices[-1]
    assert preflight("a.jsonl", "data.chat_template=false").notices == preflight("a.jsonl").notices[:-1]


@pytest.mark.parametrize("terminal", [False, True])
def test_a_long_check_shows_progress(project, monkeypatch, capsys, terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    monkeypatch.setenv("TERM", "xterm")
    read("train.jsonl")
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress_bar, "QUIET_SECONDS", 0)
    read("train.jsonl")
    shown = capsys.readouterr()
    assert "checking data.train" in shown.err and ("━" in shown.err) == terminal and shown.out == ""


@pytest.mark.skipif(not SHARED_DATA.is_dir(), reason="needs the MATH-500, AMC and AIME files of TTRL")
@pytest.mark.parametrize(("name", "rows"), [("MATH", 500), ("AMC", 83), ("AIME", 30)])
def test_ttrls_files_load_as_they_are(project, name, rows):
    path = SHARED_DATA / f"{name}-TTT.json"
    data = preflight(str(path), "reward.functions=math", "data.max_prompt_tokens=4000").train_dataset
    assert len(data) == rows and [prompt.text for prompt in data] == [
        row["prompt"] for row in json.loads(path.read_text())
    ]
