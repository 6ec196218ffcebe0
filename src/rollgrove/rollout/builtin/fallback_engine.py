"""The fallback engine, which samples with the model's own forward pass.

It is for models that do not support the fast path, which computes a shared prefix once by using a prefix tree.

A batch has samples of several requests, as far as the probe has found that this leaves their logits unchanged. No
sample joins a batch that is running, because no method adds a row to every kind of cache.
"""

import logging
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from rollgrove.model.device import device_tuning
from rollgrove.model.fallback_decoding import DecodeBatch
from rollgrove.model.fallback_policy import FallbackPolicy
from rollgrove.model.hardware import is_out_of_memory
from rollgrove.model.sizes import ModelSizes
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
        self._max_rows = _max_rows(policy, budgets, workload)

        self._waiting: list[SampleState] = []
        self._running: list[SampleState] = []
        self._batch: DecodeBatch | None = None
        """The sequences of the running samples, in the same order."""

    @property
    def keeps_kv(self) -> bool:
        return False

    def weights_changed(self) -> None:
        # Some models keep part of their state in their modules, and the new policy has new modules.
        self._requeue_running()
        self._policy = self._source_policy.for_sampling()

    @torch.inference_mode()
    def abort(self, request_states: Collection[RequestState]) -> None:
        self._waiting = [sample for sample in self._waiting if sample.request_state not in request_states]
        self._keep_running(lambda sample: sample.request_state not in request_states)

    @torch.inference_mode()
    def step(self, arrivals: Sequence[RequestState], version: int) -> EngineOutput:
        """Queue the new requests, and sample one token for each running sample."""
        self._waiting += [sample for request_state in arrivals for sample in request_state.samples]
        logits = self._next_logits_with_retry()

        samples = self._running
        append_next_tokens([[sample] for sample in samples], logits, version)
        assert self._batch is not None
        self._batch.append([sample.trajectory.tokens[-1] for sample in samples])
        self._keep_running(lambda sample: not sample.finished)
        return EngineOutput(samples, len(samples))

    def _keep_running(self, should_keep: Callable[[SampleState], bool]) -> None:
        indices = [index for index, sample in enumerate(self._running) if should_keep(sample)]
        self._running = [self._running[index] for index in indices]
        if self._batch is not None and indices:
            self._batch.keep(indices)
        else:
            self._batch = None

    def _next_logits_with_retry(self) -> Tensor:
        """Return `_next_logits()`, and halve the batch size each time that it runs out of GPU memory."""
        while True:
            try:
                return self._next_logits()
            except RuntimeError as error:
                if not is_out_of_memory(error) or self._on_retry is None or self._max_rows == 1:
                    raise
                self._max_rows = max(1, min(self._max_rows, len(self._running)) // 2)
                logger.info("sampling ran out of GPU memory, retrying with batches of %d samples", self._max_rows)
                self._on_retry(
                    "the GPU ran out of memory while sampling. Sampling goes on in smaller batches, which changes only "
                    "float rounding. To avoid the retry, set rollout.cache_tokens to "
                    f"{self._max_rows * self._longest_sequence:,}."
                )
            self._requeue_running()

    def _requeue_running(self) -> None:
        """Put the running samples back at the front of the queue. They keep their tokens, but lose their cache."""
        self._waiting = self._running + self._waiting
        self._running = []
        self._batch = None

    def _next_logits(self) -> Tensor:
        """Return the next token's logits [running samples, vocabulary]. If none is running, start the next batch."""
        # Padding must not take a batch beyond the longest sequence, which may be all that the model can read.
        if self._batch is not None and self._batch.width > max(self._longest_sequence, self._batch.longest):
            self._requeue_running()
        if self._batch is None:
            self._running = self._take_next_samples()
            sequences = [[*sample.request_state.request.tokens, *sample.trajectory.tokens] for sample in self._running]
            self._batch = DecodeBatch(self._policy, sequences, self._running[0].request_state.request.images)
        logits = self._batch.next_logits()
        if self._batch.experts is not None:
            for sample, experts in zip(self._running, self._batch.experts, strict=True):
                sample.routing.add_last_tokens(experts)
        return logits

    def _take_next_samples(self) -> list[SampleState]:
        """Remove the first sample from the queue, and with it those that need the least padding to share its batch."""
        self._waiting.sort(key=lambda sample: not sample.request_state.request.high_priority)
        first = self._waiting[0]
        candidates = [sample for sample in self._waiting if self._can_share_a_batch(first, sample)]
        candidates.sort(key=lambda sample: abs(_length(sample) - _length(first)))
        samples = candidates[: self._max_rows]
        taken = set(samples)
        self._waiting = [sample for sample in self._waiting if sample not in taken]
        return samples

    def _can_share_a_batch(self, first: SampleState, other: SampleState) -> bool:
        # Each family has its own way of joining the pixels of different prompts, so all rows have the same images.
        images = first.request_state.request.images
        if other.request_state.request.images != images:
            return False
        return _length(first) == _length(other) or (self._policy.decoding.padding is not None and not images)


def _length(sample: SampleState) -> int:
    return len(sample.request_state.request.tokens) + len(sample.trajectory.tokens)


def _max_rows(policy: FallbackPolicy, budgets: MemoryBudgets, workload: Workload) -> int:
    """Return the size of the largest batch that fits into the budgets."""
    if not policy.decoding.batches:
        return 1
    # A recurrent layer's state is large however short the sequence is, so it counts as so many tokens of KV cache.
    sizes = ModelSizes.from_config(policy.model.config)
    kv_width = sizes.kv_width or sum(2 * layer.key_width for layer in sizes.by_layer)
    state_tokens = policy.decoding.state_bytes // (kv_width * policy.dtype.itemsize)
    cache_rows = budgets.cache_tokens // (workload.longest_sequence + state_tokens)
    # The default budget is what the run's KV needs, and no more. That must not split a group.
    group_rows = min(workload.samples_per_prompt, budgets.cache_tokens // workload.longest_sequence)
    prefill_rows = _PREFILL_MICRO_BATCHES * budgets.micro_batch_tokens // workload.longest_request
    return max(1, min(device_tuning(policy.device).max_decode_batch_size, max(cache_rows, group_rows), prefill_rows))
