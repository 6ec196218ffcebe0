"""Per-token estimators of the KL divergence from the reference model."""

import torch
from torch import Tensor

from rollgrove.algorithms.ratios import MAX_LOG_RATIO, ratios_from
from rollgrove.config.algorithm import Estimator

_K3_CAP = 10.0  # the largest value of `k3_capped`, as in verl


def kl_estimate(estimator: Estimator, logprobs: Tensor, reference_logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
    """Estimate KL(policy || reference) at each token. All tensors are [tokens].

    k1 and k3 are unbiased. Only k1 can be negative.
    """
    log_ratio = logprobs - reference_logprobs
    if estimator == "k1":
        return log_ratio
    if estimator == "k2":
        return log_ratio.square() / 2
    if estimator == "abs":
        return log_ratio.abs()

    inverse_log_ratio = (-log_ratio).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    k3 = torch.expm1(inverse_log_ratio) - inverse_log_ratio
    if estimator == "k3_weighted":  # the importance weight makes the gradient unbiased too
        return k3 * ratios_from(logprobs - old_logprobs)
    if estimator == "k3_capped":
        return k3.clamp(max=_K3_CAP)
    return k3
