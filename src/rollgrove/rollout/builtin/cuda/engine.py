"""The engine on a GPU. Each step schedules, prefills, and decodes several tokens for every running sample."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from rollgrove.model.cuda.inputs import PAGE_TOKENS, pages_for
from rollgrove.model.cuda.memory import paged_cache_demand
from rollgrove.model.cuda.policy import CudaPolicy
from rollgrove.model.device import device_tuning
from rollgrove.model.hardware import is_out_of_memory
from rollgrove.model.recurrent.sizes import snapshot_demand, state_demand, tokens_per_state
from rollgrove.plan.budgets import MemoryBudgets, Workload
from rollgrove.rollout.builtin.cuda.kv_cache import PagedKVCache
from rollgrove.rollout.builtin.cuda.length_forecast import LengthStatistics
from rollgrove.rollout.builtin.cuda.model_runner import ModelRunner
from rollgrove.rollout.builtin.cuda.scheduler import Scheduler
from rollgrove.rollout.builtin.sampling import divergence_error
from rollgrove.rollout.requests import EngineOutput, RequestState

logger = logging.getLogger(__name__)

_MIN_PREFILL_TOKENS = 256


@dataclass
class EngineState:
    """The state that lasts for the whole run. An engine is dropped whenever it is idle, which frees its KV cache."""

    runner: ModelRunner
    lengths: LengthStatistics
    """The lengths of past completions, from which the scheduler forecasts the KV cache's use."""
    pages: int
    """The size of the KV cache, in pages."""
    min_pages: int
    """The number of pages that the longest sequence needs. The KV cache never shrinks below this."""
    max_rows: int
    """The largest decode batch."""
    prefill_tokens: int
    """The most tokens in one prefill pass."""
    snapshots: int = 0
    """The number of recurrent states in addition to those of the rows. It is 0 unless the model is a hybrid."""
    state_tokens: int = 0
    """The tokens of KV cache that take as much memory as one recurrent state."""

    @classmethod
    def create(
        cls, policy: CudaPolicy, budgets: MemoryBudgets, workload: Workload, stop_ids: frozenset[int]
    ) -> "EngineState":
        max_rows = min(device_tuning(policy.device).max_decode_batch_size, workload.samples_at_once)
        kv_tokens = min(budgets.cache_tokens, paged_cache_demand(workload))
        snapshots = 0
        state_tokens = tokens_per_state(policy.model.config, policy.dtype.itemsize)
        if state_tokens:
            kv_tokens, rows, snapshots = _divide_cache(budgets.cache_tokens, workload, state_tokens)
            max_rows = min(max_rows, rows)
        return cls(
            runner=ModelRunner(policy, max_rows, workload.longest_sequence, stop_ids),
            lengths=LengthStatistics(workload.max_new_tokens),
            pages=pages_for(kv_tokens),
            min_pages=pages_for(workload.longest_sequence),
            max_rows=max_rows,
            prefill_tokens=budgets.micro_batch_tokens,
            snapshots=snapshots,
            state_tokens=state_tokens,
        )

    @property
    def cache_tokens(self) -> int:
        """The value of `rollout.cache_tokens` that the present sizes add up to."""
        return self.pages * PAGE_TOKENS + (self.max_rows + self.snapshots) * self.state_tokens

    def shrink(self) -> bool:
        """Lower the sizes after running out of memory. Return False if none of them can be lowered."""
        before = self.pages, self.max_rows, self.prefill_tokens, self.snapshots
        if self.pages == self.min_pages:
            self.max_rows = max(1, self.max_rows // 2)
        elif self.snapshots:  # each row has a recurrent state
            self.max_rows = max(1, self.max_rows * 3 // 4)
        self.snapshots -= self.snapshots // 2
        self.pages = max(self.min_pages, self.pages * 3 // 4)
        self.prefill_tokens = min(self.prefill_tokens, max(_MIN_PREFILL_TOKENS, self.prefill_tokens // 2))
        return (self.pages, self.max_rows, self.prefill_tokens, self.snapshots) != before


def _divide_cache(cache_tokens: int, workload: Workload, state_tokens: int) -> tuple[int, int, int]:
    """Return a hybrid model's tokens of KV, rows and snapshots. KV and states get the same share of their demand."""
    kv_demand = paged_cache_demand(workload)
    kv_tokens = cache_tokens * kv_demand // (kv_demand + state_demand(workload) * state_tokens)
    kv_tokens = min(kv_demand, max(kv_tokens, pages_for(workload.longest_sequence) * PAGE_TOKENS))
    wanted = workload.samples_at_once + snapshot_demand(workload)
    states = min(wanted, (cache_tokens - kv_tokens) // state_tokens)
    # If states are scarce, rows get at least half of them: a missing snapshot costs only a prefill.
    rows = max(1, min(workload.samples_at_once, max(states // 2, states * workload.samples_at_once // wanted)))
    return kv_tokens, rows, max(1, states - rows)


class CudaEngine:
    """Continuous batching over a paged KV cache, which is allocated at the first step."""

    def __init__(self, state: EngineState, on_retry: Callable[[str], None] | None) -> None:
        """Create an engine. `on_retry` gets a message for each out-of-memory retry. With None, nothing is retried."""
        self._state = state
        self._on_retry = on_retry
        self._scheduler = Scheduler(state.pages, state.max_rows, state.lengths, state.snapshots)
        self._cache: PagedKVCache | None = None

    @property
    def keeps_kv(self) -> bool:
        return self._scheduler.has_cached_turns

    def weights_changed(self) -> None:
        self._scheduler.weights_changed()

    def abort(self, request_states: Collection[RequestState]) -> None:
        self._scheduler.abort(request_states)

    @torch.inference_mode()
    def step(self, arrivals: Sequence[RequestState], version: int) -> EngineOutput:
        self._scheduler.add(arrivals)
        tokens, logprobs = self._decode_with_retries()
        running = self._scheduler.running
        has_nan = not np.isfinite(logprobs).all()
        generated = 0
        for sequence, new_tokens, new_logprobs in zip(running, tokens.tolist(), logprobs.tolist(), strict=True):
            num_accepted = sequence.sample.extend(new_tokens, new_logprobs, version)
            if has_nan and not np.isfinite(new_logprobs[:num_accepted]).all():
                raise divergence_error()
            generated += num_accepted
        self._scheduler.remove_finished()
        return EngineOutput([sequence.sample for sequence in running], generated)

    def _decode_with_retries(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `_decode()`, retried with smaller sizes for as long as the GPU runs out of memory.

        A retry gets the same random numbers: the generator has no state, and a failed step changes no sample.
        """
        state = self._state
        retries = 0
        while True:
            try:
                result = self._decode()
                break
            except RuntimeError as error:
                if not is_out_of_memory(error) or self._on_retry is None or not state.shrink():
                    raise
            retries += 1
            logger.info(
                "out of GPU memory while sampling; retry %d with %d KV cache tokens, %d rows and %d prefill tokens",
                retries,
                state.pages * PAGE_TOKENS,
                state.max_rows,
                state.prefill_tokens,
            )
            # Free the memory outside the `except` block, whose traceback would keep the old cache alive.
            self._cache = None
            state.runner.drop_graphs()
            self._scheduler.restart(state.pages, state.max_rows, state.snapshots)
            torch.cuda.empty_cache()

        if retries and self._on_retry:
            logger.info("sampling succeeded at retry %d", retries)
            advice = f"set rollout.cache_tokens to {state.cache_tokens:,}"
            if state.pages == state.min_pages:
                advice += f" and train.micro_batch_tokens to {state.prefill_tokens:,}"
            self._on_retry(
                "the GPU ran out of memory while sampling. Sampling goes on in smaller pieces, which changes only "
                f"float rounding. To avoid the retry, {advice}."
            )
        return result

    def _decode(self) -> tuple[np.ndarray, np.ndarray]:
        """Prefill the admitted samples and decode. Return the new tokens and log-probs, each [sequences, steps]."""
        runner = self._state.runner
        if self._cache is None:
            self._cache = runner.allocate_cache(self._state.pages)
            if self._state.snapshots:
                self._cache.states = runner.allocate_states(self._state.max_rows + self._state.snapshots)
        runner.prefill(self._cache, self._scheduler.schedule(), self._state.prefill_tokens)
        return runner.decode(self._cache, self._scheduler.running)
