"""The parts of a `Comparison`. Their fields are also the keys of `rollgrove compare --json`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class ComparedRun:
    """One argument of a comparison, with the scores of one evaluation."""

    name: str
    """The argument as the user wrote it."""
    path: Path
    step: int | None
    """The evaluated step. None for a run without an evaluation, and for a model that is not from a run."""
    status: str | None
    """How the run has ended, or `running`. None for a result folder of `rollgrove eval`."""
    scores: dict[str, Any]
    """The metrics that training logs under `eval/`, without that prefix, and those under `tasks/NAME/eval/`. Empty for
    a run without an evaluation."""


@dataclass(frozen=True)
class PairedDifference:
    """The mean difference between a run and the baseline, over the distinct prompts that both have scored."""

    run: str
    baseline: str
    metric: str
    """`reward` or `pass@1`."""
    dataset: str | None
    """The eval set, under its name in the baseline. None for all shared prompts of the task."""
    prompts: int
    baseline_mean: float
    run_mean: float
    difference: float
    """`run_mean - baseline_mean`."""
    low: float
    """The lower end of the 95% interval of `difference`."""
    high: float
    includes_zero: bool
    prompts_higher: int
    """The number of prompts on which the run scores higher than the baseline."""
    prompts_lower: int
    comparable: bool
    """False if the two were measured differently, so that the difference is not one between the models alone."""
    task: str | None = None
    """The task, under its name in the baseline if that has tasks. None for all tasks, and for runs without tasks."""
