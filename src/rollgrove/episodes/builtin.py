"""The calculator tool, and the environment of the running-total recipe."""

import ast
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from rollgrove.rewards import last_number
from rollgrove.types import Row

Number = Fraction | float

_MAX_CHARACTERS, _MAX_BITS = 500, 4000
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    **{name: getattr(math, name) for name in ("sqrt", "exp", "log", "sin", "cos", "tan", "floor", "ceil")},
}
_CONSTANTS = {"pi": math.pi, "e": math.e}


def calculator(expression: str) -> str:
    """Work out an arithmetic expression.

    Args:
        expression: Such as (3 + 4) * 2.5 or sqrt(2) ** 3.
    """
    if len(expression) > _MAX_CHARACTERS:
        raise ValueError(f"the expression has more than {_MAX_CHARACTERS} characters")
    value = _value(ast.parse(expression.strip().replace("^", "**"), mode="eval").body)
    return str(value.numerator) if isinstance(value, Fraction) and value.denominator == 1 else f"{float(value):.12g}"


def _value(node: ast.expr) -> Number:
    """The text is only parsed. Fractions keep 0.1 + 0.2 exact."""
    match node:
        case ast.Constant(int() | float() as number) if not isinstance(number, bool):
            value: Any = Fraction(str(number))
        case ast.Name(name) if name in _CONSTANTS:
            value = _CONSTANTS[name]
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            value = _OPERATORS[type(sign)](_value(operand))
        case ast.BinOp(left, how, right) if type(how) in _OPERATORS:
            one, other = _value(left), _value(right)
            if isinstance(how, ast.Pow) and _bits(one) * math.fabs(other) > 2 * _MAX_BITS:
                raise OverflowError("the result is too large")
            value = _OPERATORS[type(how)](one, other)
        case ast.Call(ast.Name(name), [argument], []) if name in _FUNCTIONS:
            value = _FUNCTIONS[name](_value(argument))
        case _:
            raise ValueError(f"use only numbers, + - * / // % **, pi, e and {', '.join(_FUNCTIONS)}")
    if isinstance(value, complex) or _bits(value) > _MAX_BITS:
        raise ArithmeticError("the result is too large, or not a real number")
    return value if isinstance(value, float) else Fraction(value)


def _bits(value: Number | int) -> int:
    return 0 if isinstance(value, float) else max(abs(value.numerator), value.denominator).bit_length()


class RunningTotal:
    """After a first sum, it names more numbers to add, one a turn. Each right total earns a share of 1."""

    def reset(self, row: Row) -> None:
        self._total, self._coming = row["total"], list(row["more"])
        self._share = 1 / (len(self._coming) + 1)

    def step(self, completion: str) -> tuple[str | None, float]:
        if not last_number(completion, str(self._total)):
            return None, 0.0
        if not self._coming:
            return None, self._share
        self._total += (number := self._coming.pop(0))
        return f"What is that number + {number}?", self._share
