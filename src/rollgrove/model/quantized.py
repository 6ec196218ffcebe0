"""Frozen linear layers in 4 bits (NF4) for QLoRA, through bitsandbytes."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

# The number of weights that share one scale.
_BLOCK_SIZE = 64


class QuantizedLinear(nn.Module):
    """A frozen linear layer with a 4-bit weight.

    The weight is held in buffers, so copies of the module share it, and neither FSDP2 nor a weight sync touches it.
    """

    packed: Tensor
    scales: Tensor

    def __init__(self, layer: nn.Module, weight: Tensor, device: torch.device) -> None:
        """Build a replacement for `layer`, whose weight has the values `weight`. The quantization runs on `device`."""
        from bitsandbytes.functional import quantize_4bit

        super().__init__()
        self.bias = layer.bias
        self.transposed = isinstance(layer, Conv1D)  # GPT-2's Conv1D stores [in features, out features]
        if self.transposed:
            weight = weight.T

        weight = weight.detach().to(device, torch.float32).contiguous()
        packed, state = quantize_4bit(weight, blocksize=_BLOCK_SIZE, quant_type="nf4")
        self.shape = weight.shape
        self.register_buffer("packed", packed.cpu(), persistent=False)
        self.register_buffer("scales", state.absmax.cpu(), persistent=False)

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        """Return the weight in `dtype`, as [out features, in features]."""
        import bitsandbytes  # noqa: F401 (it registers the operator)

        # Dequantize as one long row. The CPU kernel uses wrong scales if a row is not a multiple of _BLOCK_SIZE.
        flat_shape = (1, self.shape.numel())
        weight: Tensor = torch.ops.bitsandbytes.dequantize_4bit(
            self.packed, self.scales, _BLOCK_SIZE, "nf4", flat_shape, dtype
        )
        return weight.view(self.shape)

    def rounded_weight(self) -> Tensor:
        """Return the weight in fp32, in the shape that the replaced layer gives it."""
        weight = self.dequantized(torch.float32)
        return weight.T if self.transposed else weight

    def forward(self, inputs: Tensor) -> Tensor:
        device_type = inputs.device.type
        if torch.is_autocast_enabled(device_type):
            inputs = inputs.to(torch.get_autocast_dtype(device_type))
        output: Tensor = _DequantizedLinearFunction.apply(inputs, self)  # type: ignore[no-untyped-call]
        return output if self.bias is None else output + self.bias.to(output.dtype)  # type: ignore[operator]


class _DequantizedLinearFunction(torch.autograd.Function):
    """A matmul that dequantizes again in the backward pass. Saving the weight would hold every layer's at once."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: QuantizedLinear) -> Tensor:
        ctx.layer = layer
        return nn.functional.linear(inputs, layer.dequantized(inputs.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad @ ctx.layer.dequantized(grad.dtype), None
