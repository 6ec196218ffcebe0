"""Mathematical answers as text: finding them in a reply, and telling whether two are the same."""

import re
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

MAX_LENGTH = 400

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_STATED = re.compile(r"\banswer[*\s]{0,4}(?:is\b[*\s]{0,4}:?|[:=])", re.IGNORECASE)
_TEXT = r"\\(?:text(?:bf|it|rm|normal)?|mbox|math(?:rm|bf|it))\s*"
_DECORATION = re.compile(r"\\left\b\.?|\\right\b\.?|\\displaystyle|\\!\s*|(?<!\\)\\[()\[\]]|(?<!\\)\$|\*\*(?=$)|^\*\*")
_SPACE = re.compile(r"(?<!\\)\\[,;: ]|\\q?quad|~|\s")
_PLAIN_NUMBER = re.compile(r"[-+]?(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)")
_SPELLINGS = {"−": "-", "×": r"\times ", "π": r"\pi ", "∞": r"\infty ", "°": r"^\circ", "{,}": ","}

_UNITS = {
    "deg": "degree deg",
    "rad": "radian rad",
    "%": "percent",
    "$": "dollar usd",
    "cent": "cent",
    **{
        symbol: f"{symbol} {prefix}meter {prefix}metre"
        for symbol, prefix in (("mm", "milli"), ("cm", "centi"), ("m", ""), ("km", "kilo"))
    },
    "in": "in inch inche",
    "ft": "ft foot feet",
    "yd": "yd yard",
    "mi": "mi mile",
    "g": "g gram",
    "kg": "kg kilogram",
    "lb": "lb pound",
    "s": "s sec second",
    "min": "min minute",
    "h": "h hr hour",
    "day": "day",
    "week": "week",
    "month": "month",
    "year": "year",
}
_UNIT_OF = {name + plural: unit for unit, names in _UNITS.items() for name in names.split() for plural in ("", "s")}
# Words after a number that change its value or hedge it, and so are no unit.
_NOT_A_UNIT = re.compile(
    r"\b(hundred|thousand|\w+illion|dozen|half|third|quarter|\w+th|or|and|not|to|more|less|pi|i|e|[ap]\.?m)s?\b"
)


class _Answer(NamedTuple):
    value: str
    unit: str | None
    bases: list[str]
    words: str | None


def has_box(text: str) -> bool:
    return _BOX.search(text) is not None


def last_boxed(text: str) -> str | None:
    """The content of the last box. If that is never closed, an earlier one doesn't count."""
    if not (boxes := list(_BOX.finditer(text))):
        return None
    rest, depth = text[boxes[-1].end() :], 0
    if not rest.startswith("{"):
        bare = re.match(r"([^$\s]+)\$", rest)  # \boxed 5$
        return bare[1] if bare else None
    for brace in re.finditer(r"\\.|[{}]", rest, re.DOTALL):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return rest[1 : brace.start()].strip()
    return None


def stated_answer(text: str) -> str | None:
    """The rest of the sentence after the last "answer is" or "Answer:"."""
    if not (statements := list(_STATED.finditer(text))):
        return None
    line = text[statements[-1].end() :].lstrip("* \t\n").partition("\n")[0]
    return re.split(r"\.(?:\s|$)", line, maxsplit=1)[0].strip("* \t")


def is_answer(text: str) -> bool:
    """Whether a reply could match this, as mathematics or as a few words. A worked solution can't be matched."""
    answer = _read(text)
    if _PLAIN_NUMBER.fullmatch(answer.value):
        return True
    prose = re.findall(r"(?<![\\{\w])[a-zA-Z]{3,}\b", answer.words or answer.value)
    return (
        bool(answer.value)
        and len(prose) <= 6
        and text.count("{") - text.count(r"\{") == text.count("}") - text.count(r"\}")
    )


def equivalent(gold: str, guess: str) -> bool:
    one, other = _read(gold), _read(guess)
    if one.bases != other.bases or (one.unit and other.unit and one.unit != other.unit):
        return False
    if one.words is not None or other.words is not None:
        return _spelling(one.value).casefold() == _spelling(other.value).casefold()
    if _same_value(one.value, other.value):
        return True
    if {one.unit, other.unit} == {"%", None}:
        return _same_value(*(rf"\frac{{{each.value}}}{{100}}" if each.unit else each.value for each in (one, other)))
    return False


def _same_value(gold: str, guess: str) -> bool:
    if _PLAIN_NUMBER.fullmatch(gold) and _PLAIN_NUMBER.fullmatch(guess):
        return Fraction(gold.replace(",", "")) == Fraction(guess.replace(",", ""))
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
    text = " ".join(_SPACE.sub(" ", _DECORATION.sub("", text)).split()).rstrip(". ")
    words = None
    if whole := re.fullmatch(rf"{_TEXT}\{{([^{{}}]*)\}}", text):
        text = whole[1].strip()
        words = text if re.fullmatch(r"[^\d]*[a-zA-Z]{2}[^\d]*", text) else None
    elif re.fullmatch(r"[a-zA-Z]{2,}(?: [a-zA-Z]{2,})+|[a-zA-Z]{4,}|(?i:yes|no|odd)", text):
        words = text  # as a product of letters, "east" would equal "seat"
    if words is not None:
        return _Answer(text, None, [], words)
    text, unit = _without_unit(text)
    text = re.sub(r"^\d{1,3}( \d{3})+$", lambda number: number[0].replace(" ", ""), text)
    return _Answer(text, unit, re.findall(r"(?<![\w\\])\(?\d[\dA-F.]*\)?_\{?(\w+|\\\w+\{\w+)", text), None)


def _without_unit(text: str) -> tuple[str, str | None]:
    """math-verify's own list of units would also take the variables from 2ab, 3m and 5t."""
    if text.startswith(r"\$"):
        return text.removeprefix(r"\$").strip(), "$"
    if sign := re.fullmatch(r"([^%^]+?) ?(?:(\\?%)|\^ ?\{? ?\\circ ?\}?|\\degree)", text):
        return sign[1], "%" if sign[2] else "deg"
    named = re.fullmatch(rf"(.+?) ?{_TEXT}\{{([a-zA-Z ./]+)\}}(?:\^\{{?(\d)\}}?)?", text)
    named = named or re.fullmatch(
        r"([-\d.,/]*\d) ((?:[a-zA-Z]{3,}|[cmk]m|kg|ft)(?: [a-zA-Z]+){0,2})(?:\^\{?(\d)\}?)?", text
    )
    if not named or not re.search(r"\d|\\pi", named[1]) or _NOT_A_UNIT.search(name := named[2].lower().strip(" .")):
        return text, None
    return named[1], (unit := _UNIT_OF.get(name)) and unit + (named[3] or "")
