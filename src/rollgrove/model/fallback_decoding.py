"""Decoding a batch of sequences with the model's own forward pass and its own cache, for the fallback path."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rollgrove.model.experts.routing import RoutingRecorder
from rollgrove.model.fallback_policy import FallbackPolicy
from rollgrove.model.vision.tower import text_backbone
from rollgrove.utils.images import PromptImages
from rollgrove.utils.routing import RoutingValues


class DecodeBatch:
    """Sequences that grow together, by one token at a time. Shorter ones are padded on the left.

    The sequences may differ in length only if `policy.decoding` allows padding. All have the same `images`, at the same
    positions, and then they must be equally long.
    """

    def __init__(self, policy: FallbackPolicy, sequences: Sequence[Sequence[int]], images: PromptImages = ()) -> None:
        if images and not policy.decoding.caches_images:
            policy = replace(policy, decoding=replace(policy.decoding, cache_name=None))
        self._policy = policy
        self._images = images
        self._sequences = [tuple(sequence) for sequence in sequences]
        """The sequences, until the shared prefill has run."""
        width = max(map(len, sequences))
        # The pad token's embedding is often zero, which would hide from the probe that a model reads its padding.
        rows = [[sequence[0]] * (width - len(sequence)) + list(sequence) for sequence in sequences]
        self._tokens = torch.tensor(rows, dtype=torch.long, device=policy.device)
        """[rows, width]"""
        self._padding = [width - len(sequence) for sequence in sequences]
        """The number of padding tokens in each row."""
        self._live_rows = list(range(len(sequences)))
        """The row of each sequence that is still growing. Other rows stay only if the cache can't remove them."""
        self._cache: Any = None
        self._recorder = RoutingRecorder(text_backbone(policy.model))
        self.experts: RoutingValues | None = None
        """The experts that the last pass chose, as [sequences, its tokens, layers, experts per token]."""

    @property
    def width(self) -> int:
        return self._tokens.shape[1]

    @property
    def longest(self) -> int:
        """The length of the longest sequence, without its padding."""
        return self.width - min(self._padding[row] for row in self._live_rows)

    def next_logits(self) -> Tensor:
        """Return the fp32 logits [sequences, vocabulary] of each sequence's next token. Then call `append`."""
        if self._sequences and self._can_select_rows:
            return self._shared_prefill()
        with self._recorder.recording() as chosen:
            logits, self._cache = self._policy.next_logits(self._tokens, self._cache, self._mask(), self._images)
        experts = chosen.numpy()
        if experts is not None:
            self.experts = experts.reshape(len(self._tokens), -1, *experts.shape[1:])[self._live_rows]
        return logits[self._live_rows]

    def append(self, tokens: Sequence[int]) -> None:
        """Add one token to each sequence."""
        column = self._tokens[:, -1].clone()
        column[self._live_rows] = column.new_tensor(tokens)
        self._tokens = torch.cat([self._tokens, column[:, None]], 1)

    def keep(self, indices: Sequence[int]) -> None:
        """Drop all sequences but those with these indices, of which there is at least one."""
        self._live_rows = [self._live_rows[index] for index in indices]
        if self._can_select_rows and len(self._live_rows) < len(self._tokens):
            self._select_rows(self._live_rows)

    @property
    def _can_select_rows(self) -> bool:
        decoding = self._policy.decoding
        return decoding.cache_name is None or decoding.selects_rows

    def _shared_prefill(self) -> Tensor:
        """Run each distinct sequence once, and copy its part of the cache for the sequences that are equal to it."""
        sequences = self._sequences
        self._sequences = []
        row_of = {sequence: row for row, sequence in enumerate(sequences)}
        index_of = {sequence: index for index, sequence in enumerate(row_of)}
        self._select_rows(list(row_of.values()))
        logits = self.next_logits()
        copies = [index_of[sequence] for sequence in sequences]
        if len(row_of) < len(sequences):
            self._select_rows(copies)
        if self.experts is not None:
            self.experts = self.experts[copies]
        return logits[copies]

    def _select_rows(self, rows: list[int]) -> None:
        indices = self._tokens.new_tensor(rows)
        self._tokens = self._tokens[indices]
        self._padding = [self._padding[row] for row in rows]
        self._live_rows = list(range(len(rows)))
        if self._cache is not None:
            # This method is for beam search. Unlike `batch_select_indices`, the caches of recurrent layers have it too.
            self._cache.reorder_cache(indices)

    def _mask(self) -> Tensor | None:
        """Return the attention mask [rows, width], or None if there is no padding."""
        if not any(self._padding):
            return None
        columns = torch.arange(self.width, device=self._tokens.device)
        return (columns >= self._tokens.new_tensor(self._padding)[:, None]).long()
