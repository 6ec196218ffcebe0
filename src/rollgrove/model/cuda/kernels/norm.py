"""RMSNorm as one forward and one backward kernel. Only the input is kept for the backward pass."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollgrove.model.cuda.kernels.common import with_dense_rows

_TILE_ELEMENTS = 2048
# Each program of the backward pass sums the weight's gradient over its own rows. No atomics: the sum is repeatable.
_MAX_BACKWARD_PROGRAMS = 1024


@triton.jit(do_not_specialize=["rows"])
def _forward(
    inputs: tl.tensor,
    weight: tl.tensor,
    outputs: tl.tensor,
    rows: tl.tensor,
    token_stride: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_SIZE: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    column = tl.arange(0, TILE_SIZE)[None, :]
    inside = (row < rows) & (column < SIZE)
    x = tl.load(inputs + row // HEADS * token_stride + row % HEADS * SIZE + column, inside, 0.0).to(tl.float32)
    scale = tl.load(weight + column, column < SIZE, 0.0).to(tl.float32) + offset
    inverse_rms = tl.rsqrt(tl.sum(x * x, 1) / SIZE + eps)[:, None]
    tl.store(outputs + row * SIZE + column, (x * inverse_rms * scale).to(outputs.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["rows"])
def _backward(
    inputs: tl.tensor,
    weight: tl.tensor,
    grad_outputs: tl.tensor,
    grad_inputs: tl.tensor,
    grad_weight_parts: tl.tensor,
    rows: tl.tensor,
    token_stride: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_SIZE: tl.constexpr,
) -> None:
    columns = tl.arange(0, TILE_SIZE)
    column = columns[None, :]
    scale = tl.load(weight + column, column < SIZE, 0.0).to(tl.float32) + offset
    grad_weight = tl.zeros([TILE_ROWS, TILE_SIZE], tl.float32)
    for first in range(tl.program_id(0) * TILE_ROWS, rows, tl.num_programs(0) * TILE_ROWS):
        row = (first + tl.arange(0, TILE_ROWS)).to(tl.int64)[:, None]
        inside = (row < rows) & (column < SIZE)
        x = tl.load(inputs + row // HEADS * token_stride + row % HEADS * SIZE + column, inside, 0.0).to(tl.float32)
        grad = tl.load(grad_outputs + row * SIZE + column, inside, 0.0).to(tl.float32)
        inverse_rms = tl.rsqrt(tl.sum(x * x, 1) / SIZE + eps)[:, None]
        normalized = tl.where(inside, x * inverse_rms, 0.0)
        grad_weight += grad * normalized
        grad *= scale
        grad_x = (grad - normalized * (tl.sum(grad * normalized, 1) / SIZE)[:, None]) * inverse_rms
        tl.store(grad_inputs + row * SIZE + column, grad_x.to(grad_inputs.dtype.element_ty), inside)
    tl.store(grad_weight_parts + tl.program_id(0) * SIZE + columns, tl.sum(grad_weight, 0), columns < SIZE)


def rms_norm(inputs: Tensor, weight: Tensor, eps: float, offset: float, dtype: torch.dtype) -> Tensor:
    # The kernel takes [tokens, heads, size]. Hidden states, which are [1, tokens, size], count as one head.
    has_heads = inputs.dim() > 2 and len(inputs) > 1
    by_token = inputs.flatten(0, -3) if has_heads else inputs.reshape(-1, 1, len(weight))
    output: Tensor = _RMSNorm.apply(with_dense_rows(by_token), weight, eps, offset, dtype)  # type: ignore[no-untyped-call]
    return output.view(inputs.shape)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, eps: float, offset: float, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.constants = eps, offset
        outputs = inputs.new_empty(inputs.shape, dtype=dtype)
        rows, tiles, layout = _tiling(inputs)
        _forward[(tiles,)](inputs, weight, outputs, rows, inputs.stride(0), eps, offset, **layout)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        rows, tiles, layout = _tiling(inputs)
        programs = min(tiles, _MAX_BACKWARD_PROGRAMS)
        grad_inputs = inputs.new_empty(inputs.shape)
        parts = inputs.new_empty(programs, len(weight), dtype=torch.float32)
        tensors = inputs, weight, grad.contiguous(), grad_inputs, parts
        _backward[(programs,)](*tensors, rows, inputs.stride(0), *ctx.constants, **layout)
        grad_weight = parts.sum(0) if ctx.needs_input_grad[1] else None
        return grad_inputs, grad_weight, None, None, None


def _tiling(inputs: Tensor) -> tuple[int, int, dict[str, int]]:
    """Return the number of rows and of tiles, and the launch's constants."""
    tokens, heads, size = inputs.shape
    tile_size = triton.next_power_of_2(size)
    tile_rows = max(1, _TILE_ELEMENTS // tile_size)
    warps = min(32, tile_rows * tile_size // 256)
    layout = {"HEADS": heads, "SIZE": size, "TILE_ROWS": tile_rows, "TILE_SIZE": tile_size, "num_warps": warps}
    return tokens * heads, triton.cdiv(tokens * heads, tile_rows), layout
