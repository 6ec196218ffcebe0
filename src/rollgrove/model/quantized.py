"""Frozen linear layers in 4 bits (NF4), through bitsandbytes."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

_BLOCK = 64


class QuantizedLinear(nn.Module):
    """Its weight is held in buffers, so views share it, and neither FSDP2 nor a sync touches it."""

    packed: Tensor
    scales: Tensor

    def __init__(self, layer: nn.Module, weight: Tensor, device: torch.device) -> None:
        """It takes the place of `layer`, whose weight has these values. `device` does the work."""
        from bitsandbytes.functional import quantize_4bit

        super().__init__()
        self.transposed, self.bias = isinstance(layer, Conv1D), layer.bias
        weight = (weight.T if self.transposed else weight).detach().to(device, torch.float32).contiguous()
        packed, state = quantize_4bit(weight, blocksize=_BLOCK, quant_type="nf4")
        self.shape = weight.shape
        self.register_buffer("packed", packed.cpu(), persistent=False)
        self.register_buffer("scales", state.absmax.cpu(), persistent=False)

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        """As [outputs, inputs]."""
        import bitsandbytes  # noqa: F401 (it registers the operator)

        # As one row: the CPU kernel takes the wrong scales for rows that are not whole blocks.
        row = 1, self.shape.numel()
        weight: Tensor = torch.ops.bitsandbytes.dequantize_4bit(self.packed, self.scales, _BLOCK, "nf4", row, dtype)
        return weight.view(self.shape)

    def forward(self, inputs: Tensor) -> Tensor:
        kind = inputs.device.type
        inputs = inputs.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else inputs
        output: Tensor = _Product.apply(inputs, self)  # type: ignore[no-untyped-call]
        return output if self.bias is None else output + self.bias.to(output.dtype)  # type: ignore[operator]


class _Product(torch.autograd.Function):
    """Unpacks the weight again for the backward pass. Kept, all layers' would be held at once."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: QuantizedLinear) -> Tensor:
        ctx.layer = layer
        return nn.functional.linear(inputs, layer.dequantized(inputs.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad @ ctx.layer.dequantized(grad.dtype), None
