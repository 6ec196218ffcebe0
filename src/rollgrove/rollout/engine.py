"""Continuous batching: finished samples leave the batch and waiting ones join, within a fixed cache."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rollgrove.model.forest import build_forest
from rollgrove.model.memory import MAX_DECODE_ROWS, Budgets, Workload
from rollgrove.model.policy import TreePolicy
from rollgrove.rollout.cache import Capacity, DecodeLayout, KVCache, PrefillLayout
from rollgrove.rollout.jobs import Job, Sample, advance

# A prompt keeps its slot until its slowest sample ends, so on average a slot serves only a part of its group.
_SLOTS_PER_GROUP = 3


def fit_capacity(cache_tokens: int, max_rows: int, work: Workload, samples_per_prompt: int) -> Capacity:
    """Split the budget between prompts and replies. Every sample can reach full length, so none is ever evicted."""
    slots_per_row = min(1.0, _SLOTS_PER_GROUP / samples_per_prompt)
    rows = cache_tokens / (work.max_new_tokens + slots_per_row * work.longest_prompt)
    slots = max(1, int(min(rows, max_rows) * slots_per_row))
    rows = max(1, min(max_rows, (cache_tokens - slots * work.longest_prompt) // work.max_new_tokens))
    return Capacity(slots, work.longest_prompt, rows, work.max_new_tokens)


@dataclass
class _Prefilled:
    slot: int
    last_hidden: Tensor


class TreeEngine:
    def __init__(self, policy: TreePolicy, budgets: Budgets, work: Workload, samples_per_prompt: int) -> None:
        capacity = fit_capacity(budgets.cache_tokens, MAX_DECODE_ROWS[policy.device.type], work, samples_per_prompt)
        self.cache = KVCache(capacity, policy.device)
        self._source = policy
        self._prefill_tokens = budgets.micro_batch_tokens
        self._waiting: deque[Sample] = deque()
        self._running: list[Sample] = []  # in the order of their cache rows
        self._slots: dict[Sample, int] = {}  # of the running samples' prompts
        self._prompts: dict[Job, _Prefilled] = {}  # under the present weights, for samples that have yet to begin
        self.refresh()

    def refresh(self) -> None:
        self._policy, self._head = self._source, self._source.head()  # let the old copies go before making new ones
        self._policy, self._head = self._policy.for_sampling(), self._head.for_sampling()
        self._prompts.clear()

    @torch.inference_mode()
    def step(self, arrivals: Sequence[Job], version: int) -> list[Sample]:
        for job in arrivals:
            (self._waiting.extendleft if job.request.urgent else self._waiting.extend)(job.samples)
        hidden = [self._decode()] if self._running else []
        joiners = self._admit()
        hidden += [self._prompts[sample.job].last_hidden for sample in joiners]
        self._slots |= {sample: self._prompts[sample.job].slot for sample in joiners}
        batch = self._running + joiners
        advance(batch, self._head.logits(torch.cat(hidden)), version)
        self._retire(batch)
        return batch

    def _decode(self) -> Tensor:
        slots = [self._slots[sample] for sample in self._running]
        prompt_lengths = [len(sample.job.request.tokens) for sample in self._running]
        cached = [len(sample.trajectory.tokens) - 1 for sample in self._running]
        tokens = np.array([sample.trajectory.tokens[-1] for sample in self._running])
        layout = DecodeLayout(self.cache, slots, prompt_lengths, cached)
        return self._policy.hidden(tokens, np.add(prompt_lengths, cached), layout)

    def _admit(self) -> list[Sample]:
        """Fill the free rows in order of arrival, and prefill the prompts that are new."""
        capacity = self.cache.capacity
        if not self._running and self._waiting[0].job not in self._prompts:
            self._prompts.clear()  # an urgent job must not wait for the slot of one that waits for it
        taken = {*self._slots.values(), *(prompt.slot for prompt in self._prompts.values())}
        free_slots = sorted(set(range(capacity.slots)) - taken)
        joiners: list[Sample] = []
        new: dict[Job, int] = {}
        while self._waiting and len(self._running) + len(joiners) < capacity.rows:
            job = self._waiting[0].job
            if job not in self._prompts and job not in new:
                if len(new) == len(free_slots):
                    break
                new[job] = free_slots[len(new)]
            joiners.append(self._waiting.popleft())
        batch: dict[Job, int] = {}
        for job, slot in new.items():
            if batch and sum(len(other.request.tokens) for other in (*batch, job)) > self._prefill_tokens:
                self._prefill(batch)
                batch = {}
            batch[job] = slot
        if batch:
            self._prefill(batch)
        return joiners

    def _prefill(self, slots: dict[Job, int]) -> None:
        forest = build_forest([np.asarray(job.request.tokens, np.int64) for job in slots])
        layout = PrefillLayout(self.cache, forest, list(slots.values()))
        hidden = self._policy.hidden(forest.tokens, forest.positions, layout)
        for (job, slot), path in zip(slots.items(), forest.paths, strict=True):
            self._prompts[job] = _Prefilled(slot, hidden[int(path[-1]), None].clone())

    def _retire(self, batch: list[Sample]) -> None:
        """Drop finished samples, and move the last rows into their places."""
        self._prompts = {job: prompt for job, prompt in self._prompts.items() if job.unfinished}
        self._slots = {sample: slot for sample, slot in self._slots.items() if not sample.finished}
        size = sum(not sample.finished for sample in batch)
        gaps = [row for row in range(size) if batch[row].finished]
        movers = [row for row in range(size, len(batch)) if not batch[row].finished]
        self._running = batch[:size]
        for gap, mover in zip(gaps, movers, strict=True):
            self._running[gap] = batch[mover]
        cached = {mover: len(batch[mover].trajectory.tokens) - 1 for mover in movers}
        if moves := [(mover, gap) for mover, gap in zip(movers, gaps, strict=True) if cached[mover]]:
            sources, targets = zip(*moves, strict=True)
            self.cache.move_rows(sources, targets, max(cached.values()))
