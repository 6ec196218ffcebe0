"""Mathematical answers as text: finding them in a reply, and telling whether two are the same."""

import re
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from rollgrove.rewards.builtin import units

MAX_LENGTH = 400

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_STATED = re.compile(r"\banswer[*\s]{0,4}(?:is\b[*\s]{0,4}:?|[:=])", re.IGNORECASE)
_TEXT = r"\\(?:text(?:bf|it|rm|normal)?|mbox|math(?:rm|bf|it))\s*"
_DECORATION = re.compile(r"\\left\b\.?|\\right\b\.?|\\displaystyle|\\!\s*|(?<!\\)\\[()\[\]]|(?<!\\)\$|\*\*$|^\*\*")
_SPACE = re.compile(r"(?<!\\)\\[,;: ]|\\q?quad|~|\s")
_PLAIN_NUMBER = re.compile(r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)")
_SPELLINGS = {"−": "-", "×": r"\times ", "π": r"\pi ", "∞": r"\infty ", "°": r"^\circ", "√": r"\sqrt"}
# A comma between thousands: marked as one, or in a number that stands alone.
_MARKED_COMMA = re.compile(r"(?<=\d)(?:,\\!\s*|\{,\})(?=\d{3})")
_GROUPED = re.compile(r"(^-?|= ?-?|(?<!\\)\{-?)([1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})+))(?=(?:\.\d+)?(?:$|\}))")
_OPTION = re.compile(rf"(?:{_TEXT}\{{ ?\(([A-E])\) ?\}}|\(([A-E])\)(?= )) ?(.+)")


class _Answer(NamedTuple):
    value: str
    unit: units.Unit = frozenset()
    bases: tuple[str, ...] = ()
    is_words: bool = False
    option: str | None = None
    """The C of "(C) 12"."""


def has_box(text: str) -> bool:
    return _BOX.search(text) is not None


def boxes(text: str) -> set[str | None]:
    return {_content(text[box.end() :]) for box in _BOX.finditer(text)}


def last_boxed(text: str) -> str | None:
    """The content of the last box. If that is never closed, an earlier one doesn't count."""
    ends = [box.end() for box in _BOX.finditer(text)]
    return _content(text[ends[-1] :]) if ends else None


def stated_answer(text: str) -> str | None:
    """The rest of the sentence after the last "answer is" or "Answer:"."""
    if not (statements := list(_STATED.finditer(text))):
        return None
    line = re.sub(r"^(?:[*\s]|\\\[|\$\$)+", "", text[statements[-1].end() :]).partition("\n")[0]
    return re.split(r"\.(?:\s|$)", line, maxsplit=1)[0].strip("* \t")


def is_blank(text: str) -> bool:
    """A placeholder, which is no answer."""
    return not re.search(r"[^\W_]|[<>]", re.sub(rf"{_TEXT}|\\[lc]?dots|\\phantom\{{.*\}}", "", _read(text).value))


def is_answer(text: str) -> bool:
    """Whether a reply could match this, as mathematics or as a few words. A worked solution can't be matched."""
    answer = _read(text)
    words = re.findall(r"(?<![\\\w])[a-zA-Z]{2,}(?= )", re.sub(rf"{_TEXT}\{{[^{{}}]*\}}", "", answer.value))
    closed = len(re.findall(r"(?<!\\)\{", text)) == len(re.findall(r"(?<!\\)\}", text))
    missing = text.casefold().lstrip("#") in ("n/a", "nan", "null")
    return closed and not missing and not is_blank(text) and len(words) <= (6 if answer.is_words else 3)


def equivalent(gold: str, guess: str) -> bool:
    one, other = _read(gold), _read(guess)
    for lettered, plain in ((one, other), (other, one)):
        if lettered.option and re.fullmatch("[A-E]", letter := _spelling(plain.value)):
            return lettered.option == letter
    if one.bases != other.bases or not units.compatible(one.unit, other.unit):
        return False
    if one.is_words or other.is_words:
        return _spelling(one.value).casefold() == _spelling(other.value).casefold()
    if _same_value(one.value, other.value):
        return True
    if {one.unit, other.unit} == {units.PERCENT, frozenset()}:
        return _same_value(*(rf"\frac{{{each.value}}}{{100}}" if each.unit else each.value for each in (one, other)))
    return False


def _content(rest: str) -> str | None:
    if not rest.startswith("{"):
        bare = re.match(r"([^$\s]+)\$", rest)  # \boxed 5$
        return bare[1] if bare else None
    depth = 0
    for brace in re.finditer(r"\\.|[{}]", rest, re.DOTALL):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return rest[1 : brace.start()].strip()
    return None


def _same_value(gold: str, guess: str) -> bool:
    one, other = ([part.strip() for part in text.split(",")] for text in (gold, guess))
    if all(map(_PLAIN_NUMBER.fullmatch, one + other)):
        return sorted(map(Fraction, one)) == sorted(map(Fraction, other))
    if re.sub(r"(?<!\d) | (?!\d)", "", gold) == re.sub(r"(?<!\d) | (?!\d)", "", guess):
        return True
    from rollgrove.rewards.builtin.symbolic import verified  # sympy takes a second to import

    return verified(gold, guess)


def _spelling(text: str) -> str:
    return re.sub(rf"{_TEXT}|[{{}}() ]", "", text)


@lru_cache(maxsize=4096)
def _read(text: str) -> _Answer:
    for sign, spelling in _SPELLINGS.items():
        text = text.replace(sign, spelling)
    text = " ".join(_SPACE.sub(" ", _DECORATION.sub("", _MARKED_COMMA.sub("", text))).split()).rstrip(". ")
    if whole := re.fullmatch(rf"{_TEXT}\{{([^{{}}]*)\}}", text):
        text = whole[1].strip()
    if lettered := _OPTION.fullmatch(text):
        return _read(lettered[3])._replace(option=lettered[1] or lettered[2])
    # As products of letters, "east" would equal "seat", and the angle ABC would equal ACB.
    spelled = (
        r"[^\d]*[a-zA-Z]{2}[^\d]*" if whole else r"[a-zA-Z]{2,}(?: [a-zA-Z]{2,})+|[a-zA-Z]{4,}|[A-Z]{3}|(?i:yes|no|odd)"
    )
    if re.fullmatch(spelled, text):
        return _Answer(text, is_words=True)
    text, unit = units.split_unit(text)
    text = _GROUPED.sub(lambda number: number[1] + re.sub("[, ]", "", number[2]), text)
    text = re.sub(r"\\math(?:rm|bf|it) ?\{([a-zA-Z])\}", r" \1", text)
    return _Answer(text, unit, tuple(re.findall(r"(?<![\w\\])\(?\d[\dA-F.]*\)?_\{?(\w+|\\\w+\{\w+)", text)))
