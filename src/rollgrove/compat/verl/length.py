"""How long a script's run is. With several limits, that depends on the size of the data."""

from dataclasses import dataclass
from typing import Any

from rollgrove.compat.verl.settings import Settings
from rollgrove.utils.text import pluralize


@dataclass(frozen=True)
class Length:
    epochs: int | None
    steps: int | None
    epochs_key: str
    steps_key: str
    """Each with its value, for messages."""
    step_size: int
    drawn: int
    """The prompts that verl takes from an epoch for each step, which under dynamic sampling can be more."""
    streams: bool
    """Whether every prompt of an epoch is used."""

    @property
    def depends_on_data(self) -> bool:
        return self.epochs is not None and (self.steps is not None or self.drawn != self.step_size)

    def settle(self, prompts: int | None) -> tuple[dict[str, Any], list[str]]:
        """Our settings, and notices."""
        by_epochs = {"train.epochs": self.epochs, "data.drop_last": not self.streams}
        by_steps = {"train.steps": self.steps, "data.drop_last": True}
        if self.epochs is None:
            return by_steps, [f"{self.steps_key}, which ends the run after {pluralize(self.steps or 0, 'step')}."]
        if not self.depends_on_data:
            return by_epochs, []
        if prompts is None:
            unknown = f"{self.epochs_key}, but without the data and the model that can't be counted in steps"
            return by_steps if self.steps else by_epochs, [f"{unknown}. verl's run may be shorter than this config's."]
        whole_steps = max(1, prompts // self.drawn) * self.epochs
        visits = prompts * self.epochs if self.streams else whole_steps * self.step_size
        if self.steps is not None and self.steps * self.step_size < visits:
            return by_steps, [
                f"{self.steps_key}, which is the tighter limit: it ends the run after {pluralize(self.steps, 'step')}. "
                f"{self.epochs_key}, which would allow {pluralize(visits, 'prompt visit')}."
            ]
        notices = []
        if self.steps is not None and self.steps * self.step_size > visits:
            notices.append(f"{self.epochs_key}, which is the tighter limit. {self.steps_key}, and is never reached.")
        if self.drawn == self.step_size:
            return by_epochs, notices
        notices.append(
            f"an epoch counts {pluralize(self.drawn, 'prompt')} for each step, as data.gen_batch_size has it."
        )
        return by_steps | {"train.steps": whole_steps}, notices


def read_length(script: Settings, step_size: int, drawn: int, streams: bool) -> Length:
    """verl's defaults hold only where no limit is set, since an unset key should never cut a run short."""
    epochs, steps, visits = "trainer.total_epochs", "trainer.total_training_steps", "rollout.total_rollout_steps"
    keys = [key for key in (epochs, steps, *[visits] * streams) if script.is_set(key)] or [epochs, *[visits] * streams]
    limits = {key: script.count(key) for key in keys}
    if visits in limits:
        limits[visits] = max(1, limits[visits] // step_size)
    tightest = min((key for key in keys if key != epochs), key=limits.__getitem__, default=steps)
    return Length(
        limits.get(epochs),
        limits.get(tightest),
        script.quote(epochs),
        script.quote(tightest),
        step_size,
        drawn,
        streams,
    )
