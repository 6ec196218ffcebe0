"""The tensors inside what a model returns: lists, tuples, mappings and `ModelOutput` objects, nested in any way."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.utils.generic import ModelOutput


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(part)


def copied_to(value: Any, device: torch.device) -> Any:
    """Return a nested value with copies of its tensors. Autograd can use a copy of an inference tensor."""
    if isinstance(value, Tensor):
        return value.to(device, copy=True)
    if isinstance(value, ModelOutput):
        return type(value)(**{name: copied_to(part, device) for name, part in value.items()})
    if isinstance(value, list | tuple):
        return type(value)(copied_to(part, device) for part in value)
    return value
