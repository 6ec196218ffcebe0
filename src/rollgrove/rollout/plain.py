"""Sampling for models that the fast path can't serve: one prompt at a time, so that nothing is padded or packed."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch

from rollgrove.model.memory import MAX_DECODE_ROWS, Budgets, Workload
from rollgrove.model.policy import PlainPolicy
from rollgrove.rollout.jobs import Job, Sample, advance

# Without a gradient, a pass holds the activations of a layer or two, so it can be this many micro-batches long.
_PREFILL_FACTOR = 8


class PlainEngine:
    def __init__(self, policy: PlainPolicy, budgets: Budgets, work: Workload) -> None:
        self._source, self._policy = policy, policy.for_sampling()
        prefill_rows = _PREFILL_FACTOR * budgets.micro_batch_tokens // work.longest_request
        cache_rows = budgets.cache_tokens // work.longest_sequence
        self._rows = max(1, min(MAX_DECODE_ROWS[policy.device.type], cache_rows, prefill_rows))
        self._waiting: deque[list[Sample]] = deque()
        self._batch: list[Sample] = []
        self._tokens = torch.empty(0)
        self._cache: Any = None

    @property
    def keeps_kv(self) -> bool:
        return False

    def refresh(self) -> None:
        self._policy = self._source.for_sampling()

    @torch.inference_mode()
    def step(self, arrivals: Sequence[Job], version: int) -> list[Sample]:
        for job in arrivals:
            batches = (job.samples[at : at + self._rows] for at in range(0, len(job.samples), self._rows))
            (self._waiting.extendleft if job.request.urgent else self._waiting.extend)(batches)
        if all(sample.finished for sample in self._batch):
            self._batch, self._cache = self._waiting.popleft(), None
            prompt = torch.tensor(self._batch[0].job.request.tokens, dtype=torch.long, device=self._policy.device)
            self._tokens = prompt.repeat(len(self._batch), 1)
        logits, self._cache = self._policy.next_logits(self._tokens, self._cache)
        # Finished rows stay until the batch ends: there is no one way to take a row out of every kind of cache.
        rows = [row for row, sample in enumerate(self._batch) if not sample.finished]
        running = [self._batch[row] for row in rows]
        advance([[sample] for sample in running], logits[rows], version)
        latest = self._tokens.new_tensor([[sample.trajectory.tokens[-1]] for sample in self._batch])
        self._tokens = torch.cat([self._tokens, latest], 1)
        return running
