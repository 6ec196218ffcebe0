"""The parts of a single process."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from transformers import PreTrainedModel

from rollgrove.describe import plain_path_notice
from rollgrove.errors import RunError
from rollgrove.inputs import Inputs
from rollgrove.model.hardware import keeping_freed_memory
from rollgrove.model.memory import Budgets, Footprint
from rollgrove.model.policy import Policy
from rollgrove.model.probe import choose_policy
from rollgrove.rollout.jobs import Vocabulary
from rollgrove.rollout.sampler import BuiltinSampler
from rollgrove.runs.console import Console
from rollgrove.runtime import Runtime
from rollgrove.text import first_line


def load_sampler(
    inputs: Inputs, footprint: Footprint, budgets: Budgets, runtime: Runtime, console: Console
) -> tuple[PreTrainedModel, Policy, BuiltinSampler]:
    source, work = inputs.source, footprint.workload
    model = source.load(inputs.hardware.device)
    policy, plain_reason = choose_policy(model, inputs.hardware.dtype, work.longest_sequence)
    if plain_reason and not footprint.plain_reason:
        console.note(f"notice  {plain_path_notice(plain_reason)}")
    return model, policy, BuiltinSampler(policy, Vocabulary(source.tokenizer, source.stop_ids), budgets, work, runtime)


@contextmanager
def computing(device: torch.device, budgets: Budgets) -> Iterator[None]:
    try:
        with keeping_freed_memory(device), torch.inference_mode(False):  # whatever the caller has turned on
            yield
    except torch.OutOfMemoryError as error:
        raise RunError(
            f"{device} ran out of memory. Lower train.micro_batch_tokens (now {budgets.micro_batch_tokens:,}) or "
            f"rollout.cache_tokens ({budgets.cache_tokens:,}), or set train.activation_checkpointing=true, and run "
            f"the command again. ({first_line(error)})"
        ) from error
