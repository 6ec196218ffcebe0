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
    | \d:\d\d$ | ^0,\d                                                              # a time; 0,125 would be 125
    | ["'`@\#?] | __
    """,
    re.VERBOSE,
)
# The parser reads any whole number before another as a mixed number, and would make 2(3) come to 5.
_IMPLIED_PRODUCT = re.compile(
    r"((?<![\d_^.])\d+(?= ?(?:\(|\\d?binom|\\l(?:floor|ceil)))"
    r"|(?:\)|\\d?binom\{[^{}]*\}\{[^{}]*\})(?= ?(?:[(\d]|\\d?(?:binom|frac))))"
)
_MAX_NESTING = 8
_DIGITS = 60


def verified(gold_text: str, guess_text: str) -> bool:
    gold, guess = _parsed(gold_text), _parsed(guess_text)
    if gold is None or guess is None or _differ_in_kind(gold, guess) or _differ_in_value(gold_text, guess_text):
        return False
    if _is_false(gold) or _is_false(guess) or _not_worth_solving(gold, guess):
        return False
    return bool(verify(gold, guess, allow_set_relation_comp=True, timeout_seconds=None))


@lru_cache(maxsize=4096)
def _parsed(text: str) -> Any:
    if _RISKY.search(text) or _too_deep(text):
        return None
    text = _IMPLIED_PRODUCT.sub(r"\1\\cdot ", text)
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


def _is_false(answer: Any) -> bool:
    """Of 3 + 4 = 8, math-verify would read only the 8."""
    sides = [
        (each.lhs, each.rhs) for each in _relations(answer) if isinstance(each, sympy.Eq) and not each.free_symbols
    ]
    return any(
        (one := _value(a)) is not None and (other := _value(b)) is not None and abs(one - other) > 1e-5 * abs(one)
        for a, b in sides
    )


def _not_worth_solving(gold: Any, guess: Any) -> bool:
    """To compare two relations, or one with a set, math-verify solves them, which may never end."""
    if isinstance(gold, sympy.Eq) and isinstance(guess, sympy.Eq):
        # Two forms of one equation are multiples of each other.
        values = [
            _value(each.lhs - each.rhs, point)
            for each in (gold, guess)
            for point in (0, 1)
            if isinstance(each.lhs, sympy.Expr) and isinstance(each.rhs, sympy.Expr)
        ]
        if len(values) == 4 and None not in values:
            a, b, c, d = values
            return bool(abs(a * d - b * c) > 1e-5 * abs(a * d))
    if not all(_relations(each) or isinstance(each, sympy.Set) for each in (gold, guess)) or gold == guess:
        return False
    terms = (
        term for each in (gold, guess) for relation in _relations(each) for term in sympy.preorder_traversal(relation)
    )
    return any(
        term.free_symbols and not (term.is_Pow and term.exp in (-1, 2)) and not isinstance(term, sympy.Abs)
        for term in terms
        if term.is_Pow or (term.is_Function and not _is_name(term))
    )


def _relations(answer: Any) -> list[Any]:
    return [
        each for each in (answer.args if isinstance(answer, sympy.And) else [answer]) if isinstance(each, sympy.Rel)
    ]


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
        values = [_value(part) for part in _parts(_parsed(text))]
    except TypeError:
        return None
    return None if any(value is None for value in values) else [value for value in values if value.is_finite]


def _value(expression: Any, point: int = 0) -> Any:
    """None where it can't be told. A check then has no opinion, and math-verify decides."""
    try:
        at = {s: sympy.Float(random.Random(f"{s.name}{point}").uniform(1, 2), _DIGITS) for s in expression.free_symbols}
        value = expression.evalf(_DIGITS, subs=at, strict=True)
        return value if value.is_number and all(side.is_Number for side in value.as_real_imag()) else None
    except Exception:  # sympy raises many kinds
        return None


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
