"""The interface through which the driver calls the learner's ranks. `cluster/` has the implementation on Ray.

The driver is the process that runs the training loop. A rank is one training worker. `compute` runs a blocking function
outside the event loop.
"""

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
        """Call a method on every rank with that rank's item of `parts`, and return the results of all ranks."""

    async def run(self, method: Callable[Concatenate[LearnerWorker, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call a method on every rank, with the same arguments, and return the result of rank 0."""


@dataclass(frozen=True)
class LocalWorkerGroup:
    """A worker group with a single rank, which runs in this process."""

    worker: LearnerWorker
    compute: ComputeFn
    size: int = 1

    @property
    def is_intact(self) -> bool:
        return not self.worker.mid_step

    async def scatter(
        self,
        method: Callable[Concatenate[LearnerWorker, S, P], T],
        parts: Sequence[S],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> list[T]:
        return [await self.compute(method, self.worker, parts[0], *args, **kwargs)]

    async def run(self, method: Callable[Concatenate[LearnerWorker, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self.compute(method, self.worker, *args, **kwargs)
