"""GSPO (group sequence policy optimization): PPO's clip on one probability ratio for the whole sample."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rollgrove.algorithms.ratios import clipped_surrogate
from rollgrove.algorithms.registry import TokenLosses, register_loss
from rollgrove.config.algorithm import AlgorithmConfig

_MAX_SEQUENCE_LOG_RATIO = 10.0  # keeps exp() finite


@register_loss("gspo", ["old_logprobs", "advantages"], zero_advantage_is_zero_gradient=True, is_per_token="on_policy")
def gspo_loss(
    config: AlgorithmConfig, logprobs: Tensor, lengths: Sequence[int], old_logprobs: Tensor, advantages: Tensor
) -> TokenLosses:
    """Give every token the geometric mean of its sample's ratios, with the gradient of the token's own log-prob."""
    by_sample = (logprobs - old_logprobs).detach().split(list(lengths))
    mean_log_ratios = torch.cat([sample.mean().expand_as(sample) for sample in by_sample])
    log_ratios = (mean_log_ratios + (logprobs - logprobs.detach())).clamp(max=_MAX_SEQUENCE_LOG_RATIO)
    return clipped_surrogate(log_ratios.exp(), advantages, config.clip_low, config.clip_high)
