"""Symbolic equality with math-verify, plus checks that reject the wrong answers which it would accept.

math-verify's own timeouts are turned off. They work only on the main thread, and on a slow machine they would give a
correct answer a score of 0. Instead, answers are first compared by their values at a sample point, which rejects nearly
all wrong ones at once, and `bounds.py` limits the rest of the work.
"""

import logging
import random
import re
from decimal import Decimal
from functools import cache, lru_cache
from typing import Any, NamedTuple

import sympy
from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify
from math_verify.grader import take_last_relation

from rollgrove.rewards.builtin import bounds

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
    | \dE[-+]?\d{4} | ![})\ ]*!                                                     # huge numbers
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
_PRECISION_DIGITS = 60
_RELATIVE_TOLERANCE = 1e-5
# An answer is not parsed if it has this many times the other's tokens, plus the extra ones.
_MAX_LENGTH_RATIO = 4
_EXTRA_TOKENS = 60
# The limits of `bounds.step_limit`. They leave room for usual answers even while the libraries' caches are empty.
_STEPS_TO_PARSE = 1_000_000
_STEPS_PER_20_GOLD_TOKENS = 300_000
_STEPS_TO_EVALUATE = 200_000
_STEPS_TO_COMPARE = 700_000


class _Parsed(NamedTuple):
    """An answer as a SymPy object, with what is known about its value."""

    expression: Any
    values: list[tuple[Decimal, Decimal]] | None
    """The real and imaginary part of each finite component at a sample point. None if one can't be evaluated."""
    has_decimal: bool
    digits: float
    """See `bounds.Measure`."""


def symbolically_equal(gold_text: str, guess_text: str) -> bool:
    """Return whether math-verify finds two LaTeX answers equal, and none of the stricter checks here disagrees."""
    shorter, longer = sorted(_measure(text).tokens for text in (gold_text, guess_text))
    if longer > _MAX_LENGTH_RATIO * shorter + _EXTRA_TOKENS:
        return False
    # The gold answer sets the limit, so a completion can't get more time by being longer. The limit has few distinct
    # values, because it is part of the cache's key.
    max_steps = _STEPS_TO_PARSE + _STEPS_PER_20_GOLD_TOKENS * (_measure(gold_text).tokens // 20)
    guess = _parse(guess_text, max_steps)
    gold = guess and _parse(gold_text, max_steps)
    if gold is None or guess is None:
        return False
    if _differ_in_value(gold, guess):
        return False
    try:
        with bounds.step_limit(_STEPS_TO_COMPARE):
            if _differ_in_kind(gold.expression, guess.expression):
                return False
            if _has_false_equation(gold.expression) or _has_false_equation(guess.expression):
                return False
            if _reject_without_solving(gold.expression, guess.expression, max(gold.digits, guess.digits)):
                return False
            return bool(verify(gold.expression, guess.expression, allow_set_relation_comp=True, timeout_seconds=None))
    except bounds.StepLimitReached:
        # The values agree, and only the proof is too long.
        return _value_is_conclusive(gold) and _value_is_conclusive(guess)


_measure = lru_cache(maxsize=4096)(bounds.measure)


@lru_cache(maxsize=4096)
def _parse(text: str, max_steps: int) -> _Parsed | None:
    """Parse and evaluate a LaTeX answer. Return None if it is risky, is too much work, or can't be parsed."""
    measure = _measure(text)
    if _RISKY.search(text) or measure.digits > bounds.MAX_DIGITS:
        return None
    _prepare_parser()
    try:
        with bounds.step_limit(max_steps):
            expression = _to_sympy(text)
        if expression is None:
            return None
        with bounds.step_limit(_STEPS_TO_EVALUATE):
            _check_function_arguments(expression)
            return _Parsed(expression, _numeric_values(expression), expression.has(sympy.Float), measure.digits)
    except (bounds.StepLimitReached, OverflowError):
        return None


@cache
def _prepare_parser() -> None:
    """Make math-verify compile its patterns now, so that this doesn't count as the work of one answer."""
    _to_sympy("2x")


def _to_sympy(text: str) -> Any:
    text = _IMPLIED_PRODUCT.sub(r"\1\\cdot ", text)
    expressions = parse(rf"\boxed{{{text}}}", _EXTRACTION, "no_fallback", "first_match", parsing_timeout=None)
    # For a few inputs, such as a statement about subsets, the parser returns a plain Python value.
    if expressions and isinstance(expressions[0], sympy.Basic | sympy.MatrixBase):
        return expressions[0]
    return None


def _value_is_conclusive(answer: _Parsed) -> bool:
    """Return whether the answer is one exact value, and has no term so small that the numerical check would miss it."""
    is_scalar = isinstance(answer.expression, sympy.Expr) and not answer.expression.is_Matrix
    return is_scalar and bool(answer.values) and not answer.has_decimal and answer.digits < _PRECISION_DIGITS / 2


def _differ_in_kind(gold: Any, guess: Any) -> bool:
    """Return whether the answers are different kinds of object.

    math-verify would match the list 1, 2 with the point (1, 2), and the plane x + y = 0 with the number 0.
    """
    for first, second in ((gold, guess), (guess, gold)):
        if isinstance(first, sympy.FiniteSet) and isinstance(second, sympy.Tuple | sympy.Interval):
            return True
        is_range = isinstance(first, sympy.Union) and first.has(sympy.Interval)
        is_inequality = _relations(first) and not _is_equation(first)
        if (is_range or is_inequality) and isinstance(second, sympy.Expr | sympy.Tuple | sympy.MatrixBase):
            return True
        # An unknown function, such as f(x), has no value, so nothing else would reject it quickly.
        has_other_functions = _unknown_functions(first) - _unknown_functions(second)
        if has_other_functions and isinstance(first, sympy.Expr) and not isinstance(second, sympy.Symbol):
            return True
        is_implicit_equation = isinstance(first, sympy.Eq) and first.lhs.free_symbols and not _is_name(first.lhs)
        if is_implicit_equation and not isinstance(second, sympy.Eq | sympy.And):
            return True
    return False


def _unknown_functions(answer: Any) -> set[Any]:
    return {call.func for call in answer.atoms(sympy.core.function.AppliedUndef)}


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


def _reject_without_solving(gold: Any, guess: Any, digits: float) -> bool:
    """Return whether the answers are relations that clearly differ, or that are too hard to solve.

    To compare two relations, or a relation with a set, math-verify solves them, which may never finish. `digits` is
    the size of the answers' largest number.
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
    if relations and digits > bounds.MAX_ROOT_DIGITS:
        return True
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


def _differ_in_value(gold: _Parsed, guess: _Parsed) -> bool:
    """Return whether the answers differ numerically, by a relative tolerance.

    math-verify's tolerance is absolute, so it finds all tiny numbers equal.
    """
    if gold.values is None or guess.values is None:
        return False
    if _is_equation(gold.expression) and _is_equation(guess.expression):
        # The right sides of y = 2x and x = y/2 differ, but the equations don't.
        name = _assigned_name(gold.expression)
        if name is None or name != _assigned_name(guess.expression):
            return False
    # A decimal may have been rounded, so 5 digits are enough. Exact values must agree in all but the last 10 digits.
    required_digits = 5 if gold.has_decimal or guess.has_decimal else _PRECISION_DIGITS - 10
    tolerance = Decimal(10) ** -required_digits

    def is_found_in(value: tuple[Decimal, Decimal], others: list[tuple[Decimal, Decimal]]) -> bool:
        real, imaginary = value
        allowed = tolerance * (abs(real) + abs(imaginary))
        return any(abs(real - other[0]) + abs(imaginary - other[1]) <= allowed for other in others)

    pairs = ((gold.values, guess.values), (guess.values, gold.values))
    return not all(is_found_in(value, others) for values, others in pairs for value in values)


def _is_equation(answer: Any) -> bool:
    """Return whether the answer is an equation, or a chain such as x = 1 + 1 = 2."""
    relations = _relations(answer)
    return bool(relations) and all(isinstance(relation, sympy.Eq) for relation in relations)


def _assigned_name(equation: Any) -> Any:
    """Return the y of y = 2x, or None if the equation is not solved for one variable."""
    is_solved = isinstance(equation, sympy.Eq) and isinstance(equation.lhs, sympy.Symbol)
    return equation.lhs if is_solved and not equation.rhs.has(equation.lhs) else None


def _check_function_arguments(answer: Any) -> None:
    """Raise `OverflowError` if a function has a huge argument. SymPy would compute all digits for its sine."""
    for function in sorted(answer.atoms(sympy.Function), key=sympy.count_ops):  # inner functions first
        for argument in function.args:
            value = _evaluate(argument)
            if value is not None and value.is_finite:
                _to_decimal(abs(value))


def _numeric_values(answer: Any) -> list[tuple[Decimal, Decimal]] | None:
    """Return `_Parsed.values`. Raise `OverflowError` if one is too large or too small to work with."""
    if _is_equation(answer):
        answer = take_last_relation(answer).rhs  # what math-verify compares with an answer that is no equation
    try:
        values = [_evaluate(component) for component in _components(answer)]
    except TypeError:
        return None
    if any(value is None for value in values):
        return None
    finite_values = [value.as_real_imag() for value in values if value.is_finite]
    return [(_to_decimal(real), _to_decimal(imaginary)) for real, imaginary in finite_values]


def _to_decimal(number: Any) -> Decimal:
    """Convert a SymPy number. Decimals are much faster to compare."""
    largest = sympy.Float(10) ** bounds.MAX_DIGITS
    if not number.is_zero and not 1 / largest < abs(number) < largest:
        raise OverflowError
    return Decimal(str(number))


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
