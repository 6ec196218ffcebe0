"""What training and evaluation both do in the caller's process."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch

from rollgrove.errors import RunError
from rollgrove.model.cpu.heap import keeping_freed_memory
from rollgrove.model.cuda.kernel_check import KernelCheck
from rollgrove.model.hardware import is_out_of_memory
from rollgrove.model.loading.initial_model import Start, load_start
from rollgrove.monitor.console import Console
from rollgrove.plan.budgets import Budgets
from rollgrove.preflight.inputs import Inputs
from rollgrove.preflight.memory_estimate import Footprint
from rollgrove.rollout.builtin.sampler import Workshop
from rollgrove.rollout.requests import Vocabulary
from rollgrove.utils.text import first_line


def load_model(
    inputs: Inputs,
    footprint: Footprint,
    console: Console,
    *,
    here: bool,
    check_kernels: Callable[[KernelCheck], dict[str, str]] = KernelCheck.run,
) -> tuple[Start, list[str]]:
    """Return the model, and a warning for each fallback on the GPU that the plan could not foresee."""
    longest, config = footprint.workload.longest_sequence, inputs.config
    start = load_start(
        inputs.source, inputs.adapter, inputs.hardware, longest, config.seed, here=here, check_kernels=check_kernels
    )
    cuda = start.route.cuda
    if cuda and not config.rollout.cuda_graphs:
        cuda = replace(cuda, features=replace(cuda.features, graphs=False))
        start = replace(start, route=replace(start.route, cuda=cuda))
    unplanned = [fallback for fallback in start.route.fallbacks if fallback not in footprint.route.fallbacks]
    if not start.route.plain_reason:
        return start, unplanned
    for notice in unplanned:  # the plain path is the normal one for such a model
        console.note(f"notice  {notice}")
    return start, []


def workshop_for(
    inputs: Inputs, footprint: Footprint, budgets: Budgets, on_retry: Callable[[str], None] | None
) -> Workshop:
    vocabulary = Vocabulary(inputs.source.tokenizer, inputs.source.stop_ids)
    return Workshop(vocabulary, budgets, footprint.workload, on_retry=on_retry)


@contextmanager
def computing(device: torch.device, budgets: Budgets, *, here: bool = True) -> Iterator[None]:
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
            f"the command again. ({first_line(error)})"
        ) from error
