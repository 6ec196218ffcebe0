"""Collecting what is wrong or notable in many rows, so that one message reports all of them."""

import itertools
from dataclasses import dataclass, field

from rollgrove.data.records import RowLocation
from rollgrove.utils.text import pluralize

_MAX_NAMED_RANGES = 500
_MAX_EXAMPLES = 10
_MAX_NOTICES = 20


@dataclass
class RowSet:
    """The locations of some rows. Consecutive rows are kept as one range."""

    count: int = 0
    _ranges: list[tuple[RowLocation, int]] = field(default_factory=list)
    """The first row of each range, and the number of its last row."""
    _num_unnamed: int = 0

    def add(self, location: RowLocation) -> None:
        self.count += 1
        if self._ranges:
            first, last_number = self._ranges[-1]
            if location.file == first.file and location.number == last_number + 1:
                self._ranges[-1] = (first, location.number)
                return
        if len(self._ranges) < _MAX_NAMED_RANGES:
            self._ranges.append((location, location.number))
        else:
            self._num_unnamed += 1

    @property
    def first(self) -> RowLocation:
        return self._ranges[0][0]

    def __str__(self) -> str:
        """Return a text such as "a.jsonl, lines 3, 7-9; b.csv, line 2"."""
        files = []
        ordered = sorted(self._ranges, key=lambda entry: entry[0])
        for (file, unit), ranges in itertools.groupby(ordered, key=lambda entry: (entry[0].file, entry[0].unit)):
            numbers = ", ".join(_format_range(first.number, last_number) for first, last_number in ranges)
            suffix = "" if numbers.isdigit() else "s"
            files.append(f"{file}, {unit}{suffix} {numbers}")
        if self._num_unnamed:
            files.append(f"and {self._num_unnamed:,} more")
        return "; ".join(files)


def _format_range(first: int, last: int) -> str:
    return ", ".join(map(str, range(first, last + 1))) if last - first < 5 else f"{first}-{last}"


@dataclass
class RowFaults:
    """The rows that can't be used, with one example of each of the first few faults."""

    rows: RowSet = field(default_factory=RowSet)
    _examples: dict[str, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.rows.count

    def add(self, location: RowLocation, message: str) -> None:
        """Record a fault. `message` is a whole sentence, which names the location."""
        self.rows.add(location)
        if len(self._examples) < _MAX_EXAMPLES:
            self._examples.setdefault(message.replace(str(location), ""), message)

    @property
    def examples(self) -> list[str]:
        return list(self._examples.values())

    def describe(self, key: str) -> str:
        """Return the text of an error. `key` is `data.train` or `data.eval`."""
        if len(self) == 1:
            return self.examples[0]
        heading = f"{key} has {pluralize(len(self), 'row')} that can't be used ({self.rows}):"
        return "\n  ".join([heading, *self.examples])


@dataclass
class RowNotes:
    """The facts about rows that the user is told before a run, each with the rows that it applies to."""

    _rows: dict[str, RowSet] = field(default_factory=dict)

    def add(self, location: RowLocation, note: str) -> None:
        if note in self._rows or len(self._rows) < _MAX_NOTICES:
            self._rows.setdefault(note, RowSet()).add(location)

    def notices(self, key: str) -> list[str]:
        return [
            f"in {pluralize(rows.count, 'row')} of {key} (first at {rows.first}), {note}"
            for note, rows in self._rows.items()
        ]
