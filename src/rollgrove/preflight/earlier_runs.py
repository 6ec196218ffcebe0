"""The stored runs that a run may continue: the date in their prompts, and whether they had the same training data.

A "version 1" run was begun by the first release, which rendered some prompts differently and stored no date. Its plan
in run.json has no `rendering` entry.
"""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from rollgrove.config import Config
from rollgrove.data.dataset import PromptDataset, TemplateDates
from rollgrove.errors import InputError
from rollgrove.runs import files, identity
from rollgrove.runs.folder import RunFolder
from rollgrove.types import Prompt
from rollgrove.utils.redaction import HIDDEN
from rollgrove.utils.text import pluralize

# The saved samples can take many GB, and reading all of them would delay the start.
_MAX_SAMPLE_BYTES = 200_000_000


@dataclass(frozen=True)
class EarlierRun:
    """A run that has trained, with the two entries of its run.json."""

    folder: RunFolder
    experiment: Mapping[str, Any]
    plan: Mapping[str, Any]

    @property
    def is_version_1(self) -> bool:
        return "rendering" not in self.plan

    @property
    def dates(self) -> TemplateDates | None:
        rendering = self.plan.get("rendering", {})
        if not rendering.get("date"):
            return None
        date = datetime.fromisoformat(rendering["date"])
        return TemplateDates(date, datetime.fromisoformat(rendering["fingerprint_date"]))

    def samples(self) -> Iterator[dict[str, Any]]:
        """Yield the first sample of each group in `rollouts/`. Damaged files are skipped."""
        num_bytes = 0
        for _, path in self.folder.list_steps("rollouts"):
            with contextlib.suppress(InputError):
                yield from (sample for sample in files.read_lines(path) if sample.get("sample") == 0)
            num_bytes += path.stat().st_size
            if num_bytes > _MAX_SAMPLE_BYTES:
                return


def find_earlier_runs(config: Config, run: Path | None = None) -> list[EarlierRun]:
    """Return the run in the folder `run` or `output`. Without either, return this SLURM job's runs of the experiment.

    The name of a SLURM job's folder depends on the data, so it is not known before the prompts are rendered.
    """
    path = run or config.output
    if path:
        return _read_runs([Path(os.path.expanduser(path))])  # noqa: PTH111 (os.path never raises)
    job = os.environ.get("SLURM_JOB_ID")
    runs = _read_runs(sorted(Path("runs").glob(f"slurm-{job}-*"))) if job else []
    return [earlier for earlier in runs if not identity.differences(earlier.experiment, config)]


def _read_runs(paths: Sequence[Path]) -> list[EarlierRun]:
    runs = []
    for path in paths:
        folder = RunFolder(path)
        with contextlib.suppress(InputError):  # `RunFolder.check` reports a damaged folder, if it is the output
            run_info = folder.read_run_info()
            if run_info and (folder.list_steps("checkpoints") or folder.model.exists() or folder.adapter.exists()):
                runs.append(EarlierRun(folder, run_info["experiment"], run_info["plan"]))
    return runs


@dataclass(frozen=True)
class DataMatch:
    """The fingerprints by which a training dataset is known. They are its own, unless version 1 gave it another."""

    dataset: PromptDataset
    stored_fingerprint: str
    """The fingerprint that run.json has if the run trained on this data."""
    first_fingerprint: str
    """The fingerprint with which the run began. The name of a SLURM job's folder hashes it."""
    notices: list[str] = field(default_factory=list)

    @property
    def rendering(self) -> dict[str, str | bool | None]:
        """The entry `rendering` of the plan in run.json."""
        dates = self.dataset.dates
        return {
            "date": dates.prompt.isoformat() if dates else None,
            "fingerprint_date": dates.fingerprint.isoformat() if dates else None,
            "first_fingerprint": self.first_fingerprint,
            **({"reads_images": True} if self.dataset.reads_images else {}),
        }


def match_data(dataset: PromptDataset, earlier_runs: Sequence[EarlierRun]) -> DataMatch:
    """Find the earlier run that trained on this dataset, allowing for what has changed since version 1."""
    fingerprint = dataset.fingerprint
    for run in earlier_runs:
        if run.plan["data_fingerprint"] == fingerprint:
            return DataMatch(dataset, fingerprint, run.plan.get("rendering", {}).get("first_fingerprint", fingerprint))

    version_1_runs = [run for run in earlier_runs if run.is_version_1]
    old_fingerprint = dataset.version_1.fingerprint.hexdigest()
    changes = dataset.version_1.changes
    for run in version_1_runs:
        if run.plan["data_fingerprint"] == old_fingerprint:
            phrases = [phrase for phrase, in_fingerprint in changes.items() if in_fingerprint]
            phrases = phrases or ["the Python objects in the rows are now compared by their content"]
            notice = f"{_describe_changes(run, dataset, phrases)} The rows themselves are the same."
            return DataMatch(dataset, old_fingerprint, old_fingerprint, [notice])

    for run in version_1_runs:
        if not all(changes.values()) and _may_have_same_rows(run, dataset):
            notice = (
                f"{_describe_changes(run, dataset, list(changes))} So the data could be compared only by its number of "
                "rows and with the samples in rollouts/. Make sure that it is the same."
            )
            return DataMatch(dataset, run.plan["data_fingerprint"], run.plan["data_fingerprint"], [notice])
    return DataMatch(dataset, fingerprint, fingerprint)


def _describe_changes(run: EarlierRun, dataset: PromptDataset, phrases: Sequence[str]) -> str:
    text = (
        f"an earlier release began this run, and data.train is now read or rendered differently: {'; '.join(phrases)}."
    )
    if run.plan["prompts"] != len(dataset):
        text += (
            f" That leaves {pluralize(len(dataset), 'prompt')} in place of {run.plan['prompts']:,}, so their order "
            "changes, and this epoch repeats some and skips others."
        )
    return text


def _may_have_same_rows(run: EarlierRun, dataset: PromptDataset) -> bool:
    """Return whether the dataset agrees with all that the run stored about its rows, besides the fingerprint."""
    extra_rows = dataset.version_1.extra_rows
    if run.plan["rows"] != dataset.rows + extra_rows:
        return False
    samples = {sample["row_index"]: sample for sample in run.samples()}
    compared = set()
    matched = set()
    for prompt in dataset if samples else ():
        # Each extra row moved the later ones down by one, and may be among the samples itself.
        for old_index in samples.keys() & range(prompt.row_index, prompt.row_index + extra_rows + 1):
            compared.add(old_index)
            if _may_be_same_row(samples[old_index], prompt):
                matched.add(old_index)
    return len(compared - matched) <= extra_rows


def _may_be_same_row(sample: Mapping[str, Any], prompt: Prompt) -> bool:
    # Under TTRL, a sample's `answer` is the result of the vote.
    is_comparable = isinstance(prompt.answer, str) and "vote" not in sample
    if is_comparable and not _may_be_same_text(sample["answer"] or "", prompt.answer):
        return False
    return _may_be_same_text(sample["prompt"], prompt.text)


def _may_be_same_text(stored: str, text: str) -> bool:
    if HIDDEN in stored:
        return True
    if stored.isascii() or text.isascii():
        return stored == text
    # With another encoding, the same bytes give other letters, but still the same digits.
    return re.findall("[0-9]", stored) == re.findall("[0-9]", text)
