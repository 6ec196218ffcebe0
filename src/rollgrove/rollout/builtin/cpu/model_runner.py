"""The CPU engine's forward passes: prefill and decode. Both write to the KV cache and to the activation cache.

The activation cache keeps activations from sampling, so that the learner (the training side) can reuse them. A slot
holds the KV of one prompt. A branch is the samples of one request that have generated the same tokens so far.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from rollgrove.model.attention.prefix_tree import build_prefix_tree
from rollgrove.model.cpu.activation_cache import NOT_CACHED, SEQUENCE_START
from rollgrove.model.cpu.policy import CpuPolicy
from rollgrove.rollout.builtin.cpu.decode import DecodeBatch, DecodeLayout, DecodeRow
from rollgrove.rollout.builtin.cpu.kv_cache import KVCache, PrefillLayout
from rollgrove.rollout.builtin.cpu.scheduler import Branch, PrefilledPrompt
from rollgrove.rollout.builtin.cpu.turn_cache import ExtendLayout, PastKV
from rollgrove.rollout.requests import RequestState


class CpuModelRunner:
    """Runs the policy's model over the KV cache, without gradients. Call `refresh_weights` before the first pass."""

    def __init__(self, policy: CpuPolicy, cache: KVCache, max_prefill_tokens: int) -> None:
        self._source_policy = policy
        self._cache = cache
        self._max_prefill_tokens = max_prefill_tokens
        self._activation_cache = policy.activation_reuse.cache

    def refresh_weights(self) -> None:
        """Rebuild the frozen model and LM head from the policy's current weights."""
        # Drop the old frozen copies first, so that the old and the new are never in memory together.
        self._policy = self._source_policy
        self._head = self._source_policy.head()

        self._policy = self._policy.for_sampling()
        self._head = self._head.frozen()

    def logits(self, hidden: Tensor) -> Tensor:
        """Return fp32 logits [rows, vocabulary] for `hidden` [rows, hidden size]."""
        return self._head.logits(hidden)

    def decode(self, branches: Sequence[Branch]) -> Tensor:
        """Run each branch's newest token through the model, and return the hidden states [branches, hidden size]."""
        rows = []
        previous_activation_rows = []
        for branch in branches:
            completion = branch.completion
            rows.append(DecodeRow(completion[-1], branch.slot, len(branch.request.tokens), len(completion) - 1))
            # Activations are worth keeping only for samples that the learner will train on.
            previous_activation_rows.append(branch.activation_row if branch.is_trained else NOT_CACHED)

        tokens = np.array([row.token for row in rows])
        with self._activation_cache.writing(tokens, previous_activation_rows) as activation_rows:
            for branch, activation_row in zip(branches, activation_rows, strict=True):
                branch.activation_row = activation_row
            batch = DecodeBatch.from_rows(rows)
            self._cache.reserve_for_decode(batch.prompts_extent, batch.completions_extent)
            return self._policy.hidden_on_device(batch.tokens_and_positions, DecodeLayout(self._cache, batch))

    def prefill(
        self, slots: Mapping[RequestState, int], past_kvs: Mapping[RequestState, PastKV]
    ) -> dict[RequestState, PrefilledPrompt]:
        """Write the KV of each request's prompt to its slot.

        `past_kvs` has the KV of the earlier turns of some requests. Only their new tokens are computed.
        """
        prefilled: dict[RequestState, PrefilledPrompt] = {}

        whole_prompts = {state: state.request.tokens for state in slots if state not in past_kvs}
        for batch in _split_into_batches(whole_prompts, self._max_prefill_tokens, deduplicate=True):
            prefilled.update(self._prefill_batch({state: slots[state] for state in batch}))

        new_tokens = {state: _tokens_after_previous_turn(state) for state in past_kvs}
        for batch in _split_into_batches(new_tokens, self._max_prefill_tokens, deduplicate=False):
            prefilled.update(self._extend_batch({state: slots[state] for state in batch}, past_kvs))
        return prefilled

    def _prefill_batch(self, slots: Mapping[RequestState, int]) -> dict[RequestState, PrefilledPrompt]:
        """Compute whole prompts in one pass, packed so that a shared prefix is computed once (a prefix tree)."""
        requests = [state.request for state in slots]
        tree = build_prefix_tree([np.asarray(request.tokens, np.int64) for request in requests])
        layout = PrefillLayout(self._cache, tree, list(slots.values()))

        is_trained = any(request.num_trained > request.first_sample for request in requests)
        previous_activation_rows = [SEQUENCE_START if is_trained else NOT_CACHED] * len(tree.tokens)
        with self._activation_cache.writing(tree.tokens, previous_activation_rows, tree.parents()) as activation_rows:
            hidden = self._policy.hidden(tree.tokens, tree.positions, layout)

        prefilled = {}
        for (state, slot), path in zip(slots.items(), tree.paths, strict=True):
            last_index = int(path[-1])
            # The clone lets the hidden states of the other tokens be freed.
            prefilled[state] = PrefilledPrompt(slot, hidden[last_index, None].clone(), activation_rows[last_index])
        return prefilled

    def _extend_batch(
        self, slots: Mapping[RequestState, int], past_kvs: Mapping[RequestState, PastKV]
    ) -> dict[RequestState, PrefilledPrompt]:
        """Compute, in one pass, the tokens that each episode has gained since its previous turn."""
        tokens = np.concatenate([_tokens_after_previous_turn(state) for state in slots], dtype=np.int64)
        positions = [np.arange(state.request.previous_turn_tokens or 0, len(state.request.tokens)) for state in slots]
        lengths = [len(episode_positions) for episode_positions in positions]
        layout = ExtendLayout(self._cache, [past_kvs[state] for state in slots], lengths, list(slots.values()))
        hidden = self._policy.hidden(tokens, np.concatenate(positions), layout)

        prefilled = {}
        for (state, slot), episode_hidden in zip(slots.items(), torch.split(hidden, lengths), strict=True):
            prefilled[state] = PrefilledPrompt(slot, episode_hidden[-1:].clone())
        return prefilled


def _tokens_after_previous_turn(request_state: RequestState) -> Sequence[int]:
    return request_state.request.tokens[request_state.request.previous_turn_tokens :]


def _split_into_batches(
    tokens_by_request: Mapping[RequestState, Sequence[int]], max_tokens: int, *, deduplicate: bool
) -> Iterator[list[RequestState]]:
    """Yield the requests in order, in batches of about `max_tokens` tokens. A longer request is not split.

    `deduplicate` is for a pass that computes equal sequences once: a repeat then adds no tokens to its batch.
    """
    batch: list[RequestState] = []
    batch_sequences: set[tuple[int, ...]] = set()
    batch_tokens = 0
    for request_state, tokens in tokens_by_request.items():
        sequence = tuple(tokens)
        added_tokens = 0 if deduplicate and sequence in batch_sequences else len(sequence)
        if batch and added_tokens and batch_tokens + added_tokens > max_tokens:
            yield batch
            batch = []
            batch_sequences = set()
            batch_tokens = 0
        batch.append(request_state)
        batch_sequences.add(sequence)
        batch_tokens += added_tokens
    if batch:
        yield batch
