"""Sampling for models that the fast path can't serve: one prompt at a time, so that nothing is padded or packed."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rollgrove.model.device import tuning_for
from rollgrove.model.hardware import is_out_of_memory
from rollgrove.model.policy import FallbackPolicy
from rollgrove.plan.budgets import MemoryBudgets, Workload
from rollgrove.rollout.builtin.sampling import append_next_tokens
from rollgrove.rollout.requests import EngineOutput, RequestState, SampleState

# Without a gradient, a pass holds the activations of a layer or two, so it can be this many micro-batches long.
_PREFILL_FACTOR = 8


class FallbackEngine:
    def __init__(
        self, policy: FallbackPolicy, budgets: MemoryBudgets, workload: Workload, on_retry: Callable[[str], None] | None
    ) -> None:
        """`on_retry` gets a notice when a step is retried after running out of memory. Without it, none is."""
        self._on_retry = on_retry
        self._longest_sequence = workload.longest_sequence
        self._source, self._policy = policy, policy.for_sampling()
        prefill_rows = _PREFILL_FACTOR * budgets.micro_batch_tokens // workload.longest_request
        cache_rows = budgets.cache_tokens // workload.longest_sequence
        self._rows = max(1, min(tuning_for(policy.device).max_decode_rows, cache_rows, prefill_rows))
        self._waiting: deque[list[SampleState]] = deque()
        self._batch: list[SampleState] = []
        self._tokens = torch.empty(0)
        self._cache: Any = None

    @property
    def keeps_kv(self) -> bool:
        return False

    def refresh(self) -> None:
        self._policy = self._source.for_sampling()

    @torch.inference_mode()
    def step(self, arrivals: Sequence[RequestState], version: int) -> EngineOutput:
        for request_state in arrivals:
            (self._waiting.extendleft if request_state.request.high_priority else self._waiting.extend)(
                self._batches(request_state.samples)
            )
        while True:
            try:
                logits = self._next_logits()
                break
            except RuntimeError as error:
                if not is_out_of_memory(error) or self._on_retry is None or self._rows == 1:
                    raise
                self._rows = max(1, min(self._rows, len(self._batch)) // 2)
                self._on_retry(
                    "the GPU ran out of memory while sampling. Sampling goes on in smaller batches, which changes only "
                    "float rounding. To avoid the retry, set rollout.cache_tokens to "
                    f"{self._rows * self._longest_sequence:,}."
                )
            unfinished = [sample for sample in self._batch if not sample.finished]
            self._waiting = deque(batch for some in (unfinished, *self._waiting) for batch in self._batches(some))
            self._batch = []
        # Finished rows stay until the batch ends: there is no one way to take a row out of every kind of cache.
        rows = [row for row, sample in enumerate(self._batch) if not sample.finished]
        running = [self._batch[row] for row in rows]
        append_next_tokens([[sample] for sample in running], logits[rows], version)
        latest = self._tokens.new_tensor([[sample.trajectory.tokens[-1]] for sample in self._batch])
        self._tokens = torch.cat([self._tokens, latest], 1)
        return EngineOutput(running, len(running))

    def _batches(self, samples: list[SampleState]) -> list[list[SampleState]]:
        return [samples[start : start + self._rows] for start in range(0, len(samples), self._rows)]

    def _next_logits(self) -> torch.Tensor:
        if all(sample.finished for sample in self._batch):
            self._batch, self._cache = self._waiting.popleft(), None
            # After a retry the samples have tokens of their own, all equally many.
            rows = [[*sample.request_state.request.tokens, *sample.trajectory.tokens] for sample in self._batch]
            self._tokens = torch.tensor(rows, dtype=torch.long, device=self._policy.device)
        logits, self._cache = self._policy.next_logits(self._tokens, self._cache)
        return logits
