"""Probability ratios between two policies, and PPO's clip on them. All tensors are [tokens]."""

import torch
from torch import Tensor

from rollgrove.algorithms.registry import TokenLosses

# This bound keeps exp() and its gradient finite in fp32. It is far beyond any ratio that matters.
MAX_LOG_RATIO = 20.0


def ratios_from(log_ratios: Tensor) -> Tensor:
    return log_ratios.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def clipped_surrogate(ratios: Tensor, advantages: Tensor, clip_low: float, clip_high: float) -> TokenLosses:
    """Return max(−A r, −A clip(r, 1 − clip_low, 1 + clip_high)) for each token."""
    unclipped_losses = -advantages * ratios
    clipped_losses = -advantages * ratios.clamp(1 - clip_low, 1 + clip_high)
    clipped = clipped_losses > unclipped_losses
    return TokenLosses(torch.where(clipped, clipped_losses, unclipped_losses), clipped)
