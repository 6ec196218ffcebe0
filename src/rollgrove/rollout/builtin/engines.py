"""Choosing the engine that serves a policy: the CPU engine, the CUDA engine, or the fallback engine.

The first two need a model that supports the fast path: running on a prefix tree, in which sequences are packed so that
a shared prefix appears once. The fallback engine uses the model's own forward pass. `Policy` is the wrapper that runs a
model and returns log-probs.
"""

from collections.abc import Callable
from dataclasses import dataclass

from rollgrove.model.cpu.policy import CpuPolicy
from rollgrove.model.cuda.policy import CudaPolicy
from rollgrove.model.detokenizer import Detokenizer
from rollgrove.model.fallback_policy import FallbackPolicy
from rollgrove.model.policy import Policy
from rollgrove.plan.budgets import MemoryBudgets, Workload
from rollgrove.rollout.builtin.cpu.engine import CpuEngine
from rollgrove.rollout.builtin.cuda.engine import CudaEngine, EngineState
from rollgrove.rollout.builtin.fallback_engine import FallbackEngine
from rollgrove.rollout.requests import Engine
from rollgrove.types import GenerationRequest


@dataclass(frozen=True)
class SamplerContext:
    """Everything that a built-in sampler needs besides its policy."""

    detokenizer: Detokenizer
    budgets: MemoryBudgets
    workload: Workload
    on_retry: Callable[[str], None] | None = None
    """A callback that gets a message when sampling is retried after a GPU out-of-memory error. None: no retry."""
    routing_replay: bool = False
    """Whether the trajectories of a mixture of experts get the chosen experts, and not only their digests."""


class EngineFactory:
    """Creates an engine each time sampling starts. An idle sampler drops its engine, which frees the KV cache."""

    def __init__(self, policy: Policy, context: SamplerContext) -> None:
        self._policy = policy
        self._context = context
        self._cuda_state: EngineState | None = None

    def new_engine(self, first_request: GenerationRequest) -> Engine:
        context = self._context
        if isinstance(self._policy, CudaPolicy):
            policy = self._policy.for_sampling()
            if self._cuda_state is None:
                stop_ids = context.detokenizer.stop_ids
                self._cuda_state = EngineState.create(policy, context.budgets, context.workload, stop_ids)
            return CudaEngine(self._cuda_state, context.on_retry)
        if isinstance(self._policy, CpuPolicy):
            return CpuEngine(self._policy, context.budgets, context.workload, self._group_size(first_request))
        assert isinstance(self._policy, FallbackPolicy)
        return FallbackEngine(self._policy, context.budgets, context.workload, context.on_retry)

    def _group_size(self, first_request: GenerationRequest) -> int:
        """Return the expected number of samples per request, by which the CPU engine divides its KV cache."""
        workload = self._context.workload
        if workload.multi_turn:  # each turn is a request of its own
            return 1
        if first_request.high_priority:  # such a request is not typical of those that follow
            return workload.samples_per_prompt
        return first_request.num_samples
