"""Built-in samplers on Ray. They are either colocated with the learner's ranks, or have dedicated actors.

A sampler is an inference engine, and the learner is the training side. Each sampler here is a replica: it has its own
copy of the weights, which it receives in buckets (lists of tensors that are sent together).
"""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from rollgrove.cluster.remote_worker import RayContext, RemoteWorker
from rollgrove.cluster.worker_group import RayWorkerGroup
from rollgrove.errors import WorkerLost
from rollgrove.learner.models import LearnerSpec
from rollgrove.learner.worker import LearnerWorker
from rollgrove.model.weights import Dtypes, WeightSource
from rollgrove.rollout.builtin.engines import SamplerContext
from rollgrove.rollout.builtin.replica import BuiltinBackend
from rollgrove.rollout.pool import call_live_workers
from rollgrove.types import GenerationRequest, Trajectory


class RemoteReplica:
    """The driver's handle to a `SamplerReplica` in a Ray actor."""

    def __init__(self, remote: RemoteWorker, colocated_with: RayWorkerGroup | None) -> None:
        """Create the handle. `colocated_with` is the learner's worker group if `remote` is one of its ranks."""
        self.remote = remote
        self._colocated_with = colocated_with
        self.tokens_generated = 0

    @property
    def lost(self) -> str | None:
        # The rollout pool can't replace only a colocated sampler. If its rank is lost, `call` raises `RanksLost`
        # instead, which restarts all workers.
        if self._colocated_with:
            return None
        return self.remote.lost

    async def generate(self, request: GenerationRequest) -> list[Trajectory]:
        trajectories: list[Trajectory] = await self.call("generate", request)
        self.tokens_generated += sum(len(trajectory.tokens) for trajectory in trajectories)
        return trajectories

    async def release_memory(self) -> None:
        if self._colocated_with:
            await self.call("release_memory")

    async def pause(self) -> None:
        await self.call("pause")

    async def commit_weights(self, version: int, checksums: Mapping[str, int]) -> None:
        await self.call("commit_weights", version, checksums)

    async def close(self) -> None:
        if not self._colocated_with:  # a rank's actor is closed by its worker group
            await self.remote.close()

    async def call(self, method: str, *args: Any) -> Any:
        """Call the `RayWorker` method with this name, and return its result."""
        async with contextlib.AsyncExitStack() as stack:
            if self._colocated_with:
                await stack.enter_async_context(self._colocated_with.reporting_lost_ranks())
            object_ref = getattr(self.remote.actor, method).remote(*args)
            try:
                return await self.remote.result(object_ref)
            except asyncio.CancelledError:
                if method == "generate":  # the other calls are short, and must not be left half done
                    self.remote.cancel(object_ref)
                raise


def ray_rollout_backend(
    ray_context: RayContext,
    worker_group: RayWorkerGroup,
    learner: WeightSource,
    spec: LearnerSpec,
    sampler_context: SamplerContext,
) -> BuiltinBackend[RemoteReplica]:
    """Return a back end with `rollout.workers` dedicated samplers or, if that is 0, a sampler in each learner rank."""
    num_dedicated = ray_context.placement.sampler_actors

    async def start(index: int) -> RemoteReplica:
        if num_dedicated:
            remote = RemoteWorker(f"sampler {index}", ray_context, bundle=worker_group.size + index)
            replica = RemoteReplica(remote, colocated_with=None)
        else:
            replica = RemoteReplica(worker_group.ranks[index], colocated_with=worker_group)

        try:
            # A replica that is lost while it starts is still returned, so that the pool replaces it.
            with contextlib.suppress(WorkerLost):
                if num_dedicated:
                    await replica.remote.wait_until_started()
                await replica.call("become_sampler", spec, sampler_context)
        except BaseException:
            await replica.close()
            raise
        return replica

    async def send_to_dedicated(replicas: Sequence[RemoteReplica], dtypes: Dtypes) -> None:
        """Gather a bucket of weights into Ray's object store, from where each sampler fetches it."""
        bucket_ref = await worker_group.run_by_reference(LearnerWorker.gather_weights, dtypes)
        async with worker_group.reporting_lost_ranks():
            await call_live_workers(replicas, lambda replica: replica.call("load_weights", bucket_ref))

    async def send_to_colocated(replicas: Sequence[RemoteReplica], dtypes: Dtypes) -> None:
        """Let each rank gather a bucket of weights, and copy it into its own sampler."""
        await worker_group.call_all(lambda _, actor: actor.load_own.remote(dtypes))

    if num_dedicated:
        return BuiltinBackend(
            num_dedicated, start, send_to_dedicated, learner, spec.model, spec.dtype, spec.config.model.train_vision
        )
    return BuiltinBackend(
        worker_group.size, start, send_to_colocated, learner, spec.model, spec.dtype, spec.config.model.train_vision
    )
