"""The user's own advantage or loss function: loading it, trying it on a small example, and calling it."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from rollgrove.algorithms.advantages.common import per_group
from rollgrove.algorithms.registry import AdvantageEstimator, PolicyLoss, RewardedSample, TokenLosses, TokenTargets
from rollgrove.config.algorithm import AlgorithmConfig
from rollgrove.errors import InputError, RunError
from rollgrove.rewards.loading import FunctionRef, locate_function
from rollgrove.rewards.outcomes import CallFailure
from rollgrove.utils.text import excerpt


@dataclass
class _CustomFunction:
    """A user's function whose parameters are filled by name."""

    reference: FunctionRef

    def __getstate__(self) -> dict[str, Any]:
        # The reference carries the file's source code, so a worker on another node can load the function again.
        return {"reference": self.reference}

    @cached_property
    def _function(self) -> Callable[..., Any]:
        function: Callable[..., Any] = self.reference()
        return function

    @cached_property
    def _parameters(self) -> set[str]:
        return set(inspect.signature(self._function).parameters)

    def _call(self, **available: Any) -> Any:
        arguments = {name: value for name, value in available.items() if name in self._parameters}
        try:
            return self._function(**arguments)
        except Exception as error:
            raise RunError(
                f"{self.reference.key} is {self.reference.spec}, which failed. Its parameters are filled by name from "
                f"{', '.join(available)}.\n{CallFailure.from_exception(error).error}"
            ) from error

    def _wrong_result(self, result: Any, expected: str) -> RunError:
        return RunError(
            f"{self.reference.key} is {self.reference.spec}, which returned {excerpt(result)}. Return {expected}."
        )


class _CustomAdvantage(_CustomFunction):
    def __call__(self, config: AlgorithmConfig, groups: Sequence[Sequence[RewardedSample]]) -> list[TokenTargets]:
        return [TokenTargets(advantages) for advantages in per_group(groups, self.group_advantages)]

    def group_advantages(self, rewards: list[float], lengths: list[int]) -> list[float]:
        result = self._call(rewards=list(rewards), lengths=list(lengths))
        try:
            advantages = [float(value) for value in result]
        except (TypeError, ValueError):
            advantages = []
        if len(advantages) != len(rewards) or not all(map(math.isfinite, advantages)):
            raise self._wrong_result(result, f"a finite number for each of the rewards {excerpt(rewards)}")
        return advantages


class _CustomLoss(_CustomFunction):
    def __call__(
        self,
        config: AlgorithmConfig,
        logprobs: Tensor,
        lengths: Sequence[int],
        old_logprobs: Tensor,
        advantages: Tensor,
    ) -> TokenLosses:
        """Call the function once for each sample, so that it can't depend on which samples share a micro-batch."""
        by_sample = [column.split(list(lengths)) for column in (logprobs, old_logprobs, advantages)]
        losses = []
        for sample_logprobs, sample_old_logprobs, sample_advantages in zip(*by_sample, strict=True):
            loss = self._call(
                logprobs=sample_logprobs, old_logprobs=sample_old_logprobs.clone(), advantages=sample_advantages
            )
            if not isinstance(loss, Tensor) or loss.shape != sample_logprobs.shape or not loss.requires_grad:
                raise self._wrong_result(loss, "a tensor with a loss for each token, computed from logprobs")
            losses.append(loss)
        return TokenLosses(torch.cat(losses), clipped=torch.zeros_like(logprobs))


def load_custom_advantage(spec: str) -> AdvantageEstimator:
    advantage = _CustomAdvantage(locate_function("algorithm.advantage", spec))
    try:
        advantage.group_advantages(rewards=[0.0, 1.0, 1.0], lengths=[3, 1, 2])
        advantage.group_advantages(rewards=[1.0, 1.0], lengths=[2, 2])
    except RunError as error:
        raise InputError(str(error)) from None
    return AdvantageEstimator(advantage)


def load_custom_loss(config: AlgorithmConfig) -> PolicyLoss:
    loss = _CustomLoss(locate_function("algorithm.loss", config.loss))
    try:
        with torch.inference_mode(False), torch.enable_grad():
            logprobs = torch.full((4,), -1.0, requires_grad=True)
            loss(config, logprobs, lengths=[3, 1], old_logprobs=-torch.ones(4), advantages=torch.ones(4))
    except RunError as error:
        raise InputError(str(error)) from None
    return PolicyLoss(loss, columns=("old_logprobs", "advantages"))
