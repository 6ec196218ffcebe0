"""The run folder. docs/formats.md describes its files.

A run's "plan" is the entry of run.json that describes it: counts such as its steps, and a hash of its training data.
"""

import asyncio
import contextlib
import logging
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
from rollgrove.runs.samples import DecodeFn, sample_lines
from rollgrove.types import Group, Metrics
from rollgrove.utils.redaction import Redactor, without_secrets
from rollgrove.utils.text import error_summary, excerpt

logger = logging.getLogger(__name__)

FOLDER_FORMAT = 1
CHECKPOINT_FORMAT = 1
_STEP_NAME = re.compile(r"step-(\d+)(\.jsonl)?")


@dataclass(frozen=True)
class Checkpoint:
    """A saved checkpoint, with the content of its state.json."""

    path: Path
    step: int
    metrics: Metrics
    """The step's metrics record. It is stored here because metrics.jsonl gets it only after saving and evaluating."""
    state: Mapping[str, Any]
    """The training loop's state other than tensors, such as the prompts that were started but not yet trained on."""


def read_checkpoint(step: int, path: Path) -> Checkpoint:
    content = files.read_json(path / "state.json", CHECKPOINT_FORMAT)
    return Checkpoint(path, step, content["metrics"], content["state"])


def writable_folder(output: str | Path) -> Path:
    """Return `output` as an absolute path. Raise if it is not a writable folder and can't be created as one."""
    path = Path(os.path.abspath(os.path.expanduser(output)))  # noqa: PTH100, PTH111 (os.path never raises)
    try:
        path.exists()
    except (OSError, ValueError) as error:
        raise InputError(f"output is {excerpt(str(output))}, which can't be a folder: {error_summary(error)}") from None
    existing = next(ancestor for ancestor in (path, *path.parents) if os.path.lexists(ancestor))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"output is {path}, but {existing} is not a folder that can be written to.")
    return path


def write_config(folder: Path, config: Config) -> None:
    """Write config.yaml, with secrets removed."""
    files.write_text(folder / "config.yaml", dump_yaml(without_secrets(config.for_saving())))


class RunFolder:
    """The files of one run. Creating this object does not touch the disk."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model"
        self.adapter = path / "adapter"
        self.logs = path / "logs"
        self.scratch = files.temporary_path(path / "sync")
        """A temporary folder for weight sync, which exists only while the run is active."""
        self.report = path / "report.html"

    @cached_property
    def redact(self) -> Redactor:
        """The function that hides secrets. It knows those in the environment, and after `begin` those in the config."""
        return Redactor()

    def check(self, config: Config, data_fingerprint: str) -> dict[str, Any] | None:
        """Raise if this config may not write to the folder. `data_fingerprint` is the hash of the training data.

        Returns the stored plan if the folder holds a run to resume. Returns None if training starts from scratch.
        """
        run_info = self.read_run_info()
        if run_info is None:
            if any(path.name != LOCK_NAME and not files.is_temporary(path) for path in self.path.glob("*")):
                raise InputError(
                    f"output is {self.path}, which holds files that are not a rollgrove run. Nothing was changed. "
                    "Choose a new or empty folder."
                )
            return None

        has_model = self.model.exists() or self.adapter.exists()
        has_checkpoint = bool(self.list_steps("checkpoints"))
        if not has_model and not has_checkpoint and not any(record["step"] for record in self.history()):
            return None  # nothing was trained yet, so any setting may change

        changes = identity.differences(run_info["experiment"], config)
        if not changes and run_info["plan"]["data_fingerprint"] != data_fingerprint:
            changes = ["data.train has other rows, or they are tokenised differently"]
        if changes:
            raise InputError(
                f"output is {self.path}, which holds a different experiment: {'; '.join(changes)}. Only run length, "
                "hardware and logging may change on resume. Undo the change, or choose another output."
            )
        if has_model and not has_checkpoint:
            raise InputError(
                f"output is {self.path}, which holds a trained model but no checkpoint to resume from. Choose another "
                f"output; model.path={self.model} trains that model further."
            )
        return dict(run_info["plan"])

    @property
    def has_run(self) -> bool:
        return os.path.isfile(self.path / "run.json")  # noqa: PTH113 (os.path never raises)

    def read_run_info(self) -> dict[str, Any] | None:
        """Return the content of run.json, or None if there is no such file."""
        if not self.has_run:
            return None
        run_info = files.read_json(self.path / "run.json", FOLDER_FORMAT)
        if "experiment" not in run_info or "plan" not in run_info:
            raise InputError(
                f"{self.path} has a run.json that is not rollgrove's. Name a run, or a new or empty folder."
            )
        return run_info

    def summary(self) -> dict[str, Any] | None:
        """Return the content of summary.json. Return None while the run is active, or if it was killed."""
        return files.read_object(self.path / "summary.json")

    def is_finished(self) -> bool:
        summary = self.summary()
        return summary is not None and summary["stop_reason"] not in ("interrupted", "failed")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Create the folder and lock it against other runs. Remove a new folder again if nothing is written to it."""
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
        """Write run.json and config.yaml, and discard everything that was logged after the checkpoint."""
        files.remove_temporaries(self.path)
        self.redact = Redactor(config.flat())
        run_info = {"format": FOLDER_FORMAT, "experiment": identity.experiment(config), "plan": self.redact(plan)}
        files.write_text(self.path / "run.json", files.to_json(run_info, indent=2))
        write_config(self.path, config)

        files.remove(self.path / "summary.json")
        last_step = checkpoint.step if checkpoint else -1
        self.rewrite_metrics([record for record in self.history() if record["step"] <= last_step])
        warnings = [warning for warning in self.warnings() if warning["step"] <= last_step]
        files.write_lines(self.path / "warnings.jsonl", warnings)
        for kind in ("rollouts", "eval"):
            for step, path in self.list_steps(kind):
                if step > last_step:
                    files.remove(path)

    def history(self) -> list[dict[str, Any]]:
        """Return the metrics records of all logged steps."""
        return files.read_lines(self.path / "metrics.jsonl")

    def warnings(self) -> list[dict[str, Any]]:
        return files.read_lines(self.path / "warnings.jsonl")

    def log_metrics(self, record: Metrics) -> None:
        files.append_line(self.path / "metrics.jsonl", record)

    def rewrite_metrics(self, records: Sequence[Metrics]) -> None:
        files.write_lines(self.path / "metrics.jsonl", records)

    def log_warning(self, step: int, kind: str, message: str) -> None:
        files.append_line(self.path / "warnings.jsonl", {"step": step, "kind": kind, "message": message})

    def keep_log(self, log: Path, name: str) -> None:
        """Copy a log file to `logs/name`, with secrets hidden. A failure to copy is ignored."""
        if not self.has_run:
            return  # a folder with logs but no run.json would later be rejected as not being a run
        with contextlib.suppress(OSError):
            self.logs.mkdir(exist_ok=True)
            text = log.read_text("utf-8", errors="replace")
            (self.logs / name).write_text(self.redact(text), "utf-8")

    def log_samples(
        self, kind: str, step: int, groups: Sequence[Group], megabytes: float, decode: DecodeFn | None = None
    ) -> None:
        """Save a step's samples, up to a size limit. `kind` is the subfolder: `rollouts` or `eval`."""
        if megabytes:
            lines = sample_lines(step, groups, megabytes * 1e6, self.redact, decode)
            files.write_text(self.path / kind / f"step-{step:06}.jsonl", lines)

    def latest_checkpoint(self) -> Checkpoint | None:
        checkpoints = self.list_steps("checkpoints")
        if not checkpoints:
            return None
        step, path = checkpoints[-1]
        return read_checkpoint(step, path)

    async def save_checkpoint(
        self,
        step: int,
        metrics: Metrics,
        state: Mapping[str, Any],
        write: Callable[[Path], Awaitable[None]],
        keep: int | None,
    ) -> Checkpoint:
        """Save a checkpoint atomically, then remove all but the newest `keep`. `write` stores the tensors."""
        checkpoint = Checkpoint(self.path / "checkpoints" / f"step-{step:06}", step, metrics, state)
        with files.new_folder(checkpoint.path) as folder:
            await write(folder)
            # Flush in a thread, so that the event loop can keep receiving the rewards of later steps.
            await asyncio.to_thread(files.sync_all, folder)
            content = {"format": CHECKPOINT_FORMAT, "step": step, "metrics": metrics, "state": state}
            (folder / "state.json").write_text(files.to_json(content))
        logger.info("saved the checkpoint %s", checkpoint.path)

        if keep:
            for _, path in self.list_steps("checkpoints")[:-keep]:
                logger.debug("removing the old checkpoint %s", path)
                await asyncio.to_thread(files.remove, path)
        return checkpoint

    async def save_exports(self, names: Sequence[str], write: Callable[[str, Path], Awaitable[None]]) -> None:
        """Write each export (`model`, `adapter`) atomically, by calling `write(name, folder)`."""
        for name in names:
            with files.new_folder(self.path / name) as folder:
                await write(name, folder)
            logger.info("exported %s", self.path / name)
        if self.model.name not in names:
            # A merged model from an earlier step would be mistaken for the current one.
            files.remove(self.model)

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        files.write_text(self.path / "summary.json", files.to_json(dict(summary), indent=2))

    def list_steps(self, kind: str) -> list[tuple[int, Path]]:
        """Return (step, path) for each entry of the subfolder `checkpoints`, `rollouts` or `eval`, sorted by step."""
        steps = []
        for path in (self.path / kind).glob("step-*"):
            match = _STEP_NAME.fullmatch(path.name)
            if match:
                steps.append((int(match[1]), path))
        return sorted(steps)
