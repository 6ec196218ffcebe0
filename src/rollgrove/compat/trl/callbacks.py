"""Turning the events of a rollgrove run into TRL's callback events, `state` and `log_history`.

In this file, `step` is a rollgrove step, which generates one batch and makes all the updates on it. `global_step` is
TRL's counter of updates. `TrainerCallback` is rollgrove's callback class, not the one in `transformers`.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any, cast

from transformers import DefaultFlowCallback, TrainerControl, TrainerState
from transformers.trainer_callback import CallbackHandler

from rollgrove.compat.trl.arguments import GRPOConfig
from rollgrove.compat.trl.best_model import restore_best_state
from rollgrove.compat.trl.changes import ChangeLog, Watch
from rollgrove.compat.trl.checkpoints import OutputDir
from rollgrove.compat.trl.metrics import RUN_METRIC_PREFIX, count_tokens, sample_metrics, update_metrics
from rollgrove.compat.trl.model_sync import ModelSync
from rollgrove.compat.trl.models import UserModel
from rollgrove.compat.trl.shims import OptimizerShim, SchedulerShim, snapshot_shims
from rollgrove.config.best_metric import is_score
from rollgrove.errors import RunError
from rollgrove.model.weights import WeightSource
from rollgrove.orchestrator.callbacks import TrainerCallback
from rollgrove.orchestrator.metrics import mean
from rollgrove.plan.placement import Placement
from rollgrove.plan.training_plan import Plan
from rollgrove.runs.folder import Checkpoint, RunFolder
from rollgrove.types import Group, Metrics
from rollgrove.utils.runtime import on_callers_thread

_CONTROL_FLAGS = ("should_log", "should_save", "should_evaluate", "should_training_stop")
# A log entry has the latest value of these metrics. All others are averaged over the steps since the last entry.
_UNAVERAGED_METRICS = ("grad_norm", "learning_rate")
# These events happen inside an update or an evaluation, which may run in other processes.
_UNSENT_EVENTS = ("on_pre_optimizer_step", "on_optimizer_step", "on_substep_end", "on_prediction_step")
# The entry of `state.stateful_callbacks` that has what a resumed run needs to select the same best step.
_OWN_STATE = "rollgrove"


@dataclass
class EventDispatcher(TrainerCallback):
    """The owner of TRL's `state` and `control`, which sends events to the script's callbacks.

    `evaluate()` passes it to the run directly. `train()` wraps it in a `TrainingCallback`.
    """

    args: GRPOConfig
    handler: CallbackHandler
    reward_names: Sequence[str]
    log: Callable[[dict[str, Any]], None]
    """The trainer's `log` method, which calls `record` unless the script has replaced it."""
    state: TrainerState = field(default_factory=TrainerState)
    control: TrainerControl = field(default_factory=TrainerControl)
    metric_key_prefix: str = "eval"
    eval_sets: Mapping[str, range] = field(default_factory=dict)
    """The row indices of each named eval set."""
    eval_metrics: dict[str, Any] = field(default_factory=dict)
    """The metrics of the latest evaluation."""
    custom_metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    """The values that reward functions have passed to `log_metric` since the last step or evaluation."""

    def log_metric(self, name: str, value: float) -> None:
        self.custom_metrics[name].append(float(value))

    def send(self, event: str, **kwargs: Any) -> None:
        """Call the method named `event` on all of the script's callbacks."""
        self.control = getattr(self.handler, event)(self.args, self.state, self.control, **kwargs)

    def record(self, logs: dict[str, Any]) -> None:
        """Add an entry to `log_history` and send `on_log`, as `Trainer.log` does."""
        logs["epoch"] = self.state.epoch
        self.state.log_history.append({**logs, "step": self.state.global_step})
        self.send("on_log", logs=logs)

    def collect_metrics(self, groups: Sequence[Group]) -> Metrics:
        """Return the metrics of the groups and the means of the custom metrics, and reset the custom metrics."""
        custom_means = {}
        for name in list(self.custom_metrics):
            custom_means[name] = mean(self.custom_metrics.pop(name))
        return sample_metrics(groups, self.reward_names) | custom_means

    async def on_evaluate(self, metrics: Metrics, groups: Sequence[Group]) -> None:
        prefix = self.metric_key_prefix
        self.eval_metrics = {f"{prefix}_{key}": value for key, value in self.collect_metrics(groups).items()}
        for set_name, rows in self.eval_sets.items():
            set_groups = [group for group in groups if group.prompt.row_index in rows]
            for key, value in sample_metrics(set_groups, self.reward_names).items():
                self.eval_metrics[f"{prefix}_{set_name}_{key}"] = value
        await on_callers_thread(self.log, self.eval_metrics)
        await on_callers_thread(self.send, "on_evaluate", metrics=self.eval_metrics)


@dataclass
class TrainingCallback(TrainerCallback):
    """The callback of a training run. It lets the script's callbacks decide when to save, evaluate and stop."""

    events: EventDispatcher
    plan: Plan
    """The counts of the run, such as its number of steps and the steps per epoch."""
    trl_steps_per_step: Fraction
    model: UserModel
    output: OutputDir
    save_model: Callable[[Path], None]
    after_save: Callable[[], None]
    settings: Watch
    """The trainer's arguments, attributes and datasets, which the script must not change during the run."""

    losses: dict[int, float | None] = field(default_factory=dict)
    """The loss of each step that this call of `train()` has trained."""
    _has_started: bool = False
    _global_step: int = 0
    _max_steps: int = 0
    """The values that this callback has written to `state`."""
    _last_checkpoint: Checkpoint | None = None
    _unsaved_best: float | None = None
    """The score of the current step if it is the best so far, until its `checkpoint-N` is written."""
    _unlogged_metrics: list[Metrics] = field(default_factory=list)
    """The metrics of each step since the last log entry."""

    how_to_resume = "call train(resume_from_checkpoint=True), unless save_strategy is 'no'"
    schedules_evaluations = True

    def __post_init__(self) -> None:
        self.changes = ChangeLog()
        self.model_sync = ModelSync(self.model, self.changes, on_ray=Placement(self.plan.config).on_ray)
        self.optimizer = OptimizerShim(self.plan.config.train)
        self.lr_scheduler = SchedulerShim(self.optimizer)
        self._shims = Watch(partial(snapshot_shims, self.optimizer, self.lr_scheduler))

    @property
    def should_save(self) -> bool:
        return bool(self.events.control.should_save)

    @property
    def should_evaluate(self) -> bool:
        return bool(self.events.control.should_evaluate)

    @property
    def should_stop(self) -> bool:
        return bool(self.events.control.should_training_stop)

    @property
    def extra_eval_metrics(self) -> Metrics:
        rule = self.plan.config.checkpoint.best_metric
        if rule is None or not rule.name.startswith(RUN_METRIC_PREFIX):
            return {}
        score = self.events.eval_metrics.get(f"eval_{rule.name.removeprefix(RUN_METRIC_PREFIX)}")
        return {rule.name: None if score is None else float(score)}

    async def on_train_begin(self, done: int, learner: WeightSource) -> None:
        """Set up `state` for a run that has already finished `done` steps.

        `learner` is the training side, which holds the weights. If it restarts after a failure, this is called again.
        """
        is_restart = self._has_started
        self._has_started = True
        self._unlogged_metrics = []
        self._unsaved_best = None

        state = self.events.state
        args = self.events.args
        state.max_steps = math.ceil(self.plan.steps * self.trl_steps_per_step)
        if args.max_steps > 0:
            state.max_steps = min(state.max_steps, args.max_steps)
        self._max_steps = state.max_steps
        state.num_train_epochs = math.ceil(self.plan.steps / self.plan.steps_per_epoch)
        state.train_batch_size = args.per_device_train_batch_size
        state.compute_steps(args, state.max_steps)
        self._set_state_to_step(done)
        state.log_history = [entry for entry in state.log_history if entry["step"] <= state.global_step]
        if done and not is_restart:
            self._resume_selection(done)

        self._show_learning_rate(done + 1)
        await self.model_sync.start(learner, done)
        if not is_restart:
            await on_callers_thread(self.events.send, "on_train_begin")

    async def on_step_begin(self, step: int) -> None:
        await on_callers_thread(self._begin_step, step)

    async def on_step_end(self, record: Metrics, groups: Sequence[Group]) -> None:
        step = int(record["step"] or 0)
        metrics = update_metrics(record) | self.events.collect_metrics(groups)
        metrics["step_time"] = (record["time/step"] or 0) / float(self.trl_steps_per_step)
        self._unlogged_metrics.append(metrics)
        self.events.state.num_input_tokens_seen += count_tokens(groups)
        self.losses[step] = record["loss"]

        has_callbacks = any(type(callback) is not DefaultFlowCallback for callback in self.events.handler.callbacks)
        await self.model_sync.after_step(step, has_callbacks=has_callbacks)
        await on_callers_thread(self._finish_step, step)

    async def on_evaluate(self, metrics: Metrics, groups: Sequence[Group]) -> None:
        await self.events.on_evaluate(metrics, groups)
        self._update_best_metric()
        # A run saves a checkpoint before it evaluates, so trainer_state.json there still lacks this evaluation.
        self._store_own_state()
        self.output.rewrite_state(self.events.state)
        # A callback may ask for a save in `on_evaluate`. Write it now if the run has a checkpoint of this step.
        checkpoint = self._last_checkpoint
        if self.should_save and checkpoint:
            current_step = max(self.losses, default=checkpoint.step)
            if checkpoint.step == self.model_sync.synced_step == current_step:
                await self.on_save(checkpoint)

    async def on_save(self, checkpoint: Checkpoint) -> None:
        self._last_checkpoint = checkpoint
        self._set_state_to_step(checkpoint.step)
        await self.model_sync.sync(checkpoint.step)

        args = self.events.args
        if self.should_save or args.save_strategy not in ("no", "best"):
            if self._unsaved_best is not None:
                self._set_best(self._unsaved_best, is_saved=True)
            self._store_own_state()
            await on_callers_thread(
                self.output.write_checkpoint,
                checkpoint=None if args.save_only_model else checkpoint,
                state=self.events.state,
                save_model=self.save_model,
                save_total_limit=args.save_total_limit,
            )
            await on_callers_thread(self.after_save)
            await on_callers_thread(self.events.send, "on_save")

    def warn_about_last_changes(self) -> None:
        """Warn about what the script has changed since the last step began. Call this after the run."""
        self._find_changes()
        self.model_sync.find_changes()
        self.changes.warn_at_end()

    def _begin_step(self, step: int) -> None:
        """Send the events at the start of a step. Stop the run if the step would ignore a change by the script."""
        if (step - 1) % self.plan.steps_per_epoch == 0:
            self.events.send("on_epoch_begin")
        self.events.send("on_step_begin")
        self._warn_about_unsent_events()
        self._find_changes()
        self.model_sync.find_changes()
        self.changes.refuse()

    def _find_changes(self) -> None:
        self.changes.add(self.settings.new_changes() + self._shims.new_changes())
        state = self.events.state
        if state.max_steps > self._max_steps:  # a lower value stops the run earlier, as under TRL
            self.changes.add(["state.max_steps"])
        if state.global_step != self._global_step:
            self.changes.add(["state.global_step"])

    def _warn_about_unsent_events(self) -> None:
        for callback in self.events.handler.callbacks:
            for event in _UNSENT_EVENTS:
                # The methods of `transformers` do nothing in these events, or only move a progress bar.
                module = getattr(getattr(callback, event, None), "__module__", None) or ""
                if hasattr(callback, event) and module.partition(".")[0] != "transformers":
                    self.changes.warn_once(
                        f"{type(callback).__name__}.{event} is never called, because rollgrove does not send that "
                        "event. Move its code to on_step_end or on_evaluate."
                    )

    def _show_learning_rate(self, step: int) -> None:
        """Give the optimizer that callbacks see the learning rate of the step's first update."""
        self.changes.add(self._shims.new_changes())
        for group in self.optimizer.param_groups:
            group["lr"] = self.plan.lr(min(step, self.plan.steps))
        self._shims.accept_changes()

    def _finish_step(self, step: int) -> None:
        """Send the events at the end of a step, and write a log entry if a callback asks for one."""
        events = self.events
        self._find_changes()  # a callback may undo at the end of the step what a reward has changed
        self._show_learning_rate(step + 1)
        self._send_update_events(step)
        if events.control.should_epoch_stop:
            raise RunError("a callback has set should_epoch_stop, which is not supported. Use should_training_stop.")
        if step % self.plan.steps_per_epoch == 0 or self.should_stop:
            events.send("on_epoch_end")
        if events.control.should_log:
            self._log_recent_steps()
        if self.should_evaluate and not self.plan.config.data.eval:
            raise RunError(
                "a callback has set should_evaluate or changed eval_strategy, but this run has no evaluation. Pass an "
                "eval_dataset, and set an eval_strategy before train()."
            )
        self._find_changes()  # a change may be meant for the evaluation only

    def _send_update_events(self, step: int) -> None:
        """Send TRL's step events for each `global_step` that the step covers, so that callbacks miss none.

        Afterwards, a flag of `control` is set if any of these events has set it.
        """
        events = self.events
        flags = dict.fromkeys(_CONTROL_FLAGS, False)
        first_global_step = events.state.global_step + 1
        self._set_state_to_step(step)
        last_global_step = events.state.global_step
        for global_step in range(first_global_step, last_global_step + 1):
            if global_step > first_global_step:  # the first `on_step_begin` was sent when the step began
                events.send("on_step_begin")
            events.state.global_step = global_step
            events.send("on_step_end")
            flags = {name: is_set or getattr(events.control, name) for name, is_set in flags.items()}
        vars(events.control).update(flags)

    def _log_recent_steps(self) -> None:
        recent = self._unlogged_metrics
        self._unlogged_metrics = []
        names = dict.fromkeys(name for metrics in recent for name in metrics)
        logs: dict[str, Any] = {name: mean(metrics.get(name) for metrics in recent) for name in names}
        for name in _UNAVERAGED_METRICS:
            logs[name] = recent[-1][name]
        logs["num_tokens"] = self.events.state.num_input_tokens_seen
        self.events.log(logs)

    def _set_state_to_step(self, step: int) -> None:
        state = self.events.state
        state.global_step = min(math.ceil(step * self.trl_steps_per_step), state.max_steps)
        self._global_step = state.global_step
        state.epoch = step / self.plan.steps_per_epoch

    def _update_best_metric(self) -> None:
        """Update the `best_*` fields of `state` from the latest evaluation, or ask for the save that does so."""
        state = self.events.state
        args = self.events.args
        eval_metrics = self.events.eval_metrics
        rule = args.best_model_metric
        if rule is None:
            return
        if rule.name not in eval_metrics:
            raise RunError(f"metric_for_best_model is {rule.name}, but the metrics are {', '.join(eval_metrics)}.")

        score = eval_metrics[rule.name]
        # As in TRL, the evaluation before training does not count.
        if not state.global_step or score is None or not is_score(float(score)):
            return
        if state.best_metric is not None and not rule.is_better(score, state.best_metric):
            return
        is_saved = self.output.has_checkpoint(state.global_step)
        if args.keeps_best_model and not is_saved:
            self._unsaved_best = float(score)
            self.events.control.should_save = True
        else:
            self._set_best(float(score), is_saved=is_saved)

    def _set_best(self, score: float, *, is_saved: bool) -> None:
        state = self.events.state
        self._unsaved_best = None
        state.best_metric = score
        state.best_global_step = state.global_step
        if is_saved:
            state.best_model_checkpoint = str(self.output.checkpoint_path(state.global_step))

    @property
    def _callback_states(self) -> dict[str, Any]:
        return cast(dict[str, Any], self.events.state.stateful_callbacks)  # `TrainerState` turns it into a dict

    def _store_own_state(self) -> None:
        rule = self.events.args.best_model_metric
        if rule:
            self._callback_states[_OWN_STATE] = {"best_by": str(rule), "evaluation_is_due": self.should_evaluate}

    def _resume_selection(self, done: int) -> None:
        """Continue to select the best step, in a run that resumes after step `done`."""
        events = self.events
        own_state = self._callback_states.get(_OWN_STATE, {})
        restore_best_state(events.state, self.output, events.args, own_state.get("best_by"))
        # A checkpoint is written before its step's evaluation. If the run ended in between, that step may be the best.
        events.control.should_evaluate = bool(own_state.get("evaluation_is_due"))
        path = dict(RunFolder(self.output.run_folder).list_steps("checkpoints"))[done]
        self._last_checkpoint = Checkpoint(path, done, metrics={}, state={})
