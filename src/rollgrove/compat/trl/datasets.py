"""Reading the datasets of a TRL script as rows."""

import itertools
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any

from rollgrove.errors import InputError
from rollgrove.types import Row
from rollgrove.utils.text import did_you_mean, excerpt

PLACEHOLDER_PROMPT_COLUMN = "rollgrove_prompt"
"""The prompt column of a run with an environment.

The environment writes the real prompt when an episode starts. The checks before training still need a non-empty prompt
in each row, and this column holds one.
"""

# A run stores a hash of its data, which includes this text and the column's name. If either changes, older runs
# can't resume.
_PLACEHOLDER_MESSAGE = {"role": "user", "content": "(written by the environment)"}


def read_rows(argument: str, dataset: Any, *, max_stream_rows: int | None, has_environment: bool) -> Sequence[Row]:
    """Check a dataset and return its rows. `argument` is the trainer argument that error messages name.

    A streaming dataset is read into a list, up to `max_stream_rows` rows.
    """
    if isinstance(dataset, Mapping | str) or not isinstance(dataset, Iterable):
        raise InputError(
            f"{argument} is {excerpt(dataset, 80)}. Pass a datasets.Dataset. If you have a DatasetDict, pass one split."
        )
    rows: Any = dataset
    if not isinstance(dataset, Sized):
        rows = list(itertools.islice(dataset, max_stream_rows))

    first_row = next(iter(rows), None)
    if not isinstance(first_row, Mapping):
        raise InputError(f"{argument} has no rows. Each row must be a mapping with a prompt.")
    if first_row.get("image") is not None or first_row.get("images"):
        raise InputError(f"{argument} has images, which are not supported. Prompts must be text.")

    if has_environment:
        if isinstance(first_row.get("prompt"), str):
            raise InputError(f"{argument} has text prompts, but an environment_factory needs lists of messages.")
        return [{**row, PLACEHOLDER_PROMPT_COLUMN: _placeholder_prompt(row.get("prompt"))} for row in rows]
    if "prompt" not in first_row:
        raise InputError(
            f"{argument} has no column prompt. Its columns are {excerpt(list(first_row))}."
            f"{did_you_mean('prompt', first_row)}"
        )
    return rows  # type: ignore[no-any-return]


def eval_set_ranges(eval_dataset: Any) -> dict[str, range]:
    """Return the row indices of each named eval set after the sets are concatenated. A single dataset gives {}."""
    if not isinstance(eval_dataset, Mapping):
        return {}
    ranges = {}
    start = 0
    for name, rows in eval_dataset.items():
        num_rows = len(rows) if isinstance(rows, Sized) else sum(1 for _ in rows)
        ranges[name] = range(start, start + num_rows)
        start += num_rows
    return ranges


def _placeholder_prompt(prompt: Any) -> Any:
    """Return the prompt, with a placeholder as its last message if that message is missing or empty."""
    if not prompt:
        return [_PLACEHOLDER_MESSAGE]
    if not prompt[-1].get("content"):
        return [*prompt[:-1], _PLACEHOLDER_MESSAGE]
    return prompt
