"""The settings and the code that differ between the runs, as the report finds them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rollgrove.monitor.comparison.sources import Source
from rollgrove.monitor.report.aligning import align_runs
from rollgrove.monitor.report.differences import find_differences

_NOT_SET = "(not set)"


@dataclass(frozen=True)
class SettingDifferences:
    """Both mappings have a list for each name, with one item for each run."""

    values: dict[str, list[Any]] = field(default_factory=dict)
    texts: dict[str, list[str]] = field(default_factory=dict)
    """The values for printing. A long one is shortened to the parts that differ."""
    notes: list[str] = field(default_factory=list)


def differing_settings(sources: Sequence[Source]) -> SettingDifferences:
    folders = [source.folder for source in sources]
    found = find_differences(folders)
    settings = [run.settings for run in align_runs(folders)]

    result = SettingDifferences()
    for row in found["rows"]:
        name = row["name"]
        texts = [_NOT_SET] * len(sources)
        values: list[Any] = [None] * len(sources)
        for cell in row["values"]:
            text = "".join(piece for piece, _ in cell["pieces"])
            for index in cell["runs"]:
                texts[index] = text
                # The hash of a function is in no config, and neither is the default of a key that is newer than a run.
                values[index] = settings[index].get(name, None if text == _NOT_SET else text)
        result.texts[name] = texts
        result.values[name] = values

    for note in found["notes"]:
        names = dict.fromkeys(sources[index].run.name for index in note["runs"])
        result.notes.append(f"{', '.join(names)}: {note['text']}")
    return result
