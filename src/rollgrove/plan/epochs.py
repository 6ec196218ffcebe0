"""How the steps of a run move through the epochs of its data, from the first row or from where a branch takes over."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from rollgrove.config import Config


@dataclass(frozen=True)
class BranchPoint:
    """What a run takes over from its parent (`train --from`), besides tensors. The defaults describe a new run.

    The fields are stored in run.json.
    """

    step: int = 0
    """The last step that the parent made. The branch begins with the next one."""
    epoch: int = 0
    """The number of epochs that were finished on the branch's data."""
    position: int = 0
    """The number of prompts that were drawn in the unfinished epoch."""
    critic_step: int = 0
    """The step after which the critic was created. Its warm-up is counted from there."""
    keeps_kl_coef: bool = False
    """Whether the adaptive KL controller goes on from the parent's coefficient."""
    task_draws: Mapping[str, int] = field(default_factory=dict)
    """With `tasks`: the number of draws that each task has had. It goes on with its next row."""
    mix_position: int = 0
    """With `tasks`: the number of draws that were made with the branch's weights. The shares are exact over all."""


class DataPosition(NamedTuple):
    epoch: int
    position: int
    """A position in the epoch's order of the prompts. Both fields count from 0."""


@dataclass(frozen=True)
class Epochs:
    """The division of the data into steps. No step has prompts from two epochs."""

    prompts: int
    prompts_per_step: int
    drop_last: bool
    start: BranchPoint

    @property
    def prompts_per_epoch(self) -> int:
        return self._prompts_from(0)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.prompts_per_epoch / self.prompts_per_step)

    @property
    def _steps_in_first_epoch(self) -> int:
        """The number of steps in the epoch in which the run begins. A branch may begin in the middle of one."""
        return math.ceil(self._prompts_from(self.start.position) / self.prompts_per_step)

    def first_prompt_of(self, step: int) -> DataPosition:
        """Return where in the data a step begins."""
        steps_made = step - 1 - self.start.step
        if steps_made < self._steps_in_first_epoch:
            return DataPosition(self.start.epoch, self.start.position + steps_made * self.prompts_per_step)
        full_epochs, step_in_epoch = divmod(steps_made - self._steps_in_first_epoch, self.steps_per_epoch)
        return DataPosition(self.start.epoch + 1 + full_epochs, step_in_epoch * self.prompts_per_step)

    def last_step_of(self, num_epochs: int) -> int:
        """Return the step that finishes this many epochs."""
        later_epochs = num_epochs - self.start.epoch - 1
        return self.start.step + self._steps_in_first_epoch + later_epochs * self.steps_per_epoch

    def prompts_drawn_until(self, step: int) -> int:
        """Return the number of prompts that the run's own steps draw, up to and including `step`."""
        epoch, position = self.first_prompt_of(step + 1)
        if epoch == self.start.epoch:
            return position - self.start.position
        full_epochs = epoch - self.start.epoch - 1
        return self._prompts_from(self.start.position) + full_epochs * self.prompts_per_epoch + position

    def _prompts_from(self, position: int) -> int:
        """Return the number of prompts that an epoch trains on, from `position` to its end."""
        remaining = max(0, self.prompts - position)
        return remaining - remaining % self.prompts_per_step if self.drop_last else remaining


class Passes:
    """An endless walk over a task's prompts, in passes that each have all of them once.

    Without `tasks` or a curriculum, a pass is an epoch.
    """

    def __init__(self, config: Config, task: str | None, rows: range) -> None:
        self._rows = rows
        self._is_shuffled = config.data.shuffle
        self._seed = str(config.seed) if task is None else f"{config.seed}/task/{task}"
        self._order = lru_cache(maxsize=2)(self._shuffle)  # The steps in flight may be in two passes.

    def prompt_at(self, position: int) -> int:
        """Return the index of the prompt at a position of the walk, which counts from 0 through all passes."""
        pass_number, offset = divmod(position, len(self._rows))
        return self._order(pass_number)[offset] if self._is_shuffled else self._rows[offset]

    def _shuffle(self, pass_number: int) -> Sequence[int]:
        # Python guarantees the same results across versions only for random(), and not for shuffle().
        rng = random.Random(f"{self._seed}/{pass_number}")
        return sorted(self._rows, key=lambda _: rng.random())
