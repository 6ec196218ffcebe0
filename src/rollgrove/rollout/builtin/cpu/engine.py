"""The CPU engine: continuous batching within a KV cache of fixed size.

In each step, finished samples leave the batch and waiting samples join it. The KV cache has a slot for each prompt, and
a row for each branch: the samples of one request that have generated the same tokens so far.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import partial

import numpy as np
import torch

from rollgrove.model.cpu.policy import CpuPolicy
from rollgrove.model.device import device_tuning
from rollgrove.model.recurrent.sizes import RecurrentSizes, snapshot_demand, tokens_per_state
from rollgrove.plan.budgets import MULTI_TURN_KV_FACTOR, MemoryBudgets, Workload
from rollgrove.rollout.builtin.cpu.extend import plan_extensions, plan_hybrid_extensions
from rollgrove.rollout.builtin.cpu.kv_cache import KVCache, fit_capacity, refit_capacity
from rollgrove.rollout.builtin.cpu.model_runner import CpuModelRunner
from rollgrove.rollout.builtin.cpu.prefix_cache import PrefixCache
from rollgrove.rollout.builtin.cpu.scheduler import Branch, CpuScheduler, tokens_to_prefill
from rollgrove.rollout.builtin.sampling import append_next_tokens
from rollgrove.rollout.requests import EngineOutput, RequestState


class CpuEngine:
    """The `Engine` on a CPU for models on the fast path, which computes a shared prefix once (a prefix tree)."""

    def __init__(self, policy: CpuPolicy, budgets: MemoryBudgets, workload: Workload, samples_per_prompt: int) -> None:
        # In a multi-turn run, a third of the cache size holds the KV that later turns can reuse.
        prefix_cache_tokens = budgets.cache_tokens // MULTI_TURN_KV_FACTOR if workload.multi_turn else 0
        batch_tokens = budgets.cache_tokens - prefix_cache_tokens
        max_rows = device_tuning(policy.device).max_decode_batch_size
        state_tokens = tokens_per_state(policy.model.config, policy.dtype.itemsize)
        refit = None
        snapshots = 0
        if workload.multi_turn:
            refit = partial(refit_capacity, batch_tokens, max_rows, workload, state_tokens=state_tokens)
        if workload.multi_turn and state_tokens:  # snapshots of recurrent states get up to half of the prefix cache
            snapshots = min(snapshot_demand(workload), prefix_cache_tokens // 2 // state_tokens)

        capacity = fit_capacity(batch_tokens, max_rows, workload, samples_per_prompt, state_tokens)
        self.cache = KVCache(capacity, policy.device, RecurrentSizes.from_config(policy.model.config).state_size)
        self.prefix_cache = PrefixCache(prefix_cache_tokens - snapshots * state_tokens, snapshots)
        self._scheduler = CpuScheduler(self.cache, refit)
        self._runner = CpuModelRunner(policy, self.cache, budgets.micro_batch_tokens)
        self.weights_changed()

    @property
    def keeps_kv(self) -> bool:
        return self.prefix_cache.num_tokens > 0

    def weights_changed(self) -> None:
        """Switch to the policy's current weights. Running samples keep their KV, and all other KV is dropped."""
        self.prefix_cache.clear()
        self._runner.refresh_weights()
        self._scheduler.weights_changed()

    @torch.inference_mode()
    def abort(self, request_states: Collection[RequestState]) -> None:
        self._scheduler.abort(request_states)

    @torch.inference_mode()
    def step(self, arrivals: Sequence[RequestState], version: int) -> EngineOutput:
        """Queue the new requests, and sample one token for each running or newly admitted sample."""
        scheduler = self._scheduler
        for request_state in arrivals:
            scheduler.add(request_state)

        scheduler.make_room_for_decode(self._save_turn)
        batch = list(scheduler.running)
        hidden = []
        if batch:
            hidden.append(self._runner.decode(batch))

        admitted, new_slots = scheduler.admit()
        if new_slots:
            self._prefill(new_slots)
        for request_state, admitted_samples in admitted.items():
            prompt = scheduler.prefilled[request_state]
            batch.append(Branch(admitted_samples, prompt.slot, prompt.length, prompt.activation_row))
            hidden.append(prompt.last_hidden)
            if prompt.experts is not None:
                for sample in admitted_samples:
                    sample.routing.add_last_tokens(prompt.experts)

        logits = self._runner.logits(torch.cat(hidden))
        append_next_tokens([branch.samples for branch in batch], logits, version)
        del logits  # free the step's largest tensor before the KV cache may grow

        for row, branch in enumerate(batch):
            if any(sample.finished for sample in branch.samples):
                self._save_turn(branch, row)
        scheduler.postprocess(batch)
        samples = [sample for branch in batch for sample in branch.samples]
        return EngineOutput(samples, len(samples))

    def _prefill(self, slots: Mapping[RequestState, int]) -> None:
        """Fill each request's prompt slot. The turns of episodes use the prefix cache."""
        turns = {state: slot for state, slot in slots.items() if state.request.previous_turn_tokens is not None}
        single_turns = {state: slot for state, slot in slots.items() if state not in turns}
        self._scheduler.prefilled.update(self._runner.prefill(single_turns))
        if turns:
            self._prefill_turns(turns)

    def _prefill_turns(self, slots: Mapping[RequestState, int]) -> None:
        """Compute what the prefix cache lacks of each prompt. Then add that to it, for requests that arrive later."""
        prompts = {slot: np.asarray(tokens_to_prefill(state), np.int64) for state, slot in slots.items()}
        states = self.cache.states
        if states:
            extensions = plan_hybrid_extensions(prompts, self.prefix_cache, states.new_state)
        else:
            extensions = plan_extensions(prompts, self.prefix_cache)
        request_of_slot = {slot: state for state, slot in slots.items()}
        extensions = [each._replace(images=request_of_slot[each.slot].request.images) for each in extensions]
        prefilled = self._runner.extend(extensions)
        for prompt, extension in zip(prefilled, extensions, strict=True):
            self._scheduler.prefilled[request_of_slot[prompt.slot]] = prompt
            self.prefix_cache.put(prompts[prompt.slot], partial(self.cache.read, prompt.slot, 0, prompt.length))
            if states and extension.states:
                states.prompts[prompt.slot] = extension.states.final
                for length, state in sorted(extension.states.saves.items()):
                    self.prefix_cache.put_snapshot(extension.tokens[:length], state)

    def _save_turn(self, branch: Branch, row: int) -> None:
        """Copy the KV of an episode's turn to the prefix cache, when it has ended or is preempted."""
        if branch.request.previous_turn_tokens is None or not branch.has_current_kv:
            return
        # The last token has not been through the model, so it has no KV yet.
        tokens = np.array([*branch.samples[0].request_state.keyed_prompt, *branch.completion[:-1]], np.int64)
        self.prefix_cache.put(tokens, partial(self.cache.read, branch.slot, row, branch.prompt_length))
        if self.cache.states:
            self.prefix_cache.put_snapshot(tokens, self.cache.states.read(branch.slot, row, branch.cached_tokens))
