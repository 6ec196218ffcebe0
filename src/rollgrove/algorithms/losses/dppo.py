"""DPPO (divergence proximal policy optimization): a trust region on the change of a token's probability.

PPO clips the probability ratio, which stops rare tokens too early and likely tokens too late. DPPO instead drops a
token once a divergence from the old policy is too large. The divergence is binary: it only tells apart the sampled
token and all others. All tensors are [tokens].
"""

from collections.abc import Sequence

from torch import Tensor

from rollgrove.algorithms.ratios import ratios_from
from rollgrove.algorithms.registry import TokenLosses, register_loss
from rollgrove.config.algorithm import AlgorithmConfig

_EPS = 1e-8  # keeps the logarithm finite for a token with probability 1


@register_loss("dppo", ["old_logprobs", "advantages"], zero_advantage_is_zero_gradient=True, is_per_token="always")
def dppo_loss(
    config: AlgorithmConfig, logprobs: Tensor, lengths: Sequence[int], old_logprobs: Tensor, advantages: Tensor
) -> TokenLosses:
    """Use the total variation distance, |p − p_old|."""
    divergences = (logprobs.detach().exp() - old_logprobs.exp()).abs()
    return _within_trust_region(config, logprobs, old_logprobs, advantages, divergences)


@register_loss("dppo_kl", ["old_logprobs", "advantages"], zero_advantage_is_zero_gradient=True, is_per_token="always")
def dppo_kl_loss(
    config: AlgorithmConfig, logprobs: Tensor, lengths: Sequence[int], old_logprobs: Tensor, advantages: Tensor
) -> TokenLosses:
    """Use the KL divergence from the old policy to the current one."""
    rest = -logprobs.detach().expm1() + _EPS
    old_rest = -old_logprobs.expm1() + _EPS
    divergences = old_logprobs.exp() * (old_logprobs - logprobs.detach()) + old_rest * (old_rest / rest).log()
    return _within_trust_region(config, logprobs, old_logprobs, advantages, divergences)


def _within_trust_region(
    config: AlgorithmConfig, logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, divergences: Tensor
) -> TokenLosses:
    """Return −A × ratio, or 0 for a token that has already moved too far in the direction of its advantage."""
    log_ratios = logprobs.detach() - old_logprobs
    too_high = (advantages > 0) & (log_ratios > 0) & (divergences > config.clip_high)
    too_low = (advantages < 0) & (log_ratios < 0) & (divergences > config.clip_low)
    dropped = too_high | too_low

    weights = ratios_from(log_ratios)
    if config.dual_clip is not None:
        weights = weights.clamp(max=config.dual_clip)
    # The last factor is 1, with the gradient of the log-prob. So a token whose weight is capped keeps a gradient.
    losses = -advantages * weights * (logprobs - logprobs.detach()).exp()
    return TokenLosses(losses.masked_fill(dropped, 0), clipped=dropped)
