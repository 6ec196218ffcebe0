"""The checks before a trial (`rollgrove try`), which samples a run's first prompts on one device and trains nothing.

The run's folder, its workers and the memory for training are not checked. `rollgrove plan` does that.
"""

from dataclasses import dataclass

from rollgrove.config import Config, ConfigSource, Overrides, load_config
from rollgrove.config.load import load_for_trial
from rollgrove.errors import InputError
from rollgrove.plan.budgets import MemoryBudgets
from rollgrove.plan.training_plan import Plan
from rollgrove.preflight.describe_tasks import evaluation_task_lines
from rollgrove.preflight.fit_budgets import fit_budgets
from rollgrove.preflight.host_memory import check_training_host_memory
from rollgrove.preflight.inputs import RunInputs, load_inputs
from rollgrove.preflight.memory_estimate import MemoryEstimate
from rollgrove.preflight.user_objects import UserObjects
from rollgrove.runs.evaluations import TrainedWeights, find_trained_weights, select_weights
from rollgrove.utils.text import excerpt, format_labelled_lines, pluralize

DEFAULT_PROMPTS = 8
_DEFAULT_PROMPTS_PER_TASK = 4

_ONE_DEVICE = {
    "train.workers": 1,
    "rollout.workers": 0,
    "rollout.engine": "builtin",
    "rollout.max_staleness": 0,
    "cluster.address": None,
}
# These change nothing in a trial. They are accepted, so that one command line serves for `try` and for `train`.
_TRAINING_ONLY_PREFIXES = (
    "output",
    "train.",
    "critic.",
    "teacher.",
    "curriculum.",
    "eval.",
    "checkpoint.",
    "log.",
    "cluster.",
    "vllm.",
    "model.export_dtype",
    "reward.max_failure_rate",
    "data.drop_last",
    "algorithm.kl_",
    "algorithm.clip_",
    "algorithm.dual_clip",
    "algorithm.sapo_",
    "algorithm.reject_",
    "algorithm.entropy_coef",
    "algorithm.importance",
    "algorithm.aggregation",
)


@dataclass(frozen=True)
class TrialTarget:
    """The settings and the weights to try."""

    config: Config
    trained_weights: TrainedWeights | None
    prompts: int | None
    """The number of prompts that the user has asked for."""
    notices: list[str]


@dataclass(frozen=True)
class TrialSetup:
    """A trial that has passed its checks."""

    target: TrialTarget
    inputs: RunInputs
    plan: Plan
    """The plan of a run whose step 1 has the trial's prompts."""
    memory: MemoryEstimate
    budgets: MemoryBudgets
    notices: list[str]


def resolve_trial_target(
    source: ConfigSource | None, overrides: Overrides, user_objects: UserObjects, prompts: int | None
) -> TrialTarget:
    """Work out what to try. `source` is a config, a run, or one step of a run."""
    if prompts is not None and (type(prompts) is not int or prompts < 1):
        raise InputError(f"the number of prompts is {excerpt(prompts)}. Use a whole number of 1 or more.")
    trained = find_trained_weights(source)
    if trained:
        source = trained.run.path
    config, changed_keys = load_for_trial({} if source is None else source, overrides, user_objects.overrides)
    trained, config, notices = select_weights(trained, config, changed_keys, "try")

    placement_keys = config.changed(*_ONE_DEVICE)
    if placement_keys:
        notices.append(
            f"{placement_keys}: not used here. This command samples on one device, with the built-in sampler and no "
            "staleness, so its times are not those of the run."
        )
    unused_keys = changed_keys - {*_ONE_DEVICE, "train.micro_batch_tokens"}
    unused_keys = {key for key in unused_keys if key.startswith(_TRAINING_ONLY_PREFIXES)}
    if unused_keys:
        advice = " --prompts sets the number of prompts." if "train.prompts_per_step" in unused_keys else ""
        notices.append(f"{', '.join(sorted(unused_keys))}: no effect here, as nothing is trained or written.{advice}")
    return TrialTarget(config, trained, prompts, notices)


def prepare_trial(target: TrialTarget, user_objects: UserObjects) -> TrialSetup:
    """Load and check everything but the weights. Raises InputError."""
    # A prompt's place in the epoch decides its seed, so another step size leaves each group as it is in the run.
    tasks = target.config.tasks
    num_prompts = target.prompts or max(DEFAULT_PROMPTS, _DEFAULT_PROMPTS_PER_TASK * len(tasks))
    if num_prompts < len(tasks):
        raise InputError(f"--prompts is {num_prompts}, too few to try all {len(tasks)} tasks. Raise it.")
    equal_shares = {f"tasks.{task.name}.weight": 1.0 for task in tasks}  # A rare task must be tried too.
    config = load_config(target.config, _ONE_DEVICE, {"train.prompts_per_step": num_prompts}, equal_shares)
    run = target.trained_weights.run.path if target.trained_weights else None
    inputs = load_inputs(config, user_objects, training=True, run=run)
    plan = inputs.plan()
    host_memory = check_training_host_memory(plan, num_eval_prompts=0, starts_ray=False)
    memory = inputs.sampling_memory(inputs.estimate_memory(plan.prompts_per_step, plan.generated_per_prompt).workload)
    budgets = fit_budgets(config, memory, inputs.hardware)

    notices = [*target.notices, *inputs.notices, *host_memory.notices(), *memory.capabilities.notices]
    if target.prompts and target.prompts > plan.prompts:
        rows = pluralize(plan.prompts, "prompt")
        if tasks:
            notices.append(f"the tasks have only {rows} together, so only that many are drawn.")
        else:
            notices.append(f"data.train has only {rows}, and each is sampled once.")
    return TrialSetup(target, inputs, plan, memory, budgets, notices)


def describe_trial(setup: TrialSetup) -> str:
    inputs = setup.inputs
    plan = setup.plan
    weights = setup.target.trained_weights
    model = f"{weights.run.path} after step {weights.step}" if weights else inputs.model_source.path
    config = inputs.config
    sampling = f"the first {plan.prompts_per_step:,} of the run's {pluralize(plan.prompts, 'prompt')}"
    if config.tasks:
        sampling += " (from all tasks in turn)"
    if not config.is_sft:
        sampling += (
            f" × {pluralize(plan.generated_per_prompt, 'vote' if config.ttrl else 'sample')} of up to "
            f"{pluralize(config.max_new_tokens, 'token')}, at temperature {config.rollout.temperature:g}"
        )
    lines = [
        ("model", f"{model}, on {inputs.hardware.device} in {inputs.hardware.precision}"),
        ("rows" if config.is_sft else "sample", sampling),
        *(line for task in inputs.tasks for line in evaluation_task_lines(task)),
        *(("notice", notice) for notice in setup.notices),
    ]
    return format_labelled_lines(lines)
