"""The fallback engine, which samples with the model's own forward pass.

It is for models that do not support the fast path, which computes a shared prefix once by using a prefix tree.

Each batch has the samples of one request, so nothing is padded or packed, and the model's own cache can be used.
"""

import logging
from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from rollgrove.model.device import device_tuning
from rollgrove.model.fallback_policy import FallbackPolicy
from rollgrove.model.hardware import is_out_of_memory
from rollgrove.plan.budgets import MemoryBudgets, Workload
from rollgrove.rollout.builtin.sampling import append_next_tokens
from rollgrove.rollout.requests import EngineOutput, RequestState, SampleState

logger = logging.getLogger(__name__)

# A pass without gradients holds the activations of only a layer or two, so a prefill can be as large as this many
# training micro-batches.
_PREFILL_MICRO_BATCHES = 8


class FallbackEngine:
    """An `Engine` for any model. It finishes one batch before it starts the next."""

    def __init__(
        self, policy: FallbackPolicy, budgets: MemoryBudgets, workload: Workload, on_retry: Callable[[str], None] | None
    ) -> None:
        """Size the batches. A step that runs out of GPU memory is retried only if the callback `on_retry` is set."""
        self._on_retry = on_retry
        self._longest_sequence = workload.longest_sequence
        self._source_policy = policy
        self._policy = policy.for_sampling()

        prefill_rows = _PREFILL_MICRO_BATCHES * budgets.micro_batch_tokens // workload.longest_request
        cache_rows = budgets.cache_tokens // workload.longest_sequence
        self._max_rows = max(1, min(device_tuning(policy.device).max_decode_batch_size, cache_rows, prefill_rows))

        self._waiting: deque[list[SampleState]] = deque()
        self._batch: list[SampleState] = []
        self._tokens = torch.empty(0)
        """[batch, length]: the prompt and the completion so far of each sample of the batch."""
        self._cache: Any = None

    @property
    def keeps_kv(self) -> bool:
        return False

    def weights_changed(self) -> None:
        self._policy = self._source_policy.for_sampling()

    def abort(self, request_states: Collection[RequestState]) -> None:
        self._waiting = deque(batch for batch in self._waiting if batch[0].request_state not in request_states)
        if self._batch and self._batch[0].request_state in request_states:
            self._batch = []
            self._cache = None

    @torch.inference_mode()
    def step(self, arrivals: Sequence[RequestState], version: int) -> EngineOutput:
        """Queue the new requests, and sample one token for each unfinished sample of the current batch."""
        for request_state in arrivals:
            batches = self._split_into_batches(request_state.samples)
            if request_state.request.high_priority:
                self._waiting.extendleft(batches)
            else:
                self._waiting.extend(batches)

        logits = self._next_logits_with_retry()

        # Finished rows stay until the batch ends, because no single method removes a row from every kind of cache.
        rows = [row for row, sample in enumerate(self._batch) if not sample.finished]
        running = [self._batch[row] for row in rows]
        append_next_tokens([[sample] for sample in running], logits[rows], version)
        new_tokens = self._tokens.new_tensor([[sample.trajectory.tokens[-1]] for sample in self._batch])
        self._tokens = torch.cat([self._tokens, new_tokens], 1)
        return EngineOutput(running, len(running))

    def _next_logits_with_retry(self) -> Tensor:
        """Return `_next_logits()`, and halve the batch size each time that it runs out of GPU memory."""
        while True:
            try:
                return self._next_logits()
            except RuntimeError as error:
                if not is_out_of_memory(error) or self._on_retry is None or self._max_rows == 1:
                    raise
                self._max_rows = max(1, min(self._max_rows, len(self._batch)) // 2)
                logger.info("sampling ran out of GPU memory, retrying with batches of %d samples", self._max_rows)
                self._on_retry(
                    "the GPU ran out of memory while sampling. Sampling goes on in smaller batches, which changes only "
                    "float rounding. To avoid the retry, set rollout.cache_tokens to "
                    f"{self._max_rows * self._longest_sequence:,}."
                )
            self._requeue_in_smaller_batches()

    def _requeue_in_smaller_batches(self) -> None:
        """Put the current batch's unfinished samples back at the front of the queue, and split every batch again."""
        unfinished = [sample for sample in self._batch if not sample.finished]
        old_batches = [unfinished, *self._waiting]
        self._waiting = deque()
        for old_batch in old_batches:
            self._waiting.extend(self._split_into_batches(old_batch))
        self._batch = []

    def _split_into_batches(self, samples: list[SampleState]) -> list[list[SampleState]]:
        return [samples[start : start + self._max_rows] for start in range(0, len(samples), self._max_rows)]

    def _next_logits(self) -> Tensor:
        """Return the next token's logits [batch, vocabulary]. If the batch is finished, start the next one."""
        if all(sample.finished for sample in self._batch):
            self._batch = self._waiting.popleft()
            self._cache = None
            # After a retry the samples already have completion tokens, the same number in each.
            rows = [[*sample.request_state.request.tokens, *sample.trajectory.tokens] for sample in self._batch]
            self._tokens = torch.tensor(rows, dtype=torch.long, device=self._policy.device)
        logits, self._cache = self._policy.next_logits(self._tokens, self._cache)
        return logits
