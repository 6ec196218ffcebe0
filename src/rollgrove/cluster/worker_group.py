"""The learner's ranks on Ray."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import ray

from rollgrove.cluster.remote_worker import RayContext, RemoteWorker
from rollgrove.errors import RanksLost
from rollgrove.learner.models import LearnerSpec
from rollgrove.learner.worker import LearnerWorker
from rollgrove.utils.runtime import gather

P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")


class RayWorkerGroup:
    def __init__(self, ray_context: RayContext) -> None:
        self._ray_context, self.size = ray_context, ray_context.placement.ranks
        self.ranks = [RemoteWorker(f"learner rank {rank}", ray_context, rank) for rank in range(self.size)]
        self._turn, self._failed = asyncio.Lock(), False

    @property
    def is_intact(self) -> bool:
        return not self._failed and not any(rank.lost for rank in self.ranks)

    async def start(self, spec: LearnerSpec) -> None:
        async with self.reporting_lost_ranks():
            await gather(rank.ready() for rank in self.ranks)
            first, scratch = self.ranks[0], self._ray_context.scratch
            rendezvous = str(scratch / f"meeting-{os.urandom(4).hex()}") if scratch else None
            rendezvous = rendezvous or await first.result(first.actor.open_rendezvous.remote(self.size))
        shared = ray.put(spec)
        await self.call_all(lambda rank, actor: actor.become_rank.remote(shared, rank, self.size, rendezvous))

    async def scatter(
        self,
        method: Callable[Concatenate[LearnerWorker, S, P], T],
        parts: Sequence[S],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> list[T]:
        return await self.call_all(lambda rank, actor: actor.run.remote((method, (parts[rank], *args), kwargs)))

    async def run(self, method: Callable[Concatenate[LearnerWorker, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        call = ray.put((method, args, kwargs))
        results: list[T] = await self.call_all(lambda _, actor: actor.run.remote(call))
        return results[0]

    async def run_by_reference(
        self, method: Callable[Concatenate[LearnerWorker, P], Any], /, *args: P.args, **kwargs: P.kwargs
    ) -> Any:
        """Like `run`, but returns a reference, so that the result goes from node to node without passing here."""
        lent = {}

        def call(rank: int, actor: Any) -> Any:
            done, lent[rank] = actor.run_by_reference.options(num_returns=2).remote((method, args, kwargs))
            return done

        await self.call_all(call)
        return lent[0]

    async def call_all(self, call: Callable[[int, Any], Any]) -> list[Any]:
        """One call at a time, so that all ranks meet in the same collectives."""
        async with self._turn, self.reporting_lost_ranks():
            try:
                return await gather(rank.result(call(index, rank.actor)) for index, rank in enumerate(self.ranks))
            except Exception:
                self._failed = True  # the others may still wait for the one that failed
                raise

    @contextlib.asynccontextmanager
    async def reporting_lost_ranks(self) -> AsyncIterator[None]:
        """When a rank dies, the others fail too. Its death is the cause."""
        try:
            yield
        except Exception:
            if not any(rank.lost for rank in self.ranks):
                await gather(rank.examine() for rank in self.ranks)
            if lost := next((rank.lost for rank in self.ranks if rank.lost), None):
                raise RanksLost(lost) from None
            raise

    async def close(self) -> None:
        await gather(rank.close() for rank in self.ranks)
