"""The data of the built-in recipes. Of each set, 64 rows are held out."""

import itertools
import random
from collections.abc import Callable
from typing import Any

Rows = list[dict[str, Any]]


def _arithmetic() -> Rows:
    """361 sums and 81 products."""
    sums = [(f"What is {a} + {b}?", a + b) for a in range(2, 21) for b in range(2, 21)]
    products = [(f"What is {a} times {b}?", a * b) for a in range(2, 11) for b in range(2, 11)]
    return [{"prompt": prompt, "answer": str(answer)} for prompt, answer in sums + products]


def _running_total() -> Rows:
    numbers = itertools.product(range(2, 10), range(2, 10), range(1, 6), range(1, 6))
    return [{"prompt": f"What is {a} + {b}?", "total": a + b, "more": more} for a, b, *more in numbers]


_SETS: dict[str, Callable[[], Rows]] = {"arithmetic": _arithmetic, "running-total": _running_total}
BUILT_IN = [f"builtin:{name}/{split}" for name in _SETS for split in ("train", "test")]


def built_in_rows(source: str) -> Rows:
    name, _, split = source.removeprefix("builtin:").partition("/")
    draw = random.Random(0).random
    rows = sorted(_SETS[name](), key=lambda _: draw())
    return rows[:64] if split == "test" else rows[64:]
