"""Built-in samplers on Ray: in the learner's ranks, or in workers of their own."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from rollgrove.cluster.remote_worker import RayContext, RemoteWorker
from rollgrove.cluster.worker_group import RayWorkerGroup
from rollgrove.errors import WorkerLost
from rollgrove.learner.models import LearnerSpec
from rollgrove.learner.worker import LearnerWorker
from rollgrove.model.weights import Dtypes, WeightSource
from rollgrove.rollout.builtin.replica import BuiltinBackend
from rollgrove.rollout.builtin.sampler import SamplerContext
from rollgrove.rollout.pool import call_live_workers
from rollgrove.types import GenerationRequest, Trajectory


class RemoteReplica:
    def __init__(self, remote: RemoteWorker, worker_group: RayWorkerGroup | None) -> None:
        """`team` is the one that it is a rank of. Such a sampler can't be replaced alone."""
        self.remote, self._worker_group = remote, worker_group
        self.tokens_generated = 0

    @property
    def lost(self) -> str | None:
        return None if self._worker_group else self.remote.lost

    async def generate(self, request: GenerationRequest) -> list[Trajectory]:
        trajectories: list[Trajectory] = await self.call("generate", request)
        self.tokens_generated += sum(len(trajectory.tokens) for trajectory in trajectories)
        return trajectories

    async def release_memory(self) -> None:
        if self._worker_group:
            await self.call("release_memory")

    async def pause(self) -> None:
        await self.call("pause")

    async def commit_weights(self, version: int, checksums: Mapping[str, int]) -> None:
        await self.call("commit_weights", version, checksums)

    async def close(self) -> None:
        if not self._worker_group:
            await self.remote.close()

    async def call(self, method: str, *args: Any) -> Any:
        async with self._worker_group.reporting_lost_ranks() if self._worker_group else contextlib.nullcontext():
            return await self.remote.result(getattr(self.remote.actor, method).remote(*args))


def ray_rollout_backend(
    ray_context: RayContext,
    worker_group: RayWorkerGroup,
    learner: WeightSource,
    spec: LearnerSpec,
    sampler_context: SamplerContext,
) -> BuiltinBackend[RemoteReplica]:
    dedicated = ray_context.placement.sampler_actors

    async def start(index: int) -> RemoteReplica:
        remote = (
            RemoteWorker(f"sampler {index}", ray_context, worker_group.size + index)
            if dedicated
            else worker_group.ranks[index]
        )
        replica = RemoteReplica(remote, None if dedicated else worker_group)
        try:
            with contextlib.suppress(WorkerLost):
                if dedicated:
                    await remote.ready()
                await replica.call("become_sampler", spec, sampler_context)
        except BaseException:
            await replica.close()
            raise
        return replica

    async def send(replicas: Sequence[RemoteReplica], dtypes: Dtypes) -> None:
        if not dedicated:
            await worker_group.call_all(lambda _, actor: actor.load_own.remote(dtypes))
            return
        bucket = await worker_group.run_by_reference(LearnerWorker.gather_weights, dtypes)
        async with worker_group.reporting_lost_ranks():
            await call_live_workers(replicas, lambda replica: replica.call("load_weights", bucket))

    return BuiltinBackend(dedicated or worker_group.size, start, send, learner, spec.model, spec.dtype)
