"""The one place that picks back ends: it builds the sampler and the learner that the placement asks for.

The placement says which processes and devices the learner and the samplers use. `PreflightResult` has all that was
decided before the weights load, including the memory settings (`budgets`). A meta model is on torch's meta device, and
has no weights.
"""

import contextlib
import logging
import shutil
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollgrove.api.local_model import build_sampler_context, load_model, load_other_models
from rollgrove.api.run_model import save_run_model
from rollgrove.checkpoint.initial_weights import with_initial_weights
from rollgrove.cluster.session import caller_is_connected, join_ray, private_ray
from rollgrove.learner.driver import LearnerDriver
from rollgrove.learner.fsdp import Sharding
from rollgrove.learner.models import LearnerSpec, OtherModelSpec
from rollgrove.learner.worker import LearnerWorker
from rollgrove.learner.worker_group import LocalWorkerGroup, WorkerGroup
from rollgrove.model.capabilities import ModelCapabilities
from rollgrove.model.detokenizer import Detokenizer
from rollgrove.model.device import run_check_here
from rollgrove.model.hardware import visible_gpus
from rollgrove.model.vision.processor import reads_images
from rollgrove.model.weights import Dtypes
from rollgrove.monitor.console import Console
from rollgrove.monitor.run_logger import RunLogger
from rollgrove.orchestrator.health import logprob_gap_limits
from rollgrove.preflight.checks import PreflightResult
from rollgrove.rollout.builtin.replica import BuiltinBackend, SamplerReplica
from rollgrove.rollout.builtin.sampler import BuiltinSampler
from rollgrove.rollout.pool import RolloutBackend, SamplerPool
from rollgrove.rollout.vllm.adapter_check import AdapterCheck
from rollgrove.rollout.vllm.backend import VllmBackend
from rollgrove.rollout.vllm.images import ImageRequests
from rollgrove.rollout.vllm.launch import VllmLauncher
from rollgrove.rollout.vllm.transport import AdapterTransport, FileTransport
from rollgrove.rollout.vllm.verify import CheckSequence
from rollgrove.types import Sampler
from rollgrove.utils.runtime import Runtime

if TYPE_CHECKING:  # Ray is an optional dependency, so the modules that import it are loaded only when they are used
    from rollgrove.cluster.remote_worker import RayContext

logger = logging.getLogger(__name__)

# The fraction of a GPU's free memory that the learner and a colocated vLLM server may use together.
_COLOCATED_MEMORY_FRACTION = 0.9


@contextlib.contextmanager
def open_ray_context(preflight: PreflightResult, console: Console) -> Iterator["RayContext | None"]:
    """Start or join Ray, and reserve the resources of the run's workers. Yields None if the run needs no Ray."""
    placement = preflight.placement
    if not placement.on_ray:
        yield None
        return
    console.phase("starting Ray")
    device_type = preflight.inputs.hardware.device.type
    ray_session: contextlib.AbstractContextManager[Path | None]
    if placement.address or caller_is_connected():
        ray_session = join_ray(placement.address)
    else:
        num_workers = placement.ranks + placement.sampler_actors
        gpus = visible_gpus()[:num_workers] if device_type == "cuda" else []
        ray_session = private_ray(num_workers, gpus, preflight.folder.keep_log)
    with ray_session as scratch:
        from rollgrove.cluster.remote_worker import RayContext
        from rollgrove.cluster.resources import reserve_placement_group

        with reserve_placement_group(placement, device_type == "cuda") as group:
            yield RayContext(placement, group, device_type, scratch)


@dataclass
class RunBuilder:
    """Builds a run's components. Call `load` once, and then `open_components`."""

    preflight: PreflightResult
    ray_context: "RayContext | None"
    runtime: Runtime
    console: Console
    run_logger: RunLogger

    def load(self) -> None:
        """Load the run's models. If the learner is on Ray, this process keeps only meta models."""
        preflight = self.preflight
        inputs = preflight.inputs
        run_check = self.ray_context.check_kernels if self.ray_context else run_check_here
        self._initial_model, self.load_warnings = load_model(
            inputs, preflight.memory, self.console, in_process=not self.ray_context, run_check=run_check
        )
        if preflight.stage:
            self._initial_model = with_initial_weights(self._initial_model, preflight.folder.initial_weights)
        self._other_models = load_other_models(inputs, preflight.memory, self._initial_model, self.console, run_check)
        self._spec = LearnerSpec(
            model=self._initial_model.model,
            capabilities=self._initial_model.capabilities,
            dtype=inputs.hardware.dtype,
            config=preflight.plan.config,
            budgets=preflight.budgets,
            algorithm=preflight.algorithm,
            other_models={
                role: OtherModelSpec(other.model, other.capabilities) for role, other in self._other_models.items()
            },
        )
        on_retry = None if self.ray_context else self.run_logger.out_of_memory
        self._sampler_context = build_sampler_context(inputs, preflight.memory, preflight.budgets, on_retry)

    def save_model_description(self, *, is_resumed: bool) -> None:
        """Store the tokenizer and the model's config in the run's folder, for `rollgrove export`."""
        save_run_model(self.preflight.folder, self._initial_model, is_resumed=is_resumed)

    @property
    def capabilities(self) -> ModelCapabilities:
        return self._initial_model.capabilities

    @property
    def detokenizer(self) -> Detokenizer:
        return self._sampler_context.detokenizer

    @contextlib.asynccontextmanager
    async def open_components(self) -> AsyncIterator[tuple[Sampler, LearnerDriver]]:
        """Yield a sampler and a learner with the initial weights. On Ray, calling this again starts new workers."""
        spec = self._spec
        placement = self.preflight.placement
        compute = self.runtime.compute
        async with contextlib.AsyncExitStack() as stack:
            logger.info("starting the learner on %d rank(s)", placement.ranks)
            if self.ray_context:
                from rollgrove.cluster.samplers import ray_rollout_backend
                from rollgrove.cluster.worker_group import RayWorkerGroup

                worker_group = RayWorkerGroup(self.ray_context)
                stack.push_async_callback(worker_group.close)
                await self.runtime.unless_stopped(worker_group.start(spec))
                learner = self._learner_driver(worker_group)
            else:
                sharding = Sharding(self.preflight.inputs.hardware.device)
                worker = await compute(
                    LearnerWorker, spec, sharding, self.runtime.check_stop, self.run_logger.out_of_memory
                )
                learner = self._learner_driver(LocalWorkerGroup(worker, compute))
            await self.runtime.unless_stopped(learner.start())
            logger.info("the learner has its initial weights")

            if not placement.copies_weights:
                policy = spec.capabilities.colocated_sampler_policy(spec.model, worker.policy)
                yield BuiltinSampler(policy, self._sampler_context, compute), learner
                return

            backend: RolloutBackend[Any]
            if placement.uses_vllm:
                stack.callback(shutil.rmtree, self.preflight.folder.scratch, ignore_errors=True)
                backend = self._vllm_backend(learner)
            elif self.ray_context:
                backend = ray_rollout_backend(self.ray_context, worker_group, learner, spec, self._sampler_context)
            else:
                backend = self._local_replica_backend(learner)
            pool = SamplerPool[Any](
                backend, spec.config.cluster.max_restarts, self.run_logger.worker_lost, colocated=placement.colocated
            )
            stack.push_async_callback(pool.close)
            yield pool, learner

    def _learner_driver(self, worker_group: WorkerGroup) -> LearnerDriver:
        parent = self.preflight.parent
        inherited_checkpoint = self.preflight.folder.checkpoint_path(parent.step) if parent else None
        compute = self.runtime.compute
        return LearnerDriver(
            worker_group, self._spec, self._initial_model, compute, self._other_models, inherited_checkpoint
        )

    def _local_replica_backend(self, learner: LearnerDriver) -> BuiltinBackend[SamplerReplica]:
        """Return a back end with one built-in sampler in this process, which has its own copy of the weights."""
        spec = self._spec
        compute = self.runtime.compute

        async def start_replica(_index: int) -> SamplerReplica:
            device = spec.model.device
            return await compute(
                SamplerReplica, spec.model, spec.capabilities, spec.dtype, device, self._sampler_context, compute
            )

        async def send_weights(replicas: Sequence[SamplerReplica], dtypes: Dtypes) -> None:
            await replicas[0].load_weights(await learner.gather_weights(dtypes))

        return BuiltinBackend(
            1, start_replica, send_weights, learner, spec.model, spec.dtype, spec.config.model.train_vision
        )

    def _vllm_backend(self, learner: LearnerDriver) -> VllmBackend:
        preflight = self.preflight
        config = self._spec.config
        scratch = preflight.folder.scratch
        file_transport = FileTransport(scratch, learner.exporter, self._spec.dtype)

        async def write_initial_model() -> Path:
            folder = scratch / "start"
            await file_transport.write(folder)
            await self.runtime.compute(
                preflight.inputs.model_source.export_auxiliary_files, self._initial_model.base, folder
            )
            return folder

        source = preflight.inputs.model_source
        prompts = preflight.train_dataset
        check_prompt = prompts[0]
        image_requests = None
        if source.image_processor:
            check_prompt = next((prompt for prompt in prompts if prompt.images), check_prompt)
            image_requests = ImageRequests(source.image_processor, source.tokenizer)
        check_sequence = CheckSequence.from_prompt(check_prompt, preflight.memory.workload.longest_sequence)

        transport: AdapterTransport | FileTransport = file_transport
        adapter_check = None
        if self._initial_model.adapter:
            transport = AdapterTransport(scratch, learner.exporter, self._num_live_adapters)
            adapter_check = AdapterCheck(scratch / "adapter-check", learner.exporter.export_adapter, check_sequence)

        usual_gap, max_gap = logprob_gap_limits(config, preflight.inputs.hardware.precision)
        return VllmBackend(
            config=config,
            size=preflight.num_samplers,
            on_gpus=preflight.inputs.hardware.device.type == "cuda",
            launcher=self._vllm_launcher(),
            starting_model=write_initial_model,
            transport=transport,
            learner=learner,
            detokenizer=self._sampler_context.detokenizer,
            check_sequence=check_sequence,
            gap_limits=(config.train.max_logprob_gap or usual_gap, max_gap),
            image_requests=image_requests,
            adapter_check=adapter_check,
        )

    @property
    def _num_live_adapters(self) -> int:
        """The number of adapter versions in a vLLM server at once: all that may be in use, and one being loaded."""
        return self._spec.config.rollout.max_staleness + 2

    def _vllm_launcher(self) -> VllmLauncher:
        preflight = self.preflight
        config = self._spec.config
        placement = preflight.placement
        hardware = preflight.inputs.hardware

        gpus_by_server = None
        gpu_memory_utilization = None
        if hardware.device.type == "cuda" and placement.starts_servers:
            gpus = visible_gpus()
            gpus_by_server = [[gpus[index] for index in indices] for indices in placement.server_devices(gpus=True)]
            if placement.colocated:
                usable_bytes = _COLOCATED_MEMORY_FRACTION * hardware.free_bytes
                vllm_bytes = usable_bytes - preflight.memory.idle_learner(preflight.budgets)
                gpu_memory_utilization = vllm_bytes / hardware.total_bytes

        source = preflight.inputs.model_source
        adapter = self._initial_model.adapter
        lora_limits = (adapter.largest_rank, self._num_live_adapters) if adapter else None
        max_model_len = max(preflight.memory.workload.longest_sequence, 3)  # the shortest sync check needs 3 positions
        return VllmLauncher(
            config.vllm,
            self._spec.dtype,
            max_model_len,
            gpus_by_server,
            gpu_memory_utilization,
            preflight.folder.logs,
            lora_limits,
            config.model.trust_remote_code,
            has_vision_tower=reads_images(source.config),
            processor_kwargs=config.model.processor_kwargs if source.image_processor else None,
        )
