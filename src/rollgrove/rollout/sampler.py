"""The built-in sampler: takes requests on the event loop, and steps an engine while there are any."""

import asyncio

from rollgrove.model.memory import Budgets, Workload
from rollgrove.model.policy import PlainPolicy, Policy, TreePolicy
from rollgrove.rollout.engine import TreeEngine
from rollgrove.rollout.jobs import Engine, Job, Vocabulary
from rollgrove.rollout.plain import PlainEngine
from rollgrove.runtime import Runtime
from rollgrove.types import Request, Trajectory


class BuiltinSampler:
    """Samples from the learner's own weights, so there is no copy to go stale."""

    def __init__(
        self, policy: Policy, vocabulary: Vocabulary, budgets: Budgets, work: Workload, runtime: Runtime
    ) -> None:
        self.tokens_generated = 0
        self._policy = policy
        self._vocabulary = vocabulary
        self._budgets = budgets
        self._work = work
        self._runtime = runtime
        self._version = 0
        self._arrivals: list[Job] = []
        self._results: dict[Job, asyncio.Future[None]] = {}
        self._driver: asyncio.Task[None] | None = None

    async def generate(self, request: Request) -> list[Trajectory]:
        job = Job(request, self._vocabulary)
        self._arrivals.append(job)
        result = self._results[job] = asyncio.get_running_loop().create_future()
        # The driver starts after all tasks that are ready now, so a step's requests always arrive together. That
        # makes the batches, and with them the rounding, the same in every run.
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        await result
        return [sample.trajectory for sample in job.samples]

    async def publish(self, version: int) -> None:
        self._version = version

    async def _drive(self) -> None:
        """The engine and its cache last only as long as this, which leaves their memory to the learner."""
        try:
            engine = await self._runtime.compute(self._new_engine, self._arrivals[0].request.samples)
            while not all(result.done() for result in self._results.values()):
                arrivals, self._arrivals = self._arrivals, []
                samples = await self._runtime.compute(engine.step, arrivals, self._version)
                self.tokens_generated += len(samples)
                for job in dict.fromkeys(sample.job for sample in samples):
                    if not job.unfinished and not (result := self._results.pop(job)).done():
                        result.set_result(None)
        except Exception as error:
            for result in self._results.values():
                if not result.done():
                    result.set_exception(error)
        finally:
            self._arrivals, self._results = [], {}

    def _new_engine(self, samples_per_prompt: int) -> Engine:
        if isinstance(self._policy, TreePolicy):
            return TreeEngine(self._policy, self._budgets, self._work, samples_per_prompt)
        assert isinstance(self._policy, PlainPolicy)
        return PlainEngine(self._policy, self._budgets, self._work)
