"""Converting TRL's batch sizes to rollgrove's.

TRL counts completions, and its `global_step` counts optimizer updates. rollgrove counts prompts, each with a whole
group of completions. One rollgrove step generates one batch, and then makes all the updates on that batch.

A notice is an informational line that is printed before the run.
"""

import math
from dataclasses import dataclass, replace
from fractions import Fraction

from rollgrove.compat.diagnostics import Diagnostics
from rollgrove.compat.trl.arguments import GRPOConfig
from rollgrove.utils.text import pluralize

_REQUIRED_COUNTS = ("per_device_train_batch_size", "gradient_accumulation_steps", "num_generations", "num_iterations")
_OPTIONAL_COUNTS = ("steps_per_generation", "generation_batch_size")


@dataclass(frozen=True)
class BatchSizes:
    """The size of one rollgrove step."""

    prompts_per_step: int
    prompts_per_update: int
    passes: int
    """The number of passes over the step's samples."""
    trl_steps_per_step: Fraction
    """The amount by which one rollgrove step advances TRL's `global_step`."""

    @property
    def updates_per_step(self) -> int:
        return math.ceil(self.prompts_per_step / self.prompts_per_update) * self.passes


def convert_batch_sizes(args: GRPOConfig, diagnostics: Diagnostics) -> BatchSizes:
    """Return the batch sizes for `args`, rounded up to whole groups. Add errors and notices to `diagnostics`."""
    if not _check_counts(args, diagnostics):
        # Any valid sizes will do: they let the translation go on, so that all errors are reported together.
        return BatchSizes(prompts_per_step=1, prompts_per_update=1, passes=1, trl_steps_per_step=Fraction(1))

    # These four sizes are in completions.
    group_size = args.num_generations
    micro_batch_size = args.per_device_train_batch_size
    update_size = micro_batch_size * args.gradient_accumulation_steps
    generation_size = micro_batch_size * (args.steps_per_generation or args.gradient_accumulation_steps)
    if args.steps_per_generation and args.generation_batch_size not in (None, generation_size):
        diagnostics.refusals.append(
            f"generation_batch_size is {args.generation_batch_size}, but steps_per_generation gives a generation batch "
            f"of {generation_size}. Remove one of the two."
        )
    generation_size = args.generation_batch_size or generation_size

    trl_steps = Fraction(generation_size * args.num_iterations, update_size)
    if trl_steps <= 1:
        # One TRL update uses one or more generation batches. All come from the same weights, so they form one step.
        update_size = math.ceil(update_size / args.num_iterations)
        generation_size = update_size
        trl_steps = Fraction(1)
        passes = 1
    elif update_size <= generation_size:
        passes = args.num_iterations
    else:
        passes = math.ceil(trl_steps)

    prompts_per_step = math.ceil(generation_size / group_size)
    prompts_per_update = min(prompts_per_step, math.ceil(update_size / group_size))
    sizes = BatchSizes(prompts_per_step, prompts_per_update, passes, trl_steps)
    if generation_size % group_size or generation_size % micro_batch_size:
        # TRL rejects these sizes, so there is no TRL step count to match. `global_step` counts rollgrove's updates.
        sizes = replace(sizes, trl_steps_per_step=Fraction(sizes.updates_per_step))

    if update_size % group_size or generation_size % group_size or sizes.updates_per_step != trl_steps:
        diagnostics.notices.append(_rounding_notice(sizes, update_size, group_size))
    return sizes


def _check_counts(args: GRPOConfig, diagnostics: Diagnostics) -> bool:
    """Return whether all batch arguments are positive integers. Add an error for each one that is not."""
    is_valid = True
    for name in (*_REQUIRED_COUNTS, *_OPTIONAL_COUNTS):
        value = getattr(args, name)
        if value is None and name in _OPTIONAL_COUNTS:
            continue
        if not (isinstance(value, int) and value > 0):
            diagnostics.refusals.append(f"{name} is {value!r}, but it must be an integer of at least 1.")
            is_valid = False
    return is_valid


def _rounding_notice(sizes: BatchSizes, update_size: int, group_size: int) -> str:
    groups = pluralize(sizes.prompts_per_update, "whole group")
    notice = f"an update of {pluralize(update_size, 'completion')} is rounded to {groups} of {group_size}."
    if sizes.trl_steps_per_step != sizes.updates_per_step:
        notice += (
            f" Each step advances global_step by {float(sizes.trl_steps_per_step):g}, so the run sees as many prompts "
            "as it would under TRL."
        )
    return notice
