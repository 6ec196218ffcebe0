"""From a step's rewards to each token's advantage. It sees the whole step, so no split of the work can change it."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from rollgrove.algorithms.advantages import centred, gae, grpo, reward_to_go, rloo, spread, whitened
from rollgrove.algorithms.losses import kl_estimate
from rollgrove.config.algorithm import AlgorithmConfig
from rollgrove.types import Floats, Group, Metrics, TokenTargets

GroupAdvantage = Callable[[list[float], list[int]], Sequence[float]]
"""The user's own: from a group's rewards and lengths to an advantage for each sample."""


@dataclass(frozen=True)
class _Sample:
    credit: TokenTargets
    reward: float
    token_rewards: Floats
    baseline: float


def assign_credit(
    groups: Sequence[Group], algorithm: AlgorithmConfig, kl_coef: float, own: GroupAdvantage | None
) -> Metrics:
    """Fills in the advantages and returns of the groups' credits, from their log-probs and values where needed."""
    kls: list[float] = []

    def sample_of(credit: TokenTargets, reward: float, length: int, baseline: float) -> _Sample:
        penalties = np.zeros(length)
        if credit.reference_logprobs is not None:
            logprobs = torch.from_numpy(np.stack([np.asarray(credit.old_logprobs), credit.reference_logprobs]))
            kl = kl_estimate(algorithm.kl_estimator, logprobs[0], logprobs[1], logprobs[0]).numpy()
            kls.append(float(kl.mean()))
            penalties = kl_coef * kl
        token_rewards = -penalties
        token_rewards[-1:] += reward
        return _Sample(credit, reward - float(penalties.sum()), token_rewards, baseline)

    scored = []
    for group in groups:
        baseline = group.greedy[1].reward if group.greedy else 0.0
        scored.append(
            [
                sample_of(credit, reward, sum(completion.loss_mask), baseline)
                for completion, reward, credit in zip(group.trajectories, group.rewards, group.targets, strict=True)
                # One without a token to train can still be a part of its group's baseline.
                if reward is not None
                and baseline is not None
                and (any(completion.loss_mask) or not algorithm.has_critic)
            ]
        )
    samples = [sample for group in scored for sample in group]
    advantages = _advantages([group for group in scored if group], algorithm, own) if samples else []
    for sample, advantage in zip(samples, advantages, strict=True):
        sample.credit.advantages = advantage if len(advantage) else None
    metrics: Metrics = {"kl": statistics.fmean(kls)} if kls else {}
    return metrics | (
        _critic_metrics([sample.credit for sample in samples]) if algorithm.has_critic and samples else {}
    )


def _advantages(groups: list[list[_Sample]], algorithm: AlgorithmConfig, own: GroupAdvantage | None) -> list[Floats]:
    samples = [sample for group in groups for sample in group]

    def by_group(estimate: GroupAdvantage) -> list[Floats]:
        advantages = []
        for group in groups:
            lengths = [len(sample.token_rewards) for sample in group]
            values = estimate([sample.reward for sample in group], lengths)
            advantages += [np.full(length, float(value)) for length, value in zip(lengths, values, strict=True)]
        return advantages

    match algorithm.advantage:
        case "grpo":
            eps = algorithm.advantage_eps
            scale = {"group": None, "batch": spread([each.reward for each in samples], eps), "none": 1.0}
            return by_group(lambda rewards, _: grpo(rewards, scale[algorithm.advantage_scale], eps))
        case "rloo":
            return by_group(lambda rewards, _: rloo(rewards))
        case "reinforce_pp_baseline":
            return whitened(by_group(lambda rewards, _: centred(rewards)))
        case "reinforce_pp":
            return whitened([reward_to_go(sample.token_rewards, algorithm.gamma) for sample in samples])
        case "remax":
            return [reward_to_go(sample.token_rewards) - sample.baseline for sample in samples]
        case "gae":
            raw = []
            for sample in samples:
                assert sample.credit.values is not None
                raw.append(gae(sample.token_rewards, sample.credit.values, algorithm.gamma, algorithm.lam))
                sample.credit.returns = raw[-1] + sample.credit.values
            return whitened(raw)
    assert own is not None
    return by_group(own)


def _critic_metrics(credits: Sequence[TokenTargets]) -> Metrics:
    values = np.concatenate([np.asarray(credit.values) for credit in credits])
    returns = np.concatenate([np.asarray(credit.returns) for credit in credits])
    explained = float(1 - (returns - values).var() / returns.var()) if returns.var() > 1e-12 else None
    return {"critic/value": float(values.mean()), "critic/explained_variance": explained}
