"""Read the tests in a dataset's row. Each `ValueError` here says what is wrong with them."""

import ast
import contextlib
import json
import re
import warnings
from collections.abc import Mapping
from typing import Any

from rollgrove.rewards.builtin.coding.statements import statement_suite
from rollgrove.rewards.builtin.row_values import required_cell
from rollgrove.sandbox.testing import Suite
from rollgrove.types import Row
from rollgrove.utils.text import excerpt

_FORMATS = 'a list of asserts, a script with asserts, or {"inputs": [...], "outputs": [...]}'
_QUOTED = re.compile(r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+["]""")


def suite_in_row(row: Row, column: str) -> Suite:
    cell = required_cell(row, column, "are no tests", "set column in the reward's kwargs")
    with warnings.catch_warnings(action="ignore"):  # for escapes such as "\d" in the tests
        tests = _plain(_parse_text(cell))
        if isinstance(tests, Mapping):
            return _input_output_suite(tests)
        if isinstance(tests, str) or (isinstance(tests, list) and all(isinstance(test, str) for test in tests)):
            return statement_suite(tests, row.get("entry_point"))
    raise ValueError(f"the tests are {excerpt(tests, 100)}, but should be {_FORMATS}")


def check_tests(column: str, row: Row) -> None:
    suite_in_row(row, column)


def _parse_text(cell: Any) -> Any:
    """Return the list or the mapping in a text, as a CSV file has it. Any other cell is returned as it is."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{")):
        return cell
    # pandas and datasets write an array without commas
    if cell.startswith("[") and "".join(_QUOTED.sub("", cell).split()) == "[]":
        return list(map(_parse_value, _QUOTED.findall(cell)))
    return _parse_value(cell)


def _parse_value(text: str) -> Any:
    """Return the value of JSON or of a Python literal, which pandas writes. Return other text as it is."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(text)
    return text


def _plain(value: Any) -> Any:
    """Return a value with lists in place of tuples and of the arrays of pandas."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value


def _input_output_suite(tests: Mapping[str, Any]) -> Suite:
    inputs = tests.get("inputs")
    outputs = tests.get("outputs")
    name = tests.get("fn_name")
    if not (isinstance(inputs, list) and isinstance(outputs, list)):
        raise ValueError(f"the tests have the keys {excerpt(list(tests), 100)}, but need the lists inputs and outputs")
    if not inputs or len(inputs) != len(outputs):
        raise ValueError(
            f"the tests have {len(inputs)} inputs and {len(outputs)} outputs, but need the same number, and at least 1"
        )
    if tests.get("assert_case"):
        raise ValueError("the tests have assert_case, which is not read. Make that list of asserts the row's tests")

    pairs = zip(inputs, outputs, strict=True)
    if not name:
        texts = [(_as_text(stdin), _as_text(stdout)) for stdin, stdout in pairs]
        return Suite(len(inputs), {"kind": "scripts", "cases": texts})
    if not (isinstance(name, str) and name.isidentifier()):
        raise ValueError(f"the tests have fn_name {excerpt(name, 100)}, which is not the name of a function")
    content = {"kind": "calls", "function": name, "cases": [_call_case(*pair) for pair in pairs]}
    return Suite(len(inputs), content, frozenset([name]))


def _as_text(value: Any) -> str:
    """Return a program's input or output. APPS and TACO store some as a list of lines."""
    lines = value if isinstance(value, list) else [value]
    if not all(isinstance(line, str | int | float) for line in lines):
        raise ValueError(
            f"the tests have {excerpt(value, 100)} as an input or output, which is not text. To call a function with "
            "it, add fn_name"
        )
    return "\n".join(map(str, lines))


def _call_case(given: Any, output: Any) -> tuple[list[Any], list[Any]]:
    """Return the arguments of a call, and the results that are right.

    In verl, the input is a text with a JSON value on each line, and the output is a text. In APPS and TACO, the input
    is a list, and the output is a value, or a list with that value.
    """
    if isinstance(given, str):
        arguments = [_parse_value(line) for line in given.split("\n") if line.strip()]
        accepted = [_parse_value(output), output] if isinstance(output, str) else [output]
    else:
        arguments = given if isinstance(given, list) else [given]
        accepted = [output, *output] if isinstance(output, list) and len(output) == 1 else [output]
    try:
        json.dumps([arguments, accepted])
    except TypeError:
        raise ValueError(f"the test with the input {excerpt(given, 100)} is not JSON. Write it as an assert") from None
    return arguments, accepted
