"""What people put around and between the rows of a CSV, JSON or YAML file."""

import pytest
from support.reading import read

from rollgrove import InputError, load_config

HEADER = "prompt,answer,mass\n"
BODY = 'one,1.5,"1,200"\ntwo,2,30\n'
ROWS = [("one", "1.5", "1,200"), ("two", "2", "30")]


def read_text(folder, text, name="a.csv"):
    (folder / name).write_text(text, "utf-8")
    return read(folder / name)


@pytest.mark.parametrize(
    ("text", "notice"),
    [
        (f"```csv\n{HEADER}{BODY}```\n", ""),
        (f'Here you are:\n\n~~~\n{HEADER}{BODY}~~~\n\n"Enjoy, and ask, if, needed', "The text after it is not read"),
        (f"{HEADER}{BODY}Total,3.5,\n", "line 4 is left out as a row of totals"),
        (f'{HEADER}{BODY}\nGrand total:,-,"1,230"\n', "line 5 is left out as a row of totals"),
        (f"{HEADER}{BODY},Summe,2\n", "row of totals"),
        (f"{HEADER},-,kg\n{BODY}", "line 2 is left out as a row of units"),
        (f"{HEADER},[m/s],%\n{BODY}", "row of units"),
    ],
)
def test_lines_that_are_not_data(tmp_path, text, notice):
    reading = read_text(tmp_path, text)
    assert reading.rows == ROWS
    assert notice in reading.notices
    assert list(reading.version_1_differences.values()) == [2 if "Enjoy" in text else 1]


def test_subtotals(tmp_path):
    text = f"{HEADER}{BODY},Subtotal,1230\n{BODY},Subtotal,1230\nTotal,7,\n"
    assert read_text(tmp_path, text).rows == ROWS * 2


@pytest.mark.parametrize(
    ("text", "num_rows", "notice"),
    [
        (f"{HEADER}{BODY}Total,5,0\n", 3, "line 4 is read as data, but looks like a row of totals"),
        (f"{HEADER}{BODY}Subtotal,3.5,\n{BODY}", 5, "line 4 is read as data, but looks like a row of totals"),
        ("prompt,label\nrun,0\ncat,1\nsum,1\ngo,0\n", 4, "line 4 is read as data"),
        ("id,op,a,b\n1,max,5,6\n2,min,7,8\n3,sum,4,9\n4,max,1,1\n", 4, ""),
        ("op,a,answer\nmax,1,1\nmin,2,2\nsum,3,3\n", 3, "line 4 is read as data"),
        ("id,prompt,answer\n1,2.5,mean\n2,4,count\n3,8,total\n", 3, "line 4 is read as data"),
        ("a,b,answer\nx,y,xy\n2,3,6\n", 2, "line 2 is read as data, but looks like a row of units"),
        ("prompt,answer\nunit,Einheit\nsix,6\n", 2, "line 2 is read as data"),
        ("prompt,answer\n-,minus\n2+2,4\n", 2, "line 2 is read as data"),
        (f"{HEADER}{BODY}sum,3.5,Summe auf Deutsch\n", 3, ""),
        (f"{HEADER}{BODY}What is the total?,3.5,1230\n", 3, ""),
        (f"{HEADER}Unit of mass?,kg,g\n{BODY}", 3, ""),
        (f"{HEADER}(a+b),x,y\n{BODY}", 3, ""),
        (f'```\n{HEADER}"run\n```\nf()\n```",1,2\n{BODY}```\n', 3, ""),
        (f"{HEADER}{BODY}Source: my notes\n", 3, "line 4 has fewer cells"),
        (f'{HEADER}half,"1.234,5",1\n', 1, "cells like 1,5"),
    ],
)
def test_data_that_resembles_them_is_kept(tmp_path, text, num_rows, notice):
    reading = read_text(tmp_path, text)
    assert len(reading.rows) == num_rows
    assert notice in reading.notices if notice else not reading.notices


@pytest.mark.parametrize("text", ['{"prompt": "a", "prompt": "b"}', '[{"prompt": "a", "prompt": "b"}]'])
def test_a_repeated_json_key_gets_a_notice(tmp_path, text):
    reading = read_text(tmp_path, text, "a.json")
    assert reading.rows == [("b",)]
    assert "the key 'prompt' twice" in reading.notices


@pytest.mark.parametrize(
    ("text", "cause"),
    [('```json\n{"prompt": "a"}\n```', "Markdown code fence"), ("// rows\n", "no comments"), ('{"a": 1,}', "comma")],
)
def test_a_json_error_names_its_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read_text(tmp_path, text, "a.jsonl")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("```yaml\nseed: 1\n```", "Markdown code fence"),
        ("seed:\u00a01\noutput: a\n", "Line 1 has a no-break"),
        ("model:\n  path:\u00a0a\n", "is a no-break space"),
        ('output: "\\sqrt"\n', "single quotes"),
    ],
)
def test_a_yaml_error_names_its_cause(tmp_path, text, cause):
    (tmp_path / "a.yaml").write_text(text, "utf-8")
    with pytest.raises(InputError, match=cause):
        load_config(tmp_path / "a.yaml")
