"""The CPU engine's forward passes: prefill and decode. Both write to the KV cache and to the activation cache.

The activation cache keeps activations from sampling, so that the learner (the training side) can reuse them. A slot
holds the KV of one prompt. A branch is the samples of one request that have generated the same tokens so far.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from torch import Tensor

from rollgrove.model.attention.prefix_tree import build_prefix_tree
from rollgrove.model.cpu.activation_cache import NOT_CACHED, SEQUENCE_START
from rollgrove.model.cpu.policy import CpuPolicy
from rollgrove.model.experts.routing import RoutingRecorder
from rollgrove.model.vision.packed_row import RowImages, images_end_to_end
from rollgrove.model.vision.tower import text_backbone
from rollgrove.rollout.builtin.cpu.decode import DecodeBatch, DecodeLayout, DecodeRow
from rollgrove.rollout.builtin.cpu.extend import ExtendLayout, Extension
from rollgrove.rollout.builtin.cpu.kv_cache import KVCache, PrefillLayout
from rollgrove.rollout.builtin.cpu.scheduler import Branch, PrefilledPrompt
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
        self._recorder = RoutingRecorder(text_backbone(self._policy.model))

        self._policy = self._policy.for_sampling()
        self._head = self._head.frozen()
        self._recorder = RoutingRecorder(text_backbone(self._policy.model))

    def logits(self, hidden: Tensor) -> Tensor:
        """Return fp32 logits [rows, vocabulary] for `hidden` [rows, hidden size]."""
        return self._head.logits(hidden)

    def decode(self, branches: Sequence[Branch]) -> Tensor:
        """Run each branch's newest token through the model, and return the hidden states [branches, hidden size]."""
        rows = []
        previous_activation_rows = []
        for branch in branches:
            shift = self._policy.position_shift(branch.request.images)
            rows.append(
                DecodeRow(branch.completion[-1], branch.slot, branch.prompt_length, branch.cached_tokens, shift)
            )
            # Activations are worth keeping only for samples that the learner will train on.
            previous_activation_rows.append(branch.activation_row if branch.is_trained else NOT_CACHED)

        tokens = np.array([row.token for row in rows])
        with self._activation_cache.writing(tokens, previous_activation_rows) as activation_rows:
            for branch, activation_row in zip(branches, activation_rows, strict=True):
                branch.activation_row = activation_row
            batch = DecodeBatch.from_rows(rows)
            self._cache.reserve_for_decode(batch.prompts_extent, batch.completions_extent)
            with self._recorder.recording() as chosen:
                hidden = self._policy.hidden_on_device(batch.tokens_and_positions, DecodeLayout(self._cache, batch))

        experts = chosen.numpy()
        if experts is not None:
            for row, branch in enumerate(branches):
                for sample in branch.samples:
                    sample.routing.add_decode(experts[row : row + 1])
        return hidden

    def prefill(self, slots: Mapping[RequestState, int]) -> dict[RequestState, PrefilledPrompt]:
        """Compute each request's whole prompt, and write its KV to its slot."""
        prefilled: dict[RequestState, PrefilledPrompt] = {}
        for batch in _split_into_batches({state: state.keyed_prompt for state in slots}, self._max_prefill_tokens):
            prefilled.update(self._prefill_batch({state: slots[state] for state in batch}))
        return prefilled

    def extend(self, extensions: Sequence[Extension]) -> list[PrefilledPrompt]:
        """Fill the slot of each extension, in order. Only the tokens after its known prefix are computed."""
        prefilled: list[PrefilledPrompt] = []
        extensions = [
            each._replace(start=0, source=[]) if each.start < self._policy.indivisible_prefix(each.images) else each
            for each in extensions
        ]
        for batch in _split_extensions(extensions, self._max_prefill_tokens):
            tokens = np.concatenate([extension.tokens[extension.start :] for extension in batch])
            positions = np.concatenate([np.arange(extension.start, len(extension.tokens)) for extension in batch])
            lengths = [extension.num_new_tokens for extension in batch]
            images = images_end_to_end([extension.images for extension in batch], lengths)
            with self._recorder.recording() as chosen:
                hidden = self._policy.hidden(tokens, positions, ExtendLayout(self._cache, batch), images)
            experts = chosen.numpy()

            # An extension without new tokens repeats the one before it, and so gets the same hidden state.
            ends = np.cumsum(lengths).tolist()
            for extension, end in zip(batch, ends, strict=True):
                prefilled.append(PrefilledPrompt(extension.slot, len(extension.tokens), hidden[end - 1, None].clone()))
                if experts is not None:
                    prefilled[-1].experts = experts[end - max(1, extension.num_new_tokens) : end].copy()
        return prefilled

    def _prefill_batch(self, slots: Mapping[RequestState, int]) -> dict[RequestState, PrefilledPrompt]:
        """Compute whole prompts in one pass, packed so that a shared prefix is computed once (a prefix tree)."""
        requests = [state.request for state in slots]
        tree = build_prefix_tree([np.asarray(state.keyed_prompt, np.int64) for state in slots])
        images = [RowImages(request.images, path) for request, path in zip(requests, tree.paths, strict=True)]
        layout = PrefillLayout(self._cache, tree, list(slots.values()))

        is_trained = any(request.num_trained > request.first_sample for request in requests)
        previous_activation_rows = [SEQUENCE_START if is_trained else NOT_CACHED] * len(tree.tokens)
        writing = self._activation_cache.writing(tree.tokens, previous_activation_rows, tree.parents())
        with writing as activation_rows, self._recorder.recording() as chosen:
            hidden = self._policy.hidden(tree.tokens, tree.positions, layout, images)
        experts = chosen.numpy()

        prefilled = {}
        for (state, slot), path in zip(slots.items(), tree.paths, strict=True):
            last_index = int(path[-1])
            # The clone lets the hidden states of the other tokens be freed.
            last_hidden = hidden[last_index, None].clone()
            prefilled[state] = PrefilledPrompt(slot, len(path), last_hidden, activation_rows[last_index])
            if experts is not None:
                prefilled[state].experts = experts[path]
        return prefilled


def _split_extensions(extensions: Sequence[Extension], max_tokens: int) -> Iterator[list[Extension]]:
    """Yield the extensions in order, in batches of about `max_tokens` new tokens. A longer one is not split."""
    batch: list[Extension] = []
    batch_tokens = 0
    for extension in extensions:
        if batch and extension.num_new_tokens and batch_tokens + extension.num_new_tokens > max_tokens:
            yield batch
            batch = []
            batch_tokens = 0
        batch.append(extension)
        batch_tokens += extension.num_new_tokens
    if batch:
        yield batch


def _split_into_batches(
    tokens_by_request: Mapping[RequestState, Sequence[int]], max_tokens: int
) -> Iterator[list[RequestState]]:
    """Yield the requests in order, in batches of about `max_tokens` tokens. A longer request is not split.

    A pass computes equal sequences once, so a repeat adds no tokens to its batch.
    """
    batch: list[RequestState] = []
    batch_sequences: set[tuple[int, ...]] = set()
    batch_tokens = 0
    for request_state, tokens in tokens_by_request.items():
        sequence = tuple(tokens)
        added_tokens = 0 if sequence in batch_sequences else len(sequence)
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
