"""The calculator tool, and the environment of the `running-total` recipe (a built-in example config)."""

import ast
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from rollgrove.rewards import last_number
from rollgrove.types import Row

Number = Fraction | float

_MAX_CHARACTERS = 500
_MAX_BITS = 4000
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


# The model reads this docstring and the error messages below, so a change to them changes training.
def calculator(expression: str) -> str:
    """Work out an arithmetic expression.

    Args:
        expression: Such as (3 + 4) * 2.5 or sqrt(2) ** 3.
    """
    if len(expression) > _MAX_CHARACTERS:
        raise ValueError(f"the expression has more than {_MAX_CHARACTERS} characters")
    tree = ast.parse(expression.strip().replace("^", "**"), mode="eval")
    value = _evaluate(tree.body)
    if isinstance(value, Fraction) and value.denominator == 1:
        return str(value.numerator)
    return f"{float(value):.12g}"


def _evaluate(node: ast.expr) -> Number:
    """Compute the value of a syntax tree, without running it as Python. Fractions keep 0.1 + 0.2 exact."""
    match node:
        case ast.Constant(int() | float() as number) if not isinstance(number, bool):
            value: Any = Fraction(str(number))
        case ast.Name(name) if name in _CONSTANTS:
            value = _CONSTANTS[name]
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            value = _OPERATORS[type(sign)](_evaluate(operand))
        case ast.BinOp(left, operation, right) if type(operation) in _OPERATORS:
            left_value = _evaluate(left)
            right_value = _evaluate(right)
            if isinstance(operation, ast.Pow) and _bit_length(left_value) * math.fabs(right_value) > 2 * _MAX_BITS:
                raise OverflowError("the result is too large")
            value = _OPERATORS[type(operation)](left_value, right_value)
        case ast.Call(ast.Name(name), [argument], []) if name in _FUNCTIONS:
            value = _FUNCTIONS[name](_evaluate(argument))
        case _:
            raise ValueError(f"use only numbers, + - * / // % **, pi, e and {', '.join(_FUNCTIONS)}")
    if isinstance(value, complex) or _bit_length(value) > _MAX_BITS:
        raise ArithmeticError("the result is too large, or not a real number")
    return value if isinstance(value, float) else Fraction(value)


def _bit_length(value: Number | int) -> int:
    """Return the size of an exact number. A float counts as 0, since its size is fixed."""
    if isinstance(value, float):
        return 0
    return max(abs(value.numerator), value.denominator).bit_length()


class RunningTotal:
    """An environment in which the prompt asks for a sum, and each later turn asks to add one more number.

    A row has the first sum in `total`, and the later numbers in `more`. Each correct total earns an equal share of a
    reward of 1, and a wrong one ends the episode.
    """

    def reset(self, row: Row) -> None:
        self._total = row["total"]
        self._remaining_numbers = list(row["more"])
        self._reward_per_turn = 1 / (len(self._remaining_numbers) + 1)

    def step(self, completion: str, response: str | None = None) -> tuple[str | None, float]:
        if not last_number(completion, str(self._total), response=response):
            return None, 0.0
        if not self._remaining_numbers:
            return None, self._reward_per_turn
        number = self._remaining_numbers.pop(0)
        self._total += number
        return f"What is that number + {number}?", self._reward_per_turn
