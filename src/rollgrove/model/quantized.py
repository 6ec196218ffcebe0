"""Frozen weights in 4 bits (NF4) for QLoRA, through bitsandbytes."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

# The number of weights that share one scale.
_BLOCK_SIZE = 64
# The kernels of bitsandbytes count in int32, and a layer's fused experts can have more weights than that.
_WEIGHTS_PER_CALL = 2**30


class QuantizedWeight(nn.Module):
    """A frozen weight of any shape, in 4 bits.

    It is held in buffers, so copies of the module share it, and neither FSDP2 nor a weight sync touches it.
    """

    packed: Tensor
    scales: Tensor

    def __init__(self, weight: Tensor, device: torch.device) -> None:
        """Quantize `weight`. That runs on `device`, and the result is on the CPU."""
        from bitsandbytes.functional import quantize_4bit

        super().__init__()
        self.shape = weight.shape
        packed = []
        scales = []
        for values in torch.split(weight.detach().flatten(), _WEIGHTS_PER_CALL):
            codes, state = quantize_4bit(values.to(device, torch.float32), blocksize=_BLOCK_SIZE, quant_type="nf4")
            packed.append(codes.cpu())
            scales.append(state.absmax.cpu())
        self.register_buffer("packed", torch.cat(packed), persistent=False)
        self.register_buffer("scales", torch.cat(scales), persistent=False)

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        """Return the weight in `dtype`."""
        import bitsandbytes  # noqa: F401 (it registers the operator)

        parts = []
        for start in range(0, self.shape.numel(), _WEIGHTS_PER_CALL):
            packed = self.packed[start // 2 :][: _WEIGHTS_PER_CALL // 2]
            scales = self.scales[start // _BLOCK_SIZE :][: _WEIGHTS_PER_CALL // _BLOCK_SIZE]
            # Dequantize as one long row. The CPU kernel uses wrong scales if a row is not a multiple of _BLOCK_SIZE.
            flat_shape = (1, min(_WEIGHTS_PER_CALL, self.shape.numel() - start))
            parts.append(torch.ops.bitsandbytes.dequantize_4bit(packed, scales, _BLOCK_SIZE, "nf4", flat_shape, dtype))
        weight: Tensor = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        return weight.view(self.shape)

    def rounded_weight(self) -> Tensor:
        """Return the weight in fp32, in the shape that it has in the stock model."""
        return self.dequantized(torch.float32)


class QuantizedLinear(QuantizedWeight):
    """A frozen linear layer with a 4-bit weight, which is [out features, in features]."""

    def __init__(self, layer: nn.Module, weight: Tensor, device: torch.device) -> None:
        """Build a replacement for `layer`, whose weight has the values `weight`. The quantization runs on `device`."""
        transposed = isinstance(layer, Conv1D)  # GPT-2's Conv1D stores [in features, out features]
        super().__init__(weight.T if transposed else weight, device)
        self.bias = layer.bias
        self.transposed = transposed

    def rounded_weight(self) -> Tensor:
        weight = super().rounded_weight()
        return weight.T if self.transposed else weight

    @property
    def weight(self) -> Tensor:
        """The weight for a model that reads it without calling the layer, as Mamba does. Each read dequantizes it."""
        return self.rounded_weight()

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
