"""The run folder. docs/formats.md describes its files."""

import asyncio
import contextlib
import os
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rollgrove.config import Config
from rollgrove.config.yaml_text import dump_yaml
from rollgrove.errors import InputError
from rollgrove.runs import files, identity
from rollgrove.runs.lock import LOCK_NAME, locked
from rollgrove.runs.samples import sample_lines
from rollgrove.types import Group, Metrics
from rollgrove.utils.redaction import Redactor, without_secrets
from rollgrove.utils.text import error_summary, excerpt

FOLDER_FORMAT = 1
CHECKPOINT_FORMAT = 1
_STEP_NAME = re.compile(r"step-(\d+)(\.jsonl)?")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    metrics: Metrics
    """The step's own line, which is written only after its checkpoint and its evaluation."""
    state: Mapping[str, Any]
    """What the loop's other parts remember."""


def read_checkpoint(step: int, path: Path) -> Checkpoint:
    content = files.read_json(path / "state.json", CHECKPOINT_FORMAT)
    return Checkpoint(path, step, content["metrics"], content["state"])


def writable_folder(output: str | Path) -> Path:
    """The absolute path, if a folder can be there."""
    path = Path(os.path.abspath(os.path.expanduser(output)))  # noqa: PTH100, PTH111 (they never raise)
    try:
        path.exists()
    except (OSError, ValueError) as error:
        raise InputError(f"output is {excerpt(str(output))}, which can't be a folder: {error_summary(error)}") from None
    existing = next(each for each in (path, *path.parents) if os.path.lexists(each))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"output is {path}, but {existing} is not a folder that can be written to.")
    return path


def write_config(folder: Path, config: Config) -> None:
    files.write_text(folder / "config.yaml", dump_yaml(without_secrets(config.for_saving())))


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model"
        self.adapter = path / "adapter"
        self.logs = path / "logs"
        self.scratch = files.temporary_path(path / "sync")
        """For files that last only as long as the run."""
        self.report = path / "report.html"

    @cached_property
    def redact(self) -> Redactor:
        """Until the run begins, it knows only the environment's secrets."""
        return Redactor()

    def check(self, config: Config, data_fingerprint: str) -> dict[str, Any] | None:
        """Refuse a folder that this config may not write to. Returns the plan of the run there, if it has trained."""
        if (record := self.record()) is None:
            if any(path.name != LOCK_NAME and not files.is_temporary(path) for path in self.path.glob("*")):
                raise InputError(
                    f"output is {self.path}, which holds files that are not a rollgrove run. Nothing was changed. "
                    "Choose a new or empty folder."
                )
            return None
        trained = self.model.exists() or self.adapter.exists()
        if not self.list_steps("checkpoints") and not trained and not any(m["step"] for m in self.history()):
            return None
        changes = identity.differences(record["experiment"], config)
        if not changes and record["plan"]["data_fingerprint"] != data_fingerprint:
            changes = ["data.train has other rows, or they are tokenised differently"]
        if changes:
            raise InputError(
                f"output is {self.path}, which holds a different experiment: {'; '.join(changes)}. Only run length, "
                "placement and logging may change on resume. Undo the change, or choose another output."
            )
        if trained and not self.list_steps("checkpoints"):
            raise InputError(
                f"output is {self.path}, which holds a trained model but no checkpoint to resume from. Choose another "
                f"output; model.path={self.model} trains that model further."
            )
        return dict(record["plan"])

    @property
    def has_run(self) -> bool:
        return os.path.isfile(self.path / "run.json")  # noqa: PTH113 (it never raises)

    def record(self) -> dict[str, Any] | None:
        if not self.has_run:
            return None
        if not {"experiment", "plan"} <= (record := files.read_json(self.path / "run.json", FOLDER_FORMAT)).keys():
            raise InputError(
                f"{self.path} has a run.json that is not rollgrove's. Name a run, or a new or empty folder."
            )
        return record

    def summary(self) -> dict[str, Any] | None:
        """None while the run goes on, and after it was killed."""
        return files.read_object(self.path / "summary.json")

    def is_finished(self) -> bool:
        return (summary := self.summary()) is not None and summary["stop_reason"] not in ("interrupted", "failed")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Create the folder, and keep other runs out. Take it away again if nothing gets written."""
        existed = self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        with locked(self.path):
            try:
                yield
            finally:
                if not existed and [path.name for path in self.path.iterdir()] == [LOCK_NAME]:
                    with contextlib.suppress(OSError):  # NFS keeps a folder while a file in it is open
                        (self.path / LOCK_NAME).unlink()
                        self.path.rmdir()

    def begin(self, config: Config, plan: Mapping[str, Any], checkpoint: Checkpoint | None) -> None:
        """Record the settings, and forget all that happened after the checkpoint."""
        files.remove_temporaries(self.path)
        self.redact = Redactor(config.flat())
        record = {"format": FOLDER_FORMAT, "experiment": identity.experiment(config), "plan": self.redact(plan)}
        files.write_text(self.path / "run.json", files.to_json(record, indent=2))
        write_config(self.path, config)
        files.remove(self.path / "summary.json")
        last = checkpoint.step if checkpoint else -1
        self.rewrite_metrics([line for line in self.history() if line["step"] <= last])
        files.write_lines(self.path / "warnings.jsonl", [line for line in self.warnings() if line["step"] <= last])
        for kind in ("rollouts", "eval"):
            for step, path in self.list_steps(kind):
                if step > last:
                    files.remove(path)

    def history(self) -> list[dict[str, Any]]:
        return files.read_lines(self.path / "metrics.jsonl")

    def warnings(self) -> list[dict[str, Any]]:
        return files.read_lines(self.path / "warnings.jsonl")

    def log_metrics(self, line: Metrics) -> None:
        files.append_line(self.path / "metrics.jsonl", line)

    def rewrite_metrics(self, lines: Sequence[Metrics]) -> None:
        files.write_lines(self.path / "metrics.jsonl", lines)

    def log_warning(self, step: int, kind: str, message: str) -> None:
        files.append_line(self.path / "warnings.jsonl", {"step": step, "kind": kind, "message": message})

    def keep_log(self, log: Path, name: str) -> None:
        if self.has_run:  # without it, the folder would look like someone else's
            with contextlib.suppress(OSError):
                self.logs.mkdir(exist_ok=True)
                (self.logs / name).write_text(self.redact(log.read_text("utf-8", "replace")), "utf-8")

    def log_samples(self, kind: str, step: int, groups: Sequence[Group], megabytes: float) -> None:
        if megabytes:
            lines = sample_lines(step, groups, megabytes * 1e6, self.redact)
            files.write_text(self.path / kind / f"step-{step:06}.jsonl", lines)

    def latest_checkpoint(self) -> Checkpoint | None:
        return read_checkpoint(*saved[-1]) if (saved := self.list_steps("checkpoints")) else None

    async def save_checkpoint(
        self,
        step: int,
        metrics: Metrics,
        state: Mapping[str, Any],
        write: Callable[[Path], Awaitable[None]],
        keep: int | None,
    ) -> Checkpoint:
        saved = Checkpoint(self.path / "checkpoints" / f"step-{step:06}", step, metrics, state)
        with files.new_folder(saved.path) as folder:
            await write(folder)
            await asyncio.to_thread(files.sync_all, folder)  # meanwhile the rewards of later steps must be heard
            content = {"format": CHECKPOINT_FORMAT, "step": step, "metrics": metrics, "state": state}
            (folder / "state.json").write_text(files.to_json(content))
        for _, path in self.list_steps("checkpoints")[:-keep] if keep else ():
            await asyncio.to_thread(files.remove, path)
        return saved

    async def save_exports(self, names: Sequence[str], write: Callable[[str, Path], Awaitable[None]]) -> None:
        for name in names:
            with files.new_folder(self.path / name) as folder:
                await write(name, folder)
        if self.model.name not in names:  # one that was merged at an earlier step would pass for this one's
            files.remove(self.model)

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        files.write_text(self.path / "summary.json", files.to_json(dict(summary), indent=2))

    def list_steps(self, kind: str) -> list[tuple[int, Path]]:
        """The steps in `checkpoints`, `rollouts` or `eval`, in order."""
        matches = ((_STEP_NAME.fullmatch(path.name), path) for path in (self.path / kind).glob("step-*"))
        return sorted((int(match[1]), path) for match, path in matches if match)
