"""Symbolic equality with math-verify, plus checks that reject the wrong answers which it would accept.

math-verify's own timeouts are turned off. They work only on the main thread, and on a slow machine they would give a
correct answer a score of 0. Instead, text that could take long to evaluate is never parsed, and any other slow case
runs into `reward.timeout_s`, which counts as a failure.
"""

import logging
import random
import re
from functools import lru_cache
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify

logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its timeouts are off

# LaTeX only: math-verify's parser for plain expressions evaluates the text as Python.
_NORMALIZATION = LatexNormalizationConfig(
    basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="last", equations=False
)
_EXTRACTION = [LatexExtractionConfig(normalization_config=_NORMALIZATION, boxed_match_priority=0)]

# Text that is never parsed, because that could take very long or would give a wrong value.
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
# The places where a \cdot is inserted. The parser reads an integer before another number as a mixed number, so it
# would evaluate 2(3) to 5.
_IMPLIED_PRODUCT = re.compile(
    r"((?<![\d_^.])\d+(?= ?(?:\(|\\d?binom|\\l(?:floor|ceil)))"
    r"|(?:\)|\\d?binom\{[^{}]*\}\{[^{}]*\})(?= ?(?:[(\d]|\\d?(?:binom|frac))))"
)
_MAX_NESTING = 8
_MAX_EXPONENT_DEPTH = 2
_PRECISION_DIGITS = 60
_RELATIVE_TOLERANCE = 1e-5


def symbolically_equal(gold_text: str, guess_text: str) -> bool:
    """Return whether math-verify finds two LaTeX answers equal, and none of the stricter checks here disagrees."""
    gold = _parse(gold_text)
    guess = _parse(guess_text)
    if gold is None or guess is None or _differ_in_kind(gold, guess) or _differ_in_value(gold_text, guess_text):
        return False
    if _has_false_equation(gold) or _has_false_equation(guess) or _reject_without_solving(gold, guess):
        return False
    return bool(verify(gold, guess, allow_set_relation_comp=True, timeout_seconds=None))


@lru_cache(maxsize=4096)
def _parse(text: str) -> Any:
    """Return the SymPy expression for a LaTeX answer, or None if it is risky or can't be parsed."""
    if _RISKY.search(text) or _is_too_deep(text):
        return None
    text = _IMPLIED_PRODUCT.sub(r"\1\\cdot ", text)
    expressions = parse(rf"\boxed{{{text}}}", _EXTRACTION, "no_fallback", "first_match", parsing_timeout=None)
    return expressions[0] if expressions else None


def _is_too_deep(text: str) -> bool:
    """Return whether brackets or exponents are nested too deeply to evaluate.

    Deep brackets take the parser minutes, and a tower such as 9^{9^{9^9}} never finishes. x^{y^2} is still allowed.
    """
    exponent_depths = [0]  # for each open bracket, the number of exponents that it is inside
    carets = 0  # the number of exponents that have begun since that bracket: 2 at the end of 9^9^9
    for token in re.findall(r"\\[a-zA-Z]+|[\d.]+|\S", text):
        if token == "^":
            carets += 1
            if exponent_depths[-1] + carets > _MAX_EXPONENT_DEPTH:
                return True
        elif token in "([{":
            exponent_depths.append(exponent_depths[-1] + carets)
            carets = 0
        elif token in ")]}" and len(exponent_depths) > 1:
            inner_depth = exponent_depths.pop()
            carets = inner_depth - exponent_depths[-1]
        elif not token[0].isalnum():
            carets = 0
        is_factorial_in_exponent = token == "!" and exponent_depths[-1] + carets > 0
        if len(exponent_depths) > _MAX_NESTING or is_factorial_in_exponent:
            return True
    return bool(re.search(r"\^[{( ]*[\d.]+ ?\^[{( ]*\d\d", text))  # a second exponent of two digits: 2^{3^{40}}


def _differ_in_kind(gold: Any, guess: Any) -> bool:
    """Return whether the answers are different kinds of object.

    math-verify would match the list 1, 2 with the point (1, 2), and the plane x + y = 0 with the number 0.
    """
    for first, second in ((gold, guess), (guess, gold)):
        if isinstance(first, sympy.FiniteSet) and isinstance(second, sympy.Tuple | sympy.Interval):
            return True
        is_implicit_equation = isinstance(first, sympy.Eq) and first.lhs.free_symbols and not _is_name(first.lhs)
        if is_implicit_equation and not isinstance(second, sympy.Eq | sympy.And):
            return True
    return False


def _has_false_equation(answer: Any) -> bool:
    """Return whether the answer has a false equation, such as 3 + 4 = 8. math-verify would read only the 8."""
    for relation in _relations(answer):
        if not isinstance(relation, sympy.Eq) or relation.free_symbols:
            continue
        left = _evaluate(relation.lhs)
        if left is None:
            continue
        right = _evaluate(relation.rhs)
        if right is not None and abs(left - right) > _RELATIVE_TOLERANCE * abs(left):
            return True
    return False


def _reject_without_solving(gold: Any, guess: Any) -> bool:
    """Return whether the answers are relations that clearly differ, or that are too hard to solve.

    To compare two relations, or a relation with a set, math-verify solves them, which may never finish.
    """
    if isinstance(gold, sympy.Eq) and isinstance(guess, sympy.Eq):
        # Two forms of one equation are multiples of each other, so `lhs - rhs` has the same ratio at two points.
        values = [
            _evaluate(equation.lhs - equation.rhs, point)
            for equation in (gold, guess)
            for point in (0, 1)
            if isinstance(equation.lhs, sympy.Expr) and isinstance(equation.rhs, sympy.Expr)
        ]
        if len(values) == 4 and None not in values:
            gold_0, gold_1, guess_0, guess_1 = values
            return bool(abs(gold_0 * guess_1 - gold_1 * guess_0) > _RELATIVE_TOLERANCE * abs(gold_0 * guess_1))

    needs_solving = all(_relations(answer) or isinstance(answer, sympy.Set) for answer in (gold, guess))
    if not needs_solving or gold == guess:
        return False
    relations = [*_relations(gold), *_relations(guess)]
    return any(_is_hard_to_solve(term) for relation in relations for term in sympy.preorder_traversal(relation))


def _is_hard_to_solve(term: Any) -> bool:
    """Return whether the term is a power or a function of a variable, other than x^2, 1/x and |x|."""
    if not (term.is_Pow or (term.is_Function and not _is_name(term))):
        return False
    return bool(term.free_symbols) and not (term.is_Pow and term.exp in (-1, 2)) and not isinstance(term, sympy.Abs)


def _relations(answer: Any) -> list[Any]:
    """Return the equations and inequalities of an answer. A chain such as 0 < x < 1 has two."""
    parts = answer.args if isinstance(answer, sympy.And) else [answer]
    return [part for part in parts if isinstance(part, sympy.Rel)]


def _is_name(expression: Any) -> bool:
    """Return whether the expression only names something, like x, AB, f(x) or (x, y)."""
    if isinstance(expression, sympy.Mul | sympy.Tuple):
        return all(map(_is_name, expression.args))
    return isinstance(expression, sympy.Symbol | sympy.core.function.AppliedUndef)


def _differ_in_value(gold_text: str, guess_text: str) -> bool:
    """Return whether the answers differ numerically, by a relative tolerance.

    math-verify's tolerance is absolute, so it finds all tiny numbers equal.
    """
    gold_values = _numeric_values(gold_text)
    guess_values = _numeric_values(guess_text)
    if gold_values is None or guess_values is None:
        return False
    # A decimal may have been rounded, so 5 digits are enough. Exact values must agree in all but the last 10 digits.
    has_decimal = any(_parse(text).has(sympy.Float) for text in (gold_text, guess_text))
    required_digits = 5 if has_decimal else _PRECISION_DIGITS - 10
    tolerance = sympy.Float(10) ** -required_digits

    def all_found_in(values: list[Any], others: list[Any]) -> bool:
        return all(any(abs(value - other) <= tolerance * abs(value) for other in others) for value in values)

    return not (all_found_in(gold_values, guess_values) and all_found_in(guess_values, gold_values))


@lru_cache(maxsize=4096)
def _numeric_values(text: str) -> list[Any] | None:
    """Return the finite values of an answer's components, or None if one of them can't be evaluated."""
    try:
        values = [_evaluate(component) for component in _components(_parse(text))]
    except TypeError:
        return None
    if any(value is None for value in values):
        return None
    return [value for value in values if value.is_finite]


def _evaluate(expression: Any, point: int = 0) -> Any:
    """Evaluate an expression numerically. Each variable gets a pseudo-random value, fixed by its name and `point`.

    Return None if that fails. The check that asked is then skipped, and math-verify decides.
    """
    try:
        substitutions = {
            symbol: sympy.Float(random.Random(f"{symbol.name}{point}").uniform(1, 2), _PRECISION_DIGITS)
            for symbol in expression.free_symbols
        }
        value = expression.evalf(_PRECISION_DIGITS, subs=substitutions, strict=True)
        if value.is_number and all(part.is_Number for part in value.as_real_imag()):
            return value
        return None
    except Exception:  # SymPy raises many types of error
        return None


def _components(expression: Any) -> list[Any]:
    """Return the scalar expressions in an assignment (x = 5), interval, matrix, set or tuple, or raise `TypeError`."""
    is_assignment = isinstance(expression, sympy.Eq) and isinstance(expression.lhs, sympy.Symbol)
    if is_assignment and not expression.rhs.free_symbols:
        return _components(expression.rhs)
    if isinstance(expression, sympy.Interval):
        return [expression.start, expression.end]
    if isinstance(expression, sympy.MatrixBase):
        return list(expression)
    if isinstance(expression, sympy.FiniteSet | sympy.Tuple):
        return [component for element in expression.args for component in _components(element)]
    if isinstance(expression, sympy.Expr):
        return [expression]
    raise TypeError(expression)
