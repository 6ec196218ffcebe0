"""Losses for each token. The learner sums them under the weights of an aggregation."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rollgrove.config.algorithm import Aggregation, Estimator

# Keeps exp() and its gradient finite in fp32, far beyond any ratio that matters.
MAX_LOG_RATIO = 20.0
_MAX_SEQUENCE_LOG_RATIO = 10.0
_K3_CAP = 10.0


def clipped_policy_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, low: float, high: float, dual: float | None = None
) -> tuple[Tensor, Tensor]:
    """PPO's loss, and which tokens the clips took the gradient from."""
    return _clip((logprobs - old_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp(), advantages, low, high, dual)


def gspo_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, low: float, high: float, lengths: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Every token has its sample's geometric mean ratio, with the gradient of its own log-prob."""
    means = torch.cat([part.mean().expand_as(part) for part in (logprobs - old_logprobs).detach().split(list(lengths))])
    log_ratios = (means + (logprobs - logprobs.detach())).clamp(max=_MAX_SEQUENCE_LOG_RATIO)
    return _clip(log_ratios.exp(), advantages, low, high, None)


def cispo_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, low: float, high: float
) -> tuple[Tensor, Tensor]:
    """The clip bounds each token's weight, and takes no token's gradient away."""
    ratios = (logprobs.detach() - old_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    weights = ratios.clamp(1 - low, 1 + high)
    return -weights * advantages * logprobs, weights != ratios


def _clip(ratios: Tensor, advantages: Tensor, low: float, high: float, dual: float | None) -> tuple[Tensor, Tensor]:
    free, bounded = -advantages * ratios, -advantages * ratios.clamp(1 - low, 1 + high)
    clipped = bounded > free
    losses = torch.where(clipped, bounded, free)
    if dual is None:
        return losses, clipped
    capped = (advantages < 0) & (ratios > dual)
    return torch.where(capped, -advantages * dual, losses), clipped | capped


def kl_estimate(estimator: Estimator, logprobs: Tensor, reference_logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
    """Of KL(policy || reference). k1 and k3 are unbiased, and only k1 is ever negative."""
    log_ratio = logprobs - reference_logprobs
    if not estimator.startswith("k3"):
        return {"k1": log_ratio, "k2": log_ratio.square() / 2, "abs": log_ratio.abs()}[estimator]
    inverse = (-log_ratio).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    k3 = torch.expm1(inverse) - inverse
    if estimator == "k3_weighted":  # which makes the gradient unbiased too
        return k3 * (logprobs - old_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    return k3.clamp(max=_K3_CAP) if estimator == "k3_capped" else k3


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None) -> Tensor:
    errors = (values - returns).square()
    if clip is not None:
        errors = torch.maximum(errors, (values.clamp(old_values - clip, old_values + clip) - returns).square())
    return errors / 2


def token_weights(aggregation: Aggregation, lengths: Sequence[int], max_length: int) -> list[float]:
    """For each sample of a whole update, the weight of each of its tokens."""
    tokens, samples = sum(lengths), len(lengths)
    divisors = {
        "token-mean": [tokens] * samples,
        "token-sum": [1] * samples,
        "seq-mean-token-mean": [samples * length for length in lengths],
        "seq-mean-token-sum": [samples] * samples,
        "seq-mean-token-sum-norm": [samples * max_length] * samples,
    }
    return [1 / divisor for divisor in divisors[aggregation]]
