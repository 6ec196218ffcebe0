"""PPO's clipped policy loss, which GRPO and DAPO use too."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rollgrove.algorithms.ratios import clipped_surrogate, ratios_from
from rollgrove.algorithms.registry import TokenLosses, register_loss
from rollgrove.config.algorithm import AlgorithmConfig


@register_loss("clipped", ["old_logprobs", "advantages"], zero_advantage_is_zero_gradient=True, is_per_token="always")
def clipped_loss(
    config: AlgorithmConfig, logprobs: Tensor, lengths: Sequence[int], old_logprobs: Tensor, advantages: Tensor
) -> TokenLosses:
    """Clip each token's probability ratio. With `dual_clip`, also cap the ratio where the advantage is negative."""
    ratios = ratios_from(logprobs - old_logprobs)
    losses, clipped = clipped_surrogate(ratios, advantages, config.clip_low, config.clip_high)
    if config.dual_clip is None:
        return TokenLosses(losses, clipped)
    capped = (advantages < 0) & (ratios > config.dual_clip)
    return TokenLosses(torch.where(capped, -advantages * config.dual_clip, losses), clipped | capped)
