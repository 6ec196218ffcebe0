"""A run's vLLM servers."""

import asyncio
import contextlib
import resource
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rollgrove.config import Config
from rollgrove.errors import RunError
from rollgrove.model.weights import WeightSource
from rollgrove.rollout.pool import call_live_workers
from rollgrove.rollout.requests import Detokenizer
from rollgrove.rollout.vllm.client import VllmServer
from rollgrove.rollout.vllm.launch import Launcher
from rollgrove.rollout.vllm.transport import Transport
from rollgrove.rollout.vllm.verify import SyncCheck

_START_SECONDS = 1800  # a large model is compiled before it is served


@dataclass
class VllmBackend:
    config: Config
    size: int
    on_gpus: bool
    launcher: Launcher
    starting_model: Callable[[], Awaitable[Path]]
    """Writes a folder that a server can start from."""
    transport: Transport
    learner: WeightSource
    detokenizer: Detokenizer
    sync_check_tokens: Sequence[int]
    gap_limits: tuple[float, float]
    """The log-prob gap that is always allowed, and the one that never is."""

    _written: asyncio.Future[Path] | None = None
    _ran: set[int] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._checks: dict[VllmServer, SyncCheck] = defaultdict(lambda: SyncCheck(*self.gap_limits))
        with contextlib.suppress(ValueError, OSError):  # each running group holds a connection
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    async def start(self, index: int) -> VllmServer:
        """One of the user's can't be started, but it is waited for."""
        timeout, process = self.config.cluster.timeout_s, None
        if self.config.vllm.urls:
            url = self.config.vllm.urls[index]
        else:
            self._written = self._written or asyncio.ensure_future(self.starting_model())
            url, process = self.launcher.launch(index, await self._written, self.config.seed)
        server = VllmServer(
            url, self.detokenizer, timeout, process, on_gpu=self.on_gpus, sleeps=bool(self.launcher.memory_share)
        )
        try:
            await server.connect(max(_START_SECONDS, timeout) if process else timeout)
            if server.lost and index not in self._ran:
                raise RunError(f"{server.lost}.")
        except BaseException:
            await server.close()
            raise
        self._ran.add(index)
        return server

    async def sync(self, workers: Sequence[VllmServer], version: int) -> None:
        # First, since after a step a server that shares the learner's GPU is still asleep.
        expected = await self.learner.sequence_logprobs(self.sync_check_tokens)
        await self.transport.prepare()

        async def take_over(server: VllmServer) -> None:
            await server.post("/resume")
            self._checks[server].verify(
                server.name, version, await server.sequence_logprobs(self.sync_check_tokens), expected
            )
            server.go_live(version)

        await call_live_workers(workers, VllmServer.pause)
        await call_live_workers(workers, self.transport.deliver)
        await call_live_workers(workers, take_over)
