"""Reading the datasets of a TRL script as rows."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

from rollgrove.compat.trl.changes import Identity
from rollgrove.data.readers.arrow_images import encoded_image_columns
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
_SNAPSHOT_ROWS = 16


class StreamCache:
    """The rows of generators and other iterators. They give each row once, but a trainer reads them repeatedly."""

    def __init__(self) -> None:
        self._streams: dict[int, tuple[Iterator[Row], Iterator[Row]]] = {}
        """By the id of an iterator: the iterator, which keeps the id in use, and a copy that is at its first row."""

    def from_start(self, dataset: Any) -> Any:
        """Return an iterator from its first row, and any other dataset as it is."""
        if not isinstance(dataset, Iterator):
            return dataset
        _, start = self._streams.get(id(dataset), (dataset, dataset))
        start, reader = itertools.tee(start)
        self._streams[id(dataset)] = (dataset, start)
        return reader


class JoinedRows(Sequence[Row]):
    """The rows of several datasets. A list of them would hold the pixels of all their images."""

    def __init__(self, datasets: Sequence[Sequence[Row]]) -> None:
        self._datasets = datasets

    def __len__(self) -> int:
        return sum(map(len, self._datasets))

    def __iter__(self) -> Iterator[Row]:
        return itertools.chain.from_iterable(self._datasets)

    def __getitem__(self, index: Any) -> Any:
        position = range(len(self))[index]
        for dataset in self._datasets:
            if position < len(dataset):
                return dataset[position]
            position -= len(dataset)
        raise IndexError(index)


def join_rows(datasets: Sequence[Sequence[Row]]) -> Sequence[Row]:
    if not any(map(encoded_image_columns, datasets)):
        return [row for dataset in datasets for row in dataset]
    return datasets[0] if len(datasets) == 1 else JoinedRows(datasets)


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


def named_sets(dataset: Any) -> Mapping[str, Any]:
    """Return the sets of a dict of named datasets. A single dataset gets an empty name, and None has no set."""
    if dataset is None:
        return {}
    return dataset if isinstance(dataset, Mapping) else {"": dataset}


def choose_eval_dataset(requested: Any, eval_dataset: Any) -> Any:
    """Return the dataset for `evaluate(requested)`: a dataset, a set of the trainer's `eval_dataset`, or all of it."""
    chosen = eval_dataset if requested is None else requested
    if isinstance(requested, str) and isinstance(eval_dataset, Mapping):
        if requested not in eval_dataset:
            raise InputError(f"there is no eval set {requested}. The sets are {', '.join(eval_dataset)}.")
        chosen = eval_dataset[requested]
    if not named_sets(chosen):
        raise InputError("evaluate needs an eval_dataset. Pass one to evaluate, or to the trainer.")
    return chosen


def read_ahead_notices(argument: str, dataset: Any) -> list[str]:
    """Return a notice if the dataset computes its rows on demand. Under TRL, such rows can change during training."""
    for rows in named_sets(dataset).values():
        if not isinstance(rows, Sized):
            return [
                f"{argument} is a stream. It is read ahead, before training, so later changes to it have no effect."
            ]
        is_stored = isinstance(rows, list | tuple) or hasattr(rows, "format")
        if not is_stored or _format_of(rows).get("type") == "custom":
            return [
                f"{argument} computes its rows on demand, as with set_transform. Each row is read once, before "
                "training, so later changes to the transform or its results have no effect."
            ]
    return []


def snapshot_dataset(argument: str, dataset: Any) -> dict[str, Any]:
    """Return values that differ if the script replaces the dataset, or changes it in place."""
    values: list[Any] = []
    columns: list[Any] = []
    for name, rows in named_sets(dataset).items():
        values += [name, Identity(rows), _format_of(rows)]
        if isinstance(rows, list | tuple):
            sample = [row for row in rows[:: max(1, len(rows) // _SNAPSHOT_ROWS)] if isinstance(row, Mapping)]
            values += [len(rows), repr([row.get("prompt") for row in sample])]
            columns += [repr({**row, "prompt": None}) for row in sample]
    return {f"trainer.{argument}": values, f"a column of trainer.{argument}": columns}


def _format_of(dataset: Any) -> Mapping[str, Any]:
    """Return the format of a `datasets.Dataset`, which includes its transform. Other datasets have none."""
    dataset_format = getattr(dataset, "format", None)
    return dataset_format if isinstance(dataset_format, Mapping) else {}


def _placeholder_prompt(prompt: Any) -> Any:
    """Return the prompt, with a placeholder as its last message if that message is missing or empty."""
    if not prompt:
        return [_PLACEHOLDER_MESSAGE]
    if not prompt[-1].get("content"):
        return [*prompt[:-1], _PLACEHOLDER_MESSAGE]
    return prompt
