"""SAPO (soft adaptive policy optimization): a sigmoid gate on the probability ratio, in place of a clip."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rollgrove.algorithms.ratios import ratios_from
from rollgrove.algorithms.registry import TokenLosses, register_loss
from rollgrove.config.algorithm import AlgorithmConfig


@register_loss("sapo", ["old_logprobs", "advantages"], zero_advantage_is_zero_gradient=True, is_per_token="always")
def sapo_loss(
    config: AlgorithmConfig, logprobs: Tensor, lengths: Sequence[int], old_logprobs: Tensor, advantages: Tensor
) -> TokenLosses:
    """Let a token's gradient fade as its ratio leaves 1. The factor 4 / τ gives the gate a slope of 1 at that point."""
    ratios = ratios_from(logprobs - old_logprobs)
    taus = torch.where(advantages > 0, config.sapo_tau_pos, config.sapo_tau_neg)
    gates = torch.sigmoid(taus * (ratios - 1)) * 4 / taus
    return TokenLosses(-gates * advantages, clipped=torch.zeros_like(ratios, dtype=torch.bool))
