"""Generated sums and products: plain, with completions for SFT, and as the start of a multi-turn episode."""

import itertools
from typing import Any

Rows = list[dict[str, Any]]


def arithmetic() -> Rows:
    """Return 361 sums and 81 products."""
    sums = [(f"What is {a} + {b}?", a + b) for a in range(2, 21) for b in range(2, 21)]
    products = [(f"What is {a} times {b}?", a * b) for a in range(2, 11) for b in range(2, 11)]
    return [{"prompt": prompt, "answer": str(answer)} for prompt, answer in sums + products]


def arithmetic_with_completions() -> Rows:
    """Return the rows of `arithmetic`, each with a completion such as "7 + 5 = 12." for SFT."""
    rows = arithmetic()
    for row in rows:
        expression = row["prompt"].removeprefix("What is ").removesuffix("?")
        row["completion"] = f"{expression} = {row['answer']}."
    return rows


def running_total() -> Rows:
    """Return rows for the `RunningTotal` environment: a first sum, and two more numbers to add in later turns."""
    numbers = itertools.product(range(2, 10), range(2, 10), range(1, 6), range(1, 6))
    return [{"prompt": f"What is {a} + {b}?", "total": a + b, "more": more} for a, b, *more in numbers]
