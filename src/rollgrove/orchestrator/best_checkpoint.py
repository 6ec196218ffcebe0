"""The part of the loop that applies `checkpoint.keep_best`. runs/best.py has the rules for selecting the step."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from rollgrove.config.best_metric import BestMetric
from rollgrove.errors import InputError
from rollgrove.orchestrator.checkpoint_manager import CheckpointManager
from rollgrove.runs.best import comparable_steps, read_intact_best, records_for, remove_best, select_best, write_best
from rollgrove.types import JsonRecord
from rollgrove.utils.text import did_you_mean

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BestCheckpoint:
    """Keeps best.json and the best step's checkpoint up to date. `history` is the run's metrics records."""

    checkpoint_manager: CheckpointManager
    parent_step: int
    """The step after which a branch began. It is 0 for other runs."""

    @property
    def _rule(self) -> BestMetric | None:
        return self.checkpoint_manager.config.checkpoint.best_metric

    async def start(self, history: Sequence[JsonRecord]) -> None:
        """Select again at the start of a run: the metric may be another one, or a kill may have come in between."""
        if self._rule is None:
            remove_best(self.checkpoint_manager.folder.path)  # It would go on naming the best of the earlier steps.
        else:
            await self._select(self._rule, history)

    async def after_step(self, history: Sequence[JsonRecord]) -> None:
        """Save the step that has just been logged, if it is the best so far."""
        rule = self._rule
        if rule is None:
            return
        if rule.name in history[-1]:
            await self._select(rule, history)
        else:
            _check_metric_is_logged(rule, records_for(rule, history, self.parent_step))

    async def _select(self, rule: BestMetric, history: Sequence[JsonRecord]) -> None:
        manager = self.checkpoint_manager
        folder = manager.folder
        stored = read_intact_best(folder.path)
        available = {step for step, _ in folder.list_steps("checkpoints")}
        if manager.unsaved_step is not None:
            available.add(manager.unsaved_step)

        best = select_best(comparable_steps(rule, history, stored, self.parent_step), available)
        if best is None:
            # The best by an earlier metric stays until the new one has selected a step, which a typo never does.
            return
        if best.step == manager.unsaved_step:
            await manager.save(only_as_best=True)
        if best != stored:
            logger.info("step %d is the best so far, with %s %g", best.step, best.metric, best.value)
            write_best(folder.path, best)
        # After a change of the metric, the earlier best stays until the next save. So the change can be undone.
        if stored and stored.rule == rule:
            await folder.prune_checkpoints(manager.config.checkpoint.keep)


def _check_metric_is_logged(rule: BestMetric, history: Sequence[JsonRecord]) -> None:
    """Raise if the first record that should have the metric lacks it.

    The preflight checks know most names. But only a result shows the fields of a reward function, for example.
    """
    if not history:
        return
    record = history[-1]
    if rule.is_from_evaluation:
        if "eval/test_id" not in record:
            return
        # A value from other eval data or rewards does not show that the present ones give the metric.
        history = [earlier for earlier in history if earlier.get("eval/test_id") == record["eval/test_id"]]
    elif rule.name.startswith("tasks/"):
        task = rule.name.split("/")[1]
        if f"tasks/{task}/prompts" not in record:  # The step drew no prompt of that task.
            return
    if any(rule.name in earlier for earlier in history):
        return
    names = [name for name in record if name != "step" and name.startswith("eval/") == rule.is_from_evaluation]
    source = f"the evaluation of step {record['step']}" if rule.is_from_evaluation else f"step {record['step']}"
    raise InputError(
        f"checkpoint.keep_best is {rule.name}, but {source} has no such metric, so no step would be kept."
        f"{did_you_mean(rule.name, names)} Use one of these, or make the reward function return that field for every "
        f"sample: {', '.join(names)}."
    )
