"""How other code follows a run, and asks it to save, evaluate or stop."""

from collections.abc import Sequence
from typing import Literal

from rollgrove.model.weights import WeightSource
from rollgrove.runs.folder import Checkpoint
from rollgrove.types import Group, Metrics

Wish = Literal["save", "evaluate", "stop"]


class Observer:
    """This one does nothing. The loop awaits each method, so blocking work belongs in `on_callers_thread`."""

    how_to_resume: str | None = None

    async def begins(self, done: int, learner: WeightSource) -> None:
        """Training goes on after step `done`. This comes again if the learner is restarted."""

    async def step_begins(self, step: int) -> None: ...

    async def trained(self, line: Metrics, groups: Sequence[Group]) -> None: ...

    async def saved(self, checkpoint: Checkpoint) -> None: ...

    async def evaluated(self, metrics: Metrics, groups: Sequence[Group]) -> None: ...

    def wants(self, wish: Wish) -> bool:
        """Asked after each step."""
        return False
