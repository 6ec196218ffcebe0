"""The CPU engine: continuous batching within a KV cache of fixed size.

In each step, finished samples leave the batch and waiting samples join it. The KV cache has a slot for each prompt, and
a row for each branch: the samples of one request that have generated the same tokens so far.
"""

from collections.abc import Mapping, Sequence

import torch

from rollgrove.model.cpu.policy import CpuPolicy
from rollgrove.model.device import device_tuning
from rollgrove.plan.budgets import MULTI_TURN_KV_FACTOR, MemoryBudgets, Workload
from rollgrove.rollout.builtin.cpu.kv_cache import KVCache, fit_capacity
from rollgrove.rollout.builtin.cpu.model_runner import CpuModelRunner
from rollgrove.rollout.builtin.cpu.scheduler import Branch, CpuScheduler
from rollgrove.rollout.builtin.cpu.turn_cache import PastKV, TurnKVCache
from rollgrove.rollout.builtin.sampling import append_next_tokens
from rollgrove.rollout.requests import EngineOutput, RequestState


class CpuEngine:
    """The `Engine` on a CPU for models on the fast path, which computes a shared prefix once (a prefix tree)."""

    def __init__(self, policy: CpuPolicy, budgets: MemoryBudgets, workload: Workload, samples_per_prompt: int) -> None:
        # In a multi-turn run, a third of the cache size holds the KV of episodes that are between two turns.
        turn_cache_tokens = budgets.cache_tokens // MULTI_TURN_KV_FACTOR if workload.multi_turn else 0
        max_rows = device_tuning(policy.device).max_decode_batch_size
        capacity = fit_capacity(budgets.cache_tokens - turn_cache_tokens, max_rows, workload, samples_per_prompt)

        self.cache = KVCache(capacity, policy.device)
        self._turn_cache = TurnKVCache(turn_cache_tokens)
        self._scheduler = CpuScheduler(self.cache)
        self._runner = CpuModelRunner(policy, self.cache, budgets.micro_batch_tokens)
        self.weights_changed()

    @property
    def keeps_kv(self) -> bool:
        return bool(self._turn_cache)

    def weights_changed(self) -> None:
        """Switch to the policy's current weights. Running samples keep their KV, and all other KV is dropped."""
        self._turn_cache.clear()
        self._runner.refresh_weights()
        self._scheduler.prefilled.clear()

    @torch.inference_mode()
    def step(self, arrivals: Sequence[RequestState], version: int) -> EngineOutput:
        """Queue the new requests, and sample one token for each running or newly admitted sample."""
        scheduler = self._scheduler
        for request_state in arrivals:
            scheduler.add(request_state)

        batch = list(scheduler.running)
        hidden = []
        if batch:
            hidden.append(self._runner.decode(batch))

        admitted, new_slots = scheduler.admit()
        if new_slots:
            self._prefill(new_slots)
        for request_state, admitted_samples in admitted.items():
            prompt = scheduler.prefilled[request_state]
            batch.append(Branch(admitted_samples, prompt.slot, prompt.activation_row))
            hidden.append(prompt.last_hidden)

        logits = self._runner.logits(torch.cat(hidden))
        append_next_tokens([branch.samples for branch in batch], logits, version)
        del logits  # free the step's largest tensor before the KV cache may grow

        self._save_finished_turns(batch, version)
        scheduler.postprocess(batch)
        samples = [sample for branch in batch for sample in branch.samples]
        return EngineOutput(samples, len(samples))

    def _prefill(self, slots: Mapping[RequestState, int]) -> None:
        """Fill each request's prompt slot. A later turn of an episode reuses the KV of its earlier turns, if cached."""
        past_kvs: dict[RequestState, PastKV] = {}
        for request_state in slots:
            request = request_state.request
            past_kv = self._turn_cache.get(request.tokens[: request.previous_turn_tokens or 0])
            if past_kv:
                past_kvs[request_state] = past_kv
        self._scheduler.prefilled.update(self._runner.prefill(slots, past_kvs))

    def _save_finished_turns(self, batch: Sequence[Branch], version: int) -> None:
        """Copy the KV of each assistant turn that has just ended to the turn cache, for the episode's next turn."""
        for row, branch in enumerate(batch):
            request = branch.request
            if request.previous_turn_tokens is None:  # not a multi-turn episode
                continue
            for sample in branch.samples:
                turn = sample.trajectory
                # A turn that began under older weights has stale KV.
                if turn.finish_reason == "stop" and turn.versions[0] == version:
                    # The last token has not been through the model, so it has no KV yet.
                    self._turn_cache.put(self.cache, branch.slot, row, request.tokens, turn.tokens[:-1])
