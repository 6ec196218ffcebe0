"""The prefill of an episode's turn on a CPU, which extends a prefix whose KV is known already.

That KV comes from the prefix cache, or from the slot of another prompt of the same prefill. A slot is the place in the
KV cache that holds one prompt.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from rollgrove.model.attention.interface import AttentionOptions, suffix_attention
from rollgrove.model.attention.prefix_tree import Indices, depth_first_order
from rollgrove.model.attention.sinks import prepend_sink_token, without_sink_token
from rollgrove.model.recurrent.interface import State
from rollgrove.model.recurrent.tree import Span, TreeRecurrence
from rollgrove.rollout.builtin.cpu.kv_cache import Extent, KVCache, LayerKV, SequenceKV
from rollgrove.rollout.builtin.cpu.prefix_cache import PrefixCache
from rollgrove.utils.images import PromptImages


class Extension(NamedTuple):
    """An instruction to fill a slot with the KV of `tokens`, of which only `tokens[start:]` must be computed."""

    slot: int
    tokens: Indices
    start: int
    source: int | list[SequenceKV]
    """Where the KV of `tokens[:start]` is: in the slot of an earlier extension, or in pieces of the prefix cache."""
    states: Span | None = None
    """For a hybrid model: the recurrent state from which it starts, and the states that it writes."""
    images: PromptImages = ()

    @property
    def num_new_tokens(self) -> int:
        return len(self.tokens) - self.start


def plan_extensions(prompts: Mapping[int, Indices], prefix_cache: PrefixCache) -> list[Extension]:
    """Return an extension for each slot's prompt, such that no token is computed twice. They must run in this order.

    They are sorted, so each prompt shares at least as much with the one before it as with any earlier one.
    """
    slots = list(prompts)
    order, shared_lengths = depth_first_order(list(prompts.values()))
    extensions: list[Extension] = []
    for index, shared_length in zip(order, shared_lengths, strict=True):
        slot = slots[index]
        # The cache has no hidden states, and that of the last token is needed to draw the first new one.
        cached_length, pieces = prefix_cache.get(prompts[slot][:-1])
        if shared_length > cached_length:
            extensions.append(Extension(slot, prompts[slot], shared_length, extensions[-1].slot))
        else:
            extensions.append(Extension(slot, prompts[slot], cached_length, pieces))
    return extensions


def plan_hybrid_extensions(
    prompts: Mapping[int, Indices], prefix_cache: PrefixCache, new_state: Callable[[], State]
) -> list[Extension]:
    """Do the same as `plan_extensions` for a hybrid model, which can start only where there is a recurrent state.

    An extension also saves snapshots for later requests: before its last token, for a request with the same prompt, and
    where it parts from the cached tokens, which is the end of a system prompt or the start of a rewritten turn.
    """
    slots = list(prompts)
    order, shared_lengths = depth_first_order(list(prompts.values()))
    extensions: list[Extension] = []
    for index, shared_length in zip(order, shared_lengths, strict=True):
        tokens = prompts[slots[index]]
        cached = prefix_cache.get_with_snapshot(tokens[:-1])
        state = _state_in_last_prompt(extensions, shared_length, new_state) if shared_length > cached.length else None
        source: int | list[SequenceKV]
        if state is None:
            start, source, state, _ = cached
        else:
            start = shared_length
            source = extensions[-1].slot

        saves = {length: new_state() for length in {cached.matched_length, len(tokens) - 1} if length > start}
        final = state if state is not None and start == len(tokens) else new_state()
        extensions.append(Extension(slots[index], tokens, start, source, Span(start, len(tokens), state, saves, final)))
    return extensions


def _state_in_last_prompt(extensions: list[Extension], length: int, new_state: Callable[[], State]) -> State | None:
    """Return the state after `length` tokens of the last extension, which the one that computes that token then saves.

    Returns None if none of them does, because the token lies before a snapshot of the prefix cache.
    """
    for extension in reversed(extensions):
        span = extension.states
        assert span is not None
        if length == span.stop:
            return span.final
        if length > span.start:
            if length not in span.saves:
                span.saves[length] = new_state()
            return span.saves[length]
        if not isinstance(extension.source, int):
            break
    return None


class ExtendLayout:
    """Attention for a pass over the new tokens of one extension after another. It also fills their slots."""

    def __init__(self, cache: KVCache, extensions: Sequence[Extension]) -> None:
        self._cache = cache
        self._extensions = extensions
        self._lengths = [extension.num_new_tokens for extension in extensions]
        last_slot = max(extension.slot for extension in extensions)
        self._extent = Extent(last_slot + 1, max(len(extension.tokens) for extension in extensions))
        self._layer = 0
        spans = [extension.states for extension in extensions if extension.states]
        self.recurrence = TreeRecurrence.of_spans(spans, cache.device) if spans else None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        layer_kv = self._store(key, value) if options.kv_source is None else self._cache.prompts[options.kv_source]
        outputs = []
        for extension, queries in zip(self._extensions, torch.split(query, self._lengths), strict=True):
            if extension.num_new_tokens:
                keys = layer_kv.keys[extension.slot, :, : len(extension.tokens)]
                values = layer_kv.values[extension.slot, :, : len(extension.tokens)]
                outputs.append(_attend_last_tokens(queries, keys, values, options))
        return torch.cat(outputs)

    def _store(self, key: Tensor, value: Tensor) -> LayerKV:
        """Fill each extension's slot in the next layer of the cache, and return that layer."""
        if self._layer == len(self._cache.prompts):
            self._cache.add_layer(key, value)
        layer_kv = self._cache.prompts[self._layer]
        layer_kv.reserve(self._extent)
        new_keys = torch.split(key.transpose(0, 1), self._lengths, 1)
        new_values = torch.split(value.transpose(0, 1), self._lengths, 1)

        for index, extension in enumerate(self._extensions):
            pieces = [*self._known_prefix(extension, layer_kv), (new_keys[index], new_values[index])]
            keys = torch.cat([piece_keys for piece_keys, _ in pieces], 1)
            values = torch.cat([piece_values for _, piece_values in pieces], 1)
            layer_kv.keys[extension.slot, :, : len(extension.tokens)] = keys
            layer_kv.values[extension.slot, :, : len(extension.tokens)] = values
        self._layer += 1
        return layer_kv

    def _known_prefix(self, extension: Extension, layer_kv: LayerKV) -> list[tuple[Tensor, Tensor]]:
        """Return this layer's keys and values of the extension's known prefix, in consecutive pieces."""
        source = extension.source
        if isinstance(source, int):
            return [(layer_kv.keys[source, :, : extension.start], layer_kv.values[source, :, : extension.start])]
        return [piece[self._layer] for piece in source]


def _attend_last_tokens(query: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions) -> Tensor:
    """Compute causal attention for the last tokens of a sequence, with torch's fused attention where it applies.

    `query` and the result are [new tokens, heads, head size]. `keys` and `values` are [KV heads, tokens, head size].
    """
    length = keys.shape[1]
    keys = keys.transpose(0, 1)
    values = values.transpose(0, 1)
    if options.softcap is not None or (options.window or length) < length:
        return suffix_attention(query, keys, values, options)
    if options.sinks is not None:
        query, keys, values = prepend_sink_token(query, keys, values, options.sinks, options.scale)
        length += 1

    mask = None
    if len(query) < length:
        mask = torch.ones(len(query), length, dtype=torch.bool, device=query.device).tril_(length - len(query))
    states = query.transpose(0, 1)[None], keys.transpose(0, 1)[None], values.transpose(0, 1)[None]
    output = scaled_dot_product_attention(*states, mask, is_causal=mask is None, scale=options.scale, enable_gqa=True)
    output = output[0].transpose(0, 1)
    return output if options.sinks is None else without_sink_token(output)
