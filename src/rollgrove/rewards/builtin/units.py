"""Split the unit off a numerical answer, for the `math` reward.

math-verify can do that too, but its list of units would also strip the variables from 2ab, 3m and 5t.
"""

import re

Unit = frozenset[str]
"""The symbols of a unit, each with its power: {"km", "h"} for km/h, {"cm2"} for cm^2, and empty for no unit."""
PERCENT = frozenset("%")

# The singular spellings of each symbol. Plurals are made by adding "s", which is why "inche" is listed.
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
# Units of physics, which would otherwise be taken for variables.
_CAPITAL_SYMBOLS = ("A", "C", "J", "K", "N", "T", "V", "W")
_POWERS = {"square": "2", "sq": "2", "cubic": "3"}
# Words that are not units, because they change the value ("5 million"), hedge it ("5 or more"), or are variables.
_NOT_A_UNIT = re.compile(
    r"^(or|and|to|not|pi|squared|cubed|factorial|half|halves|thirds?|(four|fif|six|seven|eigh|nin|ten)ths?)\b"
    r"|\b(hundred|thousand|\w+illion|dozen|below|negative)|^[a-fi-kn-rt-z]$|\b[ix-z]\b|\be\d|^(more|less)$"
)
_TEXT = r"\\(?:text(?:rm|normal)?|mbox|mathrm)\s*"
_POWER = r"(?:\^\{?(-?\d)\}?)?"
# 5 \text{ cm}^2
_UNIT_IN_TEXT = re.compile(rf"(.+?) ?{_TEXT}\{{([a-zA-Z ./]+)\}}{_POWER}")
# 5 \mathrm{m/s^2}, 5 \text{erg} \cdot \text{s}^{-1}, 5 \mu\text{m}
_RAISED = r"\^(?:\{-?\d\}|\d)"
_FACTOR = rf"(?:\\mu ?)?{_TEXT}\{{(?:[a-zA-Z ./]|\\cdot|\\mu|{_RAISED})+\}}(?:{_RAISED})?"
_COMPOUND_UNIT = re.compile(rf"(.*?\d\}}?) ?({_FACTOR}(?: ?(?:(?:\\cdot|/) ?)?{_FACTOR}){{0,5}})")
# 12 apples, 5 cm, 2e30 kg, 2 \times 10^{30} kg
_SCALE = r"(?:[eE][-+]?\d+| ?\\(?:times|cdot) ?10\^\{?-?\d+\}?)?"
_BARE_UNIT = re.compile(rf"([-\d.,/]*\d{_SCALE}) ((?:[a-zA-Z]{{3,}}|[cmk]m|kg|ft)(?: [a-zA-Z]+){{0,2}}){_POWER}")
# 12.5\%, 30^\circ C
_PERCENT_OR_DEGREES = re.compile(
    r"([^%^]+?) ?(?:(\\?%)|(?:\^ ?\{? ?\\circ ?\}?|\\degree) ?(?:(?:" + _TEXT + r")?\{? ?([CF])\}?)?)"
)


def split_unit(text: str) -> tuple[str, Unit]:
    """Return the text without its unit, and the unit."""
    unit: set[str] = set()
    currency = re.match(r"(-?)\\?([$€£]) ?", text)
    if currency:
        text = currency[1] + text[currency.end() :]
        unit.add(currency[2])

    match = _PERCENT_OR_DEGREES.fullmatch(text)
    if match:
        value, percent_sign, temperature_scale = match.groups()
        unit.add("%" if percent_sign else "deg")
        if temperature_scale:
            unit.add(temperature_scale.lower())
        return value, frozenset(unit)

    parts = _split_off_name(text)
    if parts:
        value, name, exponent = parts
        is_unit = name.strip() in _CAPITAL_SYMBOLS
        name = name.lower().strip(" .")
        if re.search(r"\d|\\pi", value) and (is_unit or not _NOT_A_UNIT.search(name)):
            return value, frozenset(unit | _unit_symbols(name, exponent))
    return text, frozenset(unit)


def _split_off_name(text: str) -> tuple[str, str, str | None] | None:
    """Return the value, the name of what may be its unit, and the exponent at the end of that name."""
    compound = _COMPOUND_UNIT.fullmatch(text)
    if compound:
        name = re.sub(rf"{_TEXT}|\\cdot", " ", compound[2])
        name = re.sub(r"[{}^]", "", name)  # m^{2}/s becomes m2/s
        name = re.sub(r"\\mu\s*", "u", name).strip()
        without_exponent = name.rstrip("-0123456789")
        return compound[1], without_exponent, name.removeprefix(without_exponent)
    match = _UNIT_IN_TEXT.fullmatch(text) or _BARE_UNIT.fullmatch(text)
    return (match[1], match[2], match[3]) if match else None


def _unit_symbols(name: str, exponent: str | None) -> set[str]:
    """Convert a unit's name to symbols: "square centimeters" gives {"cm2"}. An unknown word is its own symbol."""
    words = re.findall(r"[a-z]+(?:-?\d)?", name.replace(".m", "m"))  # "p.m" is one word
    power = exponent or "".join(_POWERS.get(word, "") for word in words)
    unit_words = [word for word in words if word not in (*_POWERS, "per", "unit", "units")]
    return {_SYMBOLS.get(word, word.removesuffix("s")) + power for word in unit_words}


def compatible(first: Unit, second: Unit) -> bool:
    """Return whether two units agree. One answer may leave out all or part of the unit. Units are never converted."""
    return first <= second or second <= first
