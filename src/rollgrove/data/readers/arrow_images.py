"""Reading a `datasets.Dataset` without decoding its `Image` columns, so that each image keeps the bytes of its file."""

import sys
from collections.abc import Iterator
from typing import Any

from rollgrove.types import Row

_BATCH_ROWS = 8


def encoded_image_columns(rows: Any) -> set[str]:
    """Return the columns that `datasets` would decode to PIL images. Rows with a format or a transform have none."""
    datasets = sys.modules.get("datasets")  # It is slow to import, and its objects can't exist without it.
    if datasets is None or not isinstance(rows, datasets.Dataset) or rows.format["type"] is not None:
        return set()
    if rows.format["columns"] != rows.column_names:
        return set()
    return {name for name, feature in rows.features.items() if _has_images(feature, datasets.Image)}


def _has_images(feature: Any, image_class: type[Any]) -> bool:
    if isinstance(feature, image_class):
        return bool(feature.decode)
    if isinstance(feature, dict):
        return any(_has_images(inner, image_class) for inner in feature.values())
    return hasattr(feature, "feature") and _has_images(feature.feature, image_class)


def encoded_rows(dataset: Any, image_columns: set[str]) -> Iterator[Row]:
    """Yield the rows, with `{"bytes": ..., "path": ...}` for each image."""
    other_columns = set(dataset.column_names) - image_columns
    for batch in dataset.with_format("arrow").iter(_BATCH_ROWS):
        for row in batch.to_pylist():
            yield decode_columns(dataset, other_columns, row)


def decode_columns(dataset: Any, columns: set[str], row: Row) -> Row:
    return {**row, **dataset.features.decode_example({name: row[name] for name in columns})}
