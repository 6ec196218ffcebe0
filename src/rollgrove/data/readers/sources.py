"""Resolving an entry of `data.train` or `data.eval` to rows: files, globs, hub datasets, generated data or objects."""

import glob
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from functools import partial
from pathlib import Path
from typing import Any

from rollgrove.config import FROM_PYTHON
from rollgrove.data.builtin import BUILT_IN, built_in_rows
from rollgrove.data.readers import arrow_images, hub
from rollgrove.data.readers.context import ReadContext
from rollgrove.data.readers.files import SUFFIXES, WORKBOOK_SUFFIXES, read_file
from rollgrove.data.reasoning_gym import source as gym
from rollgrove.data.reasoning_gym.reader import read_gym_source
from rollgrove.data.records import RowLocation, SourceRow, checked_row
from rollgrove.errors import InputError
from rollgrove.utils.text import did_you_mean

logger = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# While a workbook is open, Excel keeps a file beside it whose name begins like this.
_LOCK_FILE_PREFIX = "~$"

# This file uses os.path, because Path's methods can raise on an invalid or very long name.
# ruff: noqa: PTH112, PTH113, PTH207, PTH208


def read_source(key: str, source: str, context: ReadContext) -> Iterator[SourceRow]:
    """Return a lazy iterator over the rows of `source`, which is one entry of the config key `key`.

    A source that does not exist raises at once.
    """
    if source in BUILT_IN:
        context.notify_encoding_unused()
        return read_python_rows(source, built_in_rows(source))
    if source.startswith(gym.PREFIX):
        context.notify_encoding_unused()
        return read_gym_source(key, source, context)
    if source == FROM_PYTHON:
        raise InputError(f"this run's {key} was a Python object. Pass it again, or set {key} to a file.")
    files = _matching_files(source)
    if files:
        return _read_files(files, context)
    workbook, _, sheet = source.rpartition(":")
    if workbook.lower().endswith(WORKBOOK_SUFFIXES) and _matching_files(workbook):
        return _read_files(_matching_files(workbook), context, sheet)

    dataset = hub.DatasetName.parse(source)
    if dataset and (os.path.isdir(dataset.name) or _looks_like_hub_name(dataset.name)):
        _check_folder(key, source, dataset)
        context.notify_encoding_unused()
        return read_python_rows(source, hub.load_dataset_rows(key, source, dataset))

    parent = Path(source).parent
    similar_names = os.listdir(parent) if os.path.isdir(parent) else []
    hint = did_you_mean(Path(source).name, BUILT_IN if source.startswith("builtin") else similar_names)
    if re.match(r"(?i)reasoning.?gym\b", source) and not Path(source).suffix:
        hint = f" Write a reasoning-gym task as {gym.SYNTAX}."
    if not hint and not Path(source).suffix:
        hint = f" Write a hub dataset as {hub.SYNTAX}. NAME includes the owner, as in openai/gsm8k."
    raise InputError(f"{key} is {source}, but there is no such file (looked from {Path.cwd()}).{hint}")


def _matching_files(source: str) -> list[str]:
    if os.path.isfile(source):
        return [source]
    files = filter(os.path.isfile, glob.glob(source, recursive=True))
    return sorted(file for file in files if not Path(file).name.startswith(_LOCK_FILE_PREFIX))


def _read_files(files: Sequence[str], context: ReadContext, sheet: str | None = None) -> Iterator[SourceRow]:
    for index, file in enumerate(files):
        logger.debug("reading data file %s (%s of %s)", file, index + 1, len(files))
        for record in read_file(Path(file), context, sheet):
            yield record._replace(fraction_read=(index + record.fraction_read) / len(files))


def _check_folder(key: str, source: str, dataset: hub.DatasetName) -> None:
    """Raise if `dataset` is a folder that the datasets library would not read as it is written."""
    if not os.path.isdir(dataset.name):
        return
    folder = Path(dataset.name)
    if not hub.is_dataset_folder(folder):
        # The datasets library would guess the types of CSV cells, and turn 025 into 25.
        raise InputError(f"{key} is {source}, a plain folder. Name its files, as in {folder / '*.jsonl'}.")
    if dataset.revision:
        raise InputError(f"{key} is {source}, but {folder} is a folder, and only hub datasets have revisions.")


def _looks_like_hub_name(name: str) -> bool:
    """Return whether `name` has the form `owner/dataset`, and is not more likely a mistyped local path."""
    if not _HUB_NAME.fullmatch(name):
        return False
    return not name.lower().endswith(SUFFIXES) and not os.path.isdir(name.split("/")[0])


def source_names(sources: Sequence[str]) -> list[str]:
    """Return a short, unique name for each source, for use in metric names.

    The name is the file name without its suffixes. The folder name is added only if that is ambiguous.
    """
    paths = list(map(_naming_path, sources))
    stems = [re.sub(r"(?i)(\.(jsonl?|ndjson|parquet|csv|tsv|txt|gz))+$", "", path.name) for path in paths]
    stems = [re.sub(r"(?i)\.xls[xm](?=:|$)", "", stem) for stem in stems]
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


def _naming_path(source: str) -> Path:
    """Return the path that a source's name is taken from."""
    if source == FROM_PYTHON:
        return Path("data")
    return Path(gym.task_name(source) if source.startswith(gym.PREFIX) else source)


def read_python_rows(name: str, rows: Iterable[Any]) -> Iterator[SourceRow]:
    """Return a lazy iterator over the rows of a Python object. An object of the wrong type raises at once."""
    is_dataframe = hasattr(rows, "to_records")
    if isinstance(rows, Mapping) or not isinstance(rows, Iterable) or is_dataframe:
        raise InputError(
            f"{name} is a {type(rows).__name__}, but should be rows: a list of mappings, or a datasets.Dataset. "
            "For a DatasetDict, pass one split. For a DataFrame, pass frame.to_dict('records')."
        )
    total = len(rows) if isinstance(rows, Sized) else 0
    image_columns = arrow_images.encoded_image_columns(rows)
    records = (
        checked_row(RowLocation(name, "row", number), row, number / total if total else 0)
        for number, row in enumerate(arrow_images.encoded_rows(rows, image_columns) if image_columns else rows, 1)
    )
    if not image_columns:
        return records
    decode_images = partial(arrow_images.decode_columns, rows, image_columns)
    return (record._replace(decode_images=decode_images) for record in records)
