"""Loading the model and setting up its device in the caller's process. All commands that run a model use this."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch

from rollgrove.checkpoint.state import read_weights_into
from rollgrove.errors import RunError
from rollgrove.model.detokenizer import Detokenizer
from rollgrove.model.device import CheckRunner, device_tuning, run_check_here
from rollgrove.model.hardware import is_out_of_memory
from rollgrove.model.loading.initial_model import InitialModel, load_initial_model
from rollgrove.model.loading.other_models import Role
from rollgrove.monitor.console import Console
from rollgrove.plan.budgets import MemoryBudgets
from rollgrove.preflight.inputs import RunInputs
from rollgrove.preflight.memory_estimate import MemoryEstimate
from rollgrove.preflight.other_models import describe_fallback
from rollgrove.rollout.builtin.engines import SamplerContext
from rollgrove.rollout.builtin.sampler import BuiltinSampler
from rollgrove.runs.evaluations import TrainedWeights
from rollgrove.utils.logs import log_phase
from rollgrove.utils.runtime import Runtime
from rollgrove.utils.text import error_summary

logger = logging.getLogger(__name__)


def load_model(
    inputs: RunInputs,
    memory: MemoryEstimate,
    console: Console,
    *,
    in_process: bool,
    run_check: CheckRunner = run_check_here,
) -> tuple[InitialModel, list[str]]:
    """Return the model, and warnings about optimizations that turned out to be unusable.

    `memory` assumes the optimizations that the model's config suggests. Loading tests each of them, and there is a
    warning for each one that fails.

    `in_process` is false if only workers train and sample. This process then keeps a meta model, which has no weights.
    """
    initial_model = load_initial_model(
        inputs.model_source,
        inputs.adapter,
        inputs.hardware,
        memory.workload.longest_sequence,
        inputs.config.seed,
        in_process=in_process,
        run_check=run_check,
    )
    capabilities = initial_model.capabilities
    capabilities = replace(capabilities, fast_path=capabilities.fast_path.for_config(inputs.config))
    initial_model = replace(initial_model, capabilities=capabilities)
    logger.info("loaded the model: %s", capabilities.as_json())

    unplanned = [notice for notice in capabilities.notices if notice not in memory.capabilities.notices]
    if not capabilities.fallback_reason:
        return initial_model, unplanned
    # This model uses the fallback path: its own forward pass, one sequence at a time. That is normal, so no warning.
    for notice in unplanned:
        console.note(f"notice  {notice}")
    return initial_model, []


def load_other_models(
    inputs: RunInputs, memory: MemoryEstimate, policy: InitialModel, console: Console, run_check: CheckRunner
) -> dict[Role, InitialModel]:
    """Return the teacher, the KL reference and the critic that the config names, as meta models with their weights."""
    models = {}
    for role, other in inputs.other_models.items():
        model = other.load(policy, inputs.hardware, memory.workload.longest_sequence, inputs.config.seed, run_check)
        logger.info("loaded %s: %s", other.key, model.capabilities.as_json())
        reason = model.capabilities.fallback_reason
        if reason and not memory.other_models[role].capabilities.fallback_reason:
            console.note(f"notice  {other.key}: {describe_fallback(role, reason)}.")
        models[role] = model
    return models


def build_sampler_context(
    inputs: RunInputs, memory: MemoryEstimate, budgets: MemoryBudgets, on_retry: Callable[[str], None] | None
) -> SamplerContext:
    routing_replay = inputs.config.train.routing_replay and inputs.train_dataset is not None
    return SamplerContext(Detokenizer.of(inputs.model_source), budgets, memory.workload, on_retry, routing_replay)


async def load_sampler(
    inputs: RunInputs,
    memory: MemoryEstimate,
    budgets: MemoryBudgets,
    trained: TrainedWeights | None,
    runtime: Runtime,
    console: Console,
) -> tuple[BuiltinSampler, Detokenizer]:
    """Load the model for a command that only samples, with the checkpoint of `trained` on top if it has one."""
    console.phase("loading the model")
    with log_phase(logger, "loading the model"):
        initial_model, load_warnings = await runtime.compute(load_model, inputs, memory, console, in_process=True)
        for warning in load_warnings:
            console.warn(warning)
        policy = initial_model.capabilities.policy(initial_model.model, inputs.hardware.dtype)
        sampler_context = build_sampler_context(inputs, memory, budgets, console.warn)
        sampler = BuiltinSampler(policy, sampler_context, runtime.compute)
        if trained and trained.checkpoint:
            await runtime.compute(read_weights_into, trained.checkpoint.path, initial_model.model)
    return sampler, sampler_context.detokenizer


@contextmanager
def device_context(device: torch.device, budgets: MemoryBudgets, *, in_process: bool = True) -> Iterator[None]:
    """Set this process up for `device`, and turn an out-of-memory error into advice.

    `in_process` is false if only workers use the device. This machine may then have no such device.
    """
    try:
        with ExitStack() as stack:
            if in_process and device.type == "cuda":
                # Triton launches kernels on the current GPU, wherever their tensors are.
                stack.enter_context(torch.cuda.device(device))
            stack.enter_context(device_tuning(device).allocator_context())
            stack.enter_context(torch.inference_mode(False))  # the caller may have turned it on
            yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise RunError(
            f"{device} ran out of memory. Lower train.micro_batch_tokens (now {budgets.micro_batch_tokens:,}) or "
            f"rollout.cache_tokens ({budgets.cache_tokens:,}), or set train.activation_checkpointing=true, and run "
            f"the command again. ({error_summary(error)})"
        ) from error
