"""Copying arrays from the host to a device."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Return `array` on `device`, without making the host wait. On a CPU the tensor shares the array's memory."""
    tensor = torch.from_numpy(array)
    if device.type != "cuda":
        return tensor.to(device)
    # A copy from pageable memory would wait until the GPU has finished all the work queued before it.
    return tensor.contiguous().pin_memory().to(device, non_blocking=True)
