"""A pool of rollout workers that acts as one sampler. It balances the requests and replaces workers that are lost.

A sampler is an inference engine (the rollout in verl). The learner is the training side, which sends it new weights.
A weight version is the number of finished training steps.

A worker is "lost" when it has died or stopped responding. To add an inference engine, implement `RolloutWorker` and
`RolloutBackend`.
"""

import asyncio
import contextlib
import logging
import time
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, Protocol, TypeVar

from rollgrove.errors import RunError, WorkerLost
from rollgrove.types import GenerationRequest, Trajectory
from rollgrove.utils.runtime import gather
from rollgrove.utils.text import pluralize

logger = logging.getLogger(__name__)

MAX_REQUESTS_PER_WORKER = 256
"""Further requests wait in the pool, and then go to the worker that is least busy at that time."""
# The pool is not told when an episode ends, so it remembers the workers of this many of the most recent ones.
_MAX_ROUTED_EPISODES = 65_536


class RolloutWorker(Protocol):
    """An inference engine with its own copy of the weights. Once it is lost, its methods raise `WorkerLost`."""

    @property
    def lost(self) -> str | None:
        """A message that names the worker and says how it was lost, or None while it is healthy."""

    @property
    def tokens_generated(self) -> int:
        """The running total of generated tokens."""

    async def generate(self, request: GenerationRequest) -> list[Trajectory]:
        """Return the request's completions. The pool makes many calls concurrently."""

    async def release_memory(self) -> None:
        """Free the KV cache if the worker shares a device with the learner, which is about to train."""

    async def close(self) -> None:
        """Stop the worker. This may be called more than once, and after the worker is lost."""


WorkerT = TypeVar("WorkerT", bound=RolloutWorker)


class RolloutBackend(Protocol[WorkerT]):
    """The code that starts one kind of rollout worker, and sends the learner's weights to it."""

    @property
    def size(self) -> int:
        """The number of workers."""

    @property
    def start(self) -> Callable[[int], Awaitable[WorkerT]]:
        """An async function that starts the worker with this index. The pool calls it again to replace a lost one."""

    async def sync_weights(self, workers: Sequence[WorkerT], version: int) -> None:
        """Send the learner's weights to `workers`, and verify that they arrived. Skip any worker that is lost."""


async def call_live_workers(workers: Sequence[WorkerT], call: Callable[[WorkerT], Awaitable[object]]) -> None:
    """Await `call(worker)` for all workers concurrently. Ignore workers that are lost before or during the call."""

    async def call_unless_lost(worker: WorkerT) -> None:
        with contextlib.suppress(WorkerLost):
            await call(worker)

    await gather(call_unless_lost(worker) for worker in workers if not worker.lost)


class SamplerPool(Generic[WorkerT]):
    """A `Sampler` that is made of several rollout workers. The first `update_weights` starts them."""

    def __init__(
        self,
        backend: RolloutBackend[WorkerT],
        max_restarts: int,
        warn: Callable[[str], None],
        *,
        colocated: bool = False,
    ) -> None:
        """Create the pool. `colocated` workers use the learner's devices, so they can't start while it trains."""
        self._backend = backend
        self._max_restarts = max_restarts
        self._warn = warn
        self._colocated = colocated
        self._version = 0

        # All workers that were ever started, including the lost ones.
        self._started: list[WorkerT] = []
        # The keys of the next four attributes are worker indices.
        self._workers: dict[int, WorkerT] = {}
        self._replacement_tasks: dict[int, asyncio.Task[None]] = {}
        self._restarts: Counter[int] = Counter()
        self._running_samples: Counter[int] = Counter()

        # The later turns of episodes have a separate limit, so that they never wait behind new requests.
        self._new_request_slots = asyncio.Semaphore(MAX_REQUESTS_PER_WORKER * backend.size)
        self._later_turn_slots = asyncio.Semaphore(MAX_REQUESTS_PER_WORKER * backend.size)
        # Sticky routing: all requests of an episode go to the worker that has the episode in its KV cache.
        self._worker_of_episode: OrderedDict[tuple[int, ...], int] = OrderedDict()

        # This lock is held while the learner's weights differ from those of `_version`, which is from
        # `release_memory` to the end of `update_weights`. A replacement worker must not be synced in that time.
        self._weights_lock = asyncio.Lock()
        self._locked_for_training = False

    @property
    def tokens_generated(self) -> int:
        return sum(worker.tokens_generated for worker in self._started)

    async def generate(self, request: GenerationRequest) -> list[Trajectory]:
        """Send the request to a worker. If that worker is lost, send the whole request to another."""
        async with self._concurrency_limit(request):
            while True:
                await self._wait_for_a_worker()
                index = self._choose_worker(request)
                self._running_samples[index] += request.num_samples
                try:
                    return await self._workers[index].generate(request)
                except WorkerLost:
                    logger.debug("rollout worker %s was lost during a request, which will be sent again", index)
                finally:
                    self._running_samples[index] -= request.num_samples

    async def release_memory(self) -> None:
        await self._weights_lock.acquire()
        self._locked_for_training = True
        await call_live_workers(list(self._workers.values()), lambda worker: worker.release_memory())

    async def update_weights(self, version: int) -> None:
        if not self._started:
            workers = await gather(self._start_worker(index) for index in range(self._backend.size))
            self._workers = dict(enumerate(workers))

        if not self._locked_for_training:
            await self._weights_lock.acquire()
        await self._sync_weights(list(self._workers.values()), version)
        self._version = version
        self._worker_of_episode.clear()
        self._locked_for_training = False
        self._weights_lock.release()

        self._replace_lost_workers()

    async def close(self) -> None:
        for task in self._replacement_tasks.values():
            task.cancel()
        await asyncio.gather(*self._replacement_tasks.values(), return_exceptions=True)
        await gather(worker.close() for worker in self._started)

    def _concurrency_limit(self, request: GenerationRequest) -> contextlib.AbstractAsyncContextManager[None]:
        if request.high_priority:
            return contextlib.nullcontext()
        if request.previous_turn_tokens:
            return self._later_turn_slots
        return self._new_request_slots

    async def _wait_for_a_worker(self) -> None:
        """Return as soon as at least one worker is healthy."""
        self._replace_lost_workers()
        while not self._workers:
            await asyncio.wait(self._replacement_tasks.values(), return_when=asyncio.FIRST_COMPLETED)
            self._replace_lost_workers()

    def _choose_worker(self, request: GenerationRequest) -> int:
        """Return the index of the least busy worker, or of the worker that ran the episode's earlier requests."""
        least_busy = min(self._workers, key=lambda index: (self._running_samples[index], index))
        if request.previous_turn_tokens is None:
            return least_busy

        # A rewritten history has no previous turn, but it still shares its first tokens with the episode's others.
        episode = request.seed_key[:-1]  # the last element tells the episode's requests apart
        index = self._worker_of_episode.pop(episode, least_busy)
        if index not in self._workers:
            index = least_busy
        self._worker_of_episode[episode] = index
        if len(self._worker_of_episode) > _MAX_ROUTED_EPISODES:
            self._worker_of_episode.popitem(last=False)
        return index

    def _replace_lost_workers(self) -> None:
        """Start a background task to replace each lost worker. Raise the error of any such task that has failed."""
        for index, task in list(self._replacement_tasks.items()):
            if task.done():
                task.result()
                del self._replacement_tasks[index]

        for index, worker in list(self._workers.items()):
            if worker.lost:
                del self._workers[index]
                self._replacement_tasks[index] = asyncio.create_task(self._replace_worker(index, worker))

    async def _start_worker(self, index: int) -> WorkerT:
        logger.info("starting rollout worker %s", index)
        start_time = time.monotonic()
        worker = await self._backend.start(index)
        self._started.append(worker)
        outcome = "failed to start" if worker.lost else "started"
        logger.info("rollout worker %s %s after %.1f s", index, outcome, time.monotonic() - start_time)
        return worker

    async def _sync_weights(self, workers: Sequence[WorkerT], version: int) -> None:
        logger.debug("syncing weight version %s to %s", version, pluralize(len(workers), "rollout worker"))
        start_time = time.monotonic()
        await self._backend.sync_weights(workers, version)
        logger.debug("synced weight version %s in %.1f s", version, time.monotonic() - start_time)

    async def _replace_worker(self, index: int, worker: WorkerT) -> None:
        """Start a new worker and sync its weights. Repeat that if the new worker is lost too."""
        while worker.lost:
            await worker.close()
            if self._restarts[index] == self._max_restarts:
                raise RunError(
                    f"{worker.lost}. It has had {pluralize(self._max_restarts, 'restart')}, which is the limit set by "
                    "cluster.max_restarts. Fix the cause, and resume the run."
                )
            self._restarts[index] += 1
            self._warn(f"{worker.lost}. It is being replaced, and its groups are sampled again.")
            logger.info(
                "replacing rollout worker %s (restart %s of %s)", index, self._restarts[index], self._max_restarts
            )

            # A worker with its own device can start while the learner trains. A colocated one has to wait.
            if not self._colocated:
                worker = await self._start_worker(index)
            async with self._weights_lock:
                if self._colocated:
                    worker = await self._start_worker(index)
                await self._sync_weights([worker], self._version)
                if not worker.lost:
                    self._workers[index] = worker
                    logger.info("rollout worker %s is back, with weight version %s", index, self._version)
                    return
