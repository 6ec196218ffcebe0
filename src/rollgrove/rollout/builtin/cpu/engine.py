"""Continuous batching on a CPU: finished samples leave the batch and waiting ones join, within a fixed cache.

Samples of a prompt that have said the same so far are one row, and part when they first differ.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from rollgrove.model.attention.prefix_tree import build_prefix_tree
from rollgrove.model.cpu.activation_cache import ABSENT, ROOT
from rollgrove.model.cpu.policy import CpuPolicy
from rollgrove.model.device import tuning_for
from rollgrove.plan.budgets import MemoryBudgets, Workload
from rollgrove.rollout.builtin.cpu.decode import Decoder, Row
from rollgrove.rollout.builtin.cpu.kv_cache import Capacity, KVCache, PrefillLayout
from rollgrove.rollout.builtin.cpu.turn_cache import PastKV, ResumeLayout, TurnKVCache
from rollgrove.rollout.builtin.sampling import append_next_tokens
from rollgrove.rollout.requests import EngineOutput, RequestState, SampleState

# A prompt keeps its slot until its slowest sample ends, so on average a slot serves only a part of its group.
_SLOTS_PER_GROUP = 3


def fit_capacity(cache_tokens: int, max_rows: int, workload: Workload, samples_per_prompt: int) -> Capacity:
    """Split the budget between prompts and replies. Every sample can reach full length, so none is ever evicted."""
    slots_per_row = min(1.0, _SLOTS_PER_GROUP / samples_per_prompt)
    rows = cache_tokens / (workload.max_new_tokens + slots_per_row * workload.longest_request)
    slots = max(1, int(min(rows, max_rows) * slots_per_row))
    rows = max(1, min(max_rows, (cache_tokens - slots * workload.longest_request) // workload.max_new_tokens))
    return Capacity(slots, workload.longest_request, rows, workload.max_new_tokens)


@dataclass
class _Prefilled:
    slot: int
    last_hidden: Tensor
    on_activation_cache: int = ABSENT


@dataclass
class _Branch:
    """Samples of one job with the same tokens."""

    samples: list[SampleState]
    slot: int
    on_activation_cache: int
    """The tape's row for the last token that has been computed."""

    @property
    def completion(self) -> list[int]:
        return self.samples[0].trajectory.tokens

    @property
    def is_trained(self) -> bool:
        return self.samples[0].index < self.samples[0].request_state.request.num_trained


class CpuEngine:
    def __init__(
        self,
        policy: CpuPolicy,
        budgets: MemoryBudgets,
        workload: Workload,
        samples_per_prompt: int,
    ) -> None:
        kept = budgets.cache_tokens // 3 * workload.multi_turn
        capacity = fit_capacity(
            budgets.cache_tokens - kept, tuning_for(policy.device).max_decode_rows, workload, samples_per_prompt
        )
        self._kept = TurnKVCache(kept)
        self.cache = KVCache(capacity, policy.device)
        self._source = policy
        self._prefill_tokens = budgets.micro_batch_tokens
        self._waiting: deque[SampleState] = deque()
        self._activation_cache = policy.activation_reuse.cache
        self._running: list[_Branch] = []  # in the order of their cache rows
        self._prompts: dict[
            RequestState, _Prefilled
        ] = {}  # under the present weights, for samples that have yet to begin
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
    def step(self, arrivals: Sequence[RequestState], version: int) -> EngineOutput:
        for request_state in arrivals:
            (
                self._waiting.extendleft
                if request_state.request.high_priority or request_state.request.previous_turn_tokens
                else self._waiting.extend
            )(request_state.samples)
        hidden = [self._decode()] if self._running else []
        admitted = self._admit()
        hidden += [self._prompts[request_state].last_hidden for request_state in admitted]
        new = (
            _Branch(
                admitted[request_state],
                self._prompts[request_state].slot,
                self._prompts[request_state].on_activation_cache,
            )
            for request_state in admitted
        )
        batch = [*self._running, *new]
        append_next_tokens([branch.samples for branch in batch], self._head.logits(torch.cat(hidden)), version)
        for row, branch in enumerate(batch):
            for sample in branch.samples:
                request, completion = sample.request_state.request, sample.trajectory
                if (
                    request.previous_turn_tokens is not None
                    and completion.finish_reason == "stop"
                    and completion.versions[0] == version
                ):
                    self._kept.keep(self.cache, branch.slot, row, request.tokens, completion.tokens[:-1])
        self._regroup(batch)
        samples = [sample for branch in batch for sample in branch.samples]
        return EngineOutput(samples, len(samples))

    def _decode(self) -> Tensor:
        running = self._running
        rows = [
            Row(b.completion[-1], b.slot, len(b.samples[0].request_state.request.tokens), len(b.completion) - 1)
            for b in running
        ]
        before = [branch.on_activation_cache if branch.is_trained else ABSENT for branch in running]
        with self._activation_cache.recording(np.array([row.token for row in rows]), before) as on_activation_cache:
            for branch, place in zip(running, on_activation_cache, strict=True):
                branch.on_activation_cache = place
            return self._decoder.hidden(rows)

    def _admit(self) -> dict[RequestState, list[SampleState]]:
        """Take waiting samples in order while each could have a row of its own, and prefill new prompts."""
        capacity = self.cache.capacity
        if not self._running and self._waiting[0].request_state not in self._prompts:
            self._prompts.clear()  # an urgent job must not wait for the slot of one that waits for it
        taken = {*(branch.slot for branch in self._running), *(prompt.slot for prompt in self._prompts.values())}
        free_slots = sorted(set(range(capacity.slots)) - taken)
        admitted: dict[RequestState, list[SampleState]] = defaultdict(list)
        new: dict[RequestState, int] = {}
        room = capacity.rows - sum(len(branch.samples) for branch in self._running)
        for _ in range(min(room, len(self._waiting))):
            request_state = self._waiting[0].request_state
            if request_state not in self._prompts and request_state not in new:
                if len(new) == len(free_slots):
                    break
                new[request_state] = free_slots[len(new)]
            admitted[request_state].append(self._waiting.popleft())
        pasts = {
            request_state: past
            for request_state in new
            if (
                past := self._kept.take(request_state.request.tokens[: request_state.request.previous_turn_tokens or 0])
            )
        }
        for request_states in self._passes(
            {request_state: request_state.request.tokens for request_state in new if request_state not in pasts}
        ):
            self._prefill({request_state: new[request_state] for request_state in request_states})
        for request_states in self._passes(
            {
                request_state: request_state.request.tokens[request_state.request.previous_turn_tokens :]
                for request_state in pasts
            },
            merged=False,
        ):
            self._resume({request_state: new[request_state] for request_state in request_states}, pasts)
        return admitted

    def _passes(
        self, tokens: Mapping[RequestState, Sequence[int]], merged: bool = True
    ) -> Iterator[list[RequestState]]:
        """Jobs to compute together. `merged` is for a pass that computes equal sequences once."""
        request_states: list[RequestState] = []
        seen: set[tuple[int, ...]] = set()
        size = 0
        for request_state, own in tokens.items():
            cost = 0 if merged and tuple(own) in seen else len(own)
            if request_states and cost and size + cost > self._prefill_tokens:
                yield request_states
                request_states, seen, size = [], set(), 0
            request_states.append(request_state)
            seen.add(tuple(own))
            size += cost
        if request_states:
            yield request_states

    def _resume(self, slots: dict[RequestState, int], pasts: Mapping[RequestState, PastKV]) -> None:
        places = [
            np.arange(request_state.request.previous_turn_tokens or 0, len(request_state.request.tokens))
            for request_state in slots
        ]
        tokens = np.concatenate(
            [request_state.request.tokens[request_state.request.previous_turn_tokens :] for request_state in slots],
            dtype=np.int64,
        )
        lengths = [len(each) for each in places]
        layout = ResumeLayout(
            self.cache, [pasts[request_state] for request_state in slots], lengths, list(slots.values())
        )
        hidden = self._policy.hidden(tokens, np.concatenate(places), layout)
        for (request_state, slot), states in zip(slots.items(), hidden.split(lengths), strict=True):
            self._prompts[request_state] = _Prefilled(slot, states[-1:].clone())

    def _prefill(self, slots: dict[RequestState, int]) -> None:
        tree = build_prefix_tree([np.asarray(request_state.request.tokens, np.int64) for request_state in slots])
        layout = PrefillLayout(self.cache, tree, list(slots.values()))
        before = [
            ROOT
            if any(request_state.request.num_trained > request_state.request.first_sample for request_state in slots)
            else ABSENT
        ] * len(tree.tokens)
        with self._activation_cache.recording(tree.tokens, before, tree.parents()) as on_activation_cache:
            hidden = self._policy.hidden(tree.tokens, tree.positions, layout)
        for (request_state, slot), path in zip(slots.items(), tree.paths, strict=True):
            self._prompts[request_state] = _Prefilled(
                slot, hidden[int(path[-1]), None].clone(), on_activation_cache[path[-1]]
            )

    def _regroup(self, batch: list[_Branch]) -> None:
        """Drop finished samples, and part those that now differ. The running branches take the first rows."""
        self._prompts = {
            request_state: prompt for request_state, prompt in self._prompts.items() if request_state.unfinished
        }
        parts = []
        for row, branch in enumerate(batch):
            by_token = defaultdict(list)
            for sample in sorted((each for each in branch.samples if not each.finished), key=lambda each: each.index):
                by_token[sample.trajectory.tokens[-1]].append(sample)
            parts += [(row, replace(branch, samples=samples)) for samples in by_token.values()]
        placed: dict[int, _Branch] = {}
        movers = [(row, part) for row, part in parts if row >= len(parts) or placed.setdefault(row, part) is not part]
        gaps, copies = [row for row in range(len(parts)) if row not in placed], []
        for gap, (row, part) in zip(gaps, movers, strict=True):
            placed[gap] = part
            copies += [(row, gap, len(part.completion) - 1)] * (len(part.completion) > 1)
        self._running = [placed[row] for row in range(len(parts))]
        if copies:
            sources, targets, lengths = zip(*copies, strict=True)
            self.cache.copy_rows(sources, targets, max(lengths))
