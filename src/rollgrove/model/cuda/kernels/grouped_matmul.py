"""The grouped products of a mixture of experts. `model/experts/products.py` describes them.

torch's own grouped product reads the sizes of the groups on the host, except in bf16 on Hopper and Blackwell, and it
rounds a weight's gradient to bf16. The grids here depend only on shapes, so a CUDA graph can hold these kernels.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

# `tl.dot` needs at least this size in each dimension.
_MIN_TILE = 16


@triton.jit
def _multiply(
    inputs: tl.tensor,
    matrices: tl.tensor,
    outputs: tl.tensor,
    ends: tl.tensor,
    expert_stride: tl.tensor,
    out_stride: tl.tensor,
    in_stride: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUT: tl.constexpr,
    TILE_IN: tl.constexpr,
) -> None:
    """Compute one tile of the outputs. Each expert's rows start a new tile, so a tile needs only one matrix."""
    # Neighboring programs have the same rows and the same expert, so they share their reads in the L2 cache.
    column_tiles: tl.constexpr = (OUT + TILE_OUT - 1) // TILE_OUT
    row_tile = tl.program_id(0) // column_tiles
    experts = tl.arange(0, PADDED_EXPERTS)
    stops = tl.load(ends + experts, experts < EXPERTS, 0)
    starts = tl.load(ends + experts - 1, (experts > 0) & (experts < EXPERTS), 0)
    tiles = (stops - starts + TILE_ROWS - 1) // TILE_ROWS
    tile_ends = tl.cumsum(tiles, 0)
    expert = tl.sum((tile_ends <= row_tile).to(tl.int32), 0)
    if expert < EXPERTS:  # the grid has room for the worst case
        first_rows = starts + (row_tile - tile_ends + tiles) * TILE_ROWS
        row = tl.sum(tl.where(experts == expert, first_rows, 0), 0).to(tl.int64) + tl.arange(0, TILE_ROWS)[:, None]
        has_row = row < tl.load(ends + expert)
        column = (tl.program_id(0) % column_tiles) * TILE_OUT + tl.arange(0, TILE_OUT)[None, :]
        matrix = matrices + expert.to(tl.int64) * expert_stride + column * out_stride

        total = tl.zeros((TILE_ROWS, TILE_OUT), tl.float32)
        for start in range(0, IN, TILE_IN):
            inner = start + tl.arange(0, TILE_IN)
            left = tl.load(inputs + row * IN + inner[None, :], has_row & (inner[None, :] < IN), 0.0)
            right = tl.load(matrix + inner[:, None] * in_stride, (inner[:, None] < IN) & (column < OUT), 0.0)
            total = tl.dot(left, right.to(left.dtype), total, input_precision="ieee")
        tl.store(outputs + row * OUT + column, total.to(outputs.dtype.element_ty), has_row & (column < OUT))


@triton.jit
def _add_gradient(
    totals: tl.tensor,
    grads: tl.tensor,
    inputs: tl.tensor,
    ends: tl.tensor,
    expert_stride: tl.tensor,
    out_stride: tl.tensor,
    in_stride: tl.tensor,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUT: tl.constexpr,
    TILE_IN: tl.constexpr,
) -> None:
    """Add to one tile of one expert's gradient. No other program writes there, so the result never varies."""
    expert = tl.program_id(2)
    first_row = tl.load(ends + expert - 1, expert > 0, 0)
    stop = tl.load(ends + expert)
    out_index = tl.program_id(1) * TILE_OUT + tl.arange(0, TILE_OUT)[:, None]
    in_index = tl.program_id(0) * TILE_IN + tl.arange(0, TILE_IN)[None, :]

    total = tl.zeros((TILE_OUT, TILE_IN), tl.float32)
    for start in range(first_row, stop, TILE_ROWS):
        row = (start + tl.arange(0, TILE_ROWS)).to(tl.int64)
        left = tl.load(grads + row[None, :] * OUT + out_index, (row[None, :] < stop) & (out_index < OUT), 0.0)
        right = tl.load(inputs + row[:, None] * IN + in_index, (row[:, None] < stop) & (in_index < IN), 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    targets = totals + expert.to(tl.int64) * expert_stride + out_index * out_stride + in_index * in_stride
    inside = (out_index < OUT) & (in_index < IN)
    tl.store(targets, tl.load(targets, inside, 0.0) + total, inside)


def grouped_matmul(inputs: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    experts, out_size, in_size = matrices.shape
    rows = len(inputs)
    is_bf16 = inputs.dtype == torch.bfloat16
    # In a decode step each expert has only a few rows.
    tile_rows = _MIN_TILE if rows <= _MIN_TILE * experts else 128 if is_bf16 else 32
    tile_out = _tile(out_size, 128 if is_bf16 else 64)
    tile_in = _tile(in_size, 64 if matrices.dtype == torch.bfloat16 else 32)
    row_tiles = min(rows, rows // tile_rows + experts)

    outputs = inputs.new_empty(rows, out_size)
    grid = (row_tiles * triton.cdiv(out_size, tile_out),)
    constants = experts, triton.next_power_of_2(experts), out_size, in_size, tile_rows, tile_out, tile_in
    _multiply[grid](inputs.contiguous(), matrices, outputs, ends, *matrices.stride(), *constants, num_warps=8)
    return outputs


def add_grouped_gradient(total: Tensor, grad: Tensor, inputs: Tensor, ends: Tensor) -> None:
    experts, out_size, in_size = total.shape
    is_bf16 = inputs.dtype == torch.bfloat16
    tile_out = _tile(out_size, 128 if is_bf16 else 64)
    tile_in = _tile(in_size, 64)
    grid = triton.cdiv(in_size, tile_in), triton.cdiv(out_size, tile_out), experts
    constants = out_size, in_size, 64 if is_bf16 else 32, tile_out, tile_in
    _add_gradient[grid](total, grad.contiguous(), inputs.contiguous(), ends, *total.stride(), *constants, num_warps=8)


def _tile(size: int, largest: int) -> int:
    return int(max(_MIN_TILE, min(largest, triton.next_power_of_2(size))))
