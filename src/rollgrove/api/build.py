"""The one place that picks back ends: from a placement to a sampler and a learner."""

import contextlib
import itertools
import shutil
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollgrove.api.local_model import load_model, workshop_for
from rollgrove.cluster.session import caller_is_connected, joined, private_ray
from rollgrove.learner.driver import TeamLearner
from rollgrove.learner.fsdp import Shards
from rollgrove.learner.models import Blueprint
from rollgrove.learner.worker import Trainer
from rollgrove.learner.worker_group import Alone
from rollgrove.model.capabilities import Route
from rollgrove.model.cpu.activation_cache import Tape
from rollgrove.model.cuda.kernel_check import KernelCheck
from rollgrove.model.hardware import visible_gpus
from rollgrove.model.weights import Dtypes
from rollgrove.monitor.console import Console
from rollgrove.monitor.run_logger import Journal
from rollgrove.orchestrator.health import gap_limits
from rollgrove.preflight.checks import Preflight
from rollgrove.rollout.builtin.replica import Replica, ReplicaFleet
from rollgrove.rollout.builtin.sampler import BuiltinSampler, Workshop
from rollgrove.rollout.pool import Fleet, SamplerPool
from rollgrove.rollout.vllm.backend import VllmFleet
from rollgrove.rollout.vllm.launch import Launcher
from rollgrove.rollout.vllm.transport import AdapterTransport, FileTransport
from rollgrove.types import Sampler
from rollgrove.utils.runtime import Runtime

if TYPE_CHECKING:
    from rollgrove.cluster.remote_worker import Site

_PROBE_TOKENS = 48


@contextlib.contextmanager
def site_for(checked: Preflight, console: Console) -> Iterator["Site | None"]:
    """Ray, with the run's workers reserved, if the run needs it."""
    placement, device, folder = checked.placement, checked.inputs.hardware.device.type, checked.folder
    if not placement.on_ray:
        yield None
        return
    console.phase("starting Ray")
    workers = placement.ranks + placement.sampler_actors
    gpus = visible_gpus()[:workers] if device == "cuda" else []
    private = not (placement.address or caller_is_connected())
    with private_ray(workers, gpus, folder.keep_log) if private else joined(placement.address) as scratch:
        from rollgrove.cluster.remote_worker import Site
        from rollgrove.cluster.resources import reserved

        with reserved(placement, device == "cuda") as group:
            yield Site(placement, group, device, scratch)


@dataclass
class Assembler:
    checked: Preflight
    site: "Site | None"
    runtime: Runtime
    console: Console
    journal: Journal

    def load(self) -> None:
        inputs, footprint, config = self.checked.inputs, self.checked.footprint, self.checked.plan.config
        check_kernels = self.site.check_kernels if self.site else KernelCheck.run
        start, self.unplanned_fallbacks = load_model(
            inputs, footprint, self.console, here=not self.site, check_kernels=check_kernels
        )
        self._start = start
        dtype = inputs.hardware.dtype
        budgets = self.checked.budgets
        tape = Tape(budgets.reuse_tokens) if budgets.reuse_tokens else None
        self._blueprint = Blueprint(start.model, start.route, dtype, config, budgets, inputs.own, tape)
        on_retry = None if self.site else self.journal.out_of_memory
        self._workshop: Workshop = replace(workshop_for(inputs, footprint, budgets, on_retry), tape=tape)

    @property
    def route(self) -> Route:
        return self._start.route

    @contextlib.asynccontextmanager
    async def parts(self) -> AsyncIterator[tuple[Sampler, TeamLearner]]:
        """With the starting weights. On Ray this can be done again, for new workers."""
        checked, blueprint, compute = self.checked, self._blueprint, self.runtime.compute
        placement = checked.placement
        async with contextlib.AsyncExitStack() as stack:
            if self.site:
                from rollgrove.cluster.samplers import ray_fleet
                from rollgrove.cluster.worker_group import RayTeam

                team = RayTeam(self.site)
                stack.push_async_callback(team.close)
                await self.runtime.unless_stopped(team.start(blueprint))
                learner = TeamLearner(team, blueprint, self._start, compute)
            else:
                shards = Shards(checked.inputs.hardware.device)
                trainer = await compute(Trainer, blueprint, shards, self.runtime.check_stop, self.journal.out_of_memory)
                learner = TeamLearner(Alone(trainer, compute), blueprint, self._start, compute)
            await self.runtime.unless_stopped(learner.start())
            if not placement.copies_weights:
                # On a GPU the two share one policy, and with it one bf16 copy of the weights.
                route = blueprint.route
                policy = trainer.policy if route.cuda else route.policy(blueprint.model, blueprint.dtype)
                yield BuiltinSampler(policy, self._workshop, compute), learner
                return
            fleet: Fleet[Any]
            if placement.vllm:
                stack.callback(shutil.rmtree, checked.folder.scratch, ignore_errors=True)
                fleet = self._vllm(learner)
            elif self.site:
                fleet = ray_fleet(self.site, team, learner, blueprint, self._workshop)
            else:
                fleet = self._replica_here(learner)
            pool = SamplerPool[Any](
                fleet, blueprint.config.cluster.max_restarts, self.journal.worker_lost, shared=placement.shared
            )
            stack.push_async_callback(pool.close)
            yield pool, learner

    def _replica_here(self, learner: TeamLearner) -> ReplicaFleet[Replica]:
        blueprint, compute = self._blueprint, self.runtime.compute

        async def start(_: int) -> Replica:
            model = blueprint.model, blueprint.route, blueprint.dtype
            return await compute(Replica, *model, blueprint.model.device, self._workshop, compute)

        async def send(replicas: Sequence[Replica], dtypes: Dtypes) -> None:
            await replicas[0].load(await learner.weights(dtypes))

        return ReplicaFleet(1, start, send, learner, blueprint.model, blueprint.dtype)

    def _vllm(self, learner: TeamLearner) -> VllmFleet:
        checked, blueprint, compute = self.checked, self._blueprint, self.runtime.compute
        config, placement, hardware = blueprint.config, checked.placement, checked.inputs.hardware
        on_gpus, context = hardware.device.type == "cuda", checked.footprint.workload.longest_sequence
        files, adapter = FileTransport(checked.folder.scratch, learner.exporter, blueprint.dtype), self._start.adapter
        live = config.rollout.max_staleness + 2
        adapters = (adapter.largest_rank, live) if adapter else None

        async def starting_model() -> Path:
            await files.write(folder := checked.folder.scratch / "start")
            await compute(checked.inputs.source.export_companions, self._start.base, folder)
            return folder

        usual_gap, max_gap = gap_limits(config, hardware.precision)
        gpus = share = None
        if on_gpus and placement.starts_servers:
            gpus = [[visible_gpus()[place] for place in places] for places in placement.server_devices(gpus=True)]
            if placement.shared:
                share = (0.9 * hardware.free_bytes - checked.footprint.resting(checked.budgets)) / hardware.total_bytes
        return VllmFleet(
            config=config,
            size=placement.samplers(on_gpus),
            on_gpus=on_gpus,
            launcher=Launcher(
                config.vllm,
                blueprint.dtype,
                max(context, 3),
                gpus,
                share,
                checked.folder.logs,
                adapters,
                config.model.trust_remote_code,
            ),
            starting_model=starting_model,
            transport=AdapterTransport(checked.folder.scratch, learner.exporter, live) if adapter else files,
            learner=learner,
            vocabulary=self._workshop.vocabulary,
            probe=list(
                itertools.islice(itertools.cycle(checked.data[0].tokens), max(2, min(_PROBE_TOKENS, context - 1)))
            ),
            gaps=(config.train.max_logprob_gap or usual_gap, max_gap),
        )
