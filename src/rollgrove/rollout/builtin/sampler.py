"""The built-in sampler: takes requests on the event loop, and steps an engine while there are any."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from rollgrove.model.cpu.activation_cache import Tape
from rollgrove.model.cuda.policy import CudaPolicy
from rollgrove.model.policy import PlainPolicy, Policy, TreePolicy
from rollgrove.plan.budgets import Budgets, Workload
from rollgrove.rollout.builtin.cpu.engine import TreeEngine
from rollgrove.rollout.builtin.cuda.engine import EngineState, PagedEngine
from rollgrove.rollout.builtin.fallback_engine import PlainEngine
from rollgrove.rollout.requests import Engine, Job, Progress, Vocabulary
from rollgrove.types import Request, Trajectory
from rollgrove.utils.runtime import Compute

# The share of its samples at which a sampler leaves a shared device to the learner. The stragglers go on in the next
# step's full batch, and meanwhile the finished groups are being scored.
_LULL = 0.25


@dataclass(frozen=True)
class Workshop:
    """What a built-in sampler needs besides its policy."""

    vocabulary: Vocabulary
    budgets: Budgets
    work: Workload
    tape: Tape | None = None
    on_retry: Callable[[str], None] | None = None
    """Gets a notice when sampling is retried after running out of GPU memory. Without it, that error is raised."""


class BuiltinSampler:
    """Samples from the policy's weights as they are. Where those are the learner's own, no copy can go stale."""

    def __init__(self, policy: Policy, workshop: Workshop, compute: Compute) -> None:
        self.tokens_generated = 0
        self._policy, self._workshop, self._compute = policy, workshop, compute
        self._version = 0
        self._arrivals: list[Job] = []
        self._results: dict[Job, asyncio.Future[None]] = {}
        self._driver: asyncio.Task[None] | None = None
        self._engine: Engine | None = None
        self._gpu_state: EngineState | None = None
        self._live, self._stepped = asyncio.Event(), asyncio.Event()
        self._live.set()

    async def generate(self, request: Request) -> list[Trajectory]:
        job = Job(request, self._workshop.vocabulary)
        self._arrivals.append(job)
        result = self._results[job] = asyncio.get_running_loop().create_future()
        # The driver starts after all tasks that are ready now, so a step's requests always arrive together. That
        # makes the batches, and with them the rounding, the same in every run.
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        await result
        return [sample.trajectory for sample in job.samples]

    async def give_way(self) -> None:
        lull = _LULL * self._unfinished()
        while self._unfinished() > lull:
            self._stepped.clear()
            await self._stepped.wait()
        if not self._results:
            self._engine = None

    async def publish(self, version: int) -> None:
        self._version, self._engine = version, None

    def _unfinished(self) -> int:
        return sum(job.unfinished for job in self._results)

    async def _drive(self) -> None:
        """The engine and its cache last only as long as this, which leaves their memory to the learner."""
        try:
            while not all(result.done() for result in self._results.values()):
                await self._live.wait()
                arrivals, self._arrivals = self._arrivals, []
                samples, tokens = await self._compute(self._step, arrivals, self._version)
                self.tokens_generated += tokens
                for job in dict.fromkeys(sample.job for sample in samples):
                    if not job.unfinished and not (result := self._results.pop(job)).done():
                        result.set_result(None)
                self._stepped.set()
        except Exception as error:
            for result in self._results.values():
                if not result.done():
                    result.set_exception(error)
        finally:
            self._engine = self._engine if self._engine and self._engine.keeps_kv and not self._results else None
            self._arrivals, self._results = [], {}
            self._stepped.set()

    def _step(self, arrivals: list[Job], version: int) -> Progress:
        engine = self._engine = self._engine or self._new_engine(arrivals[0].request)
        return engine.step(arrivals, version)

    def _new_engine(self, first: Request) -> Engine:
        budgets, work = self._workshop.budgets, self._workshop.work
        if isinstance(self._policy, CudaPolicy):
            policy = self._policy.for_sampling()
            stop_ids = self._workshop.vocabulary.stop_ids
            self._gpu_state = self._gpu_state or EngineState.create(policy, budgets, work, stop_ids)
            return PagedEngine(self._gpu_state, self._workshop.on_retry)
        samples = work.samples_per_prompt if first.urgent else first.samples
        if isinstance(self._policy, TreePolicy):
            return TreeEngine(self._policy, budgets, work, 1 if work.turns else samples, self._workshop.tape)
        assert isinstance(self._policy, PlainPolicy)
        return PlainEngine(self._policy, budgets, work, self._workshop.on_retry)
