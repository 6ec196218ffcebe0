r"""Read a number as people write it: 1,250.5, -3/4, 1\frac{1}{2}, 4.5e33, 4.5 \times 10^{33} or 0.\overline{3}.

All graders read numbers here, so that they agree on each spelling. Values are exact.
"""

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

_MAX_DIGITS = 1000

_SYMBOLS = str.maketrans(
    dict.fromkeys("\u2212\u2010\u2011\u2012\u2013\ufe63\uff0d", "-")
    | dict.fromkeys("\u00b7\u22c5\u2219", r"\cdot ")
    | dict.fromkeys("\u2044\u2215", "/")
    | {"×": r"\times ", "\uff0e": "."}
)
_SUPERSCRIPT = re.compile("[⁺⁻]?[⁰¹²³⁴⁵⁶⁷⁸⁹]+")
_FRACTION_CHARACTER = re.compile("[¼-¾⅐-⅞]")
# A comma that LaTeX marks as part of a number, but that can't separate thousands: 3{,}14 or 0{,}125.
_DECIMAL_COMMA = re.compile(r"(?<=\d)\{,\}(?=\d)(?!\d{3}(?!\d))|(?<=(?<!\d)0)\{,\}(?=\d)")
# A thousands separator that can mean nothing else, such as a thin space, an apostrophe or LaTeX's {,}.
_MARKED_SEPARATOR = re.compile(r"(?<=\d)(?:,\\! ?|\{,\}|\\,|['\u2019\u00a0\u2009\u202f])(?=\d{3}(?!\d))")
# E-notation with LaTeX markup: 3\text{e}8 or 1e{-5}. In 2\mathrm{e}-1, the letter is Euler's number.
_MARKED_E = re.compile(r"(?<=\d)\\(?:text|mathrm(?!\{e\}[-+]))\{([eE])\}(?=\{?[-+]?\d)")
_NEEDLESS_BRACES = re.compile(r"(?<=\d[eE])\{([-+]?\d+)\}|(?<=\d)\{(\\times|\\cdot)\}(?=\d)")

_GROUPED = (
    r"[1-9]\d{0,2}(?:,\d{3})+(?!\d)"
    # Spaces also separate the items of a list, so neither "1 2 300" nor "100 200 300" is taken for one number.
    r"|(?<!\d )(?:[1-9]\d?|[1-9]\d\d(?=(?: \d{3}){0,4} 0))(?: \d{3})+(?![\d/])"
)
_DECIMAL = rf"(?:{_GROUPED}|\d++)(?:\.\d++)?|(?<![\w.])\.\d++"
_LATEX_FRACTION = re.compile(
    r"(?P<minus>-)?\\[dtc]?frac ?"
    rf"(?P<top>\{{-?(?:{_DECIMAL})\}}|\d) ?(?P<bottom>\{{-?(?:{_DECIMAL})\}}|\d)"
)
_EXPONENT = r"\{ ?[-+]?\d++ ?\}|\([-+]?\d++\)|[-+]?\d++(?!\.\d)"
_NUMBER = re.compile(
    r"(?=[-.\d])"  # this only makes the search faster
    # A dash after a digit, a letter or a bracket is a subtraction or a range, and not a sign.
    r"(?P<minus>(?<![\w)])-(?:\\?[$€£])?)?(?:"
    rf"(?P<whole>{_GROUPED}|\d++) (?P<part>\d++)/(?P<parts>[1-9]\d*+)(?![.,/]?\d)"  # 1 1/2
    r"|(?P<fixed>\d++\.\d*+)\\(?:overline|bar)\{(?P<repeated>\d++)\}"  # 0.1\overline{6}
    rf"|(?P<base>[1-9]\d*+)\^(?P<power>{_EXPONENT})"  # 10^{-3}
    rf"|(?P<digits>{_DECIMAL})(?:"
    rf"/(?P<divisor>{_DECIMAL})"  # 3/4
    r"|\.?[eE](?P<e_exponent>[-+]?\d++)(?!\.\d)"  # 4.5e33
    rf"| {{0,3}}(?:\\times|\\cdot|[x*]) {{0,3}}10(?:\^|\*\*)(?P<exponent>{_EXPONENT})"  # 4.5 \times 10^{33}
    r")?)"
)
# The exponent of a unit, such as the 2 of cm^2 or the -1 of s^{-1}, which is not a number of its own.
_UNIT_POWER = re.compile(r"(?<=[a-zA-Z}])\^\{?(?:-[1-4]|[23])\}?(?!\d)")
_SPACED_THOUSANDS = re.compile(r"-?[1-9]\d\d(?: \d{3})+(?:\.\d+)?")


class Numeral(NamedTuple):
    """A number that was read from text."""

    value: Fraction
    text: str
    """The number as a plain decimal, or as `3/4`. `read` gives the same value for it."""
    latex: str
    """The number in a form that math-verify reads correctly."""

    @property
    def is_fraction(self) -> bool:
        return "/" in self.text


def standardize(text: str) -> str:
    """Rewrite the Unicode signs of numbers as ASCII or LaTeX, and remove the markup inside numbers."""
    if not text.isascii():
        text = _SUPERSCRIPT.sub(lambda match: f"^{{{unicodedata.normalize('NFKC', match[0])}}}", text)
        text = _FRACTION_CHARACTER.sub(_fraction_character_to_latex, text)
        text = text.translate(_SYMBOLS)
    text = _NEEDLESS_BRACES.sub(r"\1\2", _MARKED_E.sub(r"\1", text))
    return _MARKED_SEPARATOR.sub("", _DECIMAL_COMMA.sub(".", text))


def read(text: str) -> Numeral | None:
    """Return the number if the text is one number and nothing else. Return None also if it has too many digits."""
    text = re.sub(r"^([-+]) ", r"\1", standardize(text).strip())
    text = _with_slashes(text).strip().removeprefix("+")
    if _SPACED_THOUSANDS.fullmatch(text):
        text = text.replace(" ", "")
    match = _NUMBER.fullmatch(text)
    if match is None or _is_improper_mixed_number(match):
        return None
    return _evaluate(match)


def find_all(text: str) -> list[str]:
    """Return the numbers in a text, each in a form for `read`."""
    text = re.sub(r"\\[,;: ]|[~\u00a0\u2009\u202f]", " ", standardize(text))
    numbers = []
    for match in _NUMBER.finditer(_UNIT_POWER.sub("", _with_slashes(text))):
        if _is_improper_mixed_number(match):
            numbers += match[0].rsplit(" ", 1)
        else:
            numbers.append(match[0])
    return numbers


def _fraction_character_to_latex(match: re.Match[str]) -> str:
    top, bottom = unicodedata.normalize("NFKC", match[0]).split("\u2044")
    return rf"\frac{{{top}}}{{{bottom}}}"


def _with_slashes(text: str) -> str:
    r"""Rewrite `\frac{3}{4}` and `\frac34` as `3/4`, and `1\frac12` as `1 1/2`."""

    def rewrite(match: re.Match[str]) -> str:
        fraction = f"{match['top'].strip('{-}')}/{match['bottom'].strip('{-}')}"
        if match[0].count("-") % 2:
            fraction = f"-{fraction}"
        elif match["minus"]:
            fraction = f"+{fraction}"
        elif text[match.start() - 1 : match.start()].isalnum():
            fraction = f" {fraction}"
        if text[match.end() : match.end() + 1].isalnum():
            fraction = f"{fraction}  "  # two spaces, since one could be a thousands separator
        return fraction

    return _LATEX_FRACTION.sub(rewrite, text)


def _is_improper_mixed_number(match: re.Match[str]) -> bool:
    """Return whether the match is like "2 7/4", which is two numbers."""
    return bool(match["whole"]) and Decimal(match["part"]) >= Decimal(match["parts"])


def _evaluate(match: re.Match[str]) -> Numeral | None:
    """Return the value of a match of `_NUMBER`, or None if it has too many digits or divides by zero."""
    if len(match[0]) > _MAX_DIGITS:
        return None
    sign = "-" if match["minus"] else ""
    if match["whole"]:
        return _fraction(sign, Fraction(_decimal(match["whole"])) + Fraction(int(match["part"]), int(match["parts"])))
    if match["repeated"]:
        fixed_places = len(match["fixed"].partition(".")[2])
        tail = Fraction(int(match["repeated"]), 10 ** len(match["repeated"]) - 1) / 10**fixed_places
        return _fraction(sign, Fraction(_decimal(match["fixed"])) + tail)
    if match["base"]:
        return _power(sign, int(match["base"]), _integer(match["power"]))
    if match["divisor"]:
        divisor = Fraction(_decimal(match["divisor"]))
        return _fraction(sign, Fraction(_decimal(match["digits"])) / divisor) if divisor else None
    return _scientific(sign, _decimal(match["digits"]), _integer(match["e_exponent"] or match["exponent"] or "0"))


def _decimal(digits: str) -> Decimal:
    return Decimal(re.sub("[, ]", "", digits))


def _integer(exponent: str) -> int:
    return int(exponent.strip("{( )}"))


def _fraction(sign: str, size: Fraction) -> Numeral:
    text = f"{sign}{size}"
    if size.denominator == 1:
        return Numeral(Fraction(text), text, text)
    return Numeral(Fraction(text), text, rf"{sign}\frac{{{size.numerator}}}{{{size.denominator}}}")


def _scientific(sign: str, mantissa: Decimal, exponent: int) -> Numeral | None:
    if len(f"{mantissa:f}") + abs(exponent) >= _MAX_DIGITS:
        return None
    text = f"{Decimal(f'{sign}{mantissa:f}e{exponent}'):f}"
    return Numeral(Fraction(text), text, text)


def _power(sign: str, base: int, exponent: int) -> Numeral | None:
    if base == 10:
        numeral = _scientific(sign, Decimal(1), exponent)
    elif len(str(base)) * abs(exponent) < _MAX_DIGITS - len("-1/"):
        numeral = _fraction(sign, Fraction(base) ** exponent)
    else:
        return None
    return numeral and numeral._replace(latex=f"{sign}{base}^{{{exponent}}}")
