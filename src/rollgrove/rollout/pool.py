"""Several samplers as one. It spreads the groups, and replaces a sampler that is lost."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, Protocol, TypeVar

from rollgrove.errors import RunError, WorkerLost
from rollgrove.types import Request, Trajectory
from rollgrove.utils.runtime import gather
from rollgrove.utils.text import count

# For each sampler. Any more wait here, and go to whichever has least to do by then.
GROUPS_AT_ONCE = 256


class Member(Protocol):
    """A sampler with weights of its own. Once it is lost, its calls raise WorkerLost."""

    @property
    def lost(self) -> str | None:
        """How, in words that name it."""

    @property
    def tokens_generated(self) -> int: ...

    async def generate(self, request: Request) -> list[Trajectory]: ...

    async def give_way(self) -> None: ...

    async def close(self) -> None: ...


M = TypeVar("M", bound=Member)


class Fleet(Protocol[M]):
    @property
    def size(self) -> int: ...

    @property
    def start(self) -> Callable[[int], Awaitable[M]]: ...

    async def sync(self, members: Sequence[M], version: int) -> None:
        """Give them the learner's weights, and verify that. One that is lost meanwhile is left as it is."""


async def each_alive(members: Sequence[M], call: Callable[[M], Awaitable[object]]) -> None:
    async def one(member: M) -> None:
        with contextlib.suppress(WorkerLost):
            await call(member)

    await gather(one(member) for member in members if not member.lost)


class SamplerPool(Generic[M]):
    """The first `publish` starts the samplers."""

    def __init__(
        self, fleet: Fleet[M], max_restarts: int, warn: Callable[[str], None], *, shared: bool = False
    ) -> None:
        """`shared` is for samplers on the learner's devices, which can't start while it trains."""
        self._shared = shared
        self._fleet, self._max_restarts, self._warn = fleet, max_restarts, warn
        self._started: list[M] = []
        self._members: dict[int, M] = {}
        self._replacing: dict[int, asyncio.Task[None]] = {}
        self._restarts: Counter[int] = Counter()
        self._samples: Counter[int] = Counter()
        # Episodes that are under way have their own, and go back to the sampler that has their KV.
        self._rooms = {resumes: asyncio.Semaphore(GROUPS_AT_ONCE * fleet.size) for resumes in (False, True)}
        self._homes: dict[tuple[int, ...], int] = {}
        self._version = 0
        # Held while the learner's weights are not those of `_version`, so that no newcomer gets them.
        self._moving, self._gave_way = asyncio.Lock(), False

    @property
    def tokens_generated(self) -> int:
        return sum(member.tokens_generated for member in self._started)

    async def generate(self, request: Request) -> list[Trajectory]:
        async with contextlib.nullcontext() if request.urgent else self._rooms[bool(request.resumes)]:
            while True:
                while not self._take_stock():
                    await asyncio.wait(self._replacing.values(), return_when=asyncio.FIRST_COMPLETED)
                index = min(self._members, key=lambda index: (self._samples[index], index))
                if request.resumes is not None:
                    home = self._homes.get(episode := request.stream[:-1])
                    index = self._homes[episode] = home if request.resumes and home in self._members else index
                self._samples[index] += request.samples
                try:
                    return await self._members[index].generate(request)
                except WorkerLost:
                    continue
                finally:
                    self._samples[index] -= request.samples

    async def give_way(self) -> None:
        await self._moving.acquire()
        self._gave_way = True
        await each_alive(list(self._members.values()), lambda member: member.give_way())

    async def publish(self, version: int) -> None:
        if not self._started:
            self._members = dict(enumerate(await gather(map(self._start, range(self._fleet.size)))))
        if not self._gave_way:
            await self._moving.acquire()
        await self._fleet.sync(list(self._members.values()), version)
        self._version, self._gave_way, self._homes = version, False, {}
        self._moving.release()
        self._take_stock()

    async def close(self) -> None:
        for task in self._replacing.values():
            task.cancel()
        await asyncio.gather(*self._replacing.values(), return_exceptions=True)
        await gather(member.close() for member in self._started)

    def _take_stock(self) -> bool:
        """Begin to replace the lost, raise if that has failed, and tell whether any sampler is ready."""
        for index, task in list(self._replacing.items()):
            if task.done():
                task.result()
                del self._replacing[index]
        for index, member in list(self._members.items()):
            if member.lost:
                del self._members[index]
                self._replacing[index] = asyncio.create_task(self._replace(index, member))
        return bool(self._members)

    async def _start(self, index: int) -> M:
        self._started.append(member := await self._fleet.start(index))
        return member

    async def _replace(self, index: int, member: M) -> None:
        while member.lost:
            await member.close()
            if self._restarts[index] == self._max_restarts:
                raise RunError(
                    f"{member.lost}. It has had {count(self._max_restarts, 'restart')}, all that cluster.max_restarts "
                    "allows. Remove the cause, and run the same command to resume."
                )
            self._restarts[index] += 1
            self._warn(f"{member.lost}. It is being replaced, and its groups are sampled again.")
            newcomer = None if self._shared else await self._start(index)
            async with self._moving:
                member = newcomer or await self._start(index)
                await self._fleet.sync([member], self._version)
                if not member.lost:
                    self._members[index] = member
                    return
