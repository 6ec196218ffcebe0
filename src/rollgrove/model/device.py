"""The one hook through which shared code reaches device tuning: the performance settings of one device type.

Each device type has a package, `model/cpu/` or `model/cuda/`, whose `tuning.py` has a `DeviceTuning` named `TUNING`.
Shared code calls `device_tuning(device)`, and never imports those packages. import-linter checks that.

The tuning also chooses the model's `FastPath`: the optimizations with which it runs on a prefix tree (sequences packed
into one row, so that a shared prefix appears once).
"""

import functools
import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Protocol

import torch
from torch import nn
from transformers import PreTrainedModel

from rollgrove.model.hardware import Hardware

if TYPE_CHECKING:
    from rollgrove.model.fast_path import FastPath


class DeviceCheck(Protocol):
    """A self-test of a device's kernels. It can be pickled, so that a worker can run it for a driver with no GPU."""

    def run(self) -> dict[str, str]:
        """Return a description of the problem for each kernel that fails."""


CheckRunner = Callable[[DeviceCheck], dict[str, str]]
"""A function that runs a check on one of the run's devices."""


def run_check_here(check: DeviceCheck) -> dict[str, str]:
    return check.run()


class DeviceTuning(ABC):
    """The sizes and methods that suit one device type. None of them changes a result, apart from float rounding."""

    max_decode_batch_size: int
    """The most sequences in one decode step. A larger batch is hardly faster."""
    target_micro_batch_tokens: int
    """The default number of tokens in a micro-batch, if memory allows. A larger one is hardly faster."""
    max_kv_cache_bytes: float
    """The largest default size of the KV cache."""
    logits_per_chunk: int
    """The number of logits (rows × vocabulary) that the LM head holds at one time."""
    attention_block_tokens: int
    """Short branches of a prefix tree share one attention call, up to this many tokens. More means more masked work."""
    has_grouped_query_sdpa: bool
    """Whether torch's masked attention kernel takes fewer KV heads than query heads. If not, they are repeated."""
    keeps_gradient_buffers: bool
    """Whether an unsharded model keeps its gradient tensors between steps, instead of freeing them."""
    can_offload: bool
    """Whether moving tensors to host memory frees any of this device's memory."""

    @abstractmethod
    def fast_path_for_probe(self) -> "FastPath":
        """Return the fast path on which `probe_capabilities` tests a newly loaded model.

        It uses only optimizations that need no self-test.
        """

    @abstractmethod
    def expected_fast_path(self, meta_model: PreTrainedModel, hardware: Hardware) -> "FastPath":
        """Return the fast path that the model's config and modules lead us to expect. No weights are read."""

    @abstractmethod
    def find_fast_path(self, model: PreTrainedModel, hardware: Hardware, run_check: CheckRunner) -> "FastPath":
        """Return the fast path after testing its parts on `model`, which is in fp32 and may be on any device."""

    def allocator_context(self) -> AbstractContextManager[None]:
        """Return a context in which this process's memory allocator is set up for a run."""
        return nullcontext()

    def release_cached_memory(self) -> None:  # noqa: B027
        """Give back the allocator's unused blocks. This is called when sampling and training take turns."""

    def before_checkpointed_layer(self) -> None:  # noqa: B027
        """Prepare for the forward pass of a layer that has activation checkpointing."""

    def tune_for_inference(self, backbone: nn.Module, dtype: torch.dtype) -> None:  # noqa: B027
        """Swap faster modules into a frozen view of a model (a second module tree, so the model is not changed)."""


def device_tuning(device: torch.device) -> DeviceTuning:
    return _load_tuning(device.type)


@functools.cache
def _load_tuning(device_type: str) -> DeviceTuning:
    tuning: DeviceTuning = importlib.import_module(f"rollgrove.model.{device_type}.tuning").TUNING
    return tuning
