"""Built-in samplers on Ray: in the learner's ranks, or in workers of their own."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from rollgrove.cluster.remote_worker import Remote, Site
from rollgrove.cluster.worker_group import RayTeam
from rollgrove.errors import WorkerLost
from rollgrove.learner.models import Blueprint
from rollgrove.learner.worker import Trainer
from rollgrove.model.weights import Dtypes, WeightSource
from rollgrove.rollout.builtin.replica import ReplicaFleet
from rollgrove.rollout.builtin.sampler import Workshop
from rollgrove.rollout.pool import each_alive
from rollgrove.types import Request, Trajectory


class RemoteReplica:
    def __init__(self, remote: Remote, team: RayTeam | None) -> None:
        """`team` is the one that it is a rank of. Such a sampler can't be replaced alone."""
        self.remote, self._team = remote, team
        self.tokens_generated = 0

    @property
    def lost(self) -> str | None:
        return None if self._team else self.remote.lost

    async def generate(self, request: Request) -> list[Trajectory]:
        trajectories: list[Trajectory] = await self.call("generate", request)
        self.tokens_generated += sum(len(trajectory.tokens) for trajectory in trajectories)
        return trajectories

    async def give_way(self) -> None:
        if self._team:
            await self.call("give_way")

    async def hold(self) -> None:
        await self.call("hold")

    async def commit(self, version: int, checksums: Mapping[str, int]) -> None:
        await self.call("commit", version, checksums)

    async def close(self) -> None:
        if not self._team:
            await self.remote.close()

    async def call(self, method: str, *args: Any) -> Any:
        async with self._team.together() if self._team else contextlib.nullcontext():
            return await self.remote.result(getattr(self.remote.actor, method).remote(*args))


def ray_fleet(
    site: Site, team: RayTeam, learner: WeightSource, blueprint: Blueprint, workshop: Workshop
) -> ReplicaFleet[RemoteReplica]:
    dedicated = site.placement.sampler_actors

    async def start(index: int) -> RemoteReplica:
        remote = Remote(f"sampler {index}", site, team.size + index) if dedicated else team.ranks[index]
        replica = RemoteReplica(remote, None if dedicated else team)
        try:
            with contextlib.suppress(WorkerLost):
                if dedicated:
                    await remote.ready()
                await replica.call("become_sampler", blueprint, workshop)
        except BaseException:
            await replica.close()
            raise
        return replica

    async def send(replicas: Sequence[RemoteReplica], dtypes: Dtypes) -> None:
        if not dedicated:
            await team.each(lambda _, actor: actor.load_own.remote(dtypes))
            return
        bucket = await team.lend(Trainer.weights, dtypes)
        async with team.together():
            await each_alive(replicas, lambda replica: replica.call("load", bucket))

    return ReplicaFleet(dedicated or team.size, start, send, learner, blueprint.model, blueprint.dtype)
