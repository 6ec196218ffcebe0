"""Where a run starts: at its initial model, at the newest checkpoint in its folder, or at another run's checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from rollgrove.config import Config
from rollgrove.errors import InputError
from rollgrove.plan.budgets import MemoryBudgets
from rollgrove.plan.training_plan import Plan
from rollgrove.preflight.branch_source import BranchSource, model_changes
from rollgrove.preflight.earlier_runs import DataMatch
from rollgrove.preflight.inputs import RunInputs
from rollgrove.preflight.new_branch import NewBranch, plan_branch
from rollgrove.preflight.new_stage import new_stage_notices
from rollgrove.preflight.notices import resume_notices, start_notices
from rollgrove.preflight.user_code import UserCode
from rollgrove.runs.folder import Checkpoint, RunFolder
from rollgrove.runs.parent import Parent, read_parent
from rollgrove.runs.stage import Stage, read_stage, verify_initial_weights
from rollgrove.utils.text import pluralize


@dataclass(frozen=True)
class RunStart:
    plan: Plan
    checkpoint: Checkpoint | None
    earlier_budgets: MemoryBudgets | None
    """The memory budgets of the earlier steps. The run keeps them if it can, because they change float rounding."""
    notices: list[str]
    parent: Parent | None
    new_branch: NewBranch | None = None
    """Set if `checkpoint` is still the parent's, and has yet to be copied into the run's folder."""
    stage: Stage | None = None
    """Set if the run's initial weights are those of another run's checkpoint."""
    new_stage: BranchSource | None = None
    """Set if those weights have yet to be copied into the run's folder."""


def start_in_folder(
    plan: Plan, folder: RunFolder, inputs: RunInputs, data_match: DataMatch, user_code: UserCode
) -> RunStart:
    """Return the start of a run that resumes, or that begins at step 1 if `folder` has no checkpoint."""
    earlier_plan = folder.check(plan.config, data_match.stored_fingerprint)
    parent = read_parent(folder.read_run_info())
    if parent:
        plan = replace(plan, start=parent.branch_point)
    stage = _check_stage(folder, plan.config)
    checkpoint = folder.latest_checkpoint()
    if checkpoint and checkpoint.step > plan.steps:
        raise InputError(
            f"output is {folder.path}, which has already trained {pluralize(checkpoint.step, 'step')}, but "
            f"{plan.stop_reason} ends the run after {plan.steps}. Lengthen the run, or choose another output."
        )

    notices = start_notices(plan, folder, checkpoint, stage)
    if earlier_plan:
        notices += data_match.notices
        notices += user_code.change_notices(earlier_plan)
    if checkpoint:
        notices += checkpoint.notices
        notices += resume_notices(plan, inputs, folder, checkpoint.step)
    return RunStart(plan, checkpoint, _stored_budgets(earlier_plan, inputs), notices, parent, stage=stage)


def _check_stage(folder: RunFolder, config: Config) -> Stage | None:
    """Return the stage of the run in `folder`, if it is one. Raise unless its initial weights can be loaded."""
    run_info = folder.read_run_info()
    stage = read_stage(run_info)
    if run_info is None or stage is None:
        return None
    # Until the first step, `RunFolder.check` lets every setting change.
    other_model = model_changes(run_info["experiment"], config)
    if other_model:
        raise InputError(
            f"output is {folder.path}, which begins with {stage.describe()}, but {'; '.join(other_model)}. Undo that, "
            "or choose another output."
        )
    verify_initial_weights(folder.initial_weights, stage)
    return stage


def start_from_parent(source: BranchSource, inputs: RunInputs, data_match: DataMatch, user_code: UserCode) -> RunStart:
    """Return the start of a new branch, or of a new stage."""
    stage = source.stage_for(inputs.config)
    if stage:
        notices = new_stage_notices(source, inputs.config)
        return RunStart(inputs.plan(), None, None, notices, parent=None, stage=stage, new_stage=source)

    branch = plan_branch(source, inputs, data_match)
    parent_stage = read_stage(source.run_info)
    if parent_stage:
        verify_initial_weights(source.run.initial_weights, parent_stage)
    parent_plan = source.run_info["plan"]
    notices = [
        *branch.notices(),
        *data_match.notices,
        *user_code.change_notices(parent_plan),
        *source.checkpoint.notices,
        *resume_notices(branch.plan, inputs, source.run, source.checkpoint.step),
    ]
    budgets = _stored_budgets(parent_plan, inputs) if branch.has_same_workload else None
    return RunStart(branch.plan, branch.checkpoint, budgets, notices, branch.parent, branch, parent_stage)


def _stored_budgets(stored_plan: Mapping[str, Any] | None, inputs: RunInputs) -> MemoryBudgets | None:
    if stored_plan is None or stored_plan["device"] != str(inputs.hardware.device):
        return None
    return MemoryBudgets(**stored_plan["budgets"])
