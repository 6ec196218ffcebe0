"""The tensors of the paged KV cache, and the attention layouts that write and read them.

A page is what vLLM calls a block. An attention layout is an object that knows how the tokens of one pass are arranged,
and computes each layer's attention for them.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from rollgrove.model.attention.interface import AttentionOptions, suffix_attention
from rollgrove.model.attention.prefix_tree import Indices
from rollgrove.model.cuda import flash_attention
from rollgrove.model.cuda.inputs import PAGE_TOKENS, PagedLayerKV
from rollgrove.model.cuda.inspection import AttentionShape
from rollgrove.model.cuda.operators import FLASH_ATTENTION, Operators
from rollgrove.model.recurrent.interface import Recurrence
from rollgrove.model.upload import upload
from rollgrove.rollout.builtin.cuda.recurrent_states import RecurrentStates
from rollgrove.rollout.builtin.cuda.scheduler import Prefill


class PagedKVCache:
    """The keys and values of all layers. Each is [slots, KV heads, head size], where a slot holds one token.

    The memory is freed when this object is dropped. Nothing else refers to it, not even a CUDA graph.
    """

    def __init__(self, pages: int, shapes: Sequence[AttentionShape], dtype: torch.dtype, addresses: Tensor) -> None:
        """Allocate the cache, and write the address of each layer's keys and values into `addresses`, [layers, 2].

        `addresses` outlives the cache. The kernels find the cache through it, so CUDA graphs work with a new cache too.
        """
        slots = (pages + 1) * PAGE_TOKENS  # one more page, for padding
        self.layers = [
            PagedLayerKV(
                addresses.new_empty(slots, shape.key_heads, shape.key_size, dtype=dtype),
                addresses.new_empty(slots, shape.key_heads, shape.value_size, dtype=dtype),
                layer_addresses,
            )
            for shape, layer_addresses in zip(shapes, addresses, strict=True)
        ]
        pointers = np.array([(layer.keys.data_ptr(), layer.values.data_ptr()) for layer in self.layers], np.int64)
        addresses.copy_(upload(pointers, addresses.device))
        self.states: RecurrentStates | None = None
        """The recurrent states of a hybrid model, which live as long as its KV."""

    def copy_pages(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Copy the KV of each (source, target) pair of pages, in all layers."""
        sources, targets = upload(np.array(pairs, np.int64).T, self.layers[0].keys.device)
        for layer in self.layers:
            for states in (layer.keys, layer.values):
                by_page = torch.unflatten(states, 0, (-1, PAGE_TOKENS))
                by_page.index_copy_(0, targets, by_page.index_select(0, sources))


class _KVWriter:
    """Writes the new keys and values of one pass to the cache, one layer after another."""

    def __init__(self, cache: PagedKVCache, operators: Operators) -> None:
        self._cache = cache
        self._layers = iter(cache.layers)
        self._operators = operators

    def write(self, slots: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> PagedLayerKV:
        """Store the next layer's KV, unless it shares an earlier layer's. Return the cache that the layer reads."""
        if options.kv_source is not None:
            return self._cache.layers[options.kv_source]
        layer = next(self._layers)
        self._operators.write_kv(layer, slots, key, value)
        return layer


def _slot_mapping(prefill: Prefill) -> Indices:
    """Return the cache slot of each token of the sequence, including the cached prefix, as [tokens]."""
    positions = np.arange(len(prefill.tokens))
    pages = np.array(prefill.pages, np.int64)[positions // PAGE_TOKENS]
    return pages * PAGE_TOKENS + positions % PAGE_TOKENS


class PrefillLayout:
    """The attention of one prefill pass, over the new tokens of several sequences that are packed into one row.

    Each layer first writes all new KV to the cache, and then reads every sequence's KV from there. So a sequence can
    use a prefix that another sequence computes in the same pass.
    """

    def __init__(self, cache: PagedKVCache, prefills: Sequence[Prefill], operators: Operators) -> None:
        self._writer = _KVWriter(cache, operators)
        self._operators = operators
        self._device = cache.layers[0].keys.device
        self._slots = [_slot_mapping(prefill) for prefill in prefills]
        self._query_lengths = [len(prefill.tokens) - prefill.start for prefill in prefills]
        new_slots = [slots[prefill.start :] for slots, prefill in zip(self._slots, prefills, strict=True)]
        self._new_slots = upload(np.concatenate(new_slots), self._device)
        self.recurrence = cache.states.for_prefill(prefills) if cache.states else None

    @cached_property
    def _varlen(self) -> flash_attention.VarlenAttention:
        return flash_attention.VarlenAttention(self._query_lengths, self._slots, self._device)

    @cached_property
    def _slots_on_device(self) -> list[Tensor]:
        return [upload(slots, self._device) for slots in self._slots]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """Run the next layer's attention. The tensors are [new tokens, heads, head size], and so is the result."""
        layer = self._writer.write(self._new_slots, key, value, options)
        if FLASH_ATTENTION in self._operators.kernels and flash_attention.can_serve(query, value, options):
            return self._varlen(query, layer.keys, layer.values, options)

        # Without FlashAttention, attend to one sequence at a time.
        sequences = zip(query.split(self._query_lengths), self._slots_on_device, strict=True)
        return torch.cat(
            [suffix_attention(queries, layer.keys[slots], layer.values[slots], options) for queries, slots in sequences]
        )


class DecodeLayout:
    """The attention of one decode step, with one new token in each row. A padding or finished row has length 0."""

    def __init__(
        self,
        cache: PagedKVCache,
        page_table: Tensor,
        lengths: Tensor,
        operators: Operators,
        recurrence: Recurrence | None,
    ) -> None:
        """Create the layout. `page_table` is [rows, pages]. `lengths` is [rows], and includes the new token."""
        self._writer = _KVWriter(cache, operators)
        self._page_table = page_table
        self._lengths = lengths
        self.recurrence = recurrence
        self._operators = operators
        positions = (lengths - 1).clamp(min=0)
        pages = page_table.gather(1, (positions // PAGE_TOKENS)[:, None])[:, 0]
        # slot = page * PAGE_TOKENS + offset in the page. Rows of length 0 write to slot 0, in the padding page.
        self._slots = torch.where(lengths > 0, torch.add(positions % PAGE_TOKENS, pages, alpha=PAGE_TOKENS), 0)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """Run the next layer's attention. The tensors are [rows, heads, head size], and so is the result."""
        layer = self._writer.write(self._slots, key, value, options)
        return self._operators.paged_attention(query, layer, self._page_table, self._lengths, options)
