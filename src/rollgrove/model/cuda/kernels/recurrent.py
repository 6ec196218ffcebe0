"""The recurrent layers of a hybrid model in a decode step. A row is one sequence that is being decoded.

The kernels update the states in place, and find them through their address, so a CUDA graph outlives their memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollgrove.model.cuda.inputs import StateRows
from rollgrove.model.cuda.kernels.common import with_dense_rows
from rollgrove.model.recurrent.interface import DeltaInputs

_TILE_CHANNELS = 512
# A program of the delta rule holds this many entries of a head's matrix in registers: all lines of a few columns.
_MATRIX_TILE_ELEMENTS = 4096


@triton.jit
def _first_state(address: tl.tensor) -> tl.tensor:
    """Load the states' address as a pointer. Without the hint, loads from it would not be vectorized."""
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(tl.float32)), 16)


@triton.jit
def _convolve(
    inputs: tl.tensor,
    weight: tl.tensor,
    outputs: tl.tensor,
    address: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    state_size: tl.tensor,
    offset: tl.tensor,
    input_stride: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    channel = tl.program_id(1) * TILE + tl.arange(0, TILE)
    exists = channel < CHANNELS
    target_slot = tl.load(targets + row)
    states = _first_state(address) + offset + channel
    source = states + tl.load(sources + row) * state_size
    target = states + target_slot * state_size

    # From the newest input to the oldest. Each takes the place of the one before it, after that has been read.
    newer = tl.load(inputs + row * input_stride + channel, exists).to(tl.float32)
    total = newer * tl.load(weight + channel * TAPS + TAPS - 1, exists).to(tl.float32)
    for age in tl.static_range(1, TAPS):
        tap = TAPS - 1 - age
        older = tl.load(source + tap * CHANNELS, exists)
        total += older * tl.load(weight + channel * TAPS + tap, exists).to(tl.float32)
        tl.debug_barrier()
        tl.store(target + tap * CHANNELS, newer, exists & (target_slot > 0))
        newer = older
    tl.store(outputs + row * CHANNELS + channel, total.to(outputs.dtype.element_ty), exists)


@triton.jit
def _delta_rule(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    log_decays: tl.tensor,
    betas: tl.tensor,
    outputs: tl.tensor,
    address: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    state_size: tl.tensor,
    offset: tl.tensor,
    value_stride: tl.tensor,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    TILE_KEY: tl.constexpr,
    TILE_VALUE: tl.constexpr,
) -> None:
    # The columns of a head's matrix don't depend on each other.
    column = tl.program_id(0) * TILE_VALUE + tl.arange(0, TILE_VALUE)
    head = tl.program_id(1)
    row = tl.program_id(2)
    row_head = row * HEADS + head
    line = tl.arange(0, TILE_KEY)
    in_key = line < KEY_SIZE
    in_value = column < VALUE_SIZE
    in_matrix = in_key[:, None] & in_value[None, :]
    query = tl.load(queries + row_head * KEY_SIZE + line, in_key, 0.0).to(tl.float32)
    key = tl.load(keys + row_head * KEY_SIZE + line, in_key, 0.0).to(tl.float32)
    value = tl.load(values + row * value_stride + head * VALUE_SIZE + column, in_value, 0.0).to(tl.float32)

    entries = _first_state(address) + offset + (head * KEY_SIZE + line[:, None]) * VALUE_SIZE + column[None, :]
    matrix = tl.load(entries + tl.load(sources + row) * state_size, in_matrix, 0.0)
    matrix *= tl.exp(tl.load(log_decays + row_head))
    update = tl.load(betas + row_head) * (value - tl.sum(matrix * key[:, None], 0))
    matrix += key[:, None] * update[None, :]
    target_slot = tl.load(targets + row)
    tl.store(entries + target_slot * state_size, matrix, in_matrix & (target_slot > 0))
    output = tl.sum(matrix * query[:, None], 0)
    tl.store(outputs + row_head * VALUE_SIZE + column, output.to(outputs.dtype.element_ty), in_value)


def _state_arguments(rows: StateRows) -> tuple[Tensor, Tensor, Tensor, int, int]:
    return rows.address, rows.sources.contiguous(), rows.targets.contiguous(), rows.states.shape[1], rows.offset


def convolve_step(inputs: Tensor, weight: Tensor, rows: StateRows) -> Tensor:
    channels, taps = weight.shape
    inputs = with_dense_rows(inputs)
    outputs = inputs.new_empty(inputs.shape)
    grid = (len(inputs), triton.cdiv(channels, _TILE_CHANNELS))
    sizes = inputs.stride(0), channels, taps, _TILE_CHANNELS
    _convolve[grid](inputs, weight.contiguous(), outputs, *_state_arguments(rows), *sizes)
    return outputs


def delta_rule_step(inputs: DeltaInputs, rows: StateRows) -> Tensor:
    heads, key_size, value_size = inputs.state_shape
    value = with_dense_rows(inputs.value)
    query, key, log_decay, beta = map(torch.Tensor.contiguous, (inputs.query, inputs.key, *inputs[3:]))
    outputs = value.new_empty(value.shape)
    tile_key = triton.next_power_of_2(key_size)
    tile_value = min(triton.next_power_of_2(value_size), max(1, _MATRIX_TILE_ELEMENTS // tile_key))
    grid = (triton.cdiv(value_size, tile_value), heads, len(value))
    sizes = value.stride(0), heads, key_size, value_size, tile_key, tile_value
    _delta_rule[grid](query, key, value, log_decay, beta, outputs, *_state_arguments(rows), *sizes)
    return outputs
