"""Find a LaTeX answer in a completion, and decide whether two answers are equivalent.

This file compares by text and by simple rules. What those can't decide goes to `symbolic.py`.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from rollgrove.rewards.builtin import numerals, units

MAX_LENGTH = 400
"""The number of characters above which a text is not accepted as an answer."""

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_STATED = re.compile(r"\banswer[*\s]{0,4}(?:is\b[*\s]{0,4}:?|[:=])", re.IGNORECASE)
# A command that sets text, such as \text or \mathrm.
_TEXT = r"\\(?:text(?:bf|it|rm|normal)?|mbox|math(?:rm|bf|it))\s*"
# Markup that doesn't affect the value: \left, \right, math delimiters and Markdown's bold.
_DECORATION = re.compile(r"\\left\b\.?|\\right\b\.?|\\displaystyle|\\!\s*|(?<!\\)\\[()\[\]]|(?<!\\)\$|\*\*$|^\*\*")
_SPACE = re.compile(r"(?<!\\)\\[,;: ]|\\q?quad|~|\s")
_UNICODE_TO_LATEX = {"π": r"\pi ", "∞": r"\infty ", "°": r"^\circ", "√": r"\sqrt", "≈": r"\approx "}
# The signs between which a number can stand alone: in a list, a point, a set, a matrix or a relation.
_SEPARATOR = re.compile(r"([,;=&<>]|\\\\|\\(?:approx|[lg]eq?)(?![a-z])|\\[{}]|\\(?:begin|end)\{\w+\}|^[(\[]|[)\]]$)")
# E-notation inside a formula. There, 2e-1 is left alone, since it more often means twice Euler's number, minus 1.
_E_NOTATION = re.compile(r"(?<![\w.^])(?:\d*\.\d+[eE][-+]?|\d+E[-+]?|\d+e(?:[-+](?=0\d))?)\d++(?![.^]|[\dA-F]*_)")
# A number with unmarked thousands separators, such as 1,000. It must stand alone, or it could be a list.
_GROUPED = re.compile(r"(^-?|= ?-?|(?<!\\)\{-?)([1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})+))(?=(?:\.\d+)?(?:$|\}))")
# A multiple-choice letter followed by its value: (C) 12.
_OPTION = re.compile(rf"(?:{_TEXT}\{{ ?\(([A-E])\) ?\}}|\(([A-E])\)(?= )) ?(.+)")
# The subscript that gives a number's base: the 8 of 52_8.
_BASE = re.compile(r"(?<![\w\\])\(?\d[\dA-F.]*\)?_\{?(\w+|\\\w+\{\w+)")
# Answers that are words, not products of variables. The first pattern is for the content of \text{}.
_WORDS_IN_TEXT = re.compile(r"[^\d]*[a-zA-Z]{2}[^\d]*")
_BARE_WORDS = re.compile(r"[a-zA-Z]{2,}(?: [a-zA-Z]{2,})+|[a-zA-Z]{4,}|[A-Z]{3}|(?i:yes|no|odd)")
# Any space that is not between two digits.
_IGNORABLE_SPACE = re.compile(r"(?<!\d) | (?!\d)")


class _Answer(NamedTuple):
    """An answer that has been split into the parts that are compared separately."""

    value: str
    unit: units.Unit = frozenset()
    bases: tuple[str, ...] = ()
    """The bases of its numbers: ("8",) for 52_8."""
    is_words: bool = False
    """Whether the value is compared as text, not as mathematics."""
    option: str | None = None
    """The multiple-choice letter before the value: the C of "(C) 12"."""


def has_box(text: str) -> bool:
    return _BOX.search(text) is not None


def box_contents(text: str) -> set[str | None]:
    """Return the distinct contents of all boxes, with None for a box that is never closed."""
    return {_box_content(text[box.end() :]) for box in _BOX.finditer(text)}


def last_boxed(text: str) -> str | None:
    """Return the content of the last box. If that box is never closed, return None, not an earlier box."""
    boxes = list(_BOX.finditer(text))
    if not boxes:
        return None
    return _box_content(text[boxes[-1].end() :])


def stated_answer(text: str) -> str | None:
    """Return the rest of the sentence after the last "answer is" or "Answer:"."""
    statements = list(_STATED.finditer(text))
    if not statements:
        return None
    line = re.sub(r"^(?:[*\s]|\\\[|\$\$)+", "", text[statements[-1].end() :]).partition("\n")[0]
    return re.split(r"\.(?:\s|$)", line, maxsplit=1)[0].strip("* \t")


def is_placeholder(text: str) -> bool:
    r"""Return whether the text only stands where an answer should be, like `?`, `\dots` or `\text{}`."""
    content = re.sub(rf"{_TEXT}|\\[lc]?dots|\\phantom\{{.*\}}", "", _parse(text).value)
    return not re.search(r"[^\W_]|[<>]", content)


def is_short_answer(text: str) -> bool:
    """Return whether a gold answer is a formula or a few words. No completion could match a worked solution."""
    answer = _parse(text)
    without_text_commands = re.sub(rf"{_TEXT}\{{[^{{}}]*\}}", "", answer.value)
    words = re.findall(r"(?<![\\\w])[a-zA-Z]{2,}(?= )", without_text_commands)
    max_words = 6 if answer.is_words else 3
    has_balanced_braces = len(re.findall(r"(?<!\\)\{", text)) == len(re.findall(r"(?<!\\)\}", text))
    is_missing_value = text.casefold().lstrip("#") in ("n/a", "nan", "null")
    return has_balanced_braces and not is_missing_value and not is_placeholder(text) and len(words) <= max_words


def equivalent(gold_text: str, guess_text: str) -> bool:
    """Return whether two answers are the same. docs/rewards.md lists the rules."""
    if _IGNORABLE_SPACE.sub("", gold_text) == _IGNORABLE_SPACE.sub("", guess_text):
        return True
    if max(len(gold_text), len(guess_text)) > MAX_LENGTH:
        return False
    gold = _parse(gold_text)
    guess = _parse(guess_text)
    for with_option, other in ((gold, guess), (guess, gold)):  # "(C) 12" matches "C"
        if with_option.option:
            letter = _without_markup(other.value)
            if re.fullmatch("[A-E]", letter):
                return with_option.option == letter

    if gold.bases != guess.bases or not units.compatible(gold.unit, guess.unit):
        return False
    if gold.is_words or guess.is_words:
        return _without_markup(gold.value).casefold() == _without_markup(guess.value).casefold()
    if _same_value(gold.value, guess.value):
        return True
    if {gold.unit, guess.unit} == {units.PERCENT, frozenset()}:  # 12.5% also matches 0.125
        return _same_value(_percent_as_fraction(gold), _percent_as_fraction(guess))
    return False


def _percent_as_fraction(answer: _Answer) -> str:
    if answer.unit == units.PERCENT:
        return rf"\frac{{{answer.value}}}{{100}}"
    return answer.value


def _box_content(rest: str) -> str | None:
    r"""Return the content of a box, given the text after `\boxed`. Return None if the box is never closed."""
    if not rest.startswith("{"):
        without_braces = re.match(r"([^$\s]+)\$", rest)  # \boxed 5$
        return without_braces[1] if without_braces else None
    depth = 0
    for token in re.finditer(r"\\.|[{}]", rest, re.DOTALL):  # `\\.` skips escaped braces
        if token[0] == "{":
            depth += 1
        elif token[0] == "}":
            depth -= 1
        if depth == 0:
            return rest[1 : token.start()].strip()
    return None


def _same_value(gold: str, guess: str) -> bool:
    """Compare two values without units. Numbers, lists of them, and identical texts don't need SymPy."""
    gold_numbers = _number_list(gold)
    guess_numbers = _number_list(guess)
    if gold_numbers and guess_numbers:
        if [number.value for number in gold_numbers] == [number.value for number in guess_numbers]:
            return True
        if len(gold_numbers) != len(guess_numbers) or not all(map(_may_be_rounded, gold_numbers, guess_numbers)):
            return False
    if _IGNORABLE_SPACE.sub("", gold) == _IGNORABLE_SPACE.sub("", guess):
        return True
    from rollgrove.rewards.builtin.symbolic import symbolically_equal  # SymPy takes a second to import

    return symbolically_equal(gold, guess)


@lru_cache(maxsize=4096)
def _number_list(text: str) -> list[numerals.Numeral] | None:
    """Return the items of a list in ascending order, or None if one is not a number. One number is a list too."""
    items = [numerals.read(item) for item in text.split(",")]
    numbers = [item for item in items if item is not None]
    return sorted(numbers) if len(numbers) == len(items) else None


def _may_be_rounded(first: numerals.Numeral, second: numerals.Numeral) -> bool:
    """Return whether two numbers are equal, or one is a fraction and the other could be its rounded decimal."""
    if first.is_fraction == second.is_fraction:
        return first.value == second.value
    return abs(first.value - second.value) * 1000 <= abs(first.value)


def _respell_numbers(text: str) -> str:
    """Rewrite the numbers of an answer in a form that math-verify reads correctly. It takes 2e3 for 2 · e · 3."""

    def respell(piece: str) -> str:
        numeral = numerals.read(piece)
        if numeral:
            return piece.replace(piece.strip(), numeral.latex)
        return _E_NOTATION.sub(_respell_e_notation, piece)

    name, equals, value = text.rpartition("=")
    if numerals.read(value):  # its commas separate thousands, and not the items of a list
        return f"{name}{equals}{respell(value)}"
    return "".join(map(respell, _SEPARATOR.split(text)))


def _respell_e_notation(match: re.Match[str]) -> str:
    numeral = numerals.read(match[0])
    if numeral:
        return numeral.latex
    mantissa, _, exponent = match[0].lower().partition("e")
    return rf"({mantissa}\times 10^{{{exponent}}})"


def _without_markup(text: str) -> str:
    return re.sub(rf"{_TEXT}|[{{}}() ]", "", text)


@lru_cache(maxsize=4096)
def _parse(text: str) -> _Answer:
    """Normalize an answer's notation, and split off its option letter and its unit."""
    for symbol, command in _UNICODE_TO_LATEX.items():
        text = text.replace(symbol, command)
    text = _DECORATION.sub("", numerals.standardize(text))
    text = " ".join(_SPACE.sub(" ", text).split()).rstrip(". ")
    text = text.removeprefix(r"\approx").lstrip()

    text_command = re.fullmatch(rf"{_TEXT}\{{([^{{}}]*)\}}", text)
    if text_command:
        text = text_command[1].strip()
    option = _OPTION.fullmatch(text)
    if option:
        return _parse(option[3])._replace(option=option[1] or option[2])

    # As products of variables, "east" would equal "seat", and the angle ABC would equal ACB.
    words_pattern = _WORDS_IN_TEXT if text_command else _BARE_WORDS
    if words_pattern.fullmatch(text):
        return _Answer(text, is_words=True)

    text, unit = units.split_unit(text)
    text = _GROUPED.sub(lambda number: number[1] + re.sub("[, ]", "", number[2]), text)
    text = re.sub(r"\\math(?:rm|bf|it) ?\{([a-zA-Z])\}", r" \1", text)  # \mathrm{i} is the variable i
    text = _respell_numbers(text)
    return _Answer(text, unit, bases=tuple(_BASE.findall(text)))
