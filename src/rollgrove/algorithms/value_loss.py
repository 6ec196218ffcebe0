"""The critic's loss."""

import torch
from torch import Tensor


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None) -> Tensor:
    """Return half the squared error of each value, with PPO's value clipping. All tensors are [tokens]."""
    errors = (values - returns).square()
    if clip is not None:
        clipped_values = values.clamp(old_values - clip, old_values + clip)
        errors = torch.maximum(errors, (clipped_values - returns).square())
    return errors / 2
