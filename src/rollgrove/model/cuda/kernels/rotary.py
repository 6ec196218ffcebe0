"""RoPE for queries and keys in one kernel. The backward pass is the same rotation by the opposite angle."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollgrove.model.cuda.kernels.common import with_dense_rows

_TILE_ELEMENTS = 1024


@triton.jit
def _rotate_rows(
    inputs: tl.tensor,
    outputs: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    tokens: tl.tensor,
    token_stride: tl.tensor,
    angle_stride: tl.tensor,
    direction: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_PAIRS: tl.constexpr,
) -> None:
    """Rotate this program's rows. A row is one head of one token."""
    row = (tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    pair = tl.arange(0, TILE_PAIRS)[None, :]
    token = row // HEADS
    inside = (token < tokens) & (pair < PAIRS)
    source = inputs + token * token_stride + row % HEADS * SIZE + pair
    target = outputs + row * SIZE + pair
    cosine = tl.load(cos + token * angle_stride + pair, inside, 0.0).to(tl.float32)
    sine = tl.load(sin + token * angle_stride + pair, inside, 0.0).to(tl.float32) * direction
    first = tl.load(source, inside, 0.0).to(tl.float32)
    second = tl.load(source + PAIRS, inside, 0.0).to(tl.float32)
    tl.store(target, (first * cosine - second * sine).to(outputs.dtype.element_ty), inside)
    tl.store(target + PAIRS, (second * cosine + first * sine).to(outputs.dtype.element_ty), inside)
    for start in tl.static_range(2 * PAIRS, SIZE, TILE_PAIRS):  # the dimensions that a partial RoPE leaves alone
        unrotated = (token < tokens) & (start + pair < SIZE)
        tl.store(target + start, tl.load(source + start, unrotated), unrotated)


@triton.jit(do_not_specialize=["tokens"])
def _rotate(
    query: tl.tensor,
    key: tl.tensor,
    new_query: tl.tensor,
    new_key: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    tokens: tl.tensor,
    query_stride: tl.tensor,
    key_stride: tl.tensor,
    angle_stride: tl.tensor,
    direction: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    _rotate_rows(
        query, new_query, cos, sin, tokens, query_stride, angle_stride, direction, HEADS, SIZE, PAIRS, ROWS, TILE
    )
    _rotate_rows(
        key, new_key, cos, sin, tokens, key_stride, angle_stride, direction, KEY_HEADS, SIZE, PAIRS, ROWS, TILE
    )


def rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    if cos.stride() != sin.stride() or cos.stride(1) != 1:
        cos = cos.contiguous()
        sin = sin.contiguous()
    return _Rotary.apply(query, key, cos, sin)  # type: ignore[no-untyped-call,no-any-return]


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        return _launch(query, key, cos, sin, direction=1.0)

    @staticmethod
    def backward(ctx: Any, grad_query: Tensor, grad_key: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return *_launch(grad_query, grad_key, cos, sin, direction=-1.0), None, None


def _launch(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, direction: float) -> tuple[Tensor, Tensor]:
    query = with_dense_rows(query)
    key = with_dense_rows(key)
    rotated = query.new_empty(query.shape), key.new_empty(key.shape)
    tokens, heads, size = query.shape
    pairs = cos.shape[1]
    tile_pairs = triton.next_power_of_2(pairs)
    tile_rows = max(1, _TILE_ELEMENTS // tile_pairs)
    strides = query.stride(0), key.stride(0), cos.stride(0)
    shape = heads, key.shape[1], size, pairs, tile_rows, tile_pairs
    _rotate[(triton.cdiv(tokens * heads, tile_rows),)](
        query, key, *rotated, cos, sin, tokens, *strides, direction, *shape
    )
    return rotated
