"""The generated datasets of the built-in recipes (example configs)."""

import itertools
import random
from collections.abc import Callable
from typing import Any

from rollgrove.data.json_objects import json_objects
from rollgrove.data.mostly_solved import mostly_solved_rows

Rows = list[dict[str, Any]]

_NUM_TEST_ROWS = 64


def _arithmetic() -> Rows:
    """Return 361 sums and 81 products."""
    sums = [(f"What is {a} + {b}?", a + b) for a in range(2, 21) for b in range(2, 21)]
    products = [(f"What is {a} times {b}?", a * b) for a in range(2, 11) for b in range(2, 11)]
    return [{"prompt": prompt, "answer": str(answer)} for prompt, answer in sums + products]


def _arithmetic_with_completions() -> Rows:
    """Return the rows of `_arithmetic`, each with a completion such as "7 + 5 = 12." for SFT."""
    rows = _arithmetic()
    for row in rows:
        expression = row["prompt"].removeprefix("What is ").removesuffix("?")
        row["completion"] = f"{expression} = {row['answer']}."
    return rows


def _running_total() -> Rows:
    """Return rows for the `RunningTotal` environment: a first sum, and two more numbers to add in later turns."""
    numbers = itertools.product(range(2, 10), range(2, 10), range(1, 6), range(1, 6))
    return [{"prompt": f"What is {a} + {b}?", "total": a + b, "more": more} for a, b, *more in numbers]


_DATASETS: dict[str, Callable[[], Rows]] = {
    "arithmetic": _arithmetic,
    "json": json_objects,
    "arithmetic-sft": _arithmetic_with_completions,
    "running-total": _running_total,
}
BUILT_IN = [f"builtin:{name}/{split}" for name in (*_DATASETS, "mostly-solved") for split in ("train", "test")]


def built_in_rows(source: str) -> Rows:
    """Return the rows of `builtin:NAME/SPLIT`. The split is the same on every call."""
    name, _, split = source.removeprefix("builtin:").partition("/")
    if name == "mostly-solved":
        return mostly_solved_rows(split)
    rng = random.Random(0)
    rows = sorted(_DATASETS[name](), key=lambda _: rng.random())
    return rows[:_NUM_TEST_ROWS] if split == "test" else rows[_NUM_TEST_ROWS:]
