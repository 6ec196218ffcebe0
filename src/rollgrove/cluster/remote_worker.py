"""A worker as the driver sees it. No wait for it is endless, and its errors arrive as one cause."""

import asyncio
import contextlib
import re
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
import torch
from ray.util.placement_group import PlacementGroup

from rollgrove.cluster.resources import in_bundle
from rollgrove.cluster.worker import RayWorker, restore_home
from rollgrove.errors import InputError, RunError, WorkerLost
from rollgrove.model.cuda.kernel_check import KernelCheck
from rollgrove.plan.placement import Placement
from rollgrove.rollout.pool import GROUPS_AT_ONCE
from rollgrove.utils.heartbeat import HeartbeatMonitor
from rollgrove.utils.text import error_summary

_START_SECONDS = 600


@dataclass(frozen=True)
class RayContext:
    """Where a run's workers go."""

    placement: Placement
    group: PlacementGroup
    device: str
    scratch: Path | None
    """Under a private Ray, a folder that all workers see."""

    def check_kernels(self, check: KernelCheck) -> dict[str, str]:
        """Run it on the first rank's GPU, before that rank starts. All GPUs are taken to be alike."""
        task = ray.remote(max_calls=1)(_run_check).options(**in_bundle(self.group, 0)).remote(check)
        try:
            problems: dict[str, str] = ray.get(task, timeout=_START_SECONDS)
        except ray.exceptions.RayError as error:
            cause = _story(error) if isinstance(error, ray.exceptions.RayTaskError) else error_summary(error)
            raise RunError(f"the check of the GPU kernels failed on a worker: {cause}") from None
        return problems


def _run_check(check: KernelCheck) -> dict[str, str]:
    restore_home()
    return check.run()


class RemoteWorker:
    def __init__(self, name: str, ray_context: RayContext, bundle: int) -> None:
        placement = ray_context.placement
        threads = torch.get_num_threads() // ray_context.group.bundle_count if ray_context.scratch else None
        # Its pulse must get through however many groups it has.
        calls = 3 * GROUPS_AT_ONCE * ray_context.group.bundle_count
        options = {**in_bundle(ray_context.group, bundle), "max_concurrency": calls}
        self.actor: Any = ray.remote(RayWorker).options(**options).remote(ray_context.device, threads)
        self._name, self._place = name, ""
        self._heartbeat_monitor = HeartbeatMonitor(name, self._heartbeat, placement.config.cluster.timeout_s)

    @property
    def lost(self) -> str | None:
        return self._heartbeat_monitor.lost and self._heartbeat_monitor.lost.replace(
            self._name, self._name + self._place, 1
        )

    async def ready(self) -> None:
        try:
            async with asyncio.timeout(_START_SECONDS):
                self._place = " (process {1} on {0})".format(*await self.result(self.actor.locate.remote()))
        except TimeoutError:
            raise self._heartbeat_monitor.mark_lost(f"did not start within {_START_SECONDS} s") from None
        self._heartbeat_monitor.start()

    async def result(self, reference: Any) -> Any:
        try:
            return await self._heartbeat_monitor.guard(self._fetch(reference))
        except WorkerLost:
            raise WorkerLost(self.lost) from None

    async def examine(self) -> None:
        """Find out now, not at the next pulse, whether it has died."""
        with contextlib.suppress(WorkerLost):
            await self.result(self.actor.heartbeat.remote())

    async def close(self) -> None:
        self._heartbeat_monitor.mark_lost("was closed")
        ray.kill(self.actor)

    async def _heartbeat(self) -> int | None:
        progress: int | None = await self._fetch(self.actor.heartbeat.remote())
        return progress

    async def _fetch(self, reference: Any) -> Any:
        try:
            return await reference
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, InputError | RunError | torch.OutOfMemoryError):
                raise error.cause from None
            raise RunError(f"{self._name}{self._place} failed: {_story(error)}") from None
        except ray.exceptions.RayError as error:
            raise self._heartbeat_monitor.mark_lost(f"died ({_cause_of_death(error)})") from None


def _story(error: Any) -> str:
    """The worker's exception, and the innermost frames of its traceback."""
    frames = re.findall(r'(?m)^ +File ".*\n(?: {4}.*\n)?', str(error))
    return f"{traceback.format_exception_only(error.cause)[0].strip()[:2000]}\n{''.join(frames[-5:]).rstrip()}"


def _cause_of_death(error: Exception) -> str:
    text = str(error)
    if isinstance(error, ray.exceptions.OutOfMemoryError) or "low on memory" in text:
        return "its node ran out of memory"
    if "creation task" in text:
        return text.strip().splitlines()[-1][:300]
    if "node" in text and "worker process has died" not in text:
        return "its node is gone"
    return "it crashed, or was killed, perhaps for memory" if "died" in text else error_summary(error)
