"""The unit after a number. math-verify's own list would also take the variables from 2ab, 3m and 5t."""

import re

Unit = frozenset[str]
PERCENT = frozenset("%")

_NAMES = {
    "deg": "degree deg",
    "rad": "radian rad",
    "%": "percent",
    "$": "dollar usd",
    "€": "euro eur",
    "mm": "mm millimeter millimetre",
    "cm": "cm centimeter centimetre",
    "m": "m meter metre",
    "km": "km kilometer kilometre",
    "in": "in inch inche",
    "ft": "ft foot feet",
    "yd": "yd yard",
    "mi": "mi mile",
    "g": "g gram",
    "kg": "kg kilogram",
    "lb": "lb pound",
    "l": "l liter litre",
    "s": "s sec second",
    "min": "min minute",
    "h": "h hr hour",
    "c": "celsius",
    "f": "fahrenheit",
}
_SYMBOLS = {name + plural: unit for unit, names in _NAMES.items() for name in names.split() for plural in ("", "s")}
_POWERS = {"square": "2", "sq": "2", "cubic": "3"}
# Words that change a number's value, or hedge it.
_NO_UNIT = re.compile(
    r"^(or|and|to|not|pi|squared|cubed|factorial|half|halves|thirds?|(four|fif|six|seven|eigh|nin|ten)ths?)\b"
    r"|\b(hundred|thousand|\w+illion|dozen|below|negative)|^[a-fi-kn-rt-z]$|^(more|less)$"
)
_TEXT = r"\\(?:text(?:rm|normal)?|mbox|mathrm)\s*"
_POWER = r"(?:\^\{?(\d)\}?)?"
_IN_TEXT = re.compile(rf"(.+?) ?{_TEXT}\{{([a-zA-Z ./]+)\}}{_POWER}")
_BARE = re.compile(rf"([-\d.,/]*\d) ((?:[a-zA-Z]{{3,}}|[cmk]m|kg|ft)(?: [a-zA-Z]+){{0,2}}){_POWER}")
_SIGN = re.compile(r"([^%^]+?) ?(?:(\\?%)|(?:\^ ?\{? ?\\circ ?\}?|\\degree) ?(?:(?:" + _TEXT + r")?\{? ?([CF])\}?)?)")


def split_unit(text: str) -> tuple[str, Unit]:
    """The value, and the words of its unit."""
    unit: set[str] = set()
    if currency := re.match(r"\\?([$€£]) ?", text):
        text, unit = text[currency.end() :], {currency[1]}
    if sign := _SIGN.fullmatch(text):
        return sign[1], frozenset(unit | ({"%"} if sign[2] else {"deg", *(sign[3] or "").lower()}))
    named = _IN_TEXT.fullmatch(text) or _BARE.fullmatch(text)
    if named and re.search(r"\d|\\pi", named[1]) and not _NO_UNIT.search(name := named[2].lower().strip(" .")):
        words = re.findall(r"[a-z]+", name.replace(".m", "m"))
        power = named[3] or "".join(_POWERS.get(word, "") for word in words)
        kept = (word for word in words if word not in (*_POWERS, "per", "unit", "units"))
        text, unit = named[1], unit | {_SYMBOLS.get(word, word.removesuffix("s")) + power for word in kept}
    return text, frozenset(unit)


def compatible(one: Unit, other: Unit) -> bool:
    """One side may say less, or nothing. Nothing is converted."""
    return one <= other or other <= one
