"""Excel workbooks as data."""

import datetime
import re
import zipfile

import openpyxl
import pytest
from support.components import config_with
from support.reading import read

from rollgrove import InputError
from rollgrove.data.readers import workbooks
from rollgrove.data.readers.sources import source_names

HEADER = ("prompt", "answer")


def save(path, number_format=None, **sheets):
    """Save a workbook. `number_format` is for the cell B2, and a sheet called Hidden is hidden."""
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        sheet.sheet_state = "hidden" if title == "Hidden" else "visible"
        for row in rows:
            sheet.append(row)
        if number_format:
            sheet["B2"].number_format = number_format
    workbook.save(path)
    return path


def rewrite(path, pattern, replacement):
    """Change the XML of the first sheet, to get what other programs than openpyxl write."""
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    parts["xl/worksheets/sheet1.xml"], count = re.subn(pattern, replacement, parts["xl/worksheets/sheet1.xml"])
    assert count == 1
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content)


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (142.0, None, "142"),
        (1.1 * 3, None, "3.3"),
        (1.5e-7, None, "0.00000015"),
        (1234.567, "#,##0.00", "1234.567"),
        (0, None, "0"),
        ("025", None, "025"),
        (25, "000", "025"),
        (0.07, "0%", "7%"),
        (7, '0"%"', "7"),
        (False, None, "FALSE"),
        (datetime.date(2024, 1, 31), None, "2024-01-31"),
        (datetime.datetime(2024, 1, 31, 14, 30), None, "2024-01-31 14:30:00"),
        (datetime.time(14, 30), None, "14:30:00"),
        (datetime.timedelta(hours=26, minutes=5), None, "26:05:00"),
        ("one_x000D_\ntwo", None, "one\ntwo"),
    ],
)
def test_a_cell_becomes_text(tmp_path, value, number_format, text):
    reading = read(save(tmp_path / "a.xlsx", number_format, Data=[HEADER, ("q", value)]))
    assert reading.rows == [("q", text)]
    assert ("has dates" in reading.notices) == isinstance(value, datetime.date)


def test_a_table_among_titles_notes_and_empty_rows(tmp_path):
    table = [("Question", "Answer"), (None, "kg"), ("a", 1), (), ("b", 2, None, "check"), ("Total", 3), (" ",)]
    path = save(tmp_path / "a.XLSX", Data=[("Quiz",), (), *[(None, *row) for row in table]])
    rewrite(path, r'<dimension ref="[^"]*"', '<dimension ref="A1"')
    reading = read(path)
    assert reading.rows == [("a", "1"), ("b", "2")]
    assert "to the right of its last named column" in reading.notices


@pytest.mark.parametrize(
    ("cell", "text", "has_notice"),
    [
        ("><f>6*7</f><v>42</v>", "42", False),
        (' t="str"><f>A9</f><v></v>', "", False),
        ("><f>6*7</f><v>0</v>", "0", True),
    ],
)
def test_a_formula_gives_its_stored_result(tmp_path, cell, text, has_notice):
    path = save(tmp_path / "a.xlsx", Data=[HEADER, ("q", "=6*7")])
    rewrite(path, r'<c r="B2".*?</c>', f'<c r="B2"{cell}</c>')
    reading = read(path)
    assert reading.rows == [("q", text)]
    assert ("stored result 0" in reading.notices) == has_notice


@pytest.mark.parametrize(("value", "problem"), [("=6*7", "a formula whose result is not"), ("#REF!", "the error #REF")])
def test_a_cell_without_a_value_is_named(tmp_path, value, problem):
    with pytest.raises(InputError, match=f"a.xlsx:Data, cell B2 has {problem}"):
        read(save(tmp_path / "a.xlsx", Data=[HEADER, ("q", value)]))


def test_the_sheet_with_the_prompts_is_found(tmp_path):
    path = save(tmp_path / "a.xlsx", Notes=[("by", "me")], Empty=[], Hidden=[HEADER, ("x", 0)], Data=[HEADER, ("q", 1)])
    reading = read(path)
    assert reading.rows == [("q", "1")]
    assert "only Data is read" in reading.notices
    assert read(f"{path}:Hidden").rows == [("x", "0")]


def test_one_of_several_sheets_must_be_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save("a.xlsx", Train=[HEADER, ("a", 1)], Test=[HEADER, ("b", 2)])
    with pytest.raises(InputError, match=r"has the sheets Train, Test.*a.xlsx:Train"):
        read("a.xlsx")
    with pytest.raises(InputError, match=r"no sheet 'Dev'. Its sheets are Train, Test"):
        read("a.xlsx:Dev")
    (source,) = config_with(["data.train=a.xlsx:test"]).data.train
    assert source == f"{tmp_path}/a.xlsx:test"
    assert read(source).rows == [("b", "2")]
    assert source_names([source, "b.xlsx"]) == ["a-test", "b"]


def test_a_glob_skips_the_lock_file_of_an_open_workbook(tmp_path):
    save(tmp_path / "a.xlsx", Data=[HEADER, ("a", 1)])
    (tmp_path / "~$a.xlsx").write_bytes(b"\x03Ada")
    assert read(tmp_path / "*.xlsx").rows == [("a", "1")]


def test_a_workbook_that_is_too_large_or_cut_off(tmp_path, monkeypatch):
    path = save(tmp_path / "a.xlsx", Data=[HEADER, ("a", 1)])
    monkeypatch.setattr(workbooks, "_MAX_UNPACKED_BYTES", 100)
    with pytest.raises(InputError, match="the limit for a workbook"):
        read(path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"not an \.xlsx workbook that can be read"):
        read(path)
