"""Several samplers as one. It spreads the groups, and replaces a sampler that is lost."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, Protocol, TypeVar

from rollgrove.errors import RunError, WorkerLost
from rollgrove.types import GenerationRequest, Trajectory
from rollgrove.utils.runtime import gather
from rollgrove.utils.text import pluralize

# For each sampler. Any more wait here, and go to whichever has least to do by then.
GROUPS_AT_ONCE = 256


class RolloutWorker(Protocol):
    """A sampler with weights of its own. Once it is lost, its calls raise WorkerLost."""

    @property
    def lost(self) -> str | None:
        """How, in words that name it."""

    @property
    def tokens_generated(self) -> int: ...

    async def generate(self, request: GenerationRequest) -> list[Trajectory]: ...

    async def release_memory(self) -> None: ...

    async def close(self) -> None: ...


M = TypeVar("M", bound=RolloutWorker)


class RolloutBackend(Protocol[M]):
    @property
    def size(self) -> int: ...

    @property
    def start(self) -> Callable[[int], Awaitable[M]]: ...

    async def sync(self, workers: Sequence[M], version: int) -> None:
        """Give them the learner's weights, and verify that. One that is lost meanwhile is left as it is."""


async def call_live_workers(workers: Sequence[M], call: Callable[[M], Awaitable[object]]) -> None:
    async def one(worker: M) -> None:
        with contextlib.suppress(WorkerLost):
            await call(worker)

    await gather(one(worker) for worker in workers if not worker.lost)


class SamplerPool(Generic[M]):
    """The first `publish` starts the samplers."""

    def __init__(
        self, backend: RolloutBackend[M], max_restarts: int, warn: Callable[[str], None], *, shared: bool = False
    ) -> None:
        """`shared` is for samplers on the learner's devices, which can't start while it trains."""
        self._shared = shared
        self._backend, self._max_restarts, self._warn = backend, max_restarts, warn
        self._started: list[M] = []
        self._workers: dict[int, M] = {}
        self._replacing: dict[int, asyncio.Task[None]] = {}
        self._restarts: Counter[int] = Counter()
        self._samples: Counter[int] = Counter()
        # Episodes that are under way have their own, and go back to the sampler that has their KV.
        self._rooms = {resumes: asyncio.Semaphore(GROUPS_AT_ONCE * backend.size) for resumes in (False, True)}
        self._homes: dict[tuple[int, ...], int] = {}
        self._version = 0
        # Held while the learner's weights are not those of `_version`, so that no newcomer gets them.
        self._moving, self._gave_way = asyncio.Lock(), False

    @property
    def tokens_generated(self) -> int:
        return sum(worker.tokens_generated for worker in self._started)

    async def generate(self, request: GenerationRequest) -> list[Trajectory]:
        async with (
            contextlib.nullcontext() if request.high_priority else self._rooms[bool(request.previous_turn_tokens)]
        ):
            while True:
                while not self._take_stock():
                    await asyncio.wait(self._replacing.values(), return_when=asyncio.FIRST_COMPLETED)
                index = min(self._workers, key=lambda index: (self._samples[index], index))
                if request.previous_turn_tokens is not None:
                    home = self._homes.get(episode := request.seed_key[:-1])
                    index = self._homes[episode] = (
                        home if request.previous_turn_tokens and home in self._workers else index
                    )
                self._samples[index] += request.num_samples
                try:
                    return await self._workers[index].generate(request)
                except WorkerLost:
                    continue
                finally:
                    self._samples[index] -= request.num_samples

    async def release_memory(self) -> None:
        await self._moving.acquire()
        self._gave_way = True
        await call_live_workers(list(self._workers.values()), lambda worker: worker.release_memory())

    async def update_weights(self, version: int) -> None:
        if not self._started:
            self._workers = dict(enumerate(await gather(map(self._start, range(self._backend.size)))))
        if not self._gave_way:
            await self._moving.acquire()
        await self._backend.sync(list(self._workers.values()), version)
        self._version, self._gave_way, self._homes = version, False, {}
        self._moving.release()
        self._take_stock()

    async def close(self) -> None:
        for task in self._replacing.values():
            task.cancel()
        await asyncio.gather(*self._replacing.values(), return_exceptions=True)
        await gather(worker.close() for worker in self._started)

    def _take_stock(self) -> bool:
        """Begin to replace the lost, raise if that has failed, and tell whether any sampler is ready."""
        for index, task in list(self._replacing.items()):
            if task.done():
                task.result()
                del self._replacing[index]
        for index, worker in list(self._workers.items()):
            if worker.lost:
                del self._workers[index]
                self._replacing[index] = asyncio.create_task(self._replace(index, worker))
        return bool(self._workers)

    async def _start(self, index: int) -> M:
        self._started.append(worker := await self._backend.start(index))
        return worker

    async def _replace(self, index: int, worker: M) -> None:
        while worker.lost:
            await worker.close()
            if self._restarts[index] == self._max_restarts:
                raise RunError(
                    f"{worker.lost}. It has had {pluralize(self._max_restarts, 'restart')}, all that cluster.max_restarts "
                    "allows. Remove the cause, and run the same command to resume."
                )
            self._restarts[index] += 1
            self._warn(f"{worker.lost}. It is being replaced, and its groups are sampled again.")
            newcomer = None if self._shared else await self._start(index)
            async with self._moving:
                worker = newcomer or await self._start(index)
                await self._backend.sync([worker], self._version)
                if not worker.lost:
                    self._workers[index] = worker
                    return
