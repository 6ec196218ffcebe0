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

from rollgrove.learner.fsdp import Shards
from rollgrove.learner.models import Blueprint
from rollgrove.learner.worker import Trainer
from rollgrove.model.cpu.heap import keeping_freed_memory
from rollgrove.model.weights import Bucket, Dtypes
from rollgrove.rollout.builtin.replica import Replica
from rollgrove.rollout.builtin.sampler import Workshop
from rollgrove.types import Request, Trajectory

P = ParamSpec("P")
T = TypeVar("T")

Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]
Meeting = str | tuple[str, int]
"""Where the ranks find each other: a file, or the first rank's address."""


def restore_home() -> None:
    """A private Ray has a home folder of its own, but the caches of models and kernels are in the user's."""
    if home := os.environ.get("ROLLGROVE_HOME"):
        os.environ["HOME"] = home


class Worker:
    def __init__(self, device: str, threads: int | None) -> None:
        restore_home()
        sys.path.append(HF_MODULES_CACHE)  # where the driver has put a model's own code
        self._device = torch.device("cuda", 0) if device == "cuda" else torch.device("cpu")
        self._thread = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(threads or 1,))
        self._heap = keeping_freed_memory(self._device)
        self._heap.__enter__()
        self._begun = self._done = 0
        self._trainer: Trainer
        self._replica: Replica
        self._store: dist.Store

    async def pulse(self) -> int | None:
        passes = self._trainer.passes if hasattr(self, "_trainer") else 0
        return self._done + passes if self._begun > self._done else None

    async def locate(self) -> tuple[str, int]:
        return ray.util.get_node_ip_address(), os.getpid()

    async def open_meeting(self, size: int) -> Meeting:
        """On the node's own address. Left to itself, torch would listen on all."""
        host = ray.util.get_node_ip_address()
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port, descriptor = listener.getsockname()[1], listener.detach()
        self._store = dist.TCPStore(host, port, size, True, wait_for_workers=False, master_listen_fd=descriptor)
        return host, port

    async def become_rank(self, blueprint: Blueprint, rank: int, size: int, meeting: Meeting) -> None:
        def build() -> Trainer:
            if size > 1:
                if isinstance(meeting, str):
                    self._store = dist.FileStore(meeting, size)
                elif rank:
                    self._store = dist.TCPStore(*meeting, size)
                # The driver's watch should notice a frozen rank first, since it can name it.
                timeout = timedelta(seconds=3 * blueprint.config.cluster.timeout_s + 60)
                backend = "nccl" if self._device.type == "cuda" else "gloo"
                dist.init_process_group(backend, store=self._store, rank=rank, world_size=size, timeout=timeout)
            return Trainer(blueprint, Shards(self._device, rank, size))

        self._trainer = await self._compute(build)

    async def run(self, call: Call) -> Any:
        method, args, kwargs = call
        return await self._compute(method, self._trainer, *args, **kwargs)

    async def lend(self, call: Call) -> tuple[None, Any]:
        """Two results, so that the caller can wait for the second without fetching it."""
        return None, await self.run(call)

    async def become_sampler(self, blueprint: Blueprint, workshop: Workshop) -> None:
        model = blueprint.model, blueprint.route, blueprint.dtype
        self._replica = await self._compute(Replica, *model, self._device, workshop, self._compute)

    async def generate(self, request: Request) -> list[Trajectory]:
        return await self._replica.generate(request)

    async def give_way(self) -> None:
        await self._replica.give_way()

    async def hold(self) -> None:
        await self._replica.hold()

    async def load(self, bucket: Bucket) -> None:
        await self._replica.load(bucket)

    async def load_own(self, dtypes: Dtypes) -> None:
        """On all ranks at once, from device to device."""
        await self._replica.load(await self._compute(self._trainer.weights, dtypes, everywhere=True))

    async def commit(self, version: int, checksums: Mapping[str, int]) -> None:
        await self._replica.commit(version, checksums)

    async def _compute(self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        self._begun += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, partial(work, *args, **kwargs))
        finally:
            self._done += 1
