"""Casting weights to `model.export_dtype`, and measuring how much of what was learned that rounds away."""

import math
import re
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rollgrove.errors import RunError

EXPORT_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_SAMPLED_VALUES_PER_WEIGHT = 1024
# A rounding error above this fraction of the learned change gets a warning.
_MAX_RELATIVE_ERROR = 1 / 3
# What to do about the model that a run writes at its end. `rollgrove export` has other advice.
_OVERFLOW_ADVICE = "Set model.export_dtype to bf16 or fp32, and resume the run."
_ROUNDING_ADVICE = "set model.export_dtype=fp32 and resume the run, which only saves it again."


def export_dtypes(model: PreTrainedModel, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """Return the dtype in which each weight is saved. Those that `transformers` always loads in fp32 stay in fp32."""
    patterns = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]
    dtypes = {}
    for name, _ in model.named_parameters():
        stays_in_fp32 = any(re.search(pattern, name) for pattern in patterns)
        dtypes[name] = torch.float32 if stays_in_fp32 else dtype
    return dtypes


def cast_for_export(name: str, weight: Tensor, dtype: torch.dtype, advice: str = _OVERFLOW_ADVICE) -> Tensor:
    """Return the weight in `dtype`, and raise `RunError` if it overflows. A copy is made on the CPU."""
    weight = weight.detach()
    if weight.dtype == dtype:
        return weight
    cast = weight.to("cpu", dtype)
    if dtype == torch.float16 and cast.isinf().any():
        raise RunError(
            f"the model can't be saved in fp16: {name} has a value of {float(weight.abs().max()):.3g}, and fp16 ends "
            f"at {torch.finfo(dtype).max:,.0f}. {advice}"
        )
    return cast


def sample_values(weight: Tensor) -> Tensor:
    """Return a copy of some of a weight's values, as fp32 on the CPU. Their positions depend only on its size."""
    values = weight.detach().flatten()
    if len(values) > _SAMPLED_VALUES_PER_WEIGHT:
        # Evenly spaced positions could all fall into one column.
        generator = torch.Generator().manual_seed(0)
        positions = torch.randint(len(values), (_SAMPLED_VALUES_PER_WEIGHT,), generator=generator)
        values = values[positions.to(values.device)]
    return values.to("cpu", torch.float32, copy=True)


@dataclass
class RoundingEstimate:
    """The norm of an export's rounding error, and the norm of the change that training has made.

    Both are estimated from samples of the weights, so the starting model need not be in memory.
    """

    _squared_error: float = 0.0
    _squared_change: float = 0.0

    def add(self, initial_values: Tensor, weight: Tensor, dtype: torch.dtype) -> None:
        """Count a trained weight that is saved in `dtype`. `initial_values` is its `sample_values` before training."""
        self.add_samples(initial_values, sample_values(weight), weight.numel(), dtype)

    def add_samples(self, initial_values: Tensor, values: Tensor, num_values: int, dtype: torch.dtype) -> None:
        """Count a weight that has `num_values` values, from the same few of them before and after training."""
        change = values - initial_values
        error = (values.to(dtype).float() - values)[change != 0]
        values_per_sample = num_values / max(1, len(values))
        self._squared_change += values_per_sample * float(change.double().square().sum())
        self._squared_error += values_per_sample * float(error.double().square().sum())

    @property
    def relative(self) -> float:
        """The error as a fraction of the change. It is 1 if every weight is rounded back to its starting value."""
        return math.sqrt(self._squared_error / self._squared_change) if self._squared_change else 0.0

    def warning(self, export_dtype: str, advice: str = _ROUNDING_ADVICE) -> str | None:
        if self.relative <= _MAX_RELATIVE_ERROR:
            return None
        return (
            f"rounding to {export_dtype} loses much of what was learned: the rounding error of the saved model is "
            f"{self.relative:.0%} of the change that training made to its weights. The checkpoints are exact. For an "
            f"exact model, {advice}"
        )
