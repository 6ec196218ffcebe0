"""The user's own advantage or loss: finding it, trying it out, and calling it."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from rollgrove.config.algorithm import AlgorithmConfig
from rollgrove.errors import InputError, RunError
from rollgrove.rewards.loading import FunctionRef, locate_function
from rollgrove.rewards.outcomes import CallFailure
from rollgrove.utils.text import excerpt


@dataclass
class _CustomFunction:
    named: FunctionRef

    def __getstate__(self) -> dict[str, Any]:
        return {"named": self.named}  # it carries its file's code to other nodes

    @cached_property
    def _loaded(self) -> tuple[Callable[..., Any], set[str]]:
        function = self.named()
        return function, set(inspect.signature(function).parameters)

    def _call(self, **offered: Any) -> Any:
        function, taken = self._loaded
        try:
            return function(**{name: value for name, value in offered.items() if name in taken})
        except Exception as error:
            raise RunError(
                f"{self.named.key} is {self.named.spec}, which failed. Its parameters are filled by name from "
                f"{', '.join(offered)}.\n{CallFailure.of(error).error}"
            ) from error

    def _wrong(self, result: Any, wanted: str) -> RunError:
        return RunError(f"{self.named.key} is {self.named.spec}, which returned {excerpt(result)}. Return {wanted}.")


class CustomAdvantage(_CustomFunction):
    def __call__(self, rewards: list[float], lengths: list[int]) -> list[float]:
        result = self._call(rewards=list(rewards), lengths=list(lengths))
        try:
            advantages = [float(value) for value in result]
        except (TypeError, ValueError):
            advantages = []
        if len(advantages) != len(rewards) or not all(map(math.isfinite, advantages)):
            raise self._wrong(result, f"a finite number for each of the rewards {excerpt(rewards)}")
        return advantages


class CustomLoss(_CustomFunction):
    def __call__(self, logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, lengths: Sequence[int]) -> Tensor:
        """It sees one sample at a time, so it can't depend on which share a micro-batch."""
        losses = []
        for new, old, advantage in zip(
            *(t.split(list(lengths)) for t in (logprobs, old_logprobs, advantages)), strict=True
        ):
            losses.append(loss := self._call(logprobs=new, old_logprobs=old.clone(), advantages=advantage))
            if not isinstance(loss, Tensor) or loss.shape != new.shape or not loss.requires_grad:
                raise self._wrong(loss, "a tensor with a loss for each token, computed from logprobs")
        return torch.cat(losses)


@dataclass(frozen=True)
class CustomFunctions:
    advantage: CustomAdvantage | None = None
    loss: CustomLoss | None = None


def load_custom_functions(algorithm: AlgorithmConfig) -> CustomFunctions:
    parts = CustomFunctions(
        CustomAdvantage(locate_function("algorithm.advantage", algorithm.advantage))
        if ":" in algorithm.advantage
        else None,
        CustomLoss(locate_function("algorithm.loss", algorithm.loss)) if ":" in algorithm.loss else None,
    )
    try:
        if parts.advantage:
            parts.advantage([0.0, 1.0, 1.0], [3, 1, 2])
            parts.advantage([1.0, 1.0], [2, 2])
        if parts.loss:
            with torch.inference_mode(False), torch.enable_grad():
                parts.loss(torch.full((4,), -1.0, requires_grad=True), -torch.ones(4), torch.ones(4), [3, 1])
    except RunError as error:
        raise InputError(str(error)) from None
    return parts
