"""`compare` itself, and its result."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Protocol

from rollgrove.errors import InputError
from rollgrove.monitor.comparison.paired import paired_differences
from rollgrove.monitor.comparison.results import ComparedRun, PairedDifference
from rollgrove.monitor.comparison.settings import differing_settings
from rollgrove.monitor.comparison.sources import read_source
from rollgrove.monitor.comparison.text import describe_comparison
from rollgrove.utils.text import excerpt, pluralize

COMPARISON_FORMAT = 1
# With fewer prompts, the interval's coverage can be far from 95%.
_FEW_PROMPTS = 20


class _HasPath(Protocol):
    """The result of `train` or of `evaluate`."""

    @property
    def path(self) -> Path: ...


RunArgument = str | os.PathLike[str] | _HasPath


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. Printing it gives the text of `rollgrove compare`."""

    runs: list[ComparedRun]
    settings: dict[str, list[Any]]
    """Each setting that differs, with its value in each run. Changed code and data are here too, as hashes."""
    differences: list[PairedDifference]
    """The differences between each later run and the first."""
    notes: list[str]
    """What limits the meaning of these numbers, and why any are missing."""
    _setting_texts: dict[str, list[str]] = field(repr=False)

    def as_json(self) -> dict[str, Any]:
        """Return what `rollgrove compare --json` prints."""
        return {
            "format": COMPARISON_FORMAT,
            "runs": [asdict(run) | {"path": str(run.path)} for run in self.runs],
            "settings": self.settings,
            "differences": [asdict(difference) for difference in self.differences],
            "notes": self.notes,
        }

    def __str__(self) -> str:
        return describe_comparison(self.runs, self._setting_texts, self.differences, self.notes)


def compare(*runs: RunArgument | Sequence[RunArgument]) -> Comparison:
    """Compare each of two or more runs with the first. This only reads their folders, and prints nothing.

    A run is `RUN` (its last evaluation), `RUN:STEP`, `RUN:best`, a result folder of `rollgrove eval`, or the result of
    `train` or `evaluate`. The runs can also be passed as one list.
    """
    names = [_name_of(run) for item in runs for run in (item if isinstance(item, list | tuple) else [item])]
    if len(names) < 2:
        raise InputError(
            f"compare needs at least 2 runs, but got {len(names)}. To compare a run with its own start, name both: "
            "RUN:0 RUN."
        )
    sources = [read_source(name) for name in names]
    settings = differing_settings(sources)

    differences = []
    notes = [note for source in sources for note in source.notes]
    for source in sources[1:]:
        of_source, pair_notes = paired_differences(sources[0], source)
        differences += of_source
        notes += pair_notes
    compared_runs = [source.run for source in sources]
    notes += [
        *_loss_notes(compared_runs),
        *_failure_notes(compared_runs),
        *settings.notes,
        *_interval_notes(differences),
    ]
    return Comparison(compared_runs, settings.values, differences, list(dict.fromkeys(notes)), settings.texts)


def _name_of(run: object) -> str:
    path = run if isinstance(run, str | os.PathLike) else getattr(run, "path", None)
    if not isinstance(path, str | os.PathLike) or path == "":
        raise InputError(f"{excerpt(run)} is not a run. Pass the path of a run, or the result of train or evaluate.")
    return os.fsdecode(path)


def _loss_notes(runs: Sequence[ComparedRun]) -> list[str]:
    """Return notes on the held-out loss of SFT runs."""
    with_loss = [run for run in runs if "loss" in run.scores]
    if not with_loss:
        return []
    notes = ["The held-out loss is saved as one mean over all assistant tokens, so it has no paired difference."]
    without_reward = dict.fromkeys(run.name for run in with_loss if "reward" not in run.scores)
    if without_reward:
        notes[0] += (
            f" There are no rewards to pair either in {', '.join(without_reward)}. To get some, run rollgrove eval "
            "with reward.functions, and compare the folders that this writes."
        )
    first = with_loss[0]
    notes += [
        f"The losses of {first.name} and {run.name} may not be comparable. Their eval/test_id differs, so their eval "
        "data, its tokens, their rewards or their eval settings do."
        for run in with_loss
        if run.scores.get("test_id") != first.scores.get("test_id")
    ]
    return notes


def _failure_notes(runs: Sequence[ComparedRun]) -> list[str]:
    return [
        f"{run.name} has {pluralize(run.scores['failed'], 'sample')} on which a reward function failed. They are left "
        "out, and do not count as 0. If the failures depend on the completion, as timeouts can, the scores are biased."
        for run in runs
        if run.scores.get("failed")
    ]


def _interval_notes(differences: Sequence[PairedDifference]) -> list[str]:
    if not differences:
        return []
    notes = []
    if any(difference.prompts < _FEW_PROMPTS for difference in differences):
        notes.append(f"An interval over fewer than {_FEW_PROMPTS} prompts is only a rough guide.")
    if len({(difference.run, difference.task, difference.dataset) for difference in differences}) > 1:
        notes.append("Each interval holds on its own. Among many, about 1 in 20 can exclude zero by chance.")
    notes.append(
        "The interval covers the choice of eval prompts and the noise of sampling. It does not cover the variation of "
        "training from seed to seed. Before you credit a setting with a gain, train with several seeds."
    )
    return notes
