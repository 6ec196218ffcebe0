"""Sums that are too large for a small model, and demonstrations of a calculator on small ones."""

import random

from rollgrove.data.builtin.arithmetic import Rows

CALCULATOR_SCHEMA = {
    "type": "function",
    "function": {
        "name": "calculator",
        "description": "Work out an expression.",
        "parameters": {"type": "object", "properties": {"expression": {"type": "string"}}},
    },
}
_NUM_ROWS = 1024
# The other demonstrations answer at once. So they show how to use the calculator, but not that it is needed.
_ROWS_PER_CALL = 3


def _pairs(low: int, high: int) -> list[tuple[int, int]]:
    """Return different pairs of numbers from `low` to `high` - 1."""
    span = high - low
    return [(low + index // span, low + index % span) for index in random.Random(0).sample(range(span**2), _NUM_ROWS)]


def large_sums() -> Rows:
    """Return sums of two numbers with seven digits."""
    return [{"prompt": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in _pairs(10**6, 10**7)]


def calculator_demonstrations() -> Rows:
    """Return conversations for SFT about sums of numbers below 1,000. A third of them call the calculator."""
    rows = []
    for index, (a, b) in enumerate(_pairs(10, 1000)):
        function = {"name": "calculator", "arguments": {"expression": f"{a} + {b}"}}
        call = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}
        result = {"role": "tool", "name": "calculator", "content": str(a + b)}
        messages = [
            {"role": "user", "content": f"What is {a} + {b}?"},
            *([call, result] if index % _ROWS_PER_CALL == 0 else []),
            {"role": "assistant", "content": f"It is {a + b}."},
        ]
        rows.append({"messages": messages, "tools": [CALCULATOR_SCHEMA]})
    return rows
