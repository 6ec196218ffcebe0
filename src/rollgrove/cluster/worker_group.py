"""The learner's ranks on Ray."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import ray

from rollgrove.cluster.remote_worker import Remote, Site
from rollgrove.errors import RanksLost
from rollgrove.learner.models import Blueprint
from rollgrove.learner.worker import Trainer
from rollgrove.utils.runtime import gather

P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")


class RayTeam:
    def __init__(self, site: Site) -> None:
        self._site, self.size = site, site.placement.ranks
        self.ranks = [Remote(f"learner rank {rank}", site, rank) for rank in range(self.size)]
        self._turn, self._failed = asyncio.Lock(), False

    @property
    def intact(self) -> bool:
        return not self._failed and not any(rank.lost for rank in self.ranks)

    async def start(self, blueprint: Blueprint) -> None:
        async with self.together():
            await gather(rank.ready() for rank in self.ranks)
            first, scratch = self.ranks[0], self._site.scratch
            meeting = str(scratch / f"meeting-{os.urandom(4).hex()}") if scratch else None
            meeting = meeting or await first.result(first.actor.open_meeting.remote(self.size))
        shared = ray.put(blueprint)
        await self.each(lambda rank, actor: actor.become_rank.remote(shared, rank, self.size, meeting))

    async def scatter(
        self, method: Callable[Concatenate[Trainer, S, P], T], parts: Sequence[S], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[T]:
        return await self.each(lambda rank, actor: actor.run.remote((method, (parts[rank], *args), kwargs)))

    async def run(self, method: Callable[Concatenate[Trainer, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        call = ray.put((method, args, kwargs))
        results: list[T] = await self.each(lambda _, actor: actor.run.remote(call))
        return results[0]

    async def lend(self, method: Callable[Concatenate[Trainer, P], Any], /, *args: P.args, **kwargs: P.kwargs) -> Any:
        """Like `run`, but returns a reference, so that the result goes from node to node without passing here."""
        lent = {}

        def call(rank: int, actor: Any) -> Any:
            done, lent[rank] = actor.lend.options(num_returns=2).remote((method, args, kwargs))
            return done

        await self.each(call)
        return lent[0]

    async def each(self, call: Callable[[int, Any], Any]) -> list[Any]:
        """One call at a time, so that all ranks meet in the same collectives."""
        async with self._turn, self.together():
            try:
                return await gather(rank.result(call(index, rank.actor)) for index, rank in enumerate(self.ranks))
            except Exception:
                self._failed = True  # the others may still wait for the one that failed
                raise

    @contextlib.asynccontextmanager
    async def together(self) -> AsyncIterator[None]:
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
