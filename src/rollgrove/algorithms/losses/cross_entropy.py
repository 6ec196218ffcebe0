"""The loss of supervised fine-tuning (SFT): the negative log-likelihood of the given tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rollgrove.algorithms.registry import TokenLosses, register_loss
from rollgrove.config.algorithm import AlgorithmConfig


@register_loss("cross_entropy", [], is_per_token="always")
def cross_entropy_loss(config: AlgorithmConfig, logprobs: Tensor, lengths: Sequence[int]) -> TokenLosses:
    return TokenLosses(-logprobs, clipped=torch.zeros_like(logprobs, dtype=torch.bool))
