"""The check of `checkpoint.keep_best` before weights load, and what `rollgrove plan` says about the checkpoints."""

from rollgrove.config import Config
from rollgrove.errors import InputError
from rollgrove.orchestrator.callbacks import TrainerCallback
from rollgrove.plan.training_plan import Plan
from rollgrove.preflight.inputs import RunInputs
from rollgrove.preflight.metric_names import find_metric_names
from rollgrove.runs.best import comparable_steps, read_intact_best, select_best
from rollgrove.runs.folder import Checkpoint, RunFolder
from rollgrove.utils.text import LabelledLines, did_you_mean, excerpt, pluralize


def check_best_metric(inputs: RunInputs, callback: TrainerCallback) -> None:
    """Raise if the run will never log the metric that `checkpoint.keep_best` names."""
    rule = inputs.config.checkpoint.best_metric
    if rule is None or rule.name in callback.extra_eval_metrics:
        return
    names = find_metric_names(inputs)
    if rule.name in names:
        return

    start = f"checkpoint.keep_best is {excerpt(inputs.config.checkpoint.keep_best)}, but"
    training = ", ".join(names.training)
    if rule.is_from_evaluation and not inputs.eval_datasets:
        raise InputError(
            f"{start} data.eval is not set, so nothing is evaluated. Set data.eval, or use a metric of the training "
            f"steps: {training}."
        )
    # A name without its prefix, such as `reward`, most likely means the eval score.
    hint = did_you_mean(f"eval/{rule.name}" if f"eval/{rule.name}" in names else rule.name, names.all())
    lines = [f"{start} this run logs no such metric, so no step would be kept.{hint} Use one of these:"]
    if names.evaluation:
        lines.append(f"  In evaluations: {', '.join(names.evaluation)}")
    if names.subsets:
        lines.append(f"  One of {', '.join(names.subsets)}, followed by /{', /'.join(names.scores)}")
    lines.append(f"  In training steps: {training}")
    raise InputError("\n".join(lines))


def checkpoint_lines(config: Config) -> LabelledLines:
    """Return the plan's line about `checkpoint.keep_best` and `checkpoint.save_model`, if one of them is set."""
    options = config.checkpoint
    parts = []
    if options.best_metric:
        others = "all regular checkpoints"
        if options.keep:
            others = "the newest checkpoint" if options.keep == 1 else f"the newest {options.keep:,} checkpoints"
        parts.append(f"the best step, with {options.best_metric.in_words}, beside {others}")
    if options.save_model:
        parts.append("a Hugging Face folder in each checkpoint")
    return [("keep", "; ".join(parts))] if parts else []


def best_notices(
    plan: Plan, inputs: RunInputs, folder: RunFolder, checkpoint: Checkpoint | None, callback: TrainerCallback
) -> list[str]:
    rule = plan.config.checkpoint.best_metric
    notices = []
    if checkpoint:
        notices += _resume_notices(plan, inputs, folder, checkpoint.step)
    elif not callback.schedules_evaluations:
        notices += _schedule_notices(plan)
    if rule and not rule.is_from_evaluation:
        notice = (
            f"checkpoint.keep_best compares {rule.name}, which each step measures on its own prompts and before its "
            "update. The checkpoint has the weights after that update"
        )
        if plan.config.rollout.max_staleness:
            notice += f", and the samples may be {pluralize(plan.config.rollout.max_staleness, 'step')} older still"
        notices.append(f"{notice}. A metric under eval/ measures the checkpoint itself.")
    return notices


def _schedule_notices(plan: Plan) -> list[str]:
    """Return a notice if the plan's evaluations leave `checkpoint.keep_best` only one new step to choose."""
    rule = plan.config.checkpoint.best_metric
    every = plan.config.eval.every
    start = plan.start.step
    num_steps = plan.steps - start
    if rule is None or not rule.is_from_evaluation or num_steps == 1:
        return []
    if every and (start // every + 1) * every < plan.steps:
        return []
    step = "the only new one" if start else "the only one"
    return [
        f"eval.every is {every}, so the last step is {step} that checkpoint.keep_best can choose. Set eval.every "
        f"to a number from 1 to {num_steps - 1:,}."
    ]


def _resume_notices(plan: Plan, inputs: RunInputs, folder: RunFolder, finished_steps: int) -> list[str]:
    """Return notices if a resumed run loses its best step, or can't choose from all of its earlier steps."""
    rule = plan.config.checkpoint.best_metric
    saved_steps = {step for step, _ in folder.list_steps("checkpoints") if step <= finished_steps}
    stored = read_intact_best(folder.path)
    notices = []
    if stored and stored.step not in saved_steps:
        notices.append(f"step {stored.step} was the best step, but its checkpoint is missing or damaged.")
        stored = None
    if stored and stored.rule != rule:
        now = f"now asks for {rule.in_words}" if rule else "is no longer set"
        notices.append(
            f"step {stored.step} was kept for {stored.rule.in_words}, but checkpoint.keep_best {now}. That checkpoint "
            "may be removed at the next save. To keep its weights, export it first."
        )
    if rule is None:
        return notices

    history = [record for record in folder.history(skip_damaged=True) if 0 < record["step"] <= finished_steps]
    steps = comparable_steps(rule, history, stored, plan.start.step)
    best = select_best(steps, saved_steps)
    best_of_all = select_best(steps)
    is_other_evaluation = best is not None and best.test_id is not None and best.test_id != inputs.comparison_id
    if best and is_other_evaluation:
        notices.append(
            f"step {best.step} is the best by the earlier evaluation, whose scores can't be compared with new ones. "
            "The next step that is evaluated replaces it. To keep its weights, export it first."
        )
    elif best_of_all and best_of_all != best:
        notices.append(
            f"step {best_of_all.step} has {rule.in_words} so far, {best_of_all.value:.4g}, but no checkpoint. The best "
            "step is selected from the steps that have one, and from those to come."
        )
    return notices
