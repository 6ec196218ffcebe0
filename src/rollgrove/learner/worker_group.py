"""The learner's ranks, as the driver reaches them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from rollgrove.learner.worker import LearnerWorker
from rollgrove.utils.runtime import ComputeFn

P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")


class WorkerGroup(Protocol):
    @property
    def size(self) -> int: ...

    @property
    def is_intact(self) -> bool: ...

    async def scatter(
        self,
        method: Callable[Concatenate[LearnerWorker, S, P], T],
        parts: Sequence[S],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> list[T]:
        """Call a method on every rank with its own part, and return all results."""

    async def run(self, method: Callable[Concatenate[LearnerWorker, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call a method on every rank, and return what the first one does."""


@dataclass(frozen=True)
class LocalWorkerGroup:
    """A team of one, in this process."""

    trainer: LearnerWorker
    compute: ComputeFn
    size: int = 1

    @property
    def is_intact(self) -> bool:
        return not self.trainer.mid_step

    async def scatter(
        self,
        method: Callable[Concatenate[LearnerWorker, S, P], T],
        parts: Sequence[S],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> list[T]:
        return [await self.compute(method, self.trainer, parts[0], *args, **kwargs)]

    async def run(self, method: Callable[Concatenate[LearnerWorker, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self.compute(method, self.trainer, *args, **kwargs)
