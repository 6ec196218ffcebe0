"""The `checkpoint` and `log` config sections."""

from typing import Annotated, Literal

from rollgrove.config.base import (
    NonEmptyStr,
    NonNegativeFloat,
    NonNegativeInt,
    OneOrMore,
    PositiveFloat,
    PositiveInt,
    Section,
)
from rollgrove.config.best_metric import BestMetric

TrackerName = Literal["tensorboard", "wandb", "mlflow", "trackio"]


class CheckpointConfig(Section):
    """The `checkpoint` section: when resumable checkpoints are saved."""

    every: NonNegativeInt = 10
    """The number of steps between checkpoints (verl: `save_freq`; TRL: `save_steps`). 0 turns off saving by step count.
    The last step is always saved."""
    minutes: PositiveFloat | None = 30.0
    """The time between checkpoints: a step is also saved if it ends this many minutes after the last checkpoint."""
    keep: PositiveInt | None = 2
    """The number of most recent checkpoints to keep (TRL: `save_total_limit`). `null` keeps all."""
    keep_best: NonEmptyStr | None = None
    """A metric, such as `eval/reward`. The step with its best value is saved and kept in addition, as `RUN:best` (TRL:
    `metric_for_best_model`). The highest value is best, or the lowest if the name ends in `loss`. To choose that
    yourself, write `max:` or `min:` before the name."""
    save_model: bool = False
    """Whether each checkpoint also gets a Hugging Face folder, like the run's `model/` and `adapter/` (verl: `hf_model`
    in `save_contents`)."""

    @property
    def best_metric(self) -> BestMetric | None:
        return BestMetric.parse(self.keep_best) if self.keep_best else None


class LogConfig(Section):
    """The `log` section: saved rollouts and experiment trackers."""

    rollout_mb: NonNegativeFloat = 4.0
    """The size limit for the completions that each step saves, in megabytes. Only whole groups are saved. Those with
    the worst reward, the best reward and a failure are always saved. 0 saves none."""
    trackers: Annotated[tuple[TrackerName, ...], OneOrMore] = ()
    """Experiment trackers that also receive the metrics: `tensorboard`, `wandb`, `mlflow` or `trackio`. Each needs the
    extra with the same name (verl: `trainer.logger`; TRL: `report_to`)."""
    project: NonEmptyStr | None = None
    """The project name in trackers, or the experiment name in MLflow. Default: the tracker's environment variable if it
    is set, otherwise `rollgrove`."""
    name: NonEmptyStr | None = None
    """The run name in trackers and reports (verl: `experiment_name`; TRL: `run_name`). Default: the name of the run
    folder."""
