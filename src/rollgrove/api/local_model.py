"""What training and evaluation both do in the caller's process."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch

from rollgrove.errors import RunError
from rollgrove.model.cpu.heap import keeping_freed_memory
from rollgrove.model.cuda.kernel_check import KernelCheck
from rollgrove.model.hardware import is_out_of_memory
from rollgrove.model.loading.initial_model import InitialModel, load_initial_model
from rollgrove.monitor.console import Console
from rollgrove.plan.budgets import MemoryBudgets
from rollgrove.preflight.inputs import RunInputs
from rollgrove.preflight.memory_estimate import MemoryEstimate
from rollgrove.rollout.builtin.sampler import SamplerContext
from rollgrove.rollout.requests import Detokenizer
from rollgrove.utils.text import error_summary


def load_model(
    inputs: RunInputs,
    memory: MemoryEstimate,
    console: Console,
    *,
    here: bool,
    check_kernels: Callable[[KernelCheck], dict[str, str]] = KernelCheck.run,
) -> tuple[InitialModel, list[str]]:
    """Return the model, and a warning for each fallback on the GPU that the plan could not foresee."""
    longest, config = memory.workload.longest_sequence, inputs.config
    start = load_initial_model(
        inputs.model_source,
        inputs.adapter,
        inputs.hardware,
        longest,
        config.seed,
        here=here,
        check_kernels=check_kernels,
    )
    cuda = start.capabilities.cuda
    if cuda and not config.rollout.cuda_graphs:
        cuda = replace(cuda, features=replace(cuda.features, graphs=False))
        start = replace(start, capabilities=replace(start.capabilities, cuda=cuda))
    unplanned = [fallback for fallback in start.capabilities.fallbacks if fallback not in memory.capabilities.fallbacks]
    if not start.capabilities.fallback_reason:
        return start, unplanned
    for notice in unplanned:  # the plain path is the normal one for such a model
        console.note(f"notice  {notice}")
    return start, []


def build_sampler_context(
    inputs: RunInputs, memory: MemoryEstimate, budgets: MemoryBudgets, on_retry: Callable[[str], None] | None
) -> SamplerContext:
    detokenizer = Detokenizer(inputs.model_source.tokenizer, inputs.model_source.stop_ids)
    return SamplerContext(detokenizer, budgets, memory.workload, on_retry=on_retry)


@contextmanager
def device_context(device: torch.device, budgets: MemoryBudgets, *, here: bool = True) -> Iterator[None]:
    """`here` is false if only workers use `device`, and this machine may have no such device."""
    # Triton launches its kernels on the current GPU, wherever their tensors are.
    current_gpu = torch.cuda.device(device) if here and device.type == "cuda" else nullcontext()
    try:
        # The caller may have turned inference mode on.
        with current_gpu, keeping_freed_memory(device), torch.inference_mode(False):
            yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise RunError(
            f"{device} ran out of memory. Lower train.micro_batch_tokens (now {budgets.micro_batch_tokens:,}) or "
            f"rollout.cache_tokens ({budgets.cache_tokens:,}), or set train.activation_checkpointing=true, and run "
            f"the command again. ({error_summary(error)})"
        ) from error
