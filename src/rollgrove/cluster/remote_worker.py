"""The driver's handle to a Ray actor. No wait can last forever, and Ray's errors become short messages.

The driver is the process of the user's command. A heartbeat is a periodic call that checks that the actor responds and
makes progress. The learner is the training side.
"""

import asyncio
import contextlib
import logging
import re
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
import torch
from ray.util.placement_group import PlacementGroup

from rollgrove.cluster.resources import bundle_options
from rollgrove.cluster.worker import RayWorker, restore_home
from rollgrove.errors import InputError, RunError, WorkerLost
from rollgrove.model.device import DeviceCheck
from rollgrove.plan.placement import Placement
from rollgrove.rollout.pool import MAX_REQUESTS_PER_WORKER
from rollgrove.utils.heartbeat import HeartbeatMonitor
from rollgrove.utils.text import error_summary

logger = logging.getLogger(__name__)

_START_TIMEOUT_SECONDS = 600
# A frame of a formatted traceback: its "File" line, and its source line if it has one.
_TRACEBACK_FRAME = re.compile(r'(?m)^ +File ".*\n(?: {4}.*\n)?')
_FRAMES_TO_SHOW = 5


@dataclass(frozen=True)
class RayContext:
    """The Ray resources that are reserved for a run's workers."""

    placement: Placement
    group: PlacementGroup
    """The placement group. It has one bundle for each learner rank, and then one for each rollout worker."""
    device: str
    scratch: Path | None
    """A folder that all workers can see, if rollgrove has started Ray itself. None on a cluster that the run joined."""

    def check_kernels(self, check: DeviceCheck) -> dict[str, str]:
        """Test the GPU kernels on the GPU of rank 0, before that rank starts. All GPUs are assumed to be the same."""
        logger.info("checking the GPU kernels on a Ray worker")
        start_time = time.monotonic()
        task = ray.remote(max_calls=1)(_run_kernel_check).options(**bundle_options(self.group, 0)).remote(check)
        try:
            problems: dict[str, str] = ray.get(task, timeout=_START_TIMEOUT_SECONDS)
        except ray.exceptions.RayError as error:
            is_task_error = isinstance(error, ray.exceptions.RayTaskError)
            cause = _describe_task_error(error) if is_task_error else error_summary(error)
            raise RunError(f"the check of the GPU kernels failed on a worker: {cause}") from None
        logger.info("checked the GPU kernels in %.1f s", time.monotonic() - start_time)
        return problems


def _run_kernel_check(check: DeviceCheck) -> dict[str, str]:
    restore_home()
    return check.run()


class RemoteWorker:
    """A handle to one `RayWorker` actor. Call a method with `await worker.result(worker.actor.method.remote())`."""

    def __init__(self, name: str, ray_context: RayContext, bundle: int) -> None:
        """Create the actor in this bundle of the placement group. Then call `wait_until_started`."""
        num_workers = ray_context.group.bundle_count
        threads = None
        if ray_context.scratch:  # all workers are on this machine, and share its cores
            threads = torch.get_num_threads() // num_workers
        # Heartbeats must get through even if this worker has all of the pool's requests. The pool admits up to twice
        # its limit: once for new requests, and once for later turns of episodes.
        max_concurrency = 3 * MAX_REQUESTS_PER_WORKER * num_workers
        options = {**bundle_options(ray_context.group, bundle), "max_concurrency": max_concurrency}
        self.actor: Any = ray.remote(RayWorker).options(**options).remote(ray_context.device, threads)

        self._name = name
        self._name_with_location = name  # until the actor has reported its process id and host
        timeout = ray_context.placement.config.cluster.timeout_s
        self._heartbeat_monitor = HeartbeatMonitor(name, self._heartbeat, timeout)

    @property
    def lost(self) -> str | None:
        """A message that names the worker and says how it died or froze, or None while it is healthy."""
        message = self._heartbeat_monitor.lost
        if message is None:
            return None
        return message.replace(self._name, self._name_with_location, 1)

    async def wait_until_started(self) -> None:
        """Wait until the actor responds, and start the heartbeats."""
        logger.info("waiting for the Ray actor of %s", self._name)
        start_time = time.monotonic()
        try:
            async with asyncio.timeout(_START_TIMEOUT_SECONDS):
                host, pid = await self.result(self.actor.locate.remote())
        except TimeoutError:
            raise self._heartbeat_monitor.mark_lost(f"did not start within {_START_TIMEOUT_SECONDS} s") from None
        self._name_with_location = f"{self._name} (process {pid} on {host})"
        logger.info("%s started in %.1f s", self._name_with_location, time.monotonic() - start_time)
        self._heartbeat_monitor.start()

    async def result(self, object_ref: Any) -> Any:
        """Return the result of an actor call. Raise `WorkerLost` if the worker dies or freezes first."""
        try:
            return await self._heartbeat_monitor.guard(self._fetch(object_ref))
        except WorkerLost:
            raise WorkerLost(self.lost) from None

    def cancel(self, object_ref: Any) -> None:
        """Cancel the task that runs an actor call, without waiting for it to end."""
        # `ray.cancel` would start a new Ray if the run's has been shut down.
        if not self.lost and ray.is_initialized():
            ray.cancel(object_ref)

    async def check_alive(self) -> None:
        """Update `lost` now, without waiting for the next heartbeat."""
        with contextlib.suppress(WorkerLost):
            await self.result(self.actor.heartbeat.remote())

    async def close(self) -> None:
        self._heartbeat_monitor.mark_lost("was closed")
        ray.kill(self.actor)

    async def _heartbeat(self) -> int | None:
        progress: int | None = await self._fetch(self.actor.heartbeat.remote())
        return progress

    async def _fetch(self, object_ref: Any) -> Any:
        """Await a Ray object, and translate Ray's exceptions into rollgrove's."""
        try:
            return await object_ref
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, InputError | RunError | torch.OutOfMemoryError):
                raise error.cause from None
            raise RunError(f"{self._name_with_location} failed: {_describe_task_error(error)}") from None
        except ray.exceptions.RayError as error:
            raise self._heartbeat_monitor.mark_lost(f"died ({_cause_of_death(error)})") from None


def _describe_task_error(error: Any) -> str:
    """Return the exception that a worker raised, followed by the innermost frames of its traceback."""
    exception = traceback.format_exception_only(error.cause)[0].strip()[:2000]
    frames = _TRACEBACK_FRAME.findall(str(error))[-_FRAMES_TO_SHOW:]
    return f"{exception}\n{''.join(frames).rstrip()}"


def _cause_of_death(error: Exception) -> str:
    """Return a short explanation in place of Ray's long message about a dead actor."""
    text = str(error)
    if isinstance(error, ray.exceptions.OutOfMemoryError) or "low on memory" in text:
        return "its node ran out of memory"
    if "creation task" in text:  # the actor's constructor raised an exception, which is in the last line
        return text.strip().splitlines()[-1][:300]
    if "node" in text and "worker process has died" not in text:
        return "its node is gone"
    if "died" in text:
        return "it crashed or was killed, perhaps because it ran out of memory"
    return error_summary(error)
