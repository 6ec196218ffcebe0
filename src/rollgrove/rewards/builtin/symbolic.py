"""Equality by math-verify, without its false accepts, and without its time-outs.

Those need the main thread, and would make a slow machine score a right answer 0. Instead, text that could take long
to evaluate is never parsed, and the reward's own time-out catches the rest as a failure.
"""

import logging
import random
import re
from functools import lru_cache
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify

logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its time-outs are off

# LaTeX only: math-verify's other extractor evaluates the text as Python.
_NORMALIZATION = LatexNormalizationConfig(
    basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="last", equations=False
)
_EXTRACTION = [LatexExtractionConfig(normalization_config=_NORMALIZATION, boxed_match_priority=0)]

_RISKY = re.compile(
    r"""
      \\(?:sum|prod|i+nt|lim|det|operatorname|Gamma|gcd|lcm|xrightarrow|variable)   # computed while parsing
    | \\gamma\W*\d | \\begin\{vmatrix | \|\ ?[_^]
    | [\^eE][-+{(\ ]*\d{6} | \d{5}[})\ ]*! | ![})\ ]*!                              # huge exponents and factorials
    | (?:binom|choose).*\d{5} | \d{5}.*choose
    | (?<![\w^}.])(?<!frac\ )[\d.]+\ \d++(?!/)                                      # 1 2 3 would be taken for 6
    | ["'`@\#?] | __
    """,
    re.VERBOSE,
)
_MAX_NESTING = 8
_DIGITS = 60


def verified(gold_text: str, guess_text: str) -> bool:
    gold, guess = _parsed(gold_text), _parsed(guess_text)
    if gold is None or guess is None or _differ_in_kind(gold, guess) or _differ_in_value(gold_text, guess_text):
        return False
    return bool(verify(gold, guess, timeout_seconds=None))


@lru_cache(maxsize=4096)
def _parsed(text: str) -> Any:
    if _RISKY.search(text) or _too_deep(text):
        return None
    found = parse(rf"\boxed{{{text}}}", _EXTRACTION, "no_fallback", "first_match", parsing_timeout=None)
    return found[0] if found else None


def _too_deep(text: str) -> bool:
    """Deep brackets take the parser minutes, and a tower such as 9^{9^{9^9}} has no end. x^{y^2} is still fine."""
    powers = [0]  # at each depth of brackets, how many exponents it lies inside
    chain = 0
    for token in re.findall(r"\\[a-zA-Z]+|[\d.]+|\S", text):
        if token == "^":
            chain += 1
            if powers[-1] + chain > 2:
                return True
        elif token in "([{":
            powers.append(powers[-1] + chain)
            chain = 0
        elif token in ")]}" and len(powers) > 1:
            inside = powers.pop()
            chain = inside - powers[-1]
        elif not token[0].isalnum():
            chain = 0
        if len(powers) > _MAX_NESTING or (token == "!" and powers[-1] + chain):
            return True
    return bool(re.search(r"\^[{( ]*[\d.]+ ?\^[{( ]*\d\d", text))


def _differ_in_kind(gold: Any, guess: Any) -> bool:
    """math-verify takes the list 1, 2 for the point (1, 2), and the plane x + y = 0 for the number 0."""
    for one, other in ((gold, guess), (guess, gold)):
        if isinstance(one, sympy.FiniteSet) and isinstance(other, sympy.Tuple | sympy.Interval):
            return True
        is_formula = isinstance(one, sympy.Eq) and one.lhs.free_symbols and not _is_name(one.lhs)
        if is_formula and not isinstance(other, sympy.Eq | sympy.And):
            return True
    return False


def _is_name(expression: Any) -> bool:
    """Such as x, AB, f(x) or (x, y)."""
    if isinstance(expression, sympy.Mul | sympy.Tuple):
        return all(map(_is_name, expression.args))
    return isinstance(expression, sympy.Symbol | sympy.core.function.AppliedUndef)


def _differ_in_value(gold_text: str, guess_text: str) -> bool:
    """math-verify's tolerance is absolute, so to it all tiny numbers are equal. This one is relative."""
    gold, guess = _values(gold_text), _values(guess_text)
    if gold is None or guess is None:
        return False
    rounded = any(_parsed(text).has(sympy.Float) for text in (gold_text, guess_text))
    tolerance = sympy.Float(10) ** (-5 if rounded else 10 - _DIGITS)

    def covered(values: list[Any], by: list[Any]) -> bool:
        return all(any(abs(value - other) <= tolerance * abs(value) for other in by) for value in values)

    return not (covered(gold, guess) and covered(guess, gold))


@lru_cache(maxsize=4096)
def _values(text: str) -> list[Any] | None:
    """The finite numbers that an answer is made of, with a fixed arbitrary value for each variable."""
    try:
        values = []
        for part in _parts(_parsed(text)):
            point = {s: sympy.Float(random.Random(s.name).uniform(1, 2), _DIGITS) for s in part.free_symbols}
            value = part.evalf(_DIGITS, subs=point, strict=True)
            if not (value.is_number and all(side.is_Number for side in value.as_real_imag())):
                return None
            values += [value] if value.is_finite else []
    except Exception:  # sympy raises many kinds. This check then has no opinion, and math-verify decides
        return None
    return values


def _parts(expression: Any) -> list[Any]:
    if (
        isinstance(expression, sympy.Eq)
        and isinstance(expression.lhs, sympy.Symbol)
        and not expression.rhs.free_symbols
    ):
        return _parts(expression.rhs)
    if isinstance(expression, sympy.Interval):
        return [expression.start, expression.end]
    if isinstance(expression, sympy.MatrixBase):
        return list(expression)
    if isinstance(expression, sympy.FiniteSet | sympy.Tuple):
        return [part for element in expression.args for part in _parts(element)]
    if isinstance(expression, sympy.Expr):
        return [expression]
    raise TypeError(expression)
