"""TRL counts completions and updates. This is the same work in prompts and steps."""

import math
from dataclasses import dataclass
from fractions import Fraction

from rollgrove.compat.diagnostics import Diagnostics
from rollgrove.compat.trl.arguments import GRPOConfig
from rollgrove.utils.text import pluralize

_COUNTS = ("per_device_train_batch_size", "gradient_accumulation_steps", "num_generations", "num_iterations")


@dataclass(frozen=True)
class Rounds:
    """A step of ours is one round of generation."""

    prompts: int
    prompts_per_update: int
    passes: int
    pace: Fraction
    """How far a step takes TRL's `global_step`."""

    @property
    def updates(self) -> int:
        return math.ceil(self.prompts / self.prompts_per_update) * self.passes


def read_rounds(args: GRPOConfig, diagnostics: Diagnostics) -> Rounds:
    given = {name: getattr(args, name) for name in (*_COUNTS, "steps_per_generation", "generation_batch_size")}
    wrong = [n for n, v in given.items() if not (isinstance(v, int) and v > 0) and (n in _COUNTS or v is not None)]
    diagnostics.refusals += [
        f"{name} is {given[name]!r}, but it should be a whole number, at least 1." for name in wrong
    ]
    if wrong:
        return Rounds(1, 1, 1, Fraction(1))
    batch, accumulation, group, iterations = (given[name] for name in _COUNTS)
    update, drawn = batch * accumulation, batch * (args.steps_per_generation or accumulation)
    if args.steps_per_generation and args.generation_batch_size not in (None, drawn):
        diagnostics.refusals.append("generation_batch_size and steps_per_generation say different things. Remove one.")
    drawn = args.generation_batch_size or drawn

    pace = Fraction(drawn * iterations, update)
    if pace <= 1:  # one update takes several rounds, all from the same weights
        drawn = update = math.ceil(update / iterations)
        pace, passes = Fraction(1), 1
    else:
        passes = iterations if update <= drawn else math.ceil(pace)
    prompts = math.ceil(drawn / group)
    rounds = Rounds(prompts, min(prompts, math.ceil(update / group)), passes, pace)
    if drawn % group or drawn % batch:  # TRL has no such run, so there is no count of its own to keep
        rounds = Rounds(prompts, rounds.prompts_per_update, passes, Fraction(rounds.updates))
    if update % group or drawn % group or rounds.updates != pace:
        kept = f" One step counts as {float(pace):g} of TRL's, so the run sees as many prompts."
        groups = f"{pluralize(rounds.prompts_per_update, 'whole group')} of {group}"
        diagnostics.notices.append(
            f"an update of {pluralize(update, 'completion')} is rounded to {groups}."
            + kept * (rounds.pace != rounds.updates)
        )
    return rounds
