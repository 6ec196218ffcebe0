"""Continuous batching: finished samples leave the batch and waiting ones join, within a fixed cache."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rollgrove.model.forest import build_forest
from rollgrove.model.memory import MAX_DECODE_ROWS, Budgets, Workload
from rollgrove.model.policy import TreePolicy
from rollgrove.rollout.cache import Capacity, DecodeLayout, KVCache, PrefillLayout
from rollgrove.rollout.jobs import Job, Sample, advance
from rollgrove.rollout.turns import KeptKV, Past, ResumeLayout

# A prompt keeps its slot until its slowest sample ends, so on average a slot serves only a part of its group.
_SLOTS_PER_GROUP = 3


def fit_capacity(cache_tokens: int, max_rows: int, work: Workload, samples_per_prompt: int) -> Capacity:
    """Split the budget between prompts and replies. Every sample can reach full length, so none is ever evicted."""
    slots_per_row = min(1.0, _SLOTS_PER_GROUP / samples_per_prompt)
    rows = cache_tokens / (work.max_new_tokens + slots_per_row * work.longest_request)
    slots = max(1, int(min(rows, max_rows) * slots_per_row))
    rows = max(1, min(max_rows, (cache_tokens - slots * work.longest_request) // work.max_new_tokens))
    return Capacity(slots, work.longest_request, rows, work.max_new_tokens)


@dataclass
class _Prefilled:
    slot: int
    last_hidden: Tensor


class TreeEngine:
    def __init__(self, policy: TreePolicy, budgets: Budgets, work: Workload, samples_per_prompt: int) -> None:
        kept = budgets.cache_tokens // 3 * work.turns
        capacity = fit_capacity(
            budgets.cache_tokens - kept, MAX_DECODE_ROWS[policy.device.type], work, samples_per_prompt
        )
        self._kept = KeptKV(kept)
        self.cache = KVCache(capacity, policy.device)
        self._source = policy
        self._prefill_tokens = budgets.micro_batch_tokens
        self._waiting: deque[Sample] = deque()
        self._running: list[Sample] = []  # in the order of their cache rows
        self._slots: dict[Sample, int] = {}  # of the running samples' prompts
        self._prompts: dict[Job, _Prefilled] = {}  # under the present weights, for samples that have yet to begin
        self.refresh()

    @property
    def keeps_kv(self) -> bool:
        return bool(self._kept)

    def refresh(self) -> None:
        self._kept.clear()
        self._policy, self._head = self._source, self._source.head()  # let the old copies go before making new ones
        self._policy, self._head = self._policy.for_sampling(), self._head.for_sampling()
        self._prompts.clear()

    @torch.inference_mode()
    def step(self, arrivals: Sequence[Job], version: int) -> list[Sample]:
        for job in arrivals:
            (self._waiting.extendleft if job.request.urgent or job.request.resumes else self._waiting.extend)(
                job.samples
            )
        hidden = [self._decode()] if self._running else []
        joiners = self._admit()
        hidden += [self._prompts[sample.job].last_hidden for sample in joiners]
        self._slots |= {sample: self._prompts[sample.job].slot for sample in joiners}
        batch = self._running + joiners
        advance(batch, self._head.logits(torch.cat(hidden)), version)
        for row, sample in enumerate(batch):
            request, reply = sample.job.request, sample.trajectory
            if (
                sample.finished
                and request.resumes is not None
                and reply.finish_reason == "stop"
                and reply.versions[0] == version
            ):
                self._kept.keep(self.cache, self._slots[sample], row, request.tokens, reply.tokens[:-1])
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
        pasts = {job: past for job in new if (past := self._kept.take(job.request.tokens[: job.request.resumes or 0]))}
        for jobs in self._passes({job: job.request.tokens for job in new if job not in pasts}):
            self._prefill({job: new[job] for job in jobs})
        for jobs in self._passes({job: job.request.tokens[job.request.resumes :] for job in pasts}, merged=False):
            self._resume({job: new[job] for job in jobs}, pasts)
        return joiners

    def _passes(self, tokens: Mapping[Job, Sequence[int]], merged: bool = True) -> Iterator[list[Job]]:
        """Jobs to compute together. `merged` is for a pass that computes equal sequences once."""
        jobs: list[Job] = []
        seen: set[tuple[int, ...]] = set()
        size = 0
        for job, own in tokens.items():
            cost = 0 if merged and tuple(own) in seen else len(own)
            if jobs and cost and size + cost > self._prefill_tokens:
                yield jobs
                jobs, seen, size = [], set(), 0
            jobs.append(job)
            seen.add(tuple(own))
            size += cost
        if jobs:
            yield jobs

    def _resume(self, slots: dict[Job, int], pasts: Mapping[Job, Past]) -> None:
        places = [np.arange(job.request.resumes or 0, len(job.request.tokens)) for job in slots]
        tokens = np.concatenate([job.request.tokens[job.request.resumes :] for job in slots], dtype=np.int64)
        lengths = [len(each) for each in places]
        layout = ResumeLayout(self.cache, [pasts[job] for job in slots], lengths, list(slots.values()))
        hidden = self._policy.hidden(tokens, np.concatenate(places), layout)
        for (job, slot), states in zip(slots.items(), hidden.split(lengths), strict=True):
            self._prompts[job] = _Prefilled(slot, states[-1:].clone())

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
