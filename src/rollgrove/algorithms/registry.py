"""The registry of policy losses and advantage estimators.

Each one is a file in `losses/` or `advantages/`, which is imported without being listed anywhere. It declares the
columns that it needs (per-token arrays such as `old_logprobs`; see `Column`), and the learner computes those.
"""

import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar

from torch import Tensor

from rollgrove.algorithms.reward_parts import RewardPart
from rollgrove.config.algorithm import AlgorithmConfig
from rollgrove.types import Column, Floats

LossColumn = Literal["advantages", "old_logprobs", "sampler_logprobs", "reference_logprobs", "entropy"]
AdvantageColumn = Literal["old_logprobs", "reference_logprobs", "values"]


class TokenLosses(NamedTuple):
    """The result of a policy loss. The learner weights and sums the tokens, as `algorithm.aggregation` says."""

    losses: Tensor
    """[tokens]: the loss of each token."""
    clipped: Tensor
    """[tokens]: true where a clip changed the token's gradient. It is reported as `clip_fraction`."""


LossFunction = Callable[..., TokenLosses]
"""A loss is called as `function(config, logprobs, lengths, **columns)`.

`logprobs` and each column are [tokens]: the trained tokens of a micro-batch, one sample after another. `lengths` gives
the number of tokens in each sample. All branches of an agent's episode are one sample, except in the cases that
`PolicyLoss.is_per_token` names.
"""


@dataclass(frozen=True)
class PolicyLoss:
    """A loss function, with what the learner must know about it. The defaults of the two options are always correct."""

    function: LossFunction
    columns: tuple[LossColumn, ...]
    zero_advantage_is_zero_gradient: bool = False
    """Whether a sample whose advantages are all 0 has no gradient. The learner then skips such samples."""
    is_per_token: Literal["always", "on_policy", "never"] = "never"
    """The cases in which a token's gradient depends on no other token's log-prob. `on_policy`: while all ratios are 1.

    The LM head can then compute log-probs and their gradient in one pass over the logits.
    """


@dataclass(frozen=True)
class RewardedSample:
    """A sample as an advantage estimator sees it. Each array is [trained tokens]."""

    reward: float
    """The sample's reward, minus the KL penalty of all its tokens if `algorithm.kl_in` is `reward`."""
    token_rewards: Floats
    """The same reward by token: each token has its KL penalty, and the last token also has the sample's reward."""
    greedy_reward: float
    """The reward of the greedy completion of the same prompt, which only ReMax samples. Otherwise it is 0."""
    columns: Mapping[Column, Floats]
    """The columns that the estimator has declared."""
    parts: Mapping[str, RewardPart] = field(default_factory=dict)
    """The separate rewards by name, without any KL penalty."""


class TokenTargets(NamedTuple):
    """The result of an advantage estimator for one sample. Each array is [trained tokens]."""

    advantages: Floats
    returns: Floats | None = None
    """The critic's regression target."""


AdvantageFunction = Callable[[AlgorithmConfig, Sequence[Sequence[RewardedSample]]], list[TokenTargets]]
"""An estimator gets all groups of a step, and returns the `TokenTargets` of all their samples, in order."""


@dataclass(frozen=True)
class AdvantageEstimator:
    """An advantage function, with the columns that must be computed before it is called."""

    function: AdvantageFunction
    columns: tuple[AdvantageColumn, ...] = ()


_LOSSES: dict[str, PolicyLoss] = {}
_ADVANTAGES: dict[str, AdvantageEstimator] = {}

L = TypeVar("L", bound=LossFunction)
A = TypeVar("A", bound=AdvantageFunction)


def register_loss(
    name: str,
    columns: Sequence[LossColumn],
    *,
    zero_advantage_is_zero_gradient: bool = False,
    is_per_token: Literal["always", "on_policy", "never"] = "never",
) -> Callable[[L], L]:
    """Register the decorated function as `algorithm.loss=name`. `PolicyLoss` explains the options."""

    def register(function: L) -> L:
        _LOSSES[name] = PolicyLoss(function, tuple(columns), zero_advantage_is_zero_gradient, is_per_token)
        return function

    return register


def register_advantage(name: str, columns: Sequence[AdvantageColumn] = ()) -> Callable[[A], A]:
    """Register the decorated function as `algorithm.advantage=name`."""

    def register(function: A) -> A:
        _ADVANTAGES[name] = AdvantageEstimator(function, tuple(columns))
        return function

    return register


def registered_losses() -> Mapping[str, PolicyLoss]:
    _import_modules_of("rollgrove.algorithms.losses")
    return _LOSSES


def registered_advantages() -> Mapping[str, AdvantageEstimator]:
    _import_modules_of("rollgrove.algorithms.advantages")
    return _ADVANTAGES


def _import_modules_of(package: str) -> None:
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
        importlib.import_module(f"{package}.{module.name}")
