"""The run folder. docs/formats.md describes its files.

A run's "plan" is the entry of run.json that describes it: counts such as its steps, and a hash of its training data.
"""

import asyncio
import contextlib
import logging
import os
import re
import shutil
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from rollgrove.config import Config
from rollgrove.config.yaml_text import dump_yaml
from rollgrove.errors import InputError
from rollgrove.runs import files, identity
from rollgrove.runs.best import expired_checkpoints, read_intact_best, remove_best
from rollgrove.runs.checkpoints import (
    CHECKSUMS_FILE,
    Checkpoint,
    newest_intact,
    read_checkpoint,
    read_checksums,
    write_checksums,
    write_state,
)
from rollgrove.runs.lock import LOCK_NAME, locked
from rollgrove.runs.parent import read_parent
from rollgrove.runs.prompt_scores import PROMPT_SCORES_FOLDER
from rollgrove.runs.samples import DecodeFn, sample_lines
from rollgrove.types import Group, Metrics
from rollgrove.utils.checksums import Checksums, checksum_of_file, first_mismatch
from rollgrove.utils.redaction import Redactor, without_secrets
from rollgrove.utils.text import error_summary, excerpt, pluralize

__all__ = ["FOLDER_FORMAT", "Checkpoint", "RunFolder", "read_checkpoint", "writable_folder", "write_config"]

logger = logging.getLogger(__name__)

FOLDER_FORMAT = 2
# Format 2 adds `stage`, without which a reader would train the wrong weights. Every other run still has format 1.
_FORMAT_WITHOUT_STAGE = 1
_STEP_NAME = re.compile(r"step-(\d+)(\.jsonl?)?")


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
        self.initial_weights = path / "initial_weights"
        """In a later stage, the copy of the weights that it begins with."""
        self.logs = path / "logs"
        self.scratch = files.temporary_path(path / "sync")
        """A temporary folder for weight sync, which exists only while the run is active."""
        self.report = path / "report.html"
        self.damage_warnings: list[str] = []
        """A warning for each damaged file that the latest call of `begin` has found."""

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
            self.check_is_empty()
            return None

        has_model = self.model.exists() or self.adapter.exists()
        has_checkpoint = bool(self.list_steps("checkpoints"))
        has_steps = any(record["step"] for record in self.history(skip_damaged=True))
        parent = read_parent(run_info)
        if parent and not has_model and not has_checkpoint:
            raise InputError(
                f"output is {self.path}, which is a branch without a checkpoint to resume from. Start it again with "
                f"--from {parent.path}:{parent.step}."
            )
        if not has_model and not has_checkpoint and not has_steps:
            return None  # nothing was trained yet, so any setting may change

        changes = identity.differences(run_info["experiment"], config)
        if not changes and run_info["plan"]["data_fingerprint"] != data_fingerprint:
            changes = ["data.train has other rows, or they are tokenised differently"]
            if any(task.episode.mcp_servers for task in config.task_configs()):
                changes[0] += ", or the tools of episode.mcp_servers, which the prompts describe, have changed"
        if changes:
            raise InputError(
                f"output is {self.path}, which holds a different experiment: {'; '.join(changes)}. Only run length, "
                "hardware and logging may change on resume. Undo the change, or choose another output. To go on from "
                f"this run with the new settings, also add --from {self.path}."
            )
        if has_model and not has_checkpoint:
            raise InputError(
                f"output is {self.path}, which holds a trained model but no checkpoint to resume from. Choose another "
                f"output; {self._export_as_setting()} trains that model further."
            )
        return dict(run_info["plan"])

    def check_is_empty(self) -> None:
        """Raise if a folder without a run has any files."""
        if any(path.name != LOCK_NAME and not files.is_temporary(path) for path in self.path.glob("*")):
            raise InputError(
                f"output is {self.path}, which holds files that are not a rollgrove run. Nothing was changed. "
                "Choose a new or empty folder."
            )

    def _export_as_setting(self) -> str:
        """Return the override that starts a new run from what this one has exported."""
        return f"model.path={self.model}" if self.model.exists() else f"model.lora.adapter={self.adapter}"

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
        with files.reporting_write_errors(self.path):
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
        self.damage_warnings = self._set_aside_damage(checkpoint) if checkpoint else []
        self.redact = Redactor(config.flat())
        run_info = {
            "format": _FORMAT_WITHOUT_STAGE,
            "experiment": identity.experiment(config),
            "plan": self.redact(plan),
        }
        if plan.get("parent"):
            run_info["parent"] = plan["parent"]
        if plan.get("stage"):
            run_info |= {"format": FOLDER_FORMAT, "stage": plan["stage"]}
        files.write_text(self.path / "run.json", files.to_json(run_info, indent=2))
        write_config(self.path, config)

        files.remove(self.path / "summary.json")
        best = read_intact_best(self.path)
        if best is None or best.step not in dict(self.list_steps("checkpoints")):
            remove_best(self.path)  # The loop selects again, from the checkpoints that are left.
        last_step = checkpoint.step if checkpoint else -1
        self.rewrite_metrics([record for record in self.history(skip_damaged=True) if record["step"] <= last_step])
        warnings = [warning for warning in self.warnings(skip_damaged=True) if warning["step"] <= last_step]
        warnings = [warning for warning in warnings if warning["kind"] != "export"]  # the model is exported again
        files.write_lines(self.path / "warnings.jsonl", warnings)
        for kind in ("rollouts", "eval", PROMPT_SCORES_FOLDER):
            for step, path in self.list_steps(kind):
                if step > last_step:
                    files.remove(path)

    def _set_aside_damage(self, checkpoint: Checkpoint) -> list[str]:
        """Keep each damaged file under a name that the resumed run does not use, and return a warning for each."""
        warnings = []
        for path, damage in checkpoint.skipped:
            kept = files.set_aside(path)
            warnings.append(f"{damage}. It is kept as {kept.name}, and the run resumes after step {checkpoint.step}.")

        for name in self.damaged_logs():
            # A copy, so that the intact lines are not lost if the run is killed before it has written them again.
            kept = files.unused_damaged_name(self.path / name)
            with files.reporting_write_errors(kept):
                shutil.copy(self.path / name, kept)
            warnings.append(f"{name} has damaged lines, which are left out. The whole file is kept as {kept.name}.")

        logged_steps = {record["step"] for record in self.history(skip_damaged=True)}
        lost_steps = set(range(1, checkpoint.step)) - logged_steps
        if lost_steps:
            warnings.append(
                f"metrics.jsonl has lost {pluralize(len(lost_steps), 'step')}, from step {min(lost_steps)} on. The "
                "weights are not affected, but the curves and the totals lack them."
            )

        trackers = self.path / "trackers.json"
        try:
            files.read_object(trackers)
            is_damaged = trackers.exists() and not trackers.stat().st_size
        except InputError:
            is_damaged = True
        if is_damaged:
            kept = files.set_aside(trackers)
            warnings.append(f"trackers.json is damaged, so the trackers get a new run. It is kept as {kept.name}.")
        return warnings

    def damaged_logs(self) -> list[str]:
        """Return the names of the JSONL logs that have a line which can't be read."""
        names = []
        for name in ("metrics.jsonl", "warnings.jsonl"):
            try:
                files.read_lines(self.path / name)
            except InputError:
                names.append(name)
        return names

    def history(self, *, skip_damaged: bool = False) -> list[dict[str, Any]]:
        """Return the metrics records of all logged steps."""
        return files.read_lines(self.path / "metrics.jsonl", skip_damaged=skip_damaged)

    def warnings(self, *, skip_damaged: bool = False) -> list[dict[str, Any]]:
        return files.read_lines(self.path / "warnings.jsonl", skip_damaged=skip_damaged)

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
            files.write_text(self.samples_path(kind, step), lines)

    def latest_checkpoint(self) -> Checkpoint | None:
        """Return the newest intact checkpoint, or None if none was saved. Raise if all are damaged."""
        checkpoints = self.list_steps("checkpoints")
        if not checkpoints:
            return None
        advice = f"Restore one from a copy into {self.path / 'checkpoints'}, or start again with another output."
        if self.model.exists() or self.adapter.exists():
            advice += f" There, {self._export_as_setting()} trains the exported weights further."
        return newest_intact(checkpoints, advice)

    async def save_checkpoint(
        self,
        step: int,
        metrics: Metrics,
        state: Mapping[str, Any],
        write: Callable[[Path], Awaitable[Checksums]],
        keep: int | None,
    ) -> Checkpoint:
        """Save a checkpoint atomically, then remove all but the newest `keep` and the best.

        `write` stores the tensors, and returns the checksums of their files.
        """
        checkpoint = Checkpoint(self.checkpoint_path(step), step, metrics, state)
        with files.new_folder(checkpoint.path) as folder:
            checksums = await write(folder)
            # Flush in a thread, so that the event loop can keep receiving the rewards of later steps.
            await asyncio.to_thread(files.sync_all, folder)
            write_state(folder, checkpoint, checksums)
        logger.info("saved the checkpoint %s", checkpoint.path)
        await self.prune_checkpoints(keep)
        return checkpoint

    async def prune_checkpoints(self, keep: int | None) -> None:
        """Remove all checkpoints but the newest `keep`, and the one that best.json names."""
        for path in expired_checkpoints(dict(self.list_steps("checkpoints")), keep, read_intact_best(self.path)):
            logger.debug("removing the old checkpoint %s", path)
            await asyncio.to_thread(files.remove, path)

    async def save_exports(self, names: Sequence[str], write: Callable[[str, Path], Awaitable[None]]) -> None:
        """Write each export (`model`, `adapter`) atomically, by calling `write(name, folder)`."""
        files.remove(self.path / CHECKSUMS_FILE)
        for name in names:
            with files.new_folder(self.path / name) as folder:
                await write(name, folder)
            logger.info("exported %s", self.path / name)
        if self.model.name not in names:
            # A merged model from an earlier step would be mistaken for the current one.
            files.remove(self.model)
        await asyncio.to_thread(self._write_export_checksums, names)

    def _write_export_checksums(self, names: Sequence[str]) -> None:
        # transformers and peft write these files, so they have to be read back. Only the weights are listed, because
        # users do edit a model's settings.
        paths = [path for name in names for path in sorted((self.path / name).glob("*.safetensors"))]
        checksums = {str(path.relative_to(self.path)): checksum_of_file(path) for path in paths}
        write_checksums(self.path / CHECKSUMS_FILE, checksums)

    def verify_export(self, export: Path) -> None:
        """Raise if the weights in `export`, which is `self.model` or `self.adapter`, are not as they were written."""
        if not (self.path / CHECKSUMS_FILE).exists():  # the first release wrote none
            return
        try:
            checksums = read_checksums(self.path / CHECKSUMS_FILE)
            in_export = {name: entry for name, entry in checksums.items() if name.startswith(f"{export.name}/")}
            problem = first_mismatch(self.path, in_export)
        except files.DamagedFile as error:
            problem = error.problem
        if problem:
            raise InputError(
                f"{export} is damaged, or was changed after training: {problem}. To export it again from the last "
                f"checkpoint, resume the run: rollgrove train {self.path}. To use it as it is, remove "
                f"{self.path / CHECKSUMS_FILE}."
            )

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        files.write_text(self.path / "summary.json", files.to_json(dict(summary), indent=2))

    def checkpoint_path(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:06}"

    def samples_path(self, kind: str, step: int) -> Path:
        """Return the file of a step's samples. `kind` is the name of their folder: `rollouts` or `eval`."""
        return self.path / kind / f"step-{step:06}.jsonl"

    def list_steps(self, kind: str) -> list[tuple[int, Path]]:
        """Return (step, path) for each entry of a subfolder, such as `checkpoints` or `eval`, sorted by step."""
        steps = []
        for path in (self.path / kind).glob("step-*"):
            match = _STEP_NAME.fullmatch(path.name)
            if match:
                steps.append((int(match[1]), path))
        return sorted(steps)
