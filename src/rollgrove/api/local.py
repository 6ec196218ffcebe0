"""What training and evaluation both do in the caller's process."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rollgrove.describe import plain_path_notice
from rollgrove.errors import RunError
from rollgrove.inputs import Inputs
from rollgrove.model.heap import keeping_freed_memory
from rollgrove.model.memory import Budgets, Footprint
from rollgrove.model.start import Start, load_start
from rollgrove.rollout.jobs import Vocabulary
from rollgrove.rollout.sampler import Workshop
from rollgrove.runs.console import Console
from rollgrove.text import first_line


def load_model(inputs: Inputs, footprint: Footprint, console: Console, *, here: bool) -> Start:
    longest = footprint.workload.longest_sequence
    start = load_start(inputs.source, inputs.adapter, inputs.hardware, longest, inputs.config.seed, here=here)
    if start.route.plain_reason and not footprint.plain_reason:
        console.note(f"notice  {plain_path_notice(start.route.plain_reason)}")
    return start


def workshop_for(inputs: Inputs, footprint: Footprint, budgets: Budgets) -> Workshop:
    return Workshop(Vocabulary(inputs.source.tokenizer, inputs.source.stop_ids), budgets, footprint.workload)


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
