"""The activation cache: the linear layers' outputs from sampling, kept so that the learner need not recompute them.

A token's activations depend only on the weights and on the tokens before it. The cache is therefore a trie of tokens,
and each node of the trie has one row in every layer's tensor of outputs. In this file, "row" always means that index.
The learner looks tokens up from a `PrefixTree`: a micro-batch, packed so that a shared prefix appears once.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from rollgrove.model.attention.prefix_tree import Indices, PrefixTree

SEQUENCE_START = -1
"""The pseudo-row that comes before the first token of every sequence."""
NOT_CACHED = -2
"""The pseudo-row of a token that is not in the cache. No token after it is cached either."""

LayerOutputs = dict[int, Tensor]
"""A tensor [capacity, output features] for each linear layer.

The key is the memory address of the layer's weight, so a model with other weights (such as the reference model) never
finds an entry.
"""


@dataclass
class CacheWriter:
    """The state of one forward pass of the sampler that adds tokens to the cache."""

    outputs: LayerOutputs
    capacity: int
    num_tokens: int
    """The number of tokens in the pass."""
    new_indices: Tensor
    """[new tokens]: the indices within the pass of the tokens to add."""
    first_row: int
    """The row of the first new token. The others follow it."""
    called_layers: list[int] = field(default_factory=list)

    def write(self, weight: Tensor, output: Tensor) -> None:
        """Store the new tokens' part of a linear layer's `output` [1, tokens, output features]."""
        if output.shape[:-1] != (1, self.num_tokens):  # such as an MoE expert, which sees only some tokens
            return
        layer = weight.data_ptr()
        self.called_layers.append(layer)
        # A layer can join only while the cache is empty, or its earlier rows would be missing.
        if layer not in self.outputs and self.first_row == 0:
            self.outputs[layer] = output.new_empty(self.capacity, output.shape[-1])
        if layer in self.outputs:
            new_rows = self.outputs[layer][self.first_row : self.first_row + len(self.new_indices)]
            torch.index_select(output[0], 0, self.new_indices, out=new_rows)


@dataclass(frozen=True)
class CacheReader:
    """The state of one forward and backward pass of the learner that reads from the cache."""

    outputs: LayerOutputs
    rows: Tensor
    """[tokens]: the row of each token of the pass, or 0 for a missing one."""
    missing_indices: Tensor
    """[missing tokens]: the indices within the pass of the tokens that must be computed."""


current_pass: ContextVar[CacheWriter | CacheReader | None] = ContextVar("activation_cache_pass", default=None)
"""The writer or reader that the linear layers use. It is global because models pass no keyword down to those layers."""


class ActivationCache:
    """The outputs of the linear layers for up to `capacity` tokens, under the current weights."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._rows: dict[tuple[int, int], int] = {}
        """The trie, which maps (the previous token's row, a token id) to that token's row."""
        self._outputs: LayerOutputs = {}

    def __bool__(self) -> bool:
        return bool(self._rows and self._outputs)

    def clear(self) -> None:
        """Forget all tokens, before the weights change. The tensors stay allocated."""
        self._rows.clear()

    def rows_of(self, tree: PrefixTree) -> Indices:
        """Return the row of each token of the tree, or NOT_CACHED, as [tokens]."""
        rows: list[int] = []
        for parent, token in zip(tree.parents(), tree.tokens.tolist(), strict=True):
            previous_row = SEQUENCE_START if parent < 0 else rows[parent]
            rows.append(self._rows.get((previous_row, token), NOT_CACHED))
        return np.array(rows, np.int64)

    @contextmanager
    def writing(
        self, tokens: Indices, previous_rows: Sequence[int], parents: Sequence[int] = ()
    ) -> Iterator[list[int]]:
        """Cache the forward pass over `tokens` that runs in this context, as far as there is room. Yields their rows.

        Token i follows token `parents[i]` of the same pass. If it has no parent, it follows row `previous_rows[i]`.
        """
        first_row = len(self._rows)
        rows, new_indices = self._insert(tokens, previous_rows, parents)
        if not new_indices:
            with _set_current_pass(None):
                yield rows
            return

        writer = CacheWriter(self._outputs, self._capacity, len(tokens), torch.tensor(new_indices), first_row)
        with _set_current_pass(writer):
            yield rows

        # A layer that was skipped, or called twice, does not have exactly one output for each token. Stop caching it.
        if sorted(writer.called_layers) != sorted(self._outputs):
            for layer in list(self._outputs):
                if writer.called_layers.count(layer) != 1:
                    del self._outputs[layer]

    def _insert(
        self, tokens: Indices, previous_rows: Sequence[int], parents: Sequence[int]
    ) -> tuple[list[int], list[int]]:
        """Add the tokens to the trie. Returns the row of each token, and the indices of the tokens that are new."""
        rows: list[int] = []
        new_indices = []
        for index, token in enumerate(tokens.tolist()):
            has_parent = bool(parents) and parents[index] >= 0
            previous_row = rows[parents[index]] if has_parent else previous_rows[index]
            key = (previous_row, token)
            if previous_row != NOT_CACHED and key not in self._rows and len(self._rows) < self._capacity:
                self._rows[key] = len(self._rows)
                new_indices.append(index)
            rows.append(self._rows.get(key, NOT_CACHED))
        return rows, new_indices

    @contextmanager
    def reading(self, tree: PrefixTree, recomputed_indices: Indices) -> Iterator[None]:
        """Let the forward and backward pass over `tree` that run in this context read from the cache.

        The tokens at `recomputed_indices` are computed even if they are cached.
        """
        rows = self.rows_of(tree)
        rows[recomputed_indices] = NOT_CACHED
        missing_indices = torch.from_numpy(np.flatnonzero(rows == NOT_CACHED))
        reader = None
        if len(missing_indices) < len(rows):
            reader = CacheReader(self._outputs, torch.from_numpy(rows.clip(min=0)), missing_indices)
        with _set_current_pass(reader):
            yield


@contextmanager
def _set_current_pass(state: CacheWriter | CacheReader | None) -> Iterator[None]:
    reset_token = current_pass.set(state)
    try:
        yield
    finally:
        current_pass.reset(reset_token)
