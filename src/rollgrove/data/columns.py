"""Finding the columns that hold the prompt, the answer, the data source and SFT's completion."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rollgrove.config.data import DataConfig
from rollgrove.data.records import RowLocation, SourceRow
from rollgrove.errors import InputError
from rollgrove.types import Row
from rollgrove.utils.text import did_you_mean, excerpt

Column = tuple[str, ...]
"""The path to a value in a row: one key, or several for a nested value."""

# The default column names, in tiers. An earlier tier has priority. Two matching columns in one tier are an error.
_PROMPT_NAMES = (("prompt",), ("question", "problem", "messages", "query"))
_ANSWER_NAMES = (
    ("reward_model.ground_truth",),
    ("answer", "ground_truth", "final_answer"),
    ("solution", "label", "target"),
)
_COMPLETION_NAMES = (("completion",),)
_SOURCE_NAMES = ("data_source", "source")
LABEL_KEYS = {name.rpartition(".")[2] for names in _ANSWER_NAMES for name in names}
"""The keys that usually hold a ground-truth answer."""

# A serialized mapping or list that contains one of LABEL_KEYS.
_LABEL_IN_TEXT = re.compile(rf"""[\[{{].*?["'](?:{"|".join(LABEL_KEYS)})s?["']: ?""", re.DOTALL)


class Columns(NamedTuple):
    """The columns to read from a row. None means that the column is missing or not needed."""

    prompt: Column | None
    answer: Column | None
    source: Column | None
    completion: Column | None


class _FirstUse(NamedTuple):
    """The first row of a file that had a prompt (or answer) column, and the name of that column."""

    location: RowLocation
    column_name: str


def normalize_name(name: object) -> str:
    """Return a column name in lower case, with `_` in place of spaces and hyphens."""
    return re.sub(r"[\s-]+", "_", str(name).strip().casefold())


def is_prompt_column(config: DataConfig, name: str) -> bool:
    if config.prompt_column:
        return normalize_name(name) == normalize_name(config.prompt_column)
    return any(normalize_name(name) in tier for tier in _PROMPT_NAMES)


def find_column(row: Row, name: str) -> list[Column]:
    """Return the columns that match `name`, ignoring letter case. A dot in `name` selects a nested value."""
    if name in row:
        return [(name,)]
    matches: list[Column] = [(key,) for key in row if normalize_name(key) == normalize_name(name)]
    if matches or "." not in name:
        return matches

    outer, _, inner = name.partition(".")
    for (key,) in find_column(row, outer):
        if isinstance(row[key], Mapping):
            matches.extend((key, *rest) for rest in find_column(row[key], inner))
    return matches


def value_at(row: Row, column: Column | None) -> Any:
    """Return the row's value in a column, or None if there is none."""
    if not column:
        return None
    value: Any = row
    for key in column:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def with_value(row: Row, column: Column, value: Any) -> Row:
    """Return a copy of a row that has `value` in a column."""
    key, *rest = column
    return {**row, key: with_value(row.get(key, {}), tuple(rest), value) if rest else value}


def without_labels(value: Any, answer_column: Column | None, path: Column = ()) -> Any:
    """Return a copy of a row without the answer column, and without any key in LABEL_KEYS, at any depth.

    `path` is the position of `value` in the row, for the recursion.
    """
    if isinstance(value, Mapping):
        kept = {}
        for key, item in value.items():
            is_label = (*path, key) == answer_column or normalize_name(key).removesuffix("s") in LABEL_KEYS
            if not is_label:
                kept[key] = without_labels(item, answer_column, (*path, key))
        return kept
    if isinstance(value, list):
        return [without_labels(item, answer_column, path) for item in value]
    if isinstance(value, str) and _LABEL_IN_TEXT.match(value):
        return None  # a CSV cell can hold a whole mapping as text
    return value


class ColumnFinder:
    """The column detection for one dataset. Each file may have its own columns, but its rows must agree on them.

    A `role` is "prompt", "answer" or "completion".
    """

    def __init__(self, config: DataConfig, *, reads_prompt: bool, reads_answer: bool, reads_completion: bool) -> None:
        self._config = config
        self._reads_prompt = reads_prompt
        self._reads_answer = reads_answer
        self._reads_completion = reads_completion
        self._cache: dict[tuple[str, tuple[str, ...]], Columns] = {}  # by (file, the row's keys)
        self._first_uses: dict[tuple[str, str], _FirstUse] = {}  # by (file, role)

    def names_used(self, role: str) -> list[str]:
        """Return the distinct names of the columns that were used for this role so far."""
        names = [use.column_name for (_, use_role), use in self._first_uses.items() if use_role == role]
        return list(dict.fromkeys(names))

    def columns(self, record: SourceRow) -> Columns:
        """Return the columns to read from this row."""
        cache_key = (record.location.file, tuple(record.row))
        cached = self._cache.get(cache_key)
        if cached is not None:
            # A nested answer can be absent from one row and present in the next, although the top-level keys match.
            search_again = self._reads_answer and cached.answer is None and self._answer_may_be_nested(record.row)
            if cached.completion is None and "." in (self._config.completion_column or ""):
                search_again = True
            if not search_again:
                return cached

        prompt = None
        answer = None
        completion = None
        if self._reads_prompt:
            prompt = self._choose(record, "prompt", self._config.prompt_column, _PROMPT_NAMES)
        if self._reads_answer:
            answer = self._choose(record, "answer", self._config.answer_column, _ANSWER_NAMES)
        if self._reads_completion:
            completion = self._choose(record, "completion", self._config.completion_column, _COMPLETION_NAMES)
        sources = [column for name in _SOURCE_NAMES for column in find_column(record.row, name)]
        self._cache[cache_key] = Columns(prompt, answer, sources[0] if sources else None, completion)
        return self._cache[cache_key]

    def describe_missing(self, record: SourceRow, role: str) -> str:
        """Return the error message for a row that has no prompt or no answer."""
        location = record.location
        first_use = self._first_uses.get((location.file, role))
        if first_use is not None:
            return f"{location} has nothing in its column {first_use.column_name}. Fill it, or remove the row."

        names = list(map(str, record.row))
        configured = getattr(self._config, f"{role}_column")
        if configured:
            hint = did_you_mean(configured, names)
            return f"data.{role}_column is {configured}, but {location} has only {excerpt(names)}.{hint}"
        return f"{location} has no {role} column among {excerpt(names)}. Add one, or name it with data.{role}_column."

    def _answer_may_be_nested(self, row: Row) -> bool:
        return "reward_model" in row or "." in (self._config.answer_column or "")

    def _choose(
        self, record: SourceRow, role: str, configured: str | None, default_tiers: Sequence[Sequence[str]]
    ) -> Column | None:
        """Return the row's column for this role. Raise if it is ambiguous, or differs from earlier rows of the file."""
        tiers = [[configured]] if configured else default_tiers
        for tier in tiers:
            matches = [column for name in tier for column in find_column(record.row, name)]
            if matches:
                break
        else:
            return None

        location = record.location
        names = [".".join(column) for column in matches]
        if len(matches) > 1:
            raise InputError(
                f"{location} has the columns {' and '.join(names)}, and either could be the {role}. "
                f"Choose one, as in data.{role}_column={names[0]}."
            )
        first_use = self._first_uses.setdefault((location.file, role), _FirstUse(location, names[0]))
        if normalize_name(first_use.column_name) != normalize_name(names[0]):
            raise InputError(
                f"{location} would take its {role} from the column {names[0]}, but {first_use.location} from "
                f"{first_use.column_name}. Give all rows the same columns."
            )
        return matches[0]
