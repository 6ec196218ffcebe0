"""The dataset of the recipe `curriculum-arithmetic`, most of whose training prompts the model already solves.

SmolLM2-135M-Instruct answers a small sum at once if it comes after a worked example. Asked without one, it mostly
runs into the length limit. The test rows are all of the second kind.
"""

import itertools
import random
from typing import Any

_NUM_EASY = 29
_NUM_HARD = 3
_NUM_TEST = 64
_EXAMPLE = [{"role": "user", "content": "What is 1 + 2?"}, {"role": "assistant", "content": "1 + 2 = 3"}]


def mostly_solved_rows(split: str) -> list[dict[str, Any]]:
    """Return the rows of `train` or `test`. No sum is in both."""
    rng = random.Random(0)
    pairs = sorted(itertools.product(range(2, 12), repeat=2), key=lambda _: rng.random())
    if split == "test":
        return [_row(pair, []) for pair in pairs[:_NUM_TEST]]
    hard_end = _NUM_TEST + _NUM_HARD
    hard_rows = [_row(pair, []) for pair in pairs[_NUM_TEST:hard_end]]
    return hard_rows + [_row(pair, _EXAMPLE) for pair in pairs[hard_end : hard_end + _NUM_EASY]]


def _row(pair: tuple[int, ...], example: list[dict[str, str]]) -> dict[str, Any]:
    question = {"role": "user", "content": f"What is {pair[0]} + {pair[1]}?"}
    return {"prompt": [*example, question], "answer": str(sum(pair))}
