"""What a new branch (`train --from`) takes over from its parent, and the lines of the plan that say so."""

import itertools
import math
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from rollgrove.checkpoint.state import CheckpointReader
from rollgrove.config import FROM_PYTHON, Config
from rollgrove.config.tasks import key_within_task
from rollgrove.config.yaml_text import parse_yaml
from rollgrove.data.dataset import PromptDataset
from rollgrove.errors import InputError
from rollgrove.orchestrator.curriculum import STATE_KEY as CURRICULUM_STATE
from rollgrove.plan.epochs import BranchPoint, DataPosition, Epochs
from rollgrove.plan.task_mix import continue_mix
from rollgrove.plan.training_plan import Plan
from rollgrove.preflight.branch_source import BranchSource
from rollgrove.preflight.earlier_runs import DataMatch, EarlierRun
from rollgrove.runs.folder import Checkpoint
from rollgrove.runs.parent import Parent, read_parent
from rollgrove.utils.redaction import HIDDEN

# These settings change the tokens of the prompts, and so the data's fingerprint, but not which rows there are.
_RENDERING_KEYS = ("data.prompt_template", "data.system_prompt", "data.chat_template", "data.answer_", "episode.tools")
# These settings change how much memory a step needs.
_WORKLOAD_KEYS = ("rollout.samples_", "rollout.max_", "train.prompts_per_step", "ttrl", "episode", "algorithm.name")
# These settings change which samples pass.
_PASS_RATE_KEYS = ("reward.functions", "ttrl", "episode.", "rollout.max_new_tokens", "rollout.stop")
_OTHER_MODEL_KEYS = ("teacher", "algorithm.kl_reference", "critic.path")
# The number of the parent's saved samples whose prompts are compared with the branch's data.
_COMPARED_SAMPLES = 1000


@dataclass(frozen=True)
class NewBranch:
    source: BranchSource
    plan: Plan
    has_same_prompts: bool
    """Whether the training prompts are the parent's, token for token."""
    has_same_rows: bool
    """Whether the training data has the parent's rows, even if they are rendered differently."""

    @property
    def parent(self) -> Parent:
        return Parent(str(self.source.run.path), self.plan.start)

    @property
    def checkpoint(self) -> Checkpoint:
        """The parent's checkpoint, with the state of the training loop that still holds for the branch."""
        checkpoint = self.source.checkpoint
        # Another extractor may write the same answer differently, which would look like a vote that has moved.
        has_same_votes = self.has_same_prompts and not self._changes("ttrl.extractor", "reward.functions")
        first_votes = checkpoint.state.get("first_votes", []) if has_same_votes else []
        state = {"pending_visits": [], "first_votes": first_votes}
        if self._keeps_pass_rates:
            state[CURRICULUM_STATE] = checkpoint.state[CURRICULUM_STATE]
        return replace(checkpoint, state=state)

    @property
    def _keeps_pass_rates(self) -> bool:
        both_have_them = self.plan.config.curriculum is not None and CURRICULUM_STATE in self.source.checkpoint.state
        is_judged_anew = any(key_within_task(key).startswith(_PASS_RATE_KEYS) for key in self.source.changes)
        return both_have_them and self.has_same_prompts and "tasks" not in self.source.changes and not is_judged_anew

    @property
    def has_same_workload(self) -> bool:
        """Whether the parent's memory budgets suit the branch. With them, it also has the parent's float rounding."""
        return self.has_same_prompts and not self._changes(*_WORKLOAD_KEYS, *_OTHER_MODEL_KEYS)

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
        if start.position and self._changes("seed", "data.shuffle"):
            notices.append(
                f"a new {' and '.join(self._changes('seed', 'data.shuffle'))} can change the order of the prompts in "
                "the middle of an epoch. This epoch then repeats some prompts and skips others."
            )
        if self._changes("train.warmup_steps") and plan.warmup and not plan.is_in_warmup(start.step + 1):
            notices.append(f"train.warmup_steps: no effect. It counts from step 1, and is over at step {start.step}.")
        critic_warmup = plan.config.critic.warmup_steps
        if self._changes("critic.warmup_steps") and 0 < critic_warmup <= start.step - start.critic_step:
            notices.append("critic.warmup_steps: no effect. The parent's critic has already trained for that long.")

        inside_parent = f"{self.source.run.path}{os.sep}"
        keys = [key for key, value in plan.config.flat().items() if inside_parent in str(value)]
        if keys:
            notices.append(f"{', '.join(keys)} refers to files in the parent's folder. Move them before you delete it.")
        return notices

    def _changes(self, *prefixes: str) -> list[str]:
        return [key for key in self.source.changes if key.startswith(prefixes)]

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
        if not self.has_same_rows:
            return "the training data is new, and starts at its first row"
        return f"the data goes on in epoch {start.epoch + 1}, at prompt {start.position + 1:,} of {self.plan.prompts:,}"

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


def plan_branch(source: BranchSource, config: Config, data_match: DataMatch) -> NewBranch:
    """Decide what carries over. `data_match` compares the branch's training data with the parent's."""
    parent_plan = source.run_info["plan"]
    grandparent = read_parent(source.run_info)
    parent_start = grandparent.branch_point if grandparent else BranchPoint()
    step = source.checkpoint.step
    has_critic = CheckpointReader(source.checkpoint.path).has_critic
    if has_critic and config.algorithm.has_critic and "critic.path" in source.changes:
        raise InputError(
            f"a branch goes on training its parent's critic, but {source.changes['critic.path']}. Undo that, or write "
            "the checkpoint as a model with `rollgrove export`, and start a new run with it as model.path."
        )

    has_same_prompts = data_match.stored_fingerprint == parent_plan["data_fingerprint"]
    has_same_rows = has_same_prompts or _has_parents_rows(source, config, data_match.dataset)
    data_position = DataPosition(0, 0)
    if has_same_rows:
        drop_last = source.run_info["experiment"]["data.drop_last"]
        parent_epochs = Epochs(parent_plan["prompts"], parent_plan["prompts_per_step"], drop_last, parent_start)
        data_position = parent_epochs.first_prompt_of(step + 1)

    start = BranchPoint(
        step=step,
        epoch=data_position.epoch,
        position=data_position.position,
        critic_step=parent_start.critic_step if has_critic else step,
        keeps_kl_coef=_keeps_kl_coef(source.run_info["experiment"], config),
    )
    if has_same_rows and config.tasks and source.run_info["experiment"].get("tasks"):
        experiment = source.run_info["experiment"]
        parent_weights = {name: experiment[f"tasks.{name}.weight"] for name in experiment["tasks"]}
        start = continue_mix(start, config, parent_start, parent_weights, parent_epochs.prompts_drawn_until(step))
    num_rows = Counter(prompt.task for prompt in data_match.dataset)
    plan = Plan(config, len(data_match.dataset), start, tuple(num_rows[task.name] for task in config.tasks))
    if plan.steps <= step:
        raise InputError(
            f"the branch would train nothing: it begins after step {step}, and {plan.stop_reason} counts its parent's "
            f"training too. Set train.steps to the total, such as train.steps={step + 10} for 10 more steps."
        )
    return NewBranch(source, plan, has_same_prompts, has_same_rows)


def _has_parents_rows(source: BranchSource, config: Config, dataset: PromptDataset) -> bool:
    """Return whether data with another fingerprint has the parent's rows, which a new setting reads differently."""
    parent_plan = source.run_info["plan"]
    renders_differently = any(key.startswith(_RENDERING_KEYS) for key in source.changes)
    # The answers are read only if a reward takes them, and TTRL removes them from the rows.
    parent_answers = parent_plan.get("answer_columns", dataset.answer_columns)
    reads_other_answers = "ttrl" in source.changes or parent_answers != dataset.answer_columns
    if not (renders_differently or reads_other_answers) or len(dataset) != parent_plan["prompts"]:
        return False

    parent = EarlierRun(source.run, source.run_info["experiment"], parent_plan)
    samples = itertools.islice(parent.samples(), _COMPARED_SAMPLES)
    texts = {sample["row_index"]: sample["prompt"] for sample in samples if HIDDEN not in sample["prompt"]}
    if texts and "data.prompt_template" not in source.changes:  # A sample's prompt has the template filled in.
        return texts == {prompt.row_index: prompt.text for prompt in dataset if prompt.row_index in texts}
    return _has_parents_files(source, config)


def _has_parents_files(source: BranchSource, config: Config) -> bool:
    path = source.run.path / "config.yaml"
    parent_files = parse_yaml(path.read_text("utf-8"), str(path))["data"]["train"] if path.exists() else None
    return parent_files == list(config.data.train) and FROM_PYTHON not in config.data.train


def _keeps_kl_coef(parent_experiment: Mapping[str, Any], config: Config) -> bool:
    """Only an adaptive coefficient carries over, and a new `algorithm.kl_coef` replaces that too."""
    is_adaptive = bool(parent_experiment["algorithm.kl_target"] and config.algorithm.kl_target)
    return is_adaptive and parent_experiment["algorithm.kl_coef"] == config.algorithm.kl_coef
