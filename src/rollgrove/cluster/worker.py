"""What runs in a Ray actor: a rank of the learner, a sampler, or both. It never touches a file of the run."""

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
from rollgrove.model.device import tuning_for
from rollgrove.model.weights import Dtypes, WeightBucket
from rollgrove.rollout.builtin.engines import SamplerContext
from rollgrove.rollout.builtin.replica import SamplerReplica
from rollgrove.types import GenerationRequest, Trajectory

P = ParamSpec("P")
T = TypeVar("T")

Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]
Rendezvous = str | tuple[str, int]
"""Where the ranks find each other: a file, or the first rank's address."""


def restore_home() -> None:
    """A private Ray has a home folder of its own, but the caches of models and kernels are in the user's."""
    if home := os.environ.get("ROLLGROVE_HOME"):
        os.environ["HOME"] = home


class RayWorker:
    def __init__(self, device: str, threads: int | None) -> None:
        restore_home()
        sys.path.append(HF_MODULES_CACHE)  # where the driver has put a model's own code
        self._device = torch.device("cuda", 0) if device == "cuda" else torch.device("cpu")
        self._thread = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(threads or 1,))
        self._allocator_context = tuning_for(self._device).allocator_context()
        self._allocator_context.__enter__()
        self._begun = self._done = 0
        self._trainer: LearnerWorker
        self._replica: SamplerReplica
        self._store: dist.Store

    async def heartbeat(self) -> int | None:
        passes = self._trainer.num_passes if hasattr(self, "_trainer") else 0
        return self._done + passes if self._begun > self._done else None

    async def locate(self) -> tuple[str, int]:
        return ray.util.get_node_ip_address(), os.getpid()

    async def open_rendezvous(self, size: int) -> Rendezvous:
        """On the node's own address. Left to itself, torch would listen on all."""
        host = ray.util.get_node_ip_address()
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port, descriptor = listener.getsockname()[1], listener.detach()
        self._store = dist.TCPStore(host, port, size, True, wait_for_workers=False, master_listen_fd=descriptor)
        return host, port

    async def become_rank(self, spec: LearnerSpec, rank: int, size: int, rendezvous: Rendezvous) -> None:
        def build() -> LearnerWorker:
            if size > 1:
                if isinstance(rendezvous, str):
                    self._store = dist.FileStore(rendezvous, size)
                elif rank:
                    self._store = dist.TCPStore(*rendezvous, size)
                # The driver's watch should notice a frozen rank first, since it can name it.
                timeout = timedelta(seconds=3 * spec.config.cluster.timeout_s + 60)
                backend = "nccl" if self._device.type == "cuda" else "gloo"
                dist.init_process_group(backend, store=self._store, rank=rank, world_size=size, timeout=timeout)
            return LearnerWorker(spec, Sharding(self._device, rank, size))

        self._trainer = await self._compute(build)

    async def run(self, call: Call) -> Any:
        method, args, kwargs = call
        return await self._compute(method, self._trainer, *args, **kwargs)

    async def run_by_reference(self, call: Call) -> tuple[None, Any]:
        """Two results, so that the caller can wait for the second without fetching it."""
        return None, await self.run(call)

    async def become_sampler(self, spec: LearnerSpec, sampler_context: SamplerContext) -> None:
        model = spec.model, spec.capabilities, spec.dtype
        self._replica = await self._compute(SamplerReplica, *model, self._device, sampler_context, self._compute)

    async def generate(self, request: GenerationRequest) -> list[Trajectory]:
        return await self._replica.generate(request)

    async def release_memory(self) -> None:
        await self._replica.release_memory()

    async def pause(self) -> None:
        await self._replica.pause()

    async def load_weights(self, bucket: WeightBucket) -> None:
        await self._replica.load_weights(bucket)

    async def load_own(self, dtypes: Dtypes) -> None:
        """On all ranks at once, from device to device."""
        await self._replica.load_weights(await self._compute(self._trainer.gather_weights, dtypes, on_all_ranks=True))

    async def commit_weights(self, version: int, checksums: Mapping[str, int]) -> None:
        await self._replica.commit_weights(version, checksums)

    async def _compute(self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        self._begun += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, partial(work, *args, **kwargs))
        finally:
            self._done += 1
