"""A short causal convolution with one filter for each channel. It sums in fp32. `weight` is always [channels, taps]."""

from typing import Any

import torch
from torch import Tensor


def convolve_rows(rows: Tensor, weight: Tensor) -> Tensor:
    """Return an output for each window of consecutive `rows` [rows, channels], as [rows - taps + 1, channels]."""
    output: Tensor = _Convolution.apply(rows, weight.T.float().contiguous())  # type: ignore[no-untyped-call]
    return output


def convolve_step(inputs: Tensor, weight: Tensor, state: Tensor) -> Tensor:
    """Return the output for one token of each sequence, and update `state` [sequences, taps - 1, channels] in place."""
    window = torch.cat([state, inputs[:, None].float()], 1)
    state.copy_(window[:, 1:])
    return window.mul_(weight.T.contiguous()).sum(1).to(inputs.dtype)


class _Convolution(torch.autograd.Function):
    """A sum of shifted rows. torch's `conv1d` would need the channels first, and so two transposed copies."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, taps: Tensor) -> Tensor:
        ctx.save_for_backward(rows, taps)
        length = len(rows) - len(taps) + 1
        output = rows[:length] * taps[0]
        for shift in range(1, len(taps)):
            output.addcmul_(rows[shift : shift + length], taps[shift])
        return output.to(rows.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        rows, taps = ctx.saved_tensors
        grad = grad.float()
        windows = [slice(shift, shift + len(grad)) for shift in range(len(taps))]
        rows_grad = grad.new_zeros(rows.shape)
        for window, tap in zip(windows, taps, strict=True):
            rows_grad[window].addcmul_(grad, tap)
        taps_grad = None
        if ctx.needs_input_grad[1]:
            taps_grad = torch.stack([(grad * rows[window]).sum(0) for window in windows])
        return rows_grad.to(rows.dtype), taps_grad
