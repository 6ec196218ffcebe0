"""A program's data sets as rows."""

import itertools
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any

from rollgrove.compat.trl.functions import STAND_IN_COLUMN
from rollgrove.errors import InputError
from rollgrove.types import Row
from rollgrove.utils.text import did_you_mean, excerpt

_STAND_IN = [{"role": "user", "content": "(written by the environment)"}]


def read_rows(name: str, dataset: Any, most: int | None, has_environment: bool) -> Sequence[Row]:
    """Of a stream, the first `most`."""
    if isinstance(dataset, Mapping | str) or not isinstance(dataset, Iterable):
        raise InputError(f"{name} is {excerpt(dataset, 80)}. Pass a datasets.Dataset; of a DatasetDict, one split.")
    rows: Any = dataset if isinstance(dataset, Sized) else list(itertools.islice(dataset, most))
    if not isinstance(first := next(iter(rows), None), Mapping):
        raise InputError(f"{name} has no rows. Each should be a mapping with a prompt.")
    if first.get("image") is not None or first.get("images"):
        raise InputError(f"{name} has images, which can't be honoured: prompts are text.")
    if not has_environment:
        if "prompt" not in first:
            raise InputError(
                f"{name} has no column prompt, only {excerpt(list(first))}.{did_you_mean('prompt', first)}"
            )
        return rows  # type: ignore[no-any-return]
    if isinstance(first.get("prompt"), str):
        raise InputError(f"{name} has text prompts, but an environment_factory needs lists of messages.")
    return [{**row, STAND_IN_COLUMN: _to_check(row.get("prompt"))} for row in rows]


def _to_check(prompt: Any) -> Any:
    return prompt if prompt and prompt[-1].get("content") else [*(prompt or ())[:-1], *_STAND_IN]
