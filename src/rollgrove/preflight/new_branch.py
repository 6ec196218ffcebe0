"""What a new branch (`train --from`) takes over from its parent, and the lines of the plan that say so."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from rollgrove.checkpoint.state import CheckpointReader
from rollgrove.config import Config
from rollgrove.config.tasks import task_metric_prefix
from rollgrove.errors import InputError
from rollgrove.orchestrator.curriculum import STATE_KEY as CURRICULUM_STATE
from rollgrove.plan.epochs import BranchPoint, DataPosition, Epochs
from rollgrove.plan.task_mix import continue_mix
from rollgrove.plan.training_plan import Plan
from rollgrove.preflight.branch_data import DataChange, compare_data
from rollgrove.preflight.branch_source import BranchSource
from rollgrove.preflight.earlier_runs import DataMatch
from rollgrove.preflight.inputs import RunInputs
from rollgrove.runs.folder import Checkpoint
from rollgrove.runs.parent import Parent, read_parent

# These settings change how much memory a step needs.
_WORKLOAD_KEYS = ("rollout.samples_", "rollout.max_", "train.prompts_per_step", "ttrl", "episode", "algorithm.name")
# These settings change which samples pass.
_PASS_RATE_KEYS = ("reward.functions", "ttrl", "episode.", "rollout.max_new_tokens", "rollout.stop")
_OTHER_MODEL_KEYS = ("teacher", "algorithm.kl_reference", "critic.path")


@dataclass(frozen=True)
class NewBranch:
    source: BranchSource
    plan: Plan
    data_changes: Mapping[str | None, DataChange]
    """What has changed in the training data of each task."""

    @property
    def has_same_prompts(self) -> bool:
        """Whether the training prompts are the parent's, token for token and in the same order of tasks."""
        return set(self.data_changes.values()) == {DataChange.NONE} and "tasks" not in self.source.changes

    @property
    def has_same_rows(self) -> bool:
        return _has_same_rows(self.source, self.data_changes)

    @property
    def parent(self) -> Parent:
        return Parent(str(self.source.run.path), self.plan.start)

    @property
    def checkpoint(self) -> Checkpoint:
        """The parent's checkpoint, with the state of the training loop that still holds for the branch."""
        checkpoint = self.source.checkpoint
        state: dict[str, Any] = {"pending_visits": []}
        for task in self.data_changes:
            key = f"{task_metric_prefix(task)}first_votes"
            state[key] = checkpoint.state.get(key, []) if self._keeps_first_votes(task) else []
        if self._keeps_pass_rates:
            state[CURRICULUM_STATE] = checkpoint.state[CURRICULUM_STATE]
        return replace(checkpoint, state=state)

    def _keeps_first_votes(self, task: str | None) -> bool:
        # Another extractor may write the same answer differently, which would look like a vote that has moved.
        votes_anew = self.source.changed("ttrl.extractor", "reward.functions", task=task)
        return self.has_same_rows and self.data_changes[task] is DataChange.NONE and not votes_anew

    @property
    def _keeps_pass_rates(self) -> bool:
        both_have_them = self.plan.config.curriculum is not None and CURRICULUM_STATE in self.source.checkpoint.state
        return both_have_them and self.has_same_prompts and not self.source.changed(*_PASS_RATE_KEYS)

    @property
    def has_same_workload(self) -> bool:
        """Whether the parent's memory budgets suit the branch. With them, it also has the parent's float rounding."""
        return self.has_same_prompts and not self.source.changed(*_WORKLOAD_KEYS, *_OTHER_MODEL_KEYS)

    def describe(self) -> list[str]:
        """Return the plan's lines about what carries over and what changes."""
        phrases = list(self.source.changes.values())
        if not self.has_same_rows:
            phrases.append("the training data")
        changes = "; ".join(phrases)
        return [
            self._describe_tensors(),
            self._describe_data(),
            *self._describe_curriculum(),
            *self._describe_learning_rate(),
            f"changed: {changes}" if changes else "no setting of the experiment is changed",
        ]

    def notices(self) -> list[str]:
        plan = self.plan
        start = plan.start
        notices = []
        order_keys = self.source.changed("seed", "data.shuffle")
        if order_keys and (start.position or start.task_draws):
            notices.append(
                f"a new {' and '.join(order_keys)} can change the order of the prompts in the middle of an epoch. This "
                "epoch then repeats some prompts and skips others."
            )
        if self.source.changed("train.warmup_steps") and plan.warmup and not plan.is_in_warmup(start.step + 1):
            notices.append(f"train.warmup_steps: no effect. It counts from step 1, and is over at step {start.step}.")
        critic_warmup = plan.config.critic.warmup_steps
        if self.source.changed("critic.warmup_steps") and 0 < critic_warmup <= start.step - start.critic_step:
            notices.append("critic.warmup_steps: no effect. The parent's critic has already trained for that long.")
        return notices + self.source.dependency_notices(plan.config)

    def _describe_tensors(self) -> str:
        config = self.plan.config
        start = self.plan.start
        text = "the weights and the optimizer state carry over"
        if config.algorithm.has_critic:
            is_new = start.critic_step == start.step
            origin = "from critic.path" if config.critic.path else "with a value head of zeros"
            text += f"; the critic is new, {origin}" if is_new else ", also the critic's"
        if config.algorithm.kl_reference:
            text += f"; the KL reference is {config.algorithm.kl_reference}"
        elif "algorithm.kl_reference" in self.source.changes and config.algorithm.kl_coef:
            text += "; the KL reference is now the model from before step 1"
        elif config.algorithm.kl_coef:
            text += "; the KL reference is still the model from before step 1"
        if start.keeps_kl_coef:
            text += ", and the adaptive KL coefficient carries over"
        return text

    def _describe_data(self) -> str:
        start = self.plan.start
        if not self.has_same_rows and start.task_draws:
            return self._describe_changed_mix()
        if not self.has_same_rows:
            return "the training data is new, and starts at its first row"
        return f"the data goes on in epoch {start.epoch + 1}, at prompt {start.position + 1:,} of {self.plan.prompts:,}"

    def _describe_changed_mix(self) -> str:
        kept = self.plan.start.task_draws
        new = [task.name for task in self.plan.config.tasks if task.name not in kept]
        text = f"the data of {', '.join(kept)} goes on with its next row"
        if new:
            text += f"; the data of {', '.join(new)} is new, and starts at its first row"
        return f"{text}; train.epochs counts from here"

    def _describe_curriculum(self) -> list[str]:
        if self._keeps_pass_rates:
            return ["the curriculum's pass rates carry over"]
        return ["the curriculum measures all pass rates anew"] if self.plan.config.curriculum else []

    def _describe_learning_rate(self) -> list[str]:
        step = self.plan.start.step
        earlier_rate = self.source.checkpoint.metrics.get("lr")
        if earlier_rate is None or any(math.isclose(earlier_rate, self.plan.lr(each)) for each in (step, step + 1)):
            return []
        return [
            f"the learning rate goes from {earlier_rate:.3g} in step {step} to {self.plan.lr(step + 1):.3g} in step "
            f"{step + 1}"
        ]


def plan_branch(source: BranchSource, inputs: RunInputs, data_match: DataMatch) -> NewBranch:
    """Decide what carries over. `data_match` compares the branch's training data with the parent's."""
    config = inputs.config
    grandparent = read_parent(source.run_info)
    parent_start = grandparent.branch_point if grandparent else BranchPoint()
    step = source.checkpoint.step
    has_critic = CheckpointReader(source.checkpoint.path).has_critic
    if has_critic and config.algorithm.has_critic and "critic.path" in source.changes:
        raise InputError(
            f"a branch goes on training its parent's critic, but {source.changes['critic.path']}. Undo that, or write "
            "the checkpoint as a model with `rollgrove export`, and start a new run with it as model.path."
        )

    data_changes = compare_data(source, inputs, data_match)
    parent_plan = source.run_info["plan"]
    drop_last = source.run_info["experiment"]["data.drop_last"]
    parent_epochs = Epochs(parent_plan["prompts"], parent_plan["prompts_per_step"], drop_last, parent_start)
    data_position = DataPosition(0, 0)
    if _has_same_rows(source, data_changes):
        data_position = parent_epochs.first_prompt_of(step + 1)

    start = BranchPoint(
        step=step,
        epoch=data_position.epoch,
        position=data_position.position,
        critic_step=parent_start.critic_step if has_critic else step,
        keeps_kl_coef=_keeps_kl_coef(source.run_info["experiment"], config),
    )
    kept_tasks = [task for task, change in data_changes.items() if task and change is not DataChange.ROWS]
    if kept_tasks:
        experiment = source.run_info["experiment"]
        parent_weights = {name: experiment[f"tasks.{name}.weight"] for name in experiment["tasks"]}
        start = continue_mix(start, config, parent_start, parent_weights, parent_epochs.prompts_drawn_until(step))
        start = replace(start, task_draws={name: start.task_draws[name] for name in kept_tasks})
    plan = replace(inputs.plan(), start=start)
    if plan.steps <= step:
        raise InputError(
            f"the branch would train nothing: it begins after step {step}, and {plan.stop_reason} counts its parent's "
            f"training too. Set train.steps to the total, such as train.steps={step + 10} for 10 more steps."
        )
    return NewBranch(source, plan, data_changes)


def _has_same_rows(source: BranchSource, data_changes: Mapping[str | None, DataChange]) -> bool:
    """Return whether the training data has all of the parent's rows and no others, however they are rendered."""
    parent_tasks = source.run_info["experiment"].get("tasks") or [None]
    return set(parent_tasks) == set(data_changes) and DataChange.ROWS not in data_changes.values()


def _keeps_kl_coef(parent_experiment: Mapping[str, Any], config: Config) -> bool:
    """Only an adaptive coefficient carries over, and a new `algorithm.kl_coef` replaces that too."""
    is_adaptive = bool(parent_experiment["algorithm.kl_target"] and config.algorithm.kl_target)
    return is_adaptive and parent_experiment["algorithm.kl_coef"] == config.algorithm.kl_coef
