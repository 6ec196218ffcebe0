"""The learner's worker group on Ray, with one actor for each rank.

The learner is the training side (verl's actor worker). The driver is the process of the user's command.
"""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import ray

from rollgrove.cluster.remote_worker import RayContext, RemoteWorker
from rollgrove.cluster.worker import Rendezvous
from rollgrove.errors import RanksLost
from rollgrove.learner.models import LearnerSpec
from rollgrove.learner.worker import LearnerWorker
from rollgrove.utils.runtime import gather

logger = logging.getLogger(__name__)

P = ParamSpec("P")
PartT = TypeVar("PartT")
T = TypeVar("T")


class RayWorkerGroup:
    """The driver's handle to the learner's ranks. It calls a `LearnerWorker` method on all of them at once."""

    def __init__(self, ray_context: RayContext) -> None:
        self._ray_context = ray_context
        self.size = ray_context.placement.ranks
        self.ranks = [RemoteWorker(f"learner rank {rank}", ray_context, bundle=rank) for rank in range(self.size)]
        self._call_lock = asyncio.Lock()
        self._has_failed = False

    @property
    def is_intact(self) -> bool:
        """False once a call has failed or a rank is lost."""
        return not self._has_failed and not any(worker.lost for worker in self.ranks)

    async def start(self, spec: LearnerSpec) -> None:
        """Wait for the actors, join them in a process group, and build a `LearnerWorker` in each."""
        async with self.reporting_lost_ranks():
            await gather(worker.wait_until_started() for worker in self.ranks)
            rendezvous = await self._open_rendezvous()

        logger.info("initializing the learner's ranks (world size %s)", self.size)
        start_time = time.monotonic()
        spec_ref = ray.put(spec)
        await self.call_all(lambda rank, actor: actor.become_rank.remote(spec_ref, rank, self.size, rendezvous))
        logger.info("initialized the learner's ranks in %.1f s", time.monotonic() - start_time)

    async def scatter(
        self,
        method: Callable[Concatenate[LearnerWorker, PartT, P], T],
        parts: Sequence[PartT],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> list[T]:
        """Call `method` on every rank, with `parts[rank]` as its first argument. Return the results of all ranks."""
        return await self.call_all(lambda rank, actor: actor.run.remote((method, (parts[rank], *args), kwargs)))

    async def run(self, method: Callable[Concatenate[LearnerWorker, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `method` on every rank with the same arguments, and return the result of rank 0."""
        call_ref = ray.put((method, args, kwargs))
        results: list[T] = await self.call_all(lambda _, actor: actor.run.remote(call_ref))
        return results[0]

    async def run_by_reference(
        self, method: Callable[Concatenate[LearnerWorker, P], Any], /, *args: P.args, **kwargs: P.kwargs
    ) -> Any:
        """Like `run`, but return a Ray object reference, so that the result need not go through the driver."""
        result_refs = {}

        def submit(rank: int, actor: Any) -> Any:
            # The call has two results: an empty one that the driver waits for, and the real one.
            done_ref, result_ref = actor.run_by_reference.options(num_returns=2).remote((method, args, kwargs))
            result_refs[rank] = result_ref
            return done_ref

        await self.call_all(submit)
        return result_refs[0]

    async def call_all(self, submit: Callable[[int, Any], Any]) -> list[Any]:
        """Call `submit(rank, actor)` for each rank, and return the results of the object references that it returns."""
        # Only one call runs at a time, so that all ranks run their collective operations in the same order.
        async with self._call_lock, self.reporting_lost_ranks():
            try:
                return await gather(worker.result(submit(rank, worker.actor)) for rank, worker in enumerate(self.ranks))
            except Exception:
                self._has_failed = True  # the other ranks may still be waiting for the failed one in a collective
                raise

    @contextlib.asynccontextmanager
    async def reporting_lost_ranks(self) -> AsyncIterator[None]:
        """Replace any error by `RanksLost` if a rank is lost.

        When one rank dies, the collectives of the others fail too. Their errors would hide the real cause.
        """
        try:
            yield
        except Exception:
            if not any(worker.lost for worker in self.ranks):
                await gather(worker.check_alive() for worker in self.ranks)
            for worker in self.ranks:
                if worker.lost:
                    raise RanksLost(worker.lost) from None
            raise

    async def close(self) -> None:
        await gather(worker.close() for worker in self.ranks)

    async def _open_rendezvous(self) -> Rendezvous:
        """Return where the ranks find each other: a file if they share a folder, or else a TCP store on rank 0."""
        scratch = self._ray_context.scratch
        if scratch:
            return str(scratch / f"rendezvous-{os.urandom(4).hex()}")
        rank_zero = self.ranks[0]
        address: Rendezvous = await rank_zero.result(rank_zero.actor.open_rendezvous.remote(self.size))
        return address
