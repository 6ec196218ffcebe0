"""Helpers that several kernels use."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Return tanh(x). Triton's own tanh is in libdevice, which Triton's interpreter can't call."""
    return 2.0 * tl.sigmoid(2.0 * x) - 1.0


def with_dense_rows(tensor: Tensor) -> Tensor:
    """Return `tensor` with every dimension but the first contiguous. A slice of a fused projection needs no copy."""
    return tensor if tensor[:1].is_contiguous() else tensor.contiguous()
