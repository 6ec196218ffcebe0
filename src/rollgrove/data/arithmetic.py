"""The data of the arithmetic recipes: 361 sums and 81 products, of which 64 are held out."""

import random


def arithmetic(split: str) -> list[dict[str, str]]:
    sums = [(f"What is {a} + {b}?", a + b) for a in range(2, 21) for b in range(2, 21)]
    products = [(f"What is {a} times {b}?", a * b) for a in range(2, 11) for b in range(2, 11)]
    draw = random.Random(0).random
    rows = [
        {"prompt": prompt, "answer": str(answer)} for prompt, answer in sorted(sums + products, key=lambda _: draw())
    ]
    return {"test": rows[:64], "train": rows[64:]}[split]
