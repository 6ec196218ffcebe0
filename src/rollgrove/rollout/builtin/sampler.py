"""The built-in sampler, which takes requests on the event loop, and steps an engine until they are all finished.

The sampler is rollgrove's inference engine (the rollout in verl), and the learner is the training side. An `Engine` is
the part of the sampler that batches requests and runs the model. `Policy` is the wrapper that runs a model and returns
log-probs.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import NamedTuple

from rollgrove.model.policy import Policy
from rollgrove.rollout.builtin.engines import EngineFactory, SamplerContext
from rollgrove.rollout.requests import Engine, EngineOutput, RequestState, SampleState, check_request
from rollgrove.types import GenerationRequest, Trajectory
from rollgrove.utils.runtime import ComputeFn

logger = logging.getLogger(__name__)

# A sampler that shares its device lets the learner run once only this fraction of its samples is unfinished. Those
# stragglers continue in the next step's full batch, and meanwhile the finished groups are being scored.
_STRAGGLER_FRACTION = 0.25

TokenCallback = Callable[[list[int]], None]


class _Caller(NamedTuple):
    """The task that waits for a request."""

    finished: asyncio.Future[None]
    on_tokens: TokenCallback | None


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
        self._pending: dict[RequestState, _Caller] = {}
        """The caller of each unfinished request."""
        self._abandoned: list[RequestState] = []
        """The requests that are still in the engine, although their callers have stopped waiting."""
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

    async def generate(self, request: GenerationRequest, on_tokens: TokenCallback | None = None) -> list[Trajectory]:
        """Return the request's completions, once all of them are finished. Cancelling the call aborts the request.

        `on_tokens` streams a request of one sample. It is called on the event loop with all of the sample's tokens so
        far, after each engine step that has added some. If it raises, only this request fails.
        """
        if on_tokens is not None and request.num_samples != 1:
            raise ValueError(f"on_tokens can stream only one sample, but the request has {request.num_samples}")
        check_request(request, self._sampler_context.workload.longest_sequence)
        request_state = RequestState(request, self._sampler_context.detokenizer, self._sampler_context.routing_replay)
        finished = asyncio.get_running_loop().create_future()
        self._arrivals.append(request_state)
        self._pending[request_state] = _Caller(finished, on_tokens)

        # The engine loop starts after all tasks that are ready now, so a training step's requests always arrive
        # together. That makes the batches, and with them the float rounding, the same in every run.
        if self._engine_task is None or self._engine_task.done():
            self._engine_task = asyncio.create_task(self._run_engine())
        try:
            await finished
        finally:
            self._abandon_if_pending(request_state)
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

    def _abandon_if_pending(self, request_state: RequestState) -> None:
        """Forget an unfinished request. If the engine has it, it is aborted before the next step."""
        if self._pending.pop(request_state, None) is None:
            return
        if request_state in self._arrivals:
            self._arrivals.remove(request_state)
        else:
            self._abandoned.append(request_state)

    async def _run_engine(self) -> None:
        """Step the engine until no request is pending. Then drop it, which leaves its memory to the learner."""
        logger.debug("sampling started, with %d requests", len(self._pending))
        start_time = time.monotonic()
        try:
            while self._pending or self._abandoned:
                await self._weights_ready.wait()
                if self._abandoned:
                    await self._abort_abandoned_requests()
                elif self._pending:
                    await self._run_step()
                self._step_finished.set()
        except Exception as error:
            self._engine = None
            for caller in self._pending.values():
                if not caller.finished.done():
                    caller.finished.set_exception(error)
        finally:
            # An engine stays if it holds the KV of episodes that are between turns, unless it was interrupted.
            keeps_kv = self._engine is not None and self._engine.keeps_kv
            if self._pending or self._abandoned or not keeps_kv:
                self._engine = None
            self._arrivals = []
            self._pending = {}
            self._abandoned = []
            self._step_finished.set()
            logger.debug("sampling ended after %.1f s", time.monotonic() - start_time)

    async def _abort_abandoned_requests(self) -> None:
        abandoned = list(self._abandoned)
        if self._engine is not None:
            await self._compute(self._engine.abort, abandoned)
        del self._abandoned[: len(abandoned)]  # more may have been abandoned meanwhile

    async def _run_step(self) -> None:
        arrivals = self._arrivals
        self._arrivals = []
        output = await self._compute(self._step, arrivals, self._version)
        self.tokens_generated += output.tokens
        self._notify_callers(output.samples)

    def _notify_callers(self, samples: list[SampleState]) -> None:
        """Stream the tokens of `samples`, which a step has just extended. Wake the callers of finished requests."""
        for request_state in dict.fromkeys(sample.request_state for sample in samples):
            caller = self._pending.get(request_state)
            if caller is None or caller.finished.done():  # the caller was cancelled during the step
                self._abandon_if_pending(request_state)
                continue
            try:
                if caller.on_tokens is not None:
                    caller.on_tokens(list(request_state.samples[0].trajectory.tokens))
            except Exception as error:
                caller.finished.set_exception(error)
            if caller.finished.done():
                self._abandon_if_pending(request_state)
            elif not request_state.unfinished:
                del self._pending[request_state]
                caller.finished.set_result(None)

    def _step(self, arrivals: list[RequestState], version: int) -> EngineOutput:
        # This runs on the compute thread. Read the attribute once, since the event loop may reset it.
        engine = self._engine
        if engine is None:
            engine = self._engine_factory.new_engine(arrivals[0].request)
            self._engine = engine
        return engine.step(arrivals, version)
