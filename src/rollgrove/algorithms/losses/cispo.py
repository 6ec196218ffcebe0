"""CISPO (clipped importance sampling policy optimization): REINFORCE with a clipped importance weight."""

from collections.abc import Sequence

from torch import Tensor

from rollgrove.algorithms.ratios import ratios_from
from rollgrove.algorithms.registry import TokenLosses, register_loss
from rollgrove.config.algorithm import AlgorithmConfig


@register_loss("cispo", ["old_logprobs", "advantages"], zero_advantage_is_zero_gradient=True, is_per_token="always")
def cispo_loss(
    config: AlgorithmConfig, logprobs: Tensor, lengths: Sequence[int], old_logprobs: Tensor, advantages: Tensor
) -> TokenLosses:
    """Clip each token's weight. Unlike PPO's clip, this leaves every token with a gradient."""
    ratios = ratios_from(logprobs.detach() - old_logprobs)
    weights = ratios.clamp(1 - config.clip_low, 1 + config.clip_high)
    return TokenLosses(-weights * advantages * logprobs, clipped=weights != ratios)
