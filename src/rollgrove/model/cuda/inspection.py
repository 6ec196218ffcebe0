"""Run a model on a few tokens, to find its attention shapes and whether it makes the host (the CPU) wait for the GPU.

This works on any device.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from rollgrove.model.attention.interface import AttentionOptions
from rollgrove.model.experts.grouped import use_grouped_products
from rollgrove.model.experts.products import GroupedProducts
from rollgrove.model.policy import TreePolicy
from rollgrove.model.recurrent.interface import DeltaInputs, DeltaScan


@dataclass(frozen=True)
class AttentionShape:
    """The sizes and options of one attention layer."""

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    scale: float
    window: int | None
    softcap: float | None
    has_sinks: bool = False
    kv_source: int | None = None
    """The earlier layer whose keys and values this layer reads, or None if it has its own."""


class _NoRecurrence:
    """A stand-in for the recurrent operations (a `Recurrence`), which only returns tensors of the right shapes."""

    def convolve(self, inputs: Tensor, weight: Tensor) -> Tensor:
        return inputs

    def delta_rule(self, inputs: DeltaInputs, scan: DeltaScan) -> Tensor:
        return inputs.value


class _ShapeRecorder:
    """A stand-in for attention (an `AttentionLayout`) that records each layer's shapes, and returns zeros."""

    recurrence = _NoRecurrence()

    def __init__(self) -> None:
        self.shapes: list[AttentionShape] = []

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        sizes = query.shape[1], key.shape[1], key.shape[2], value.shape[2]
        has_sinks = options.sinks is not None
        self.shapes.append(
            AttentionShape(*sizes, options.scale, options.window, options.softcap, has_sinks, options.kv_source)
        )
        return value.new_zeros(*query.shape[:2], value.shape[2])


@torch.no_grad()
def attention_shapes(policy: TreePolicy) -> list[AttentionShape]:
    """Return the shape of each attention layer, in the order in which the layers run."""
    recorder = _ShapeRecorder()
    policy.hidden_on_device(torch.zeros(2, 2, dtype=torch.int64, device=policy.device), recorder)
    return recorder.shapes


class _HostWaitDetector(TorchDispatchMode):
    """A dispatch mode that sets `found` if any operator needs the host (the CPU) to exchange data with the GPU."""

    found = False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.found |= _needs_the_host(func, args)
        operator: Callable[..., Any] = func
        return operator(*args, **(kwargs or {}))


def _needs_the_host(operator: Any, arguments: tuple[Any, ...]) -> bool:
    name = operator.overloadpacket.__name__
    if name in ("index", "index_put", "index_put_"):  # the size of a boolean index is known only to the device
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    if name == "_grouped_mm":  # in fp32 it is a loop on the host, over the sizes of the groups
        return True
    if name == "lift_fresh":  # a tensor that is made from Python values, and has to be uploaded
        return True
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags))


def makes_the_host_wait(policy: TreePolicy) -> bool:
    """Return whether the model's layers read a value from the device or upload one. A CUDA graph can do neither.

    The grouped products of experts are left out, since kernels take their place.
    """
    use_grouped_products(policy.model, GroupedProducts(_zero_product))
    detector = _HostWaitDetector()  # type: ignore[no-untyped-call]
    with detector:
        attention_shapes(policy)
    use_grouped_products(policy.model, GroupedProducts())
    return detector.found


def _zero_product(inputs: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    return inputs.new_zeros(len(inputs), matrices.shape[1])
