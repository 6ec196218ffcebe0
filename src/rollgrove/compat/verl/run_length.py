"""Translating verl's limits on the length of a run. With several limits, the size of the data decides which applies.

A notice is an informational line that is printed before the run.
"""

from dataclasses import dataclass
from typing import Any

from rollgrove.compat.verl.settings import VerlSettings
from rollgrove.utils.text import pluralize

_EPOCHS_KEY = "trainer.total_epochs"
_STEPS_KEY = "trainer.total_training_steps"
_ROLLOUT_STEPS_KEY = "rollout.total_rollout_steps"  # the async trainer's limit, which counts prompts


@dataclass(frozen=True)
class RunLength:
    """A script's limits in epochs and in steps. At least one of the two is not None."""

    epochs: int | None
    steps: int | None
    epochs_description: str
    """The key and the value of the epoch limit, for messages: "trainer.total_epochs is 2"."""
    steps_description: str
    """The key and the value of the step limit, for messages."""
    prompts_per_step: int
    drawn_per_step: int
    """The number of prompts that verl takes from the dataset per step. With dynamic sampling, fewer may be trained."""
    is_async: bool
    """Whether the trainer is the async one, which uses every prompt. The others drop an epoch's last, short batch."""

    @property
    def depends_on_data(self) -> bool:
        """Whether `resolve` needs the number of prompts to give the exact length."""
        if self.epochs is None:
            return False
        return self.steps is not None or self.drawn_per_step != self.prompts_per_step

    def resolve(self, num_prompts: int | None) -> tuple[dict[str, Any], list[str]]:
        """Return rollgrove's settings for the length, and notices. `num_prompts` is the dataset's size, if known."""
        by_epochs = {"train.epochs": self.epochs, "data.drop_last": not self.is_async}
        by_steps = {"train.steps": self.steps, "data.drop_last": True}
        if self.epochs is None:
            notice = f"{self.steps_description}, which ends the run after {pluralize(self.steps or 0, 'step')}."
            return by_steps, [notice]
        if not self.depends_on_data:
            return by_epochs, []
        if num_prompts is None:
            notice = (
                f"{self.epochs_description}, but that can't be converted to steps without the data and the model. "
                "verl's run may be shorter than this config's."
            )
            return (by_steps if self.steps else by_epochs), [notice]

        steps_in_epochs = max(1, num_prompts // self.drawn_per_step) * self.epochs
        prompts_in_epochs = num_prompts * self.epochs if self.is_async else steps_in_epochs * self.prompts_per_step

        notices = []
        if self.steps is not None:
            prompts_in_steps = self.steps * self.prompts_per_step
            if prompts_in_steps < prompts_in_epochs:
                notice = (
                    f"{self.steps_description}, which is the tighter limit: it ends the run after "
                    f"{pluralize(self.steps, 'step')}. {self.epochs_description}, which would allow "
                    f"{pluralize(prompts_in_epochs, 'prompt')} in total."
                )
                return by_steps, [notice]
            if prompts_in_steps > prompts_in_epochs:
                notices.append(
                    f"{self.epochs_description}, which is the tighter limit. "
                    f"{self.steps_description}, and is never reached."
                )

        if self.drawn_per_step == self.prompts_per_step:
            return by_epochs, notices
        notices.append(
            f"each step counts as {pluralize(self.drawn_per_step, 'prompt')} of an epoch, "
            "because that is data.gen_batch_size."
        )
        return by_steps | {"train.steps": steps_in_epochs}, notices


def read_run_length(verl: VerlSettings, prompts_per_step: int, drawn_per_step: int, is_async: bool) -> RunLength:
    """Read the limits. verl's defaults apply only if no limit is set, so that an unset key never cuts a run short."""
    if is_async:
        all_keys = [_EPOCHS_KEY, _STEPS_KEY, _ROLLOUT_STEPS_KEY]
        default_keys = [_EPOCHS_KEY, _ROLLOUT_STEPS_KEY]
    else:
        all_keys = [_EPOCHS_KEY, _STEPS_KEY]
        default_keys = [_EPOCHS_KEY]
    keys = [key for key in all_keys if verl.is_set(key)] or default_keys

    limits = {key: verl.get_positive_int(key) for key in keys}
    if _ROLLOUT_STEPS_KEY in limits:
        limits[_ROLLOUT_STEPS_KEY] = max(1, limits[_ROLLOUT_STEPS_KEY] // prompts_per_step)
    step_keys = [key for key in keys if key != _EPOCHS_KEY]
    tightest_step_key = min(step_keys, key=lambda key: limits[key], default=_STEPS_KEY)
    return RunLength(
        epochs=limits.get(_EPOCHS_KEY),
        steps=limits.get(tightest_step_key),
        epochs_description=verl.describe(_EPOCHS_KEY),
        steps_description=verl.describe(tightest_step_key),
        prompts_per_step=prompts_per_step,
        drawn_per_step=drawn_per_step,
        is_async=is_async,
    )
