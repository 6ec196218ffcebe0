"""The operators on a GPU. Each is a Triton kernel, or its plain torch version where the kernel can't be used."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from torch import Tensor

from rollgrove.model.cuda import reference
from rollgrove.model.cuda.fla import fla_scan
from rollgrove.model.recurrent.delta_rule import chunked_scan
from rollgrove.model.recurrent.interface import DeltaScan

TRITON_KERNELS = {
    "norm": ("rms_norm",),
    "rotary": ("rotary",),
    "activation": ("gated_activation",),
    "logprobs": ("token_logprobs", "logits_gradient"),
    "paged_attention": ("write_kv", "paged_attention"),
    "sampling": ("truncation_thresholds", "sample_tokens"),
    "recurrent": ("convolve_step", "delta_rule_step"),
    "grouped_matmul": ("grouped_matmul", "add_grouped_gradient"),
}
"""The modules in `kernels/`, each with the functions that it provides."""

DECODE_KERNELS = frozenset(["paged_attention", "recurrent", "grouped_matmul"])
"""Without one of these, a decode step is tied to one address of the cache, or reads values on the host."""

FLASH_ATTENTION = "flash_attention"
"""torch's own variable-length kernel, which serves training and prefill."""

ALL_KERNELS = frozenset([*TRITON_KERNELS, FLASH_ATTENTION])

FLA = "fla-core"
"""The optional package's delta rule, for training and prefill. Only a model with gated DeltaNet layers gets it."""


@dataclass(frozen=True)
class Operators:
    """The implementation that a run uses for each operator. `reference.py` describes what each one computes."""

    kernels: frozenset[str]
    rms_norm: Callable[..., Tensor]
    rotary: Callable[..., tuple[Tensor, Tensor]]
    gated_activation: Callable[..., Tensor]
    token_logprobs: Callable[..., Tensor]
    logits_gradient: Callable[..., Tensor]
    write_kv: Callable[..., None]
    paged_attention: Callable[..., Tensor]
    truncation_thresholds: Callable[..., Tensor]
    sample_tokens: Callable[..., tuple[Tensor, Tensor]]
    convolve_step: Callable[..., Tensor]
    delta_rule_step: Callable[..., Tensor]
    delta_scan: DeltaScan
    grouped_matmul: Callable[..., Tensor]
    add_grouped_gradient: Callable[..., None]


def select_operators(kernels: frozenset[str]) -> Operators:
    """Return the Triton kernels that `kernels` names, and the torch references for all other operators."""
    functions: dict[str, Any] = {}
    for kernel, names in TRITON_KERNELS.items():
        module = reference
        if kernel in kernels:
            module = import_module(f"rollgrove.model.cuda.kernels.{kernel}")
        functions |= {name: getattr(module, name) for name in names}
    return Operators(kernels, delta_scan=fla_scan if FLA in kernels else chunked_scan, **functions)
