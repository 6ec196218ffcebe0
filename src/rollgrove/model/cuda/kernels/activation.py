"""SwiGLU and GeGLU as one forward and one backward kernel. The backward pass recomputes the activation."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollgrove.model.cuda.inputs import Activation
from rollgrove.model.cuda.kernels.common import with_dense_rows

_TILE_ELEMENTS = 1024


@triton.jit
def _activate(x: tl.tensor, GELU: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the activation and its derivative. Both activations are x × sigmoid(z), for some z of x."""
    if GELU:  # 1 + tanh(y) is 2 × sigmoid(2y), and the constant is 2 × sqrt(2 / pi)
        gate = tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
        z_derivative = 1.5957691216057308 * (1.0 + 3.0 * 0.044715 * x * x)
    else:
        gate = tl.sigmoid(x)
        z_derivative = 1.0
    return x * gate, gate + x * gate * (1.0 - gate) * z_derivative


@triton.jit(do_not_specialize=["tokens"])
def _gated(
    gates: tl.tensor,
    ups: tl.tensor,
    outputs: tl.tensor,
    grad_gates: tl.tensor,
    grad_ups: tl.tensor,
    tokens: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    SIZE: tl.constexpr,
    GELU: tl.constexpr,
    BACKWARD: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_SIZE: tl.constexpr,
) -> None:
    """Run either pass. The forward pass writes `outputs`, and in the backward pass `outputs` holds their gradient."""
    row = (tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    column = (tl.program_id(1) * TILE_SIZE + tl.arange(0, TILE_SIZE))[None, :]
    inside = (row < tokens) & (column < SIZE)
    index = row * SIZE + column
    activated, derivative = _activate(tl.load(gates + row * gate_stride + column, inside, 0.0).to(tl.float32), GELU)
    up = tl.load(ups + row * up_stride + column, inside, 0.0).to(tl.float32)
    if BACKWARD:
        grad = tl.load(outputs + index, inside, 0.0).to(tl.float32)
        tl.store(grad_gates + index, (grad * up * derivative).to(grad_gates.dtype.element_ty), inside)
        tl.store(grad_ups + index, (grad * activated).to(grad_ups.dtype.element_ty), inside)
    else:
        tl.store(outputs + index, (activated * up).to(outputs.dtype.element_ty), inside)


def gated_activation(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    by_token = with_dense_rows(gate.flatten(0, -2)), with_dense_rows(up.flatten(0, -2))
    output: Tensor = _GatedActivation.apply(*by_token, activation)  # type: ignore[no-untyped-call]
    return output.view(gate.shape)


class _GatedActivation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        output = gate.new_empty(gate.shape)
        _launch(gate, up, output, (None, None), activation)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        gradients = gate.new_empty(gate.shape), up.new_empty(up.shape)
        _launch(gate, up, grad.contiguous(), gradients, ctx.activation)
        return *gradients, None


def _launch(
    gate: Tensor, up: Tensor, output: Tensor, gradients: tuple[Tensor | None, Tensor | None], activation: Activation
) -> None:
    tokens, size = gate.shape
    tile_size = min(_TILE_ELEMENTS, triton.next_power_of_2(size))
    tile_rows = _TILE_ELEMENTS // tile_size
    grid = triton.cdiv(tokens, tile_rows), triton.cdiv(size, tile_size)
    constants = size, activation == "gelu_tanh", gradients[0] is not None, tile_rows, tile_size
    _gated[grid](gate, up, output, *gradients, tokens, gate.stride(0), up.stride(0), *constants)
