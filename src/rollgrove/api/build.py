"""The one place that picks back ends: from a placement to a sampler and a learner."""

import contextlib
import itertools
import shutil
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollgrove.api.local_model import build_sampler_context, load_model
from rollgrove.cluster.session import caller_is_connected, join_ray, private_ray
from rollgrove.learner.driver import LearnerDriver
from rollgrove.learner.fsdp import Sharding
from rollgrove.learner.models import LearnerSpec
from rollgrove.learner.worker import LearnerWorker
from rollgrove.learner.worker_group import LocalWorkerGroup
from rollgrove.model.capabilities import ModelCapabilities
from rollgrove.model.device import run_check_here
from rollgrove.model.hardware import visible_gpus
from rollgrove.model.weights import Dtypes
from rollgrove.monitor.console import Console
from rollgrove.monitor.run_logger import RunLogger
from rollgrove.orchestrator.health import logprob_gap_limits
from rollgrove.preflight.checks import PreflightResult
from rollgrove.rollout.builtin.replica import BuiltinBackend, SamplerReplica
from rollgrove.rollout.builtin.sampler import BuiltinSampler
from rollgrove.rollout.pool import RolloutBackend, SamplerPool
from rollgrove.rollout.vllm.backend import VllmBackend
from rollgrove.rollout.vllm.launch import Launcher
from rollgrove.rollout.vllm.transport import AdapterTransport, FileTransport
from rollgrove.types import Sampler
from rollgrove.utils.runtime import Runtime

if TYPE_CHECKING:
    from rollgrove.cluster.remote_worker import RayContext

_SYNC_CHECK_TOKENS = 48


@contextlib.contextmanager
def open_ray_context(preflight: PreflightResult, console: Console) -> Iterator["RayContext | None"]:
    """Ray, with the run's workers reserved, if the run needs it."""
    placement, device, folder = preflight.placement, preflight.inputs.hardware.device.type, preflight.folder
    if not placement.on_ray:
        yield None
        return
    console.phase("starting Ray")
    workers = placement.ranks + placement.sampler_actors
    gpus = visible_gpus()[:workers] if device == "cuda" else []
    private = not (placement.address or caller_is_connected())
    with private_ray(workers, gpus, folder.keep_log) if private else join_ray(placement.address) as scratch:
        from rollgrove.cluster.remote_worker import RayContext
        from rollgrove.cluster.resources import reserve_placement_group

        with reserve_placement_group(placement, device == "cuda") as group:
            yield RayContext(placement, group, device, scratch)


@dataclass
class RunBuilder:
    preflight: PreflightResult
    ray_context: "RayContext | None"
    runtime: Runtime
    console: Console
    run_logger: RunLogger

    def load(self) -> None:
        inputs, memory, config = self.preflight.inputs, self.preflight.memory, self.preflight.plan.config
        run_check = self.ray_context.check_kernels if self.ray_context else run_check_here
        start, self.unplanned_fallbacks = load_model(
            inputs, memory, self.console, here=not self.ray_context, run_check=run_check
        )
        self._start = start
        budgets = self.preflight.budgets
        self._spec = LearnerSpec(
            start.model, start.capabilities, inputs.hardware.dtype, config, budgets, self.preflight.algorithm
        )
        on_retry = None if self.ray_context else self.run_logger.out_of_memory
        self._sampler_context = build_sampler_context(inputs, memory, budgets, on_retry)

    @property
    def capabilities(self) -> ModelCapabilities:
        return self._start.capabilities

    @contextlib.asynccontextmanager
    async def open_components(self) -> AsyncIterator[tuple[Sampler, LearnerDriver]]:
        """With the starting weights. On Ray this can be done again, for new workers."""
        preflight, spec, compute = self.preflight, self._spec, self.runtime.compute
        placement = preflight.placement
        async with contextlib.AsyncExitStack() as stack:
            if self.ray_context:
                from rollgrove.cluster.samplers import ray_rollout_backend
                from rollgrove.cluster.worker_group import RayWorkerGroup

                worker_group = RayWorkerGroup(self.ray_context)
                stack.push_async_callback(worker_group.close)
                await self.runtime.unless_stopped(worker_group.start(spec))
                learner = LearnerDriver(worker_group, spec, self._start, compute)
            else:
                sharding = Sharding(preflight.inputs.hardware.device)
                trainer = await compute(
                    LearnerWorker, spec, sharding, self.runtime.check_stop, self.run_logger.out_of_memory
                )
                learner = LearnerDriver(LocalWorkerGroup(trainer, compute), spec, self._start, compute)
            await self.runtime.unless_stopped(learner.start())
            if not placement.copies_weights:
                policy = spec.capabilities.colocated_sampler_policy(spec.model, trainer.policy)
                yield BuiltinSampler(policy, self._sampler_context, compute), learner
                return
            backend: RolloutBackend[Any]
            if placement.uses_vllm:
                stack.callback(shutil.rmtree, preflight.folder.scratch, ignore_errors=True)
                backend = self._vllm(learner)
            elif self.ray_context:
                backend = ray_rollout_backend(self.ray_context, worker_group, learner, spec, self._sampler_context)
            else:
                backend = self._replica_here(learner)
            pool = SamplerPool[Any](
                backend, spec.config.cluster.max_restarts, self.run_logger.worker_lost, shared=placement.colocated
            )
            stack.push_async_callback(pool.close)
            yield pool, learner

    def _replica_here(self, learner: LearnerDriver) -> BuiltinBackend[SamplerReplica]:
        spec, compute = self._spec, self.runtime.compute

        async def start(_: int) -> SamplerReplica:
            model = spec.model, spec.capabilities, spec.dtype
            return await compute(SamplerReplica, *model, spec.model.device, self._sampler_context, compute)

        async def send(replicas: Sequence[SamplerReplica], dtypes: Dtypes) -> None:
            await replicas[0].load_weights(await learner.gather_weights(dtypes))

        return BuiltinBackend(1, start, send, learner, spec.model, spec.dtype)

    def _vllm(self, learner: LearnerDriver) -> VllmBackend:
        preflight, spec, compute = self.preflight, self._spec, self.runtime.compute
        config, placement, hardware = spec.config, preflight.placement, preflight.inputs.hardware
        on_gpus, context = hardware.device.type == "cuda", preflight.memory.workload.longest_sequence
        files, adapter = FileTransport(preflight.folder.scratch, learner.exporter, spec.dtype), self._start.adapter
        live = config.rollout.max_staleness + 2
        adapters = (adapter.largest_rank, live) if adapter else None

        async def starting_model() -> Path:
            await files.write(folder := preflight.folder.scratch / "start")
            await compute(preflight.inputs.model_source.export_companions, self._start.base, folder)
            return folder

        usual_gap, max_gap = logprob_gap_limits(config, hardware.precision)
        gpus = share = None
        if on_gpus and placement.starts_servers:
            gpus = [[visible_gpus()[place] for place in places] for places in placement.server_devices(gpus=True)]
            if placement.colocated:
                share = (
                    0.9 * hardware.free_bytes - preflight.memory.idle_learner(preflight.budgets)
                ) / hardware.total_bytes
        return VllmBackend(
            config=config,
            size=placement.num_samplers(on_gpus),
            on_gpus=on_gpus,
            launcher=Launcher(
                config.vllm,
                spec.dtype,
                max(context, 3),
                gpus,
                share,
                preflight.folder.logs,
                adapters,
                config.model.trust_remote_code,
            ),
            starting_model=starting_model,
            transport=AdapterTransport(preflight.folder.scratch, learner.exporter, live) if adapter else files,
            learner=learner,
            detokenizer=self._sampler_context.detokenizer,
            sync_check_tokens=list(
                itertools.islice(
                    itertools.cycle(preflight.train_dataset[0].tokens), max(2, min(_SYNC_CHECK_TOKENS, context - 1))
                )
            ),
            gap_limits=(config.train.max_logprob_gap or usual_gap, max_gap),
        )
