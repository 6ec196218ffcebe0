"""Losses for each token. The learner sums them, and divides by a count over the whole update."""

import torch
from torch import Tensor

# Keeps exp() and its gradient finite in fp32, far beyond any ratio that matters.
MAX_LOG_RATIO = 20.0


def clipped_policy_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip_low: float, clip_high: float
) -> tuple[Tensor, Tensor]:
    """PPO's loss, and which tokens the clip took the gradient from."""
    ratio = (logprobs - old_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    free = -advantages * ratio
    bounded = -advantages * ratio.clamp(1 - clip_low, 1 + clip_high)
    clipped = bounded > free
    return torch.where(clipped, bounded, free), clipped


def k3(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """An unbiased estimate of KL(policy || reference) that is never negative."""
    log_ratio = (reference_logprobs - logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return torch.expm1(log_ratio) - log_ratio
