"""A micro-batch's share of its update's loss, put together from the algorithm's parts."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from rollgrove.algorithms.importance import bound_importance_weights, importance_ratios
from rollgrove.algorithms.losses import cispo_loss, clipped_policy_loss, gspo_loss, kl_estimate
from rollgrove.config import Config
from rollgrove.learner.custom import CustomLoss
from rollgrove.model.lm_head import TokenGradFn


def policy_objective(
    config: Config, own: CustomLoss | None, kl_coef: float, known: Mapping[str, Tensor], lengths: Sequence[int]
) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss, and sums for the metrics. `known` has the batch's columns, `logprobs`, and perhaps `entropy`."""
    algorithm, logprobs = config.algorithm, known["logprobs"]
    old = known["sampler_logprobs" if config.importance == "bypass" else "old_logprobs"]
    inputs, clips = (logprobs, old, known["advantages"]), (algorithm.clip_low, algorithm.clip_high)
    if own is not None:
        losses, clipped = own(*inputs, lengths), torch.zeros_like(logprobs)
    elif algorithm.loss == "gspo":
        losses, clipped = gspo_loss(*inputs, *clips, lengths)
    elif algorithm.loss == "cispo":
        losses, clipped = cispo_loss(*inputs, *clips)
    else:
        losses, clipped = clipped_policy_loss(*inputs, *clips, algorithm.dual_clip)
    sums = {"clipped": clipped.sum(), "tokens": torch.tensor(len(losses))}

    if (importance := config.importance) in ("truncate", "mask"):
        by_sequence = lengths if algorithm.importance_level == "sequence" else None
        ratios = importance_ratios(known["old_logprobs"], known["sampler_logprobs"], by_sequence)
        weights, outside = bound_importance_weights(
            ratios, importance, algorithm.importance_min, algorithm.importance_max
        )
        losses = losses * weights
        sums |= {"importance": weights.sum(), "outside": outside.sum(), "largest_ratio": ratios.max()}
    if algorithm.kl_coef and algorithm.kl_in == "loss":
        kl = kl_estimate(algorithm.kl_estimator, logprobs, known["reference_logprobs"], old)
        losses = losses + kl_coef * kl
        sums["kl"] = kl.detach().sum()
    if algorithm.entropy_coef:
        losses = losses - algorithm.entropy_coef * known["entropy"]
        sums["entropy"] = known["entropy"].detach().sum()
    loss = (losses * known["weights"]).sum()
    return loss, sums | {"loss": loss.detach()}


def objective_slopes(
    config: Config, kl_coef: float, known: Mapping[str, Tensor], lengths: Sequence[int]
) -> TokenGradFn | None:
    """For a loss whose gradient at a token needs no other token's new log-prob."""
    algorithm, first = config.algorithm, "old_logprobs" not in known
    by_sequence = config.importance in ("truncate", "mask") and algorithm.importance_level == "sequence"
    gspo_moves = algorithm.loss == "gspo" and (not first or config.importance == "bypass")
    if ":" in algorithm.loss or gspo_moves or (by_sequence and first):
        return None

    @torch.enable_grad()
    def token_grad_fn(numbers: Tensor, terms: Tensor) -> Tensor:
        whole = terms.new_zeros(len(terms), sum(lengths)).index_copy(1, numbers, terms).requires_grad_()
        columns = {"old_logprobs": whole[0].detach(), **known, **named_terms(whole)}
        return torch.autograd.grad(policy_objective(config, None, kl_coef, columns, lengths)[0], whole)[0][:, numbers]

    return token_grad_fn


def named_terms(terms: Tensor) -> dict[str, Tensor]:
    return dict(zip(("logprobs", "entropy"), torch.atleast_2d(terms), strict=False))
