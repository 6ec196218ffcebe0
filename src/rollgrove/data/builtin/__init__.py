"""The generated datasets of the built-in recipes (example configs), by their names `builtin:NAME/SPLIT`."""

import random
from collections.abc import Callable
from functools import partial

from rollgrove.data.builtin.arithmetic import Rows, arithmetic, arithmetic_with_completions, running_total
from rollgrove.data.builtin.json_objects import json_objects
from rollgrove.data.builtin.large_sums import calculator_demonstrations, large_sums
from rollgrove.data.builtin.mostly_solved import mostly_solved_rows
from rollgrove.data.builtin.shapes import shapes, shapes_with_shuffled_images

_NUM_TEST_ROWS = 64


def _random_split(all_rows: Callable[[], Rows], split: str) -> Rows:
    rng = random.Random(0)
    rows = sorted(all_rows(), key=lambda _: rng.random())
    return rows[:_NUM_TEST_ROWS] if split == "test" else rows[_NUM_TEST_ROWS:]


_DATASETS: dict[str, Callable[[str], Rows]] = {
    "arithmetic": partial(_random_split, arithmetic),
    "arithmetic-sft": partial(_random_split, arithmetic_with_completions),
    "running-total": partial(_random_split, running_total),
    "large-sums": partial(_random_split, large_sums),
    "calculator-sft": partial(_random_split, calculator_demonstrations),
    "json": partial(_random_split, json_objects),
    "mostly-solved": mostly_solved_rows,
    "shapes": shapes,
    "shapes-shuffled": shapes_with_shuffled_images,
}
BUILT_IN = [f"builtin:{name}/{split}" for name in _DATASETS for split in ("train", "test")]


def built_in_rows(source: str) -> Rows:
    """Return the rows of `builtin:NAME/SPLIT`. The split is the same on every call."""
    name, _, split = source.removeprefix("builtin:").partition("/")
    return _DATASETS[name](split)
