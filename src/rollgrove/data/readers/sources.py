"""Resolving an entry of `data.train` or `data.eval` to rows: files, globs, hub datasets, built-in data or objects."""

import glob
import logging
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

from rollgrove.config import FROM_PYTHON
from rollgrove.data.arithmetic import BUILT_IN, built_in_rows
from rollgrove.data.readers.files import SUFFIXES, read_file
from rollgrove.data.records import RowLocation, SourceRow, checked_row
from rollgrove.errors import InputError
from rollgrove.utils.text import did_you_mean, error_summary

logger = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# The files that `save_to_disk` of the datasets library writes.
_SAVED_DATASET_FILES = ("state.json", "dataset_dict.json")
_DEFAULT_SPLITS = {"data.train": ("train",), "data.eval": ("test", "validation")}

# This file uses os.path, because Path's methods can raise on an invalid or very long name.
# ruff: noqa: PTH112, PTH113, PTH207, PTH208


def read_source(
    key: str, source: str, is_prompt_column: Callable[[str], bool], notify: Callable[[str], None]
) -> Iterator[SourceRow]:
    """Return a lazy iterator over the rows of `source`, which is one entry of the config key `key`.

    A source that does not exist raises at once. See `read_csv` for the two callbacks.
    """
    if source in BUILT_IN:
        return read_python_rows(source, built_in_rows(source))
    if source == FROM_PYTHON:
        raise InputError(f"this run's {key} was a Python object. Pass it again, or set {key} to a file.")
    files = _matching_files(source)
    if files:
        return _read_files(files, is_prompt_column, notify)

    name, *qualifiers = source.split(":")
    is_folder = os.path.isdir(name)
    if is_folder and not _is_dataset_folder(Path(name)):
        # The datasets library would guess the types of CSV cells, and turn 025 into 25.
        raise InputError(f"{key} is {source}, a plain folder. Name its files, as in {Path(name) / '*.jsonl'}.")
    if len(qualifiers) <= 2 and (is_folder or _looks_like_hub_name(name)):
        subset = qualifiers[0] if len(qualifiers) == 2 else None
        split = qualifiers[-1] if qualifiers else None
        return read_python_rows(source, _load_dataset(key, source, name, subset, split))

    parent = Path(source).parent
    similar_names = os.listdir(parent) if os.path.isdir(parent) else []
    hint = did_you_mean(Path(source).name, BUILT_IN if name == "builtin" else similar_names)
    raise InputError(f"{key} is {source}, but there is no such file (looked from {Path.cwd()}).{hint}")


def _matching_files(source: str) -> list[str]:
    if os.path.isfile(source):
        return [source]
    return sorted(filter(os.path.isfile, glob.glob(source, recursive=True)))


def _read_files(
    files: Sequence[str], is_prompt_column: Callable[[str], bool], notify: Callable[[str], None]
) -> Iterator[SourceRow]:
    for index, file in enumerate(files):
        logger.debug("reading data file %s (%s of %s)", file, index + 1, len(files))
        for record in read_file(Path(file), is_prompt_column, notify):
            yield record._replace(fraction_read=(index + record.fraction_read) / len(files))


def _is_dataset_folder(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in (*_SAVED_DATASET_FILES, "**/*.parquet"))


def _looks_like_hub_name(name: str) -> bool:
    """Return whether `name` has the form `owner/dataset`, and is not more likely a mistyped local path."""
    if not _HUB_NAME.fullmatch(name):
        return False
    return not name.lower().endswith(SUFFIXES) and not os.path.isdir(name.split("/")[0])


def source_names(sources: Sequence[str]) -> list[str]:
    """Return a short, unique name for each source, for use in metric names.

    The name is the file name without its suffixes. The folder name is added only if that is ambiguous.
    """
    paths = [Path("data" if source == FROM_PYTHON else source) for source in sources]
    stems = [re.sub(r"(?i)(\.(jsonl?|ndjson|parquet|csv|tsv|txt|gz))+$", "", path.name) for path in paths]
    names: list[str] = []
    for path, stem in zip(paths, stems, strict=True):
        is_ambiguous = stems.count(stem) > 1 or not stem.strip("-_*?")
        base_name = f"{path.parent.name}-{stem}" if is_ambiguous else stem
        base_name = re.sub(r"[^\w.-]+", "-", base_name).strip("-") or "data"

        name = base_name
        number = 1
        while name in names:
            number += 1
            name = f"{base_name}-{number}"
        names.append(name)
    return names


def read_python_rows(name: str, rows: Iterable[Any]) -> Iterator[SourceRow]:
    """Return a lazy iterator over the rows of a Python object. An object of the wrong type raises at once."""
    is_dataframe = hasattr(rows, "to_records")
    if isinstance(rows, Mapping) or not isinstance(rows, Iterable) or is_dataframe:
        raise InputError(
            f"{name} is a {type(rows).__name__}, but should be rows: a list of mappings, or a datasets.Dataset. "
            "For a DatasetDict, pass one split. For a DataFrame, pass frame.to_dict('records')."
        )
    total = len(rows) if isinstance(rows, Sized) else 0
    return (
        checked_row(RowLocation(name, "row", number), row, number / total if total else 0)
        for number, row in enumerate(rows, 1)
    )


def _load_dataset(key: str, source: str, name: str, subset: str | None, split: str | None) -> Iterable[Any]:
    """Load one split with the datasets library. `name` is a hub name, or a folder that the library can read."""
    import datasets

    logger.info("loading the dataset %s for %s", source, key)
    start = time.monotonic()
    try:
        is_saved = any((Path(name) / file).exists() for file in _SAVED_DATASET_FILES)
        loaded = datasets.load_from_disk(name) if is_saved else datasets.load_dataset(name, subset)
    except Exception as error:  # the hub, pyarrow and datasets each raise their own exception types
        raise InputError(
            f"{key} is {source}, which is not a file, and can't be loaded as a dataset. Write one as NAME, NAME:SPLIT "
            f"or NAME:SUBSET:SPLIT. ({error_summary(error)})"
        ) from error
    logger.info("loaded the dataset %s in %.1f s", source, time.monotonic() - start)

    splits: Mapping[str, Iterable[Any]] = loaded if isinstance(loaded, Mapping) else {"train": loaded}
    if split:
        candidates = [split]
    elif len(splits) == 1:
        candidates = list(splits)
    else:
        candidates = list(_DEFAULT_SPLITS[key])
    available = [candidate for candidate in candidates if candidate in splits]
    if not available or (is_saved and subset):  # a dataset from `save_to_disk` has no subsets
        raise InputError(
            f"{key} is {source}, but that dataset has the splits {', '.join(splits)}. Name one, as NAME:SPLIT or "
            "NAME:SUBSET:SPLIT."
        )
    return splits[available[0]]
