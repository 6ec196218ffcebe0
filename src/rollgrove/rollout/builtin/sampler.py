"""The built-in sampler, which takes requests on the event loop, and steps an engine until they are all finished.

The sampler is rollgrove's inference engine (the rollout in verl), and the learner is the training side. An `Engine` is
the part of the sampler that batches requests and runs the model. `Policy` is the wrapper that runs a model and returns
log-probs.
"""

import asyncio
import logging
import time

from rollgrove.model.policy import Policy
from rollgrove.rollout.builtin.engines import EngineFactory, SamplerContext
from rollgrove.rollout.requests import Engine, EngineOutput, RequestState, SampleState
from rollgrove.types import GenerationRequest, Trajectory
from rollgrove.utils.runtime import ComputeFn

logger = logging.getLogger(__name__)

# A sampler that shares its device lets the learner run once only this fraction of its samples is unfinished. Those
# stragglers continue in the next step's full batch, and meanwhile the finished groups are being scored.
_STRAGGLER_FRACTION = 0.25


class BuiltinSampler:
    """A sampler that reads the policy's weights directly. If those are the learner's own, no weight sync is needed."""

    def __init__(self, policy: Policy, sampler_context: SamplerContext, compute: ComputeFn) -> None:
        self.tokens_generated = 0
        self._policy = policy
        self._sampler_context = sampler_context
        self._compute = compute
        self._version = 0

        self._arrivals: list[RequestState] = []
        """The requests that the engine has not been given yet."""
        self._pending: dict[RequestState, asyncio.Future[None]] = {}
        """A future for each unfinished request."""
        self._engine: Engine | None = None
        self._engine_factory = EngineFactory(policy, sampler_context)
        self._engine_task: asyncio.Task[None] | None = None

        self._step_finished = asyncio.Event()
        # A subclass clears this event to pause sampling while it receives new weights.
        self._weights_ready = asyncio.Event()
        self._weights_ready.set()

    @property
    def policy(self) -> Policy:
        return self._policy

    async def generate(self, request: GenerationRequest) -> list[Trajectory]:
        """Return the request's completions, once all of them are finished."""
        request_state = RequestState(request, self._sampler_context.detokenizer)
        finished = asyncio.get_running_loop().create_future()
        self._arrivals.append(request_state)
        self._pending[request_state] = finished

        # The engine loop starts after all tasks that are ready now, so a training step's requests always arrive
        # together. That makes the batches, and with them the float rounding, the same in every run.
        if self._engine_task is None or self._engine_task.done():
            self._engine_task = asyncio.create_task(self._run_engine())
        await finished
        return [sample.trajectory for sample in request_state.samples]

    async def release_memory(self) -> None:
        """Wait until only stragglers are unfinished. If no request is left at all, free the KV cache."""
        max_stragglers = _STRAGGLER_FRACTION * self._num_unfinished()
        logger.debug("waiting until at most %d samples are unfinished", max_stragglers)
        while self._num_unfinished() > max_stragglers:
            self._step_finished.clear()
            await self._step_finished.wait()
        if not self._pending:
            self._engine = None

    async def update_weights(self, version: int) -> None:
        """Note that the learner has changed the weights in place. The engine is dropped, with its KV cache."""
        self._version = version
        self._engine = None

    def _num_unfinished(self) -> int:
        return sum(request_state.unfinished for request_state in self._pending)

    async def _run_engine(self) -> None:
        """Step the engine until no request is pending. Then drop it, which leaves its memory to the learner."""
        logger.debug("sampling started, with %d requests", len(self._pending))
        start_time = time.monotonic()
        try:
            while not all(future.done() for future in self._pending.values()):
                await self._weights_ready.wait()
                arrivals = self._arrivals
                self._arrivals = []
                output = await self._compute(self._step, arrivals, self._version)
                self.tokens_generated += output.tokens
                self._resolve_finished_requests(output.samples)
                self._step_finished.set()
        except Exception as error:
            for future in self._pending.values():
                if not future.done():
                    future.set_exception(error)
        finally:
            # An engine stays if it holds the KV of episodes that are between turns, unless requests were abandoned.
            keeps_kv = self._engine is not None and self._engine.keeps_kv
            if self._pending or not keeps_kv:
                self._engine = None
            self._arrivals = []
            self._pending = {}
            self._step_finished.set()
            logger.debug("sampling ended after %.1f s", time.monotonic() - start_time)

    def _resolve_finished_requests(self, samples: list[SampleState]) -> None:
        """Wake the callers whose requests were finished by the step that sampled `samples`."""
        for request_state in dict.fromkeys(sample.request_state for sample in samples):
            if not request_state.unfinished:
                future = self._pending.pop(request_state)
                if not future.done():  # it is done if the caller was cancelled
                    future.set_result(None)

    def _step(self, arrivals: list[RequestState], version: int) -> EngineOutput:
        # This runs on the compute thread. Read the attribute once, since the event loop may reset it.
        engine = self._engine
        if engine is None:
            engine = self._engine_factory.new_engine(arrivals[0].request)
            self._engine = engine
        return engine.step(arrivals, version)
