"""The Ray actor. It holds a rank of the learner, a sampler, or both, and never touches a file of the run.

The learner is the training side (verl's actor worker), and a sampler is an inference engine. The driver is the process
of the user's command.
"""

import asyncio
import os
import socket
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from typing import Any, ParamSpec, TypeVar

import ray
import torch
import torch.distributed as dist
from transformers.utils.hub import HF_MODULES_CACHE

from rollgrove.learner.fsdp import Sharding
from rollgrove.learner.models import LearnerSpec
from rollgrove.learner.worker import LearnerWorker
from rollgrove.model.device import device_tuning
from rollgrove.model.weights import Dtypes, WeightBucket
from rollgrove.rollout.builtin.engines import SamplerContext
from rollgrove.rollout.builtin.replica import SamplerReplica
from rollgrove.types import GenerationRequest, Trajectory

P = ParamSpec("P")
T = TypeVar("T")

Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]
"""A method of `LearnerWorker`, with its positional and keyword arguments."""
Rendezvous = str | tuple[str, int]
"""The place where the ranks find each other: a file, or the host and port of rank 0."""


def restore_home() -> None:
    """Set HOME back to the user's, which has the model and kernel caches. A Ray that we start has its own HOME."""
    home = os.environ.get("ROLLGROVE_HOME")
    if home:
        os.environ["HOME"] = home


class RayWorker:
    """Tensor work runs on a thread of its own, so that the actor's event loop can always answer a heartbeat."""

    def __init__(self, device: str, threads: int | None) -> None:
        restore_home()
        sys.path.append(HF_MODULES_CACHE)  # where the driver has put a model's own code
        self._device = torch.device("cuda", 0) if device == "cuda" else torch.device("cpu")
        self._thread = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(threads or 1,))
        self._allocator_context = device_tuning(self._device).allocator_context()
        self._allocator_context.__enter__()
        self._calls_started = 0
        self._calls_finished = 0
        self._learner: LearnerWorker
        self._replica: SamplerReplica
        self._store: dist.Store

    async def heartbeat(self) -> int | None:
        """Return a counter that rises while the worker makes progress, or None if it is idle."""
        if self._calls_started == self._calls_finished:
            return None
        num_passes = self._learner.num_passes if hasattr(self, "_learner") else 0
        return self._calls_finished + num_passes

    async def locate(self) -> tuple[str, int]:
        """Return the node's address and the process id."""
        return ray.util.get_node_ip_address(), os.getpid()

    async def open_rendezvous(self, size: int) -> Rendezvous:
        """Open torch's TCPStore on the node's own address only. By default it would listen on all interfaces."""
        host = ray.util.get_node_ip_address()
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port = listener.getsockname()[1]
        descriptor = listener.detach()
        self._store = dist.TCPStore(host, port, size, True, wait_for_workers=False, master_listen_fd=descriptor)
        return host, port

    async def become_rank(self, spec: LearnerSpec, rank: int, size: int, rendezvous: Rendezvous) -> None:
        def build() -> LearnerWorker:
            if size > 1:
                if isinstance(rendezvous, str):
                    self._store = dist.FileStore(rendezvous, size)
                elif rank:
                    self._store = dist.TCPStore(*rendezvous, size)
                # The driver's heartbeat must time out first, since only the driver can name the frozen rank.
                timeout = timedelta(seconds=3 * spec.config.cluster.timeout_s + 60)
                backend = "nccl" if self._device.type == "cuda" else "gloo"
                dist.init_process_group(backend, store=self._store, rank=rank, world_size=size, timeout=timeout)
            return LearnerWorker(spec, Sharding(self._device, rank, size))

        self._learner = await self._compute(build)

    async def run(self, call: Call) -> Any:
        method, args, kwargs = call
        return await self._compute(method, self._learner, *args, **kwargs)

    async def run_by_reference(self, call: Call) -> tuple[None, Any]:
        """Return None and the result as two Ray objects, so that the driver can wait without fetching the result."""
        return None, await self.run(call)

    async def become_sampler(self, spec: LearnerSpec, sampler_context: SamplerContext) -> None:
        self._replica = await self._compute(
            SamplerReplica, spec.model, spec.capabilities, spec.dtype, self._device, sampler_context, self._compute
        )

    async def generate(self, request: GenerationRequest) -> list[Trajectory]:
        return await self._replica.generate(request)

    async def release_memory(self) -> None:
        await self._replica.release_memory()

    async def pause(self) -> None:
        await self._replica.pause()

    async def load_weights(self, bucket: WeightBucket) -> None:
        await self._replica.load_weights(bucket)

    async def load_own(self, dtypes: Dtypes) -> None:
        """Copy the learner's weights into this actor's sampler, on the device. All ranks must call this at once."""
        await self._replica.load_weights(await self._compute(self._learner.gather_weights, dtypes, on_all_ranks=True))

    async def commit_weights(self, version: int, checksums: Mapping[str, int]) -> None:
        await self._replica.commit_weights(version, checksums)

    async def _compute(self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        self._calls_started += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, partial(work, *args, **kwargs))
        finally:
            self._calls_finished += 1
