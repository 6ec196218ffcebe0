"""The vLLM back end: it starts or connects to the servers of a run, and syncs their weights.

The weights come from the learner, which is the training side.
"""

import asyncio
import contextlib
import resource
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rollgrove.config import Config
from rollgrove.errors import RunError
from rollgrove.model.detokenizer import Detokenizer
from rollgrove.model.weights import WeightSource
from rollgrove.rollout.pool import call_live_workers
from rollgrove.rollout.vllm.adapter_check import AdapterCheck
from rollgrove.rollout.vllm.client import VllmServer
from rollgrove.rollout.vllm.images import ImageRequests
from rollgrove.rollout.vllm.launch import VllmLauncher
from rollgrove.rollout.vllm.transport import WeightTransport
from rollgrove.rollout.vllm.verify import CheckSequence, WeightSyncCheck

# vLLM compiles a model before it serves it, which takes long for a large one.
_START_TIMEOUT_SECONDS = 1800


@dataclass
class VllmBackend:
    """The `RolloutBackend` whose workers are vLLM servers."""

    config: Config
    size: int
    on_gpus: bool
    launcher: VllmLauncher
    starting_model: Callable[[], Awaitable[Path]]
    """An async function that writes the model folder from which new servers start, and returns its path."""
    transport: WeightTransport
    learner: WeightSource
    detokenizer: Detokenizer
    check_sequence: CheckSequence
    """The token sequence on which each server's log-probs are compared with the learner's after a weight sync."""
    gap_limits: tuple[float, float]
    """The mean log-prob difference that is always accepted in that comparison, and the largest that ever is."""
    image_requests: ImageRequests | None = None
    """None in a run without images."""
    adapter_check: AdapterCheck | None = None
    """None without LoRA."""

    _starting_model_task: asyncio.Future[Path] | None = None
    _started_before: set[int] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._sync_checks: dict[VllmServer, WeightSyncCheck] = defaultdict(lambda: WeightSyncCheck(*self.gap_limits))
        self._adapter_check_lock = asyncio.Lock()
        _raise_open_file_limit()

    async def start(self, index: int) -> VllmServer:
        """Launch server `index` and wait until it is ready. With `vllm.urls`, only wait for the user's server.

        A failure of the first start is an error. After a failed restart, return the lost server, so that the pool
        can try again.
        """
        timeout = self.config.cluster.timeout_s
        if self.config.vllm.urls:
            url = self.config.vllm.urls[index]
            process = None
            start_timeout = timeout
        else:
            if self._starting_model_task is None:
                self._starting_model_task = asyncio.ensure_future(self.starting_model())
            url, process = self.launcher.launch(index, await self._starting_model_task, self.config.seed)
            start_timeout = max(_START_TIMEOUT_SECONDS, timeout)

        server = VllmServer(
            url,
            self.detokenizer,
            timeout,
            process,
            on_gpu=self.on_gpus,
            sleep_mode=self.launcher.sleep_mode,
            image_requests=self.image_requests,
        )
        try:
            await server.connect(start_timeout)
            if server.lost and index not in self._started_before:
                raise RunError(f"{server.lost}.")
        except BaseException:
            await server.close()
            raise
        self._started_before.add(index)
        return server

    async def sync_weights(self, workers: Sequence[VllmServer], version: int) -> None:
        """Pause the servers, load the learner's weights into them, and verify their log-probs."""
        # This forward pass comes first. A colocated server is still asleep, so the learner has the GPU's memory.
        sequence = self.check_sequence
        all_logprobs = await self.learner.sequence_logprobs(sequence.tokens, sequence.images)
        learner_logprobs = all_logprobs[sequence.first_scored - 1 :]
        await self.transport.prepare()

        async def resume_and_verify(server: VllmServer) -> None:
            await server.resume()
            await self._check_adapter_once(server)
            server_logprobs = await server.sequence_logprobs(sequence)
            self._sync_checks[server].verify(server.name, version, server_logprobs, learner_logprobs)
            server.accept_requests(version)

        await call_live_workers(workers, VllmServer.pause)
        await call_live_workers(workers, self.transport.deliver)
        await call_live_workers(workers, resume_and_verify)

    async def _check_adapter_once(self, server: VllmServer) -> None:
        """Run the adapter check on the first server that is ready. All servers have the same model and flags."""
        async with self._adapter_check_lock:
            if self.adapter_check:
                await self.adapter_check.verify(server)
                self.adapter_check = None


def _raise_open_file_limit() -> None:
    """Allow as many open files as the system permits, since each running request holds a connection."""
    with contextlib.suppress(ValueError, OSError):
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
