"""Rows from wherever the config points: files, globs, the hub, the package or Python."""

import glob
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

from rollgrove.config import FROM_PYTHON
from rollgrove.data.arithmetic import BUILT_IN, built_in_rows
from rollgrove.data.readers.files import SUFFIXES, read_file
from rollgrove.data.records import RowLocation, SourceRow, checked_row
from rollgrove.errors import InputError
from rollgrove.utils.text import did_you_mean, error_summary

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_DATA_SET_MARKERS = ("state.json", "dataset_dict.json", "**/*.parquet")
_USUAL_SPLITS = {"data.train": ("train",), "data.eval": ("test", "validation")}


def read_source(
    key: str, source: str, names_prompt: Callable[[str], bool], notify: Callable[[str], None]
) -> Iterator[SourceRow]:
    """A source that doesn't exist is refused now. The rows are read later, one at a time."""
    if source in BUILT_IN:
        return given_rows(source, built_in_rows(source))
    if source == FROM_PYTHON:
        raise InputError(f"this run's {key} was a Python object. Pass it again, or set {key} to a file.")
    # Unlike Path's methods, these never raise.
    is_file, is_folder = os.path.isfile, os.path.isdir
    if files := [source] if is_file(source) else sorted(filter(is_file, glob.glob(source, recursive=True))):  # noqa: PTH207
        return (
            record._replace(done=(number + record.done) / len(files))
            for number, file in enumerate(files)
            for record in read_file(Path(file), names_prompt, notify)
        )
    name, *parts = source.split(":")
    on_hub = _HUB_NAME.fullmatch(name) and not name.lower().endswith(SUFFIXES) and not is_folder(name.split("/")[0])
    if is_folder(name) and not any(any(Path(name).glob(marker)) for marker in _DATA_SET_MARKERS):
        # The datasets library would guess the types of a table's cells, and turn 025 into 25.
        raise InputError(f"{key} is {source}, a plain folder. Name its files, as in {Path(name) / '*.jsonl'}.")
    if len(parts) <= 2 and (is_folder(name) or on_hub):
        return given_rows(source, _load_dataset(key, source, name, *[None] * (2 - len(parts)), *parts))
    neighbours = os.listdir(Path(source).parent) if is_folder(Path(source).parent) else ()  # noqa: PTH208
    raise InputError(
        f"{key} is {source}, but there is no such file (looked from {Path.cwd()})."
        + did_you_mean(Path(source).name, BUILT_IN if name == "builtin" else neighbours)
    )


def source_names(sources: Sequence[str]) -> list[str]:
    """Short names for metrics. The folder is a part of one only where the file's name doesn't tell them apart."""
    paths = [Path("data" if source == FROM_PYTHON else source) for source in sources]
    stems = [re.sub(r"(?i)(\.(jsonl?|ndjson|parquet|csv|tsv|txt|gz))+$", "", path.name) for path in paths]
    names: list[str] = []
    for path, stem in zip(paths, stems, strict=True):
        is_vague = stems.count(stem) > 1 or not stem.strip("-_*?")
        name = re.sub(r"[^\w.-]+", "-", f"{path.parent.name}-{stem}" if is_vague else stem).strip("-") or "data"
        numbered = (name + (f"-{number}" if number > 1 else "") for number in itertools.count(1))
        names.append(next(each for each in numbered if each not in names))
    return names


def given_rows(name: str, rows: Iterable[Any]) -> Iterator[SourceRow]:
    if isinstance(rows, Mapping) or not isinstance(rows, Iterable) or hasattr(rows, "to_records"):
        raise InputError(
            f"{name} is a {type(rows).__name__}, but should be rows: a list of mappings, or a datasets.Dataset. "
            "Of a DatasetDict pass one split, and of a DataFrame pass frame.to_dict('records')."
        )
    total = len(rows) if isinstance(rows, Sized) else 0
    return (checked_row(RowLocation(name, "row", n), row, n / total if total else 0) for n, row in enumerate(rows, 1))


def _load_dataset(key: str, source: str, name: str, subset: str | None, split: str | None) -> Iterable[Any]:
    """`name` is on the hub, or a folder that the datasets library can read."""
    import datasets

    try:
        saved = any((Path(name) / marker).exists() for marker in ("state.json", "dataset_dict.json"))
        loaded = datasets.load_from_disk(name) if saved else datasets.load_dataset(name, subset)
    except Exception as error:  # the hub, pyarrow and datasets each raise their own kinds
        raise InputError(
            f"{key} is {source}, which is not a file, and can't be loaded as a data set. Write one as NAME, NAME:SPLIT "
            f"or NAME:SUBSET:SPLIT. ({error_summary(error)})"
        ) from error
    splits: Mapping[str, Iterable[Any]] = loaded if isinstance(loaded, Mapping) else {"train": loaded}
    usual = [split] if split else [*_USUAL_SPLITS[key], *(splits if len(splits) == 1 else ())]
    if (saved and subset) or not (found := [candidate for candidate in usual if candidate in splits]):
        raise InputError(
            f"{key} is {source}, but that data set has the splits {', '.join(splits)}. Name one, as NAME:SPLIT or "
            "NAME:SUBSET:SPLIT."
        )
    return splits[found[0]]
