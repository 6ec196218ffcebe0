"""Writing to the paged KV cache, and decoding from it.

A row is one sequence that is being decoded, and a slot is the index of one token in the cache.

Decoding is split-K ("flash decoding"): each program reads a part of one row's keys for all query heads of one key
head, and a second kernel merges the parts. The grid doesn't depend on the rows' lengths, so a CUDA graph can replay it.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollgrove.model.attention.interface import AttentionOptions
from rollgrove.model.cuda.inputs import PAGE_TOKENS, PagedLayerKV
from rollgrove.model.cuda.kernels.common import tanh, with_dense_rows

_WRITE_TILE_ELEMENTS = 1024
_MERGE_TILE_ELEMENTS = 2048
# The bytes of one block of keys. A program holds one block of keys and one of values in shared memory. At this size,
# about five programs fit on a multiprocessor, and each hides the others' waits for memory.
_BLOCK_BYTES = 2**14
_PROGRAMS_PER_MULTIPROCESSOR = 16
_MAX_SPLITS = 32
_MIN_PAGES_PER_SPLIT = 4
_MIN_DOT_SIZE = 16


@triton.jit
def _cache_pointer(addresses: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Load an address as a pointer of the type of `like`. Without the hint, loads from it would not be vectorized."""
    return tl.multiple_of(tl.load(addresses).to(tl.pointer_type(like.dtype.element_ty)), 16)


@triton.jit(do_not_specialize=["tokens"])
def _write(
    addresses: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tokens: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_SIZE: tl.constexpr,
) -> None:
    token = (tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    column = (tl.program_id(1) * TILE_SIZE + tl.arange(0, TILE_SIZE))[None, :]
    slot = tl.load(slots + token, token < tokens, 0)
    in_key = (token < tokens) & (column < KEY_WIDTH)
    in_value = (token < tokens) & (column < VALUE_WIDTH)
    key = tl.load(keys + token * key_stride + column, in_key)
    value = tl.load(values + token * value_stride + column, in_value)
    tl.store(_cache_pointer(addresses, keys) + slot * KEY_WIDTH + column, key, in_key)
    tl.store(_cache_pointer(addresses + 1, values) + slot * VALUE_WIDTH + column, value, in_value)


@triton.jit(do_not_specialize=["table_stride", "window"])
def _attend_to_part(
    queries: tl.tensor,
    addresses: tl.tensor,
    page_table: tl.tensor,
    lengths: tl.tensor,
    part_outputs: tl.tensor,
    part_lse: tl.tensor,
    query_stride: tl.tensor,
    table_stride: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    CAPPED: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    TILE_GROUP: tl.constexpr,
    TILE_KEY: tl.constexpr,
    TILE_VALUE: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # Neighbouring programs read the heads of the same tokens, and then the same prompt for the samples of a group.
    key_head = tl.program_id(0)
    row = tl.program_id(1)
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    length = tl.load(lengths + row).to(tl.int32)
    first_visible = tl.maximum(length - window, 0)
    first_block = first_visible // BLOCK
    blocks_per_split = tl.cdiv(tl.cdiv(length, BLOCK) - first_block, splits)
    start = (first_block + split * blocks_per_split) * BLOCK
    stop = tl.minimum(start + blocks_per_split * BLOCK, length)

    head_in_group = tl.arange(0, TILE_GROUP)
    head = key_head * GROUP + head_in_group
    key_column = tl.arange(0, TILE_KEY)[None, :]
    value_column = tl.arange(0, TILE_VALUE)[None, :]
    in_query = (head_in_group[:, None] < GROUP) & (key_column < KEY_SIZE)
    query = tl.load(queries + row * query_stride + head[:, None] * KEY_SIZE + key_column, in_query, 0.0)
    keys = _cache_pointer(addresses, queries) + key_head * KEY_SIZE
    values = _cache_pointer(addresses + 1, queries) + key_head * VALUE_SIZE
    offset = tl.arange(0, BLOCK)

    largest = tl.full([TILE_GROUP], -1e30, tl.float32)
    total = tl.zeros([TILE_GROUP], tl.float32)
    output = tl.zeros([TILE_GROUP, TILE_VALUE], tl.float32)
    for position in range(start, stop, BLOCK):
        page = tl.load(page_table + row * table_stride + position // PAGE).to(tl.int64)
        slot = (page * PAGE + position % PAGE + offset)[:, None]
        visible = (position + offset >= first_visible) & (position + offset < length)
        key = tl.load(
            keys + slot * (KEY_HEADS * KEY_SIZE) + key_column, visible[:, None] & (key_column < KEY_SIZE), 0.0
        )
        value = tl.load(
            values + slot * (KEY_HEADS * VALUE_SIZE) + value_column, visible[:, None] & (value_column < VALUE_SIZE), 0.0
        )
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if CAPPED:
            scores = tanh(scores / softcap) * softcap
        scores = tl.where(visible[None, :], scores, -1e30)
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights = tl.exp(scores - new_largest[:, None])
        decay = tl.exp(largest - new_largest)
        total = total * decay + tl.sum(weights, 1)
        output = output * decay[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        largest = new_largest

    total = tl.maximum(total, 1e-30)  # a part without tokens gets output 0, and next to no weight in the merge
    part = (row * (KEY_HEADS * GROUP) + head) * splits + split
    in_output = (head_in_group[:, None] < GROUP) & (value_column < VALUE_SIZE)
    tl.store(part_outputs + part[:, None] * VALUE_SIZE + value_column, output / total[:, None], in_output)
    tl.store(part_lse + part, largest + tl.log(total), head_in_group < GROUP)


@triton.jit(do_not_specialize=["rows"])
def _merge_parts(
    part_outputs: tl.tensor,
    part_lse: tl.tensor,
    sinks: tl.tensor,
    outputs: tl.tensor,
    rows: tl.tensor,
    HAS_SINKS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_SIZE: tl.constexpr,
) -> None:
    """Merge the parts' outputs, weighted by their log-sum-exp. Here a row is one head of one sequence."""
    row = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    part = row[:, None] * SPLITS + tl.arange(0, SPLITS)[None, :]
    column = tl.arange(0, TILE_SIZE)
    lse = tl.load(part_lse + part, row[:, None] < rows, 0.0)
    largest = tl.max(lse, 1)
    weights = tl.exp(lse - largest[:, None])
    total = tl.sum(weights, 1)
    if HAS_SINKS:  # a sink takes a share of the softmax, and has no value
        total += tl.exp(tl.load(sinks + row % HEADS).to(tl.float32) - largest)
    inside = (row[:, None, None] < rows) & (column[None, None, :] < SIZE)
    parts = tl.load(part_outputs + part[:, :, None] * SIZE + column[None, None, :], inside, 0.0)
    merged = (tl.sum(parts * weights[:, :, None], 1) / total[:, None]).to(outputs.dtype.element_ty)
    tl.store(outputs + row[:, None] * SIZE + column[None, :], merged, (row[:, None] < rows) & (column[None, :] < SIZE))


def write_kv(cache: PagedLayerKV, slots: Tensor, key: Tensor, value: Tensor) -> None:
    key = with_dense_rows(key)
    value = with_dense_rows(value)
    widths = key.shape[1:].numel(), value.shape[1:].numel()
    tile_size = min(_WRITE_TILE_ELEMENTS, triton.next_power_of_2(max(widths)))
    tile_rows = _WRITE_TILE_ELEMENTS // tile_size
    grid = triton.cdiv(len(key), tile_rows), triton.cdiv(max(widths), tile_size)
    strides = key.stride(0), value.stride(0)
    _write[grid](cache.addresses, slots.contiguous(), key, value, len(key), *strides, *widths, tile_rows, tile_size)


def paged_attention(
    query: Tensor, cache: PagedLayerKV, page_table: Tensor, lengths: Tensor, options: AttentionOptions
) -> Tensor:
    query = with_dense_rows(query)
    page_table = with_dense_rows(page_table)
    rows, heads, key_size = query.shape
    _, key_heads, value_size = cache.values.shape
    window = options.window or page_table.shape[1] * PAGE_TOKENS
    splits = _count_splits(rows * key_heads, min(page_table.shape[1], triton.cdiv(window, PAGE_TOKENS)), query.device)
    tile_group, tile_key, tile_value = (
        max(_MIN_DOT_SIZE, triton.next_power_of_2(size)) for size in (heads // key_heads, key_size, value_size)
    )
    block = _BLOCK_BYTES // (max(tile_key, tile_value) * query.element_size())
    stages = 3 if tile_value <= 256 else 2  # with three, heads of 512 spill registers on sm_90
    if block < _MIN_DOT_SIZE:
        stages = 1
    part_outputs = query.new_empty(rows, heads, splits, value_size, dtype=torch.float32)
    part_lse = query.new_empty(rows, heads, splits, dtype=torch.float32)
    _attend_to_part[(key_heads, rows, splits)](
        query,
        cache.addresses,
        page_table,
        lengths.contiguous(),
        part_outputs,
        part_lse,
        query.stride(0),
        page_table.stride(0),
        window,
        float(options.scale),
        float(options.softcap or 1),
        CAPPED=options.softcap is not None,
        KEY_HEADS=key_heads,
        GROUP=heads // key_heads,
        KEY_SIZE=key_size,
        VALUE_SIZE=value_size,
        TILE_GROUP=tile_group,
        TILE_KEY=tile_key,
        TILE_VALUE=tile_value,
        PAGE=PAGE_TOKENS,
        BLOCK=max(_MIN_DOT_SIZE, min(PAGE_TOKENS, block)),
        num_warps=4 if tile_value <= 128 else 8,
        num_stages=stages,
    )
    output = query.new_empty(rows, heads, value_size)
    tile_rows = max(1, _MERGE_TILE_ELEMENTS // (splits * tile_value))
    constants = options.sinks is not None, heads, value_size, splits, tile_rows, tile_value
    grid = (triton.cdiv(rows * heads, tile_rows),)
    _merge_parts[grid](part_outputs, part_lse, options.sinks, output, rows * heads, *constants)
    return output


def _count_splits(programs_per_split: int, pages: int, device: torch.device) -> int:
    """Return the number of parts to split each row's keys into: a power of two, and enough to fill the GPU."""
    splits_to_fill_gpu = triton.cdiv(_PROGRAMS_PER_MULTIPROCESSOR * _multiprocessors(device), programs_per_split)
    splits: int = triton.next_power_of_2(min(splits_to_fill_gpu, triton.cdiv(pages, _MIN_PAGES_PER_SPLIT), _MAX_SPLITS))
    return splits


@functools.cache
def _multiprocessors(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)
