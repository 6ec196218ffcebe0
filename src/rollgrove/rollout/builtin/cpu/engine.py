"""Continuous batching on a CPU: finished samples leave the batch and waiting ones join, within a fixed cache.

Samples of a prompt that have said the same so far are one row, and part when they first differ.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from rollgrove.model.attention.prefix_tree import build_forest
from rollgrove.model.cpu.activation_cache import ABSENT, ROOT, Tape
from rollgrove.model.policy import TreePolicy
from rollgrove.plan.budgets import MAX_DECODE_ROWS, Budgets, Workload
from rollgrove.rollout.builtin.cpu.decode import Decoder, Row
from rollgrove.rollout.builtin.cpu.kv_cache import Capacity, KVCache, PrefillLayout
from rollgrove.rollout.builtin.cpu.turn_cache import KeptKV, Past, ResumeLayout
from rollgrove.rollout.builtin.sampling import advance
from rollgrove.rollout.requests import Job, Progress, Sample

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
    on_tape: int = ABSENT


@dataclass
class _Branch:
    """Samples of one job with the same tokens."""

    samples: list[Sample]
    slot: int
    on_tape: int
    """The tape's row for the last token that has been computed."""

    @property
    def reply(self) -> list[int]:
        return self.samples[0].trajectory.tokens

    @property
    def is_trained(self) -> bool:
        return self.samples[0].number < self.samples[0].job.request.trained


class TreeEngine:
    def __init__(
        self, policy: TreePolicy, budgets: Budgets, work: Workload, samples_per_prompt: int, tape: Tape | None = None
    ) -> None:
        kept = budgets.cache_tokens // 3 * work.turns
        capacity = fit_capacity(
            budgets.cache_tokens - kept, MAX_DECODE_ROWS[policy.device.type], work, samples_per_prompt
        )
        self._kept = KeptKV(kept)
        self.cache = KVCache(capacity, policy.device)
        self._source = policy
        self._prefill_tokens = budgets.micro_batch_tokens
        self._waiting: deque[Sample] = deque()
        self._tape = Tape(0) if tape is None else tape
        self._running: list[_Branch] = []  # in the order of their cache rows
        self._prompts: dict[Job, _Prefilled] = {}  # under the present weights, for samples that have yet to begin
        self.refresh()

    @property
    def keeps_kv(self) -> bool:
        return bool(self._kept)

    def refresh(self) -> None:
        self._kept.clear()
        self._policy, self._head = self._source, self._source.head()  # let the old copies go before making new ones
        self._decoder = Decoder(self._policy, self.cache)
        self._policy, self._head = self._policy.for_sampling(), self._head.frozen()
        self._decoder = Decoder(self._policy, self.cache)
        self._prompts.clear()

    @torch.inference_mode()
    def step(self, arrivals: Sequence[Job], version: int) -> Progress:
        for job in arrivals:
            (self._waiting.extendleft if job.request.urgent or job.request.resumes else self._waiting.extend)(
                job.samples
            )
        hidden = [self._decode()] if self._running else []
        joiners = self._admit()
        hidden += [self._prompts[job].last_hidden for job in joiners]
        new = (_Branch(joiners[job], self._prompts[job].slot, self._prompts[job].on_tape) for job in joiners)
        batch = [*self._running, *new]
        advance([branch.samples for branch in batch], self._head.logits(torch.cat(hidden)), version)
        for row, branch in enumerate(batch):
            for sample in branch.samples:
                request, reply = sample.job.request, sample.trajectory
                if request.resumes is not None and reply.finish_reason == "stop" and reply.versions[0] == version:
                    self._kept.keep(self.cache, branch.slot, row, request.tokens, reply.tokens[:-1])
        self._regroup(batch)
        samples = [sample for branch in batch for sample in branch.samples]
        return Progress(samples, len(samples))

    def _decode(self) -> Tensor:
        running = self._running
        rows = [Row(b.reply[-1], b.slot, len(b.samples[0].job.request.tokens), len(b.reply) - 1) for b in running]
        before = [branch.on_tape if branch.is_trained else ABSENT for branch in running]
        with self._tape.recording(np.array([row.token for row in rows]), before) as on_tape:
            for branch, place in zip(running, on_tape, strict=True):
                branch.on_tape = place
            return self._decoder.hidden(rows)

    def _admit(self) -> dict[Job, list[Sample]]:
        """Take waiting samples in order while each could have a row of its own, and prefill new prompts."""
        capacity = self.cache.capacity
        if not self._running and self._waiting[0].job not in self._prompts:
            self._prompts.clear()  # an urgent job must not wait for the slot of one that waits for it
        taken = {*(branch.slot for branch in self._running), *(prompt.slot for prompt in self._prompts.values())}
        free_slots = sorted(set(range(capacity.slots)) - taken)
        joiners: dict[Job, list[Sample]] = defaultdict(list)
        new: dict[Job, int] = {}
        room = capacity.rows - sum(len(branch.samples) for branch in self._running)
        for _ in range(min(room, len(self._waiting))):
            job = self._waiting[0].job
            if job not in self._prompts and job not in new:
                if len(new) == len(free_slots):
                    break
                new[job] = free_slots[len(new)]
            joiners[job].append(self._waiting.popleft())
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
        before = [ROOT if any(job.request.trained > job.request.first for job in slots) else ABSENT] * len(
            forest.tokens
        )
        with self._tape.recording(forest.tokens, before, forest.parents()) as on_tape:
            hidden = self._policy.hidden(forest.tokens, forest.positions, layout)
        for (job, slot), path in zip(slots.items(), forest.paths, strict=True):
            self._prompts[job] = _Prefilled(slot, hidden[int(path[-1]), None].clone(), on_tape[path[-1]])

    def _regroup(self, batch: list[_Branch]) -> None:
        """Drop finished samples, and part those that now differ. The running branches take the first rows."""
        self._prompts = {job: prompt for job, prompt in self._prompts.items() if job.unfinished}
        parts = []
        for row, branch in enumerate(batch):
            by_token = defaultdict(list)
            for sample in sorted((each for each in branch.samples if not each.finished), key=lambda each: each.number):
                by_token[sample.trajectory.tokens[-1]].append(sample)
            parts += [(row, replace(branch, samples=samples)) for samples in by_token.values()]
        placed: dict[int, _Branch] = {}
        movers = [(row, part) for row, part in parts if row >= len(parts) or placed.setdefault(row, part) is not part]
        gaps, copies = [row for row in range(len(parts)) if row not in placed], []
        for gap, (row, part) in zip(gaps, movers, strict=True):
            placed[gap] = part
            copies += [(row, gap, len(part.reply) - 1)] * (len(part.reply) > 1)
        self._running = [placed[row] for row in range(len(parts))]
        if copies:
            sources, targets, lengths = zip(*copies, strict=True)
            self.cache.copy_rows(sources, targets, max(lengths))
