"""Small adapters for the tracker libraries. All calls to an adapter come from that tracker's own thread."""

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
    """The description of a run that a tracker gets."""

    id: str
    """An id that stays the same when the run is resumed."""
    name: str
    project: str | None
    settings: Mapping[str, Any]
    """The config by dotted key, without secrets."""
    folder: Path

    def project_name(self, env_variable: str) -> str:
        """Return `log.project`, or else the value of the tracker's own environment variable, or else "rollgrove"."""
        return self.project or os.environ.get(env_variable) or "rollgrove"


class Backend(Protocol):
    """An open run in one tracker."""

    next_step: int
    """The first step that the tracker did not have when it was opened. Logging continues from there."""

    def log(self, step: int, values: Mapping[str, float]) -> None: ...

    def close(self, failed: bool) -> None: ...


class TensorBoard:
    """TensorBoard event files in the run folder.

    The files are rewritten from step 0 on every start, so they never hold a step that a resume has discarded.
    """

    next_step = 0

    def __init__(self, run: TrackedRun) -> None:
        from torch.utils.tensorboard import SummaryWriter

        folder = run.folder / "tensorboard"
        for old_file in folder.glob("events.out.tfevents.*.rollgrove"):
            old_file.unlink()
        self._writer = SummaryWriter(str(folder), purge_step=0, filename_suffix=".rollgrove")

    def log(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def close(self, failed: bool) -> None:
        self._writer.close()


class WeightsAndBiases:
    """A W&B run. If the user's script has started one, that run is used, and is left open for the script."""

    # In the script's run, W&B's own step counter belongs to the script. Curves then use this metric as their x-axis.
    _STEP_METRIC = "rollgrove_step"

    def __init__(self, run: TrackedRun) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self._owns_run = wandb.run is None
        is_online = self._owns_run and wandb.setup().settings.mode not in ("offline", "dryrun", "disabled")
        if is_online and not wandb.login(prompt=False, verify=False):
            raise PermissionError("not logged in. Run `wandb login`, or set WANDB_MODE=offline")
        self._run = wandb.run or wandb.init(
            project=run.project_name("WANDB_PROJECT"),
            name=run.name,
            id=run.id,
            resume="allow",
            reinit="create_new",
            # Don't upload the console output or the command line, since they can hold secrets.
            settings=wandb.Settings(console="off", x_disable_meta=True, quiet=True),
        )
        self._run.config.update(dict(run.settings), allow_val_change=True)
        if self._owns_run:
            self.next_step = self._run.step
        else:
            self.next_step = self._run.summary.get(self._STEP_METRIC, -1) + 1
        self._defined_metrics: set[str] = set()

    def log(self, step: int, values: Mapping[str, float]) -> None:
        if self._owns_run:
            self._run.log(dict(values), step=step, commit=True)
            return
        for name in values.keys() - self._defined_metrics:
            self._run.define_metric(name, step_metric=self._STEP_METRIC)
            self._defined_metrics.add(name)
        self._run.log({**values, self._STEP_METRIC: step})

    def close(self, failed: bool) -> None:
        if self._owns_run:
            self._run.finish(exit_code=int(failed))


class MLflow:
    """An MLflow run. After a resume, it is found again by a tag that holds the run's id."""

    _ID_TAG = "rollgrove_id"
    # MLflow's own limits.
    _MAX_PARAMS_PER_BATCH = 100
    _MAX_PARAM_CHARS = 6000
    _MAX_METRIC_NAME_CHARS = 250

    def __init__(self, run: TrackedRun) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient
        from mlflow.entities import Param

        client = MlflowClient()
        experiment_name = run.project_name("MLFLOW_EXPERIMENT_NAME")
        experiment = client.get_experiment_by_name(experiment_name)
        experiment_id = experiment.experiment_id if experiment else client.create_experiment(experiment_name)
        existing_runs = client.search_runs([experiment_id], f"tags.{self._ID_TAG} = '{run.id}'")
        if existing_runs:
            mlflow_run = existing_runs[0]
        else:
            mlflow_run = client.create_run(experiment_id, tags={self._ID_TAG: run.id}, run_name=run.name)
        self._client = client
        self._id = mlflow_run.info.run_id
        self.next_step = int(mlflow_run.data.metrics.get("step", -1)) + 1
        client.update_run(self._id, "RUNNING")

        # MLflow can't change a parameter, so each one keeps the value that it had when the run first started.
        new_params = []
        for key, value in run.settings.items():
            text = value if isinstance(value, str) else json.dumps(value)
            if key not in mlflow_run.data.params:
                new_params.append(Param(key, text[: self._MAX_PARAM_CHARS]))
        for start in range(0, len(new_params), self._MAX_PARAMS_PER_BATCH):
            client.log_batch(self._id, params=new_params[start : start + self._MAX_PARAMS_PER_BATCH])

    def log(self, step: int, values: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        timestamp_ms = time.time_ns() // 10**6
        # MLflow allows few special characters in a name, so pass@1 becomes pass_at_1.
        renamed = {re.sub(r"[^\w/ -]", "_", name.replace("@", "_at_")): value for name, value in values.items()}
        renamed["step"] = step  # a resumed run reads `next_step` from this metric
        metrics = [
            Metric(name[: self._MAX_METRIC_NAME_CHARS], value, timestamp_ms, step) for name, value in renamed.items()
        ]
        self._client.log_batch(self._id, metrics, synchronous=True)

    def close(self, failed: bool) -> None:
        self._client.set_terminated(self._id, "FAILED" if failed else "FINISHED")


class Trackio:
    """A Trackio run. Trackio resumes a run by its name alone, so the name gets a part of the run's id as a suffix."""

    def __init__(self, run: TrackedRun) -> None:
        import trackio

        project = run.project_name("TRACKIO_PROJECT")
        name = f"{run.name}-{run.id[:6]}"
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
