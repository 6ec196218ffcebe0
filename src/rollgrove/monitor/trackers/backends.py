"""Each tracker's library behind one small interface. All calls come from that tracker's own thread."""

import json
import os
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol


@dataclass(frozen=True)
class TrackedRun:
    id: str
    """The same after a resume."""
    name: str
    project: str | None
    settings: Mapping[str, Any]
    folder: Path

    def project_or(self, variable: str) -> str:
        return self.project or os.environ.get(variable) or "rollgrove"


class Backend(Protocol):
    next_step: int
    """The first that it lacked when it was opened."""

    def log(self, step: int, values: Mapping[str, float]) -> None: ...

    def close(self, failed: bool) -> None: ...


class TensorBoard:
    """Its files are ours, so they are written anew, and never hold a step that a resume has undone."""

    next_step = 0

    def __init__(self, run: TrackedRun) -> None:
        from torch.utils.tensorboard import SummaryWriter

        for earlier in (folder := run.folder / "tensorboard").glob("events.out.tfevents.*.rollgrove"):
            earlier.unlink()
        self._writer = SummaryWriter(str(folder), purge_step=0, filename_suffix=".rollgrove")

    def log(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def close(self, failed: bool) -> None:
        self._writer.close()


class WeightsAndBiases:
    _AXIS = "rollgrove_step"

    def __init__(self, run: TrackedRun) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self._is_ours = wandb.run is None  # a program may have begun one, and goes on using it
        uploads = self._is_ours and wandb.setup().settings.mode not in ("offline", "dryrun", "disabled")
        if uploads and not wandb.login(prompt=False, verify=False):
            raise PermissionError("not logged in. Run `wandb login`, or set WANDB_MODE=offline")
        self._run = wandb.run or wandb.init(
            project=run.project_or("WANDB_PROJECT"),
            name=run.name,
            id=run.id,
            resume="allow",
            reinit="create_new",
            # The terminal's text and the command line can hold secrets.
            settings=wandb.Settings(console="off", x_disable_meta=True, quiet=True),
        )
        self._run.config.update(dict(run.settings), allow_val_change=True)
        self.next_step = self._run.step if self._is_ours else self._run.summary.get(self._AXIS, -1) + 1
        self._defined: set[str] = set()

    def log(self, step: int, values: Mapping[str, float]) -> None:
        if self._is_ours:
            self._run.log(dict(values), step=step, commit=True)
            return
        for name in values.keys() - self._defined:  # W&B's own step is the program's
            self._run.define_metric(name, step_metric=self._AXIS)
            self._defined.add(name)
        self._run.log({**values, self._AXIS: step})

    def close(self, failed: bool) -> None:
        if self._is_ours:
            self._run.finish(int(failed))


class MLflow:
    _TAG, _BATCH, _LONGEST_SETTING = "rollgrove_id", 100, 6000

    def __init__(self, run: TrackedRun) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient
        from mlflow.entities import Param

        client = self._client = MlflowClient()
        found = client.get_experiment_by_name(name := run.project_or("MLFLOW_EXPERIMENT_NAME"))
        experiment = found.experiment_id if found else client.create_experiment(name)
        earlier = client.search_runs([experiment], f"tags.{self._TAG} = '{run.id}'")
        own = earlier[0] if earlier else client.create_run(experiment, tags={self._TAG: run.id}, run_name=run.name)
        self._id, self.next_step = own.info.run_id, int(own.data.metrics.get("step", -1)) + 1
        client.update_run(self._id, "RUNNING")
        texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in run.settings.items()}
        # A parameter can't be changed, so it stays that of the run's beginning.
        new = [Param(key, text[: self._LONGEST_SETTING]) for key, text in texts.items() if key not in own.data.params]
        for start in range(0, len(new), self._BATCH):
            client.log_batch(self._id, params=new[start : start + self._BATCH])

    def log(self, step: int, values: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        now = time.time_ns() // 10**6
        named = {re.sub(r"[^\w/ -]", "_", name.replace("@", "_at_")): value for name, value in values.items()}
        metrics = [Metric(name[:250], value, now, step) for name, value in (named | {"step": step}).items()]
        self._client.log_batch(self._id, metrics, synchronous=True)

    def close(self, failed: bool) -> None:
        self._client.set_terminated(self._id, "FAILED" if failed else "FINISHED")


class Trackio:
    def __init__(self, run: TrackedRun) -> None:
        import trackio

        project, name = run.project_or("TRACKIO_PROJECT"), f"{run.name}-{run.id[:6]}"  # it resumes by the name alone
        self._run = trackio.init(project, name, config=dict(run.settings), resume="allow", embed=False)
        self.next_step = getattr(self._run, "_next_step", 0)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log(dict(values), step)

    def close(self, failed: bool) -> None:
        self._run.finish()


BACKENDS: dict[str, Callable[[TrackedRun], Backend]] = {
    "tensorboard": TensorBoard,
    "wandb": WeightsAndBiases,
    "mlflow": MLflow,
    "trackio": Trackio,
}
