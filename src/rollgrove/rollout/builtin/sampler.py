"""The built-in sampler: takes requests on the event loop, and steps an engine while there are any."""

import asyncio

from rollgrove.model.policy import Policy
from rollgrove.rollout.builtin.engines import EngineFactory, SamplerContext
from rollgrove.rollout.requests import Engine, EngineOutput, RequestState
from rollgrove.types import GenerationRequest, Trajectory
from rollgrove.utils.runtime import ComputeFn

# The share of its samples at which a sampler leaves a shared device to the learner. The stragglers go on in the next
# step's full batch, and meanwhile the finished groups are being scored.
_LULL = 0.25


class BuiltinSampler:
    """Samples from the policy's weights as they are. Where those are the learner's own, no copy can go stale."""

    def __init__(self, policy: Policy, sampler_context: SamplerContext, compute: ComputeFn) -> None:
        self.tokens_generated = 0
        self._policy, self._sampler_context, self._compute = policy, sampler_context, compute
        self._version = 0
        self._arrivals: list[RequestState] = []
        self._results: dict[RequestState, asyncio.Future[None]] = {}
        self._driver: asyncio.Task[None] | None = None
        self._engine: Engine | None = None
        self._engine_factory = EngineFactory(policy, sampler_context)
        self._live, self._stepped = asyncio.Event(), asyncio.Event()
        self._live.set()

    async def generate(self, request: GenerationRequest) -> list[Trajectory]:
        request_state = RequestState(request, self._sampler_context.detokenizer)
        self._arrivals.append(request_state)
        result = self._results[request_state] = asyncio.get_running_loop().create_future()
        # The driver starts after all tasks that are ready now, so a step's requests always arrive together. That
        # makes the batches, and with them the rounding, the same in every run.
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        await result
        return [sample.trajectory for sample in request_state.samples]

    async def release_memory(self) -> None:
        lull = _LULL * self._unfinished()
        while self._unfinished() > lull:
            self._stepped.clear()
            await self._stepped.wait()
        if not self._results:
            self._engine = None

    async def update_weights(self, version: int) -> None:
        self._version, self._engine = version, None

    def _unfinished(self) -> int:
        return sum(request_state.unfinished for request_state in self._results)

    async def _drive(self) -> None:
        """The engine and its cache last only as long as this, which leaves their memory to the learner."""
        try:
            while not all(result.done() for result in self._results.values()):
                await self._live.wait()
                arrivals, self._arrivals = self._arrivals, []
                samples, tokens = await self._compute(self._step, arrivals, self._version)
                self.tokens_generated += tokens
                for request_state in dict.fromkeys(sample.request_state for sample in samples):
                    if not request_state.unfinished and not (result := self._results.pop(request_state)).done():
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

    def _step(self, arrivals: list[RequestState], version: int) -> EngineOutput:
        engine = self._engine = self._engine or self._engine_factory.new_engine(arrivals[0].request)
        return engine.step(arrivals, version)
