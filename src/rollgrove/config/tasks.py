"""An entry of the `tasks` config list."""

from rollgrove.config.base import NonEmptyStr, PositiveFloat, Section


class TaskConfig(Section):
    """An entry of `tasks`: one dataset of a mix, with its own rewards."""

    name: NonEmptyStr
    """The task's name in the metrics (`tasks/NAME/...`) and in the saved samples."""
    weight: PositiveFloat = 1.0
    """The task's share of the prompts, relative to the other tasks' weights. The shares are exact over the run."""
