"""Loading rows with the datasets library: from the Hugging Face hub, or from a folder in one of its layouts."""

import logging
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from rollgrove.errors import InputError
from rollgrove.utils.logs import log_phase
from rollgrove.utils.text import error_summary

logger = logging.getLogger(__name__)

SYNTAX = "NAME, NAME:SPLIT, NAME:SUBSET or NAME:SUBSET:SPLIT, where NAME can end in @REVISION and SPLIT in [START:STOP]"

# The files that `save_to_disk` of the datasets library writes.
_SAVED_DATASET_FILES = ("state.json", "dataset_dict.json")
_DEFAULT_SPLITS = {"data.train": ("train",), "data.eval": ("test", "validation")}
_COLON_OUTSIDE_SLICE = re.compile(r":(?![^\[\]]*\])")
# The library's errors list the subsets, and a dataset can have hundreds.
_MAX_ERROR_CHARACTERS = 10_000

Splits = Mapping[str, Any]


@dataclass(frozen=True)
class DatasetName:
    """The parts of a source that is written as in SYNTAX."""

    name: str
    """A hub name or a folder."""
    revision: str | None = None
    subset: str | None = None
    """What the datasets library calls a config."""
    split: str | None = None
    """A split in the library's notation, such as `train`, `train[:10%]` or `train+test`."""

    @classmethod
    def parse(cls, source: str) -> Self | None:
        """Return the parts of `source`, or None if it has too many."""
        parts = _COLON_OUTSIDE_SLICE.split(source)
        if len(parts) > 3:
            return None
        revision = None
        if not os.path.isdir(parts[0]):  # noqa: PTH112  # Path.is_dir can raise on a very long name
            for index, part in enumerate(parts):
                if "@" in part and revision is None:
                    parts[index], _, revision = part.partition("@")
        subset = parts[1] if len(parts) == 3 else None
        split = parts[-1] if len(parts) > 1 else None
        return cls(parts[0], revision, subset, split)

    @property
    def is_saved(self) -> bool:
        """Whether this is a folder from `save_to_disk`."""
        return any((Path(self.name) / file).exists() for file in _SAVED_DATASET_FILES)

    @property
    def revision_argument(self) -> dict[str, str]:
        return {"revision": self.revision} if self.revision else {}


def is_dataset_folder(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in (*_SAVED_DATASET_FILES, "**/*.parquet"))


def load_dataset_rows(key: str, source: str, dataset: DatasetName) -> Iterable[Any]:
    """Return the rows of `dataset`. `source` is its text in the config key `key`."""
    with log_phase(logger, f"loading the dataset {source} for {key}"):
        try:
            dataset, splits = _load_split_or_subset(dataset)
        except Exception as error:  # the hub, pyarrow and datasets each raise their own exception types
            raise InputError(
                f"{key} is {source}, which is not a file, and can't be loaded as a dataset. Write one as {SYNTAX}. "
                f"({error_summary(error, _MAX_ERROR_CHARACTERS)})"
            ) from error

    if dataset.split:
        candidates = [dataset.split]
    elif len(splits) == 1:
        candidates = list(splits)
    else:
        candidates = list(_DEFAULT_SPLITS[key])
    problem = f"{key} is {source}, but that dataset has the splits {', '.join(splits)}"
    if dataset.subset and dataset.is_saved:
        raise InputError(f"{problem}, and no subsets. Write it as NAME:SPLIT.")

    for candidate in candidates:
        if candidate in splits:
            rows: Iterable[Any] = splits[candidate]
            return rows
    if not _is_slice_or_sum(dataset.split):
        raise InputError(f"{problem}. Name one, as NAME:SPLIT or NAME:SUBSET:SPLIT.")
    try:
        return _select(splits, candidates[0])
    except ValueError as error:
        raise InputError(
            f"{problem}. Write a part of one as in train[:100] or train[10%:20%]. ({error_summary(error)})"
        ) from None


def _is_slice_or_sum(split: str | None) -> bool:
    return split is not None and ("[" in split or "+" in split)


def _load_split_or_subset(dataset: DatasetName) -> tuple[DatasetName, Splits]:
    """Load all splits, and return them with the name. In NAME:X, X is a split if there is one, or else a subset."""
    if dataset.subset or not dataset.split or _is_slice_or_sum(dataset.split) or dataset.is_saved:
        return dataset, _load_splits(dataset)
    try:
        splits = _load_splits(dataset)
    except ValueError:  # there are several subsets, and none is the default
        if dataset.split not in _subset_names(dataset):
            raise
    else:
        if dataset.split in splits or dataset.split not in _subset_names(dataset):
            return dataset, splits
    subset = replace(dataset, subset=dataset.split, split=None)
    return subset, _load_splits(subset)


def _load_splits(dataset: DatasetName) -> Splits:
    import datasets

    if dataset.is_saved:
        loaded = datasets.load_from_disk(dataset.name)
    else:
        loaded = datasets.load_dataset(dataset.name, dataset.subset, **dataset.revision_argument)
    return loaded if isinstance(loaded, Mapping) else {"train": loaded}


def _subset_names(dataset: DatasetName) -> list[str]:
    import datasets

    return list(datasets.get_dataset_config_names(dataset.name, **dataset.revision_argument))


def _select(splits: Splits, split: str) -> Iterable[Any]:
    """Return the rows that `split` names, such as `train[:10%]+test`. Raise ValueError if it is not valid."""
    import datasets

    sizes = {name: len(rows) for name, rows in splits.items()}
    slices = datasets.ReadInstruction.from_spec(split).to_absolute(sizes)
    parts = [splits[part.splitname].select(range(part.from_, part.to)) for part in slices if part.from_ < part.to]
    rows: Iterable[Any] = datasets.concatenate_datasets(parts) if parts else []
    return rows
