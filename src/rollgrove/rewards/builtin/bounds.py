"""Limits on the work that one LaTeX answer may cause. None of them reads a clock, so load doesn't change a score.

`measure` finds from the text alone what would keep the parser, or arithmetic on huge integers, busy. `step_limit` ends
any other long computation.
"""

import contextlib
import inspect
import itertools
import math
import re
import sys
from collections.abc import Iterator
from decimal import Decimal
from types import FrameType
from typing import NamedTuple, TypeAlias

MAX_DIGITS = 20_000
"""The number of digits above which a value is not computed. 2024^{2024} has 6,692."""
MAX_ROOT_DIGITS = 300
"""The same for a number whose root is taken. SymPy tries to factor that number."""

_MAX_NESTING = 7
# The parser's time grows steeply with nested parentheses and with bars, because each has several possible meanings.
_MAX_NESTED_PARENTHESES = 4
_MAX_BARS = 8
_TOO_SLOW = re.compile(
    r"(?:\\[a-zA-Z]++ ?){8}|(?:_\w){4}"  # a chain such as \sin\sin\sin or x_x_x
    r"|(?:\\frac\{d\}\{d\w\} ?){3}"  # a chain of derivatives
    r"|\\sqrt ?\[[^]]*[./^\\]"  # a root whose order could be tiny
    r"|\\end\{.*\^[-{( ]*(?:[4-9]|\d\d)"  # a high power of a matrix
)
# The size of a variable or a constant such as pi. A size is a base-10 logarithm.
_SYMBOL_SIZE = 0.5

_TOKEN = re.compile(r"\\[a-zA-Z]+|\d*\.\d+|\d+|[^\s\\]")
_TERM_SEPARATORS = ("+", "-", r"\pm", ",", ";", "&", "=", "<", ">")
_SIGNS_OF_FRACTIONS = re.compile(r"[./:]|frac|div")

_Item: TypeAlias = "str | list[_Item]"
"""A token, or the items inside a pair of brackets."""


class Measure(NamedTuple):
    """The size of an answer."""

    tokens: int
    """The number of numbers, commands, letters and signs."""
    digits: float
    """An estimate of the digits in the largest exact value that evaluating it needs. Infinite if it is too nested."""


class StepLimitReached(BaseException):
    """A computation has used all its steps. SymPy and math-verify would swallow an `Exception`, and go on."""


@contextlib.contextmanager
def step_limit(max_steps: int) -> Iterator[None]:
    """Raise `StepLimitReached` when the block has made `max_steps` Python function calls. It works on any thread."""
    steps = 0

    def count_call(frame: FrameType, _event: str, _argument: object) -> None:
        nonlocal steps
        steps += 1
        # Python would ignore the exception if it came from a generator that is being closed.
        if steps > max_steps and not frame.f_code.co_flags & inspect.CO_GENERATOR:
            raise StepLimitReached

    earlier_tracer = sys.gettrace()
    sys.settrace(count_call)
    try:
        yield
    finally:
        sys.settrace(earlier_tracer)


def measure(text: str) -> Measure:
    """Return the size of a LaTeX answer, without parsing it."""
    tokens = _TOKEN.findall(text.replace("**", "^"))
    items = _group_by_brackets(tokens)
    if items is None or len(re.findall(r"\||\\[lr]?vert", text)) > _MAX_BARS or _TOO_SLOW.search(text):
        return Measure(len(tokens), math.inf)
    return Measure(len(tokens), _size(items))


def _group_by_brackets(tokens: list[str]) -> list[_Item] | None:
    """Return the tokens as nested lists, or None if they are nested too deeply. Any bracket closes any other."""
    groups: list[list[_Item]] = [[]]
    is_argument = []  # for each open bracket, whether it is the brace of a command's argument or of an exponent
    for previous, token in itertools.pairwise(["", *tokens]):
        if token in ("(", "[", "{", r"\lfloor", r"\lceil"):
            group: list[_Item] = []
            groups[-1].append(group)
            groups.append(group)
            is_argument.append(token == "{" and previous.startswith(("\\", "^", "_", "}", "]")))
        elif token in (")", "]", "}", r"\rfloor", r"\rceil") and is_argument:
            groups.pop()
            is_argument.pop()
        else:
            groups[-1].append(token)
        if len(is_argument) > _MAX_NESTING or is_argument.count(False) > _MAX_NESTED_PARENTHESES:
            return None
    return groups[0]


def _size(item: _Item) -> float:
    """Return about how many digits the item's value has. 0.001 and 1/1000 count like 1000, since either may divide."""
    if isinstance(item, str):
        if item[-1].isdecimal():
            return abs(float((Decimal(item) or Decimal(1)).log10()))
        is_symbol = item[-1].isalpha() and not re.search("frac|cdot|times|sqrt", item)
        return _SYMBOL_SIZE if is_symbol else 0.0

    terms: list[list[_Item]] = [[]]
    for part in item:
        if part in _TERM_SEPARATORS:
            terms.append([])
        else:
            terms[-1].append(part)
    sizes = [_product_size(term) for term in terms if term]
    return max(sizes) + math.log10(len(sizes)) if sizes else 0.0


def _product_size(factors: list[_Item]) -> float:
    """Return the size of a term. This reads from the right, so that 2^3^4 counts as 2^{3^4}, the larger meaning."""
    sizes: list[float] = []  # of the factors to the right of the current one, with the nearest last
    for index in reversed(range(len(factors))):
        factor = factors[index]
        following = factors[index + 1 :]
        size = _size(factor)
        if following[:1] == ["!"]:
            sizes.pop()
            size = _power_size(size, size)
        elif following[:1] in (["^"], [r"\choose"]) and len(sizes) > 1:
            sizes.pop()
            is_root = _SIGNS_OF_FRACTIONS.search(str(following[1]))
            size = math.inf if is_root and size > MAX_ROOT_DIGITS else _power_size(size, sizes.pop())

        if factor in (r"\exp", r"\sinh", r"\cosh", r"\gamma") and sizes:
            size = _power_size(size, sizes.pop())
        elif factor in (r"\binom", r"\dbinom", r"\tbinom") and len(sizes) > 1:
            size = _power_size(sizes.pop(), sizes.pop())
        elif factor == r"\sqrt" and max(sizes[-2:], default=0) > MAX_ROOT_DIGITS:
            size = math.inf
        sizes.append(size)
    return sum(sizes)


def _power_size(base_size: float, exponent_size: float) -> float:
    if exponent_size > math.log10(MAX_DIGITS / _SYMBOL_SIZE):
        return math.inf
    return max(base_size, _SYMBOL_SIZE) * math.pow(10, exponent_size)
