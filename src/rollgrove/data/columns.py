"""Which columns hold the prompt, the answer and the source."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rollgrove.config.schema import DataConfig
from rollgrove.data.records import RowLocation, SourceRow
from rollgrove.errors import InputError
from rollgrove.types import Row
from rollgrove.utils.text import did_you_mean, excerpt

Column = tuple[str, ...]
"""A key, or the keys that lead to a nested value."""

# An earlier line wins over a later one. Two columns of one line are ambiguous.
_PROMPT_NAMES = (("prompt",), ("question", "problem", "messages", "query"))
_ANSWER_NAMES = (
    ("reward_model.ground_truth",),
    ("answer", "ground_truth", "final_answer"),
    ("solution", "label", "target"),
)
_SOURCE_NAMES = (("data_source",), ("source",))
LABEL_KEYS = {name.rpartition(".")[2] for names in _ANSWER_NAMES for name in names}
_LABEL_IN_TEXT = re.compile(rf"""[\[{{].*?["'](?:{"|".join(LABEL_KEYS)})s?["']: ?""", re.DOTALL)


class Columns(NamedTuple):
    prompt: Column | None
    answer: Column | None
    source: Column | None


def plain_name(name: object) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().casefold())


def names_prompt(config: DataConfig, name: str) -> bool:
    usual = [name for names in _PROMPT_NAMES for name in names]
    return plain_name(name) in ([plain_name(config.prompt_column)] if config.prompt_column else usual)


def find_column(row: Row, name: str) -> list[Column]:
    """The columns that go by this name, whatever their letter case. A dot leads into a nested value."""
    if name in row:
        return [(name,)]
    if found := [(key,) for key in row if plain_name(key) == plain_name(name)]:
        return list(found)
    outer, dot, inner = name.partition(".")
    parents = [key for (key,) in find_column(row, outer) if isinstance(row[key], Mapping)] if dot else []
    return [(key, *rest) for key in parents for rest in find_column(row[key], inner)]


def value_at(row: Row, column: Column | None) -> Any:
    value: Any = row if column else None
    for key in column or ():
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def without_labels(value: Any, answer: Column | None, within: Column = ()) -> Any:
    """A row without its answer, and without whatever else has an answer's usual name, at any depth."""
    if isinstance(value, Mapping):
        kept = (
            key for key in value if (*within, key) != answer and plain_name(key).removesuffix("s") not in LABEL_KEYS
        )
        return {key: without_labels(value[key], answer, (*within, key)) for key in kept}
    if isinstance(value, list):
        return [without_labels(item, answer, within) for item in value]
    # A table's cell can hold a whole mapping as text.
    return None if isinstance(value, str) and _LABEL_IN_TEXT.match(value) else value


class ColumnFinder:
    """Each file has its own columns, and all its rows must agree on them."""

    def __init__(self, config: DataConfig, *, wants_prompt: bool, wants_answer: bool) -> None:
        self._config, self._wants_prompt, self._wants_answer = config, wants_prompt, wants_answer
        self._by_keys: dict[tuple[str, tuple[str, ...]], Columns] = {}
        self._first: dict[tuple[str, str], tuple[RowLocation, str]] = {}

    def taken(self, role: str) -> list[str]:
        return list(dict.fromkeys(name for (_, its_role), (_, name) in self._first.items() if its_role == role))

    def columns(self, record: SourceRow) -> Columns:
        keys = record.place.file, tuple(record.row)
        found = self._by_keys.get(keys)
        # A nested answer can be absent from one row and present in the next.
        if found is None or (self._wants_answer and found.answer is None and self._may_nest(record.row)):
            config = self._config
            found = self._by_keys[keys] = Columns(
                self._choose(record, "prompt", config.prompt_column, _PROMPT_NAMES) if self._wants_prompt else None,
                self._choose(record, "answer", config.answer_column, _ANSWER_NAMES) if self._wants_answer else None,
                next((column for (name,) in _SOURCE_NAMES for column in find_column(record.row, name)), None),
            )
        return found

    def missing(self, record: SourceRow, role: str) -> str:
        """Why a row has no prompt or answer."""
        place, names = record.place, list(map(str, record.row))
        if (place.file, role) in self._first:
            return f"{place} has nothing in its column {self._first[place.file, role][1]}. Fill it, or remove the row."
        if chosen := getattr(self._config, f"{role}_column"):
            return (
                f"data.{role}_column is {chosen}, but {place} has only {excerpt(names)}.{did_you_mean(chosen, names)}"
            )
        return f"{place} has no {role} column among {excerpt(names)}. Add one, or name it with data.{role}_column."

    def _may_nest(self, row: Row) -> bool:
        return "reward_model" in row or "." in (self._config.answer_column or "")

    def _choose(
        self, record: SourceRow, role: str, chosen: str | None, usual: Sequence[Sequence[str]]
    ) -> Column | None:
        tiers = (
            [c for name in names for c in find_column(record.row, name)] for names in ([[chosen]] if chosen else usual)
        )
        if not (found := next(filter(None, tiers), None)):
            return None
        names = [".".join(column) for column in found]
        if len(found) > 1:
            raise InputError(
                f"{record.place} has the columns {' and '.join(names)}, and either could be the {role}. "
                f"Choose one, as in data.{role}_column={names[0]}."
            )
        place, name = self._first.setdefault((record.place.file, role), (record.place, names[0]))
        if plain_name(name) != plain_name(names[0]):
            raise InputError(
                f"{record.place} would take its {role} from the column {names[0]}, but {place} from {name}. Give all "
                "rows the same columns."
            )
        return found[0]
