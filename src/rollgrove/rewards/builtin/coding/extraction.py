"""Find the code in a response. It is only parsed here."""

import ast
import re
import textwrap
import warnings
from collections.abc import Collection, Iterator
from typing import NamedTuple

_PYTHON_LABELS = ("python", "python3", "py")
# A block opens with a fence at the end of a line. It ends with a fence at the start or the end of one.
_OPENING_FENCE = re.compile(r"(?<!`)(`{3,}+)[ \t]*+([\w+#-]*+)[ \t\r]*+\n")
_READS_INPUT = re.compile(r"\b(?:input\b|stdin\b|fileinput\b|open\(0|read\(0)")


class _Block(NamedTuple):
    """A fenced block. The greatest is the most likely to be the answer."""

    is_solution: bool
    is_closed: bool
    is_labelled: bool
    end: int
    source: str


def find_code(response: str, prefill: str = "", prompt: str = "", names: Collection[str] = ()) -> str | None:
    """Return the last block that defines one of `names`, or without names the last that reads its input.

    So an example of usage after the solution is not taken for it. A block that is closed comes before one that is not,
    and one that is labelled as Python before one without a label. The prefill may open the block.
    """
    best = max(_blocks(prefill, response, names), default=None)
    if best and best.is_solution:
        return best.source
    bare = _bare_code(prefill, response, prompt)
    if bare and (best is None or _is_solution(bare, names)):
        return bare
    return best.source if best else None


def _blocks(prefill: str, response: str, names: Collection[str]) -> Iterator[_Block]:
    text = prefill + response
    position = 0
    while opening := _OPENING_FENCE.search(text, position):
        closing = _closing_fence(opening[1]).search(text, opening.end())
        position = closing.end() if closing else len(text)
        label = opening[2].lower()
        if label in (*_PYTHON_LABELS, "") and position > len(prefill):
            source = textwrap.dedent(text[opening.end() : closing.start() if closing else None])
            yield _Block(_is_solution(source, names), closing is not None, label != "", position, source)


def _closing_fence(fence: str) -> re.Pattern[str]:
    return re.compile(rf"^[ \t]*+{fence}`*+|(?<!`){fence}`*+[ \t\r]*+$", re.MULTILINE)


def _is_solution(source: str, names: Collection[str]) -> bool:
    if not names:
        return _READS_INPUT.search(source) is not None
    name = "|".join(map(re.escape, names))
    return re.search(rf"\b(?:def|class)[ \t]+(?:{name})\b|^(?:{name})[ \t]*=", source, re.MULTILINE) is not None


def _bare_code(prefill: str, response: str, prompt: str) -> str | None:
    """Return a response that is code without a fence. It may continue the code in the prompt, and close its block."""
    text = response.partition("```")[0]
    if not text.strip():
        return None
    openings = list(_OPENING_FENCE.finditer(prompt))
    code_in_prompt = prompt[openings[-1].end() :] if openings else prompt
    return next(filter(_is_program, [prefill + text, code_in_prompt + text, f"{code_in_prompt}\n{text}"]), None)


def _is_program(text: str) -> bool:
    """A word or a number is also valid Python, but is not meant as code."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return any(isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Lambda | ast.Call) for node in ast.walk(tree))
