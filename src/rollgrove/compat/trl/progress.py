"""A run as TRL's callbacks, `state` and `log_history` see it."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from transformers import TrainerControl, TrainerState
from transformers.trainer_callback import CallbackHandler

from rollgrove.compat.trl import logs
from rollgrove.compat.trl.arguments import GRPOConfig
from rollgrove.compat.trl.checkpoints import Output
from rollgrove.compat.trl.models import Model
from rollgrove.errors import RunError
from rollgrove.model.weights import WeightSource
from rollgrove.orchestrator.callbacks import TrainerCallback
from rollgrove.orchestrator.metrics import mean
from rollgrove.plan.placement import Placement
from rollgrove.plan.training_plan import Plan
from rollgrove.runs.folder import Checkpoint
from rollgrove.types import Group, Metrics
from rollgrove.utils.runtime import on_callers_thread

_WISHES = ("should_log", "should_save", "should_evaluate", "should_training_stop")
_LATEST_ONLY = ("grad_norm", "learning_rate")


@dataclass
class EvaluationEvents(TrainerCallback):
    """All that an evaluation needs."""

    args: GRPOConfig
    handler: CallbackHandler
    rewards: Sequence[str]
    state: TrainerState = field(default_factory=TrainerState)
    control: TrainerControl = field(default_factory=TrainerControl)
    prefix: str = "eval"
    eval_sets: Mapping[str, range] = field(default_factory=dict)
    scores: dict[str, Any] = field(default_factory=dict)
    """Of the latest evaluation."""
    _own: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def log_metric(self, name: str, value: float) -> None:
        self._own[name].append(float(value))

    def send(self, event: str, **more: Any) -> None:
        self.control = getattr(self.handler, event)(self.args, self.state, self.control, **more)

    def log(self, entries: dict[str, Any]) -> None:
        entries["epoch"] = self.state.epoch
        self.state.log_history.append({**entries, "step": self.state.global_step})
        self.send("on_log", logs=entries)

    def of_samples(self, groups: Sequence[Group]) -> Metrics:
        own = {name: mean(self._own.pop(name)) for name in list(self._own)}
        return logs.of_samples(groups, self.rewards) | own

    async def on_evaluate(self, metrics: Metrics, groups: Sequence[Group]) -> None:
        self.scores = {f"{self.prefix}_{key}": value for key, value in self.of_samples(groups).items()}
        for name, rows in self.eval_sets.items():
            some = logs.of_samples([group for group in groups if group.prompt.row_index in rows], self.rewards)
            self.scores |= {f"{self.prefix}_{name}_{key}": value for key, value in some.items()}
        await on_callers_thread(self.log, self.scores)
        await on_callers_thread(self.send, "on_evaluate", metrics=self.scores)


@dataclass
class TrainingEvents(TrainerCallback):
    events: EvaluationEvents
    plan: Plan
    pace: Fraction
    model: Model
    output: Output
    after_save: Callable[[], None]

    _learner: WeightSource | None = None
    _taken: int | None = None
    _checkpoint: Checkpoint | None = None
    _window: list[Metrics] = field(default_factory=list)
    losses: dict[int, float | None] = field(default_factory=dict)

    how_to_resume = "call train(resume_from_checkpoint=True), unless save_strategy is 'no'"

    @property
    def should_save(self) -> bool:
        return bool(self.events.control.should_save)

    @property
    def should_evaluate(self) -> bool:
        return bool(self.events.control.should_evaluate)

    @property
    def should_stop(self) -> bool:
        return bool(self.events.control.should_training_stop)

    async def on_train_begin(self, done: int, learner: WeightSource) -> None:
        state, args, again = self.events.state, self.events.args, self._learner is not None
        self._learner, self._taken, self._window = learner, None if done or again else 0, []
        state.max_steps = math.ceil(self.plan.steps * self.pace)
        state.max_steps = min(state.max_steps, args.max_steps) if args.max_steps > 0 else state.max_steps
        state.num_train_epochs = math.ceil(self.plan.steps / self.plan.steps_per_epoch)
        state.train_batch_size = args.per_device_train_batch_size
        state.compute_steps(args, state.max_steps)
        self._move_to(done)
        state.log_history = [entry for entry in state.log_history if entry["step"] <= state.global_step]
        await self._take_weights(done)
        if not again:
            await on_callers_thread(self.events.send, "on_train_begin")

    async def on_step_begin(self, step: int) -> None:
        if (step - 1) % self.plan.steps_per_epoch == 0:
            await on_callers_thread(self.events.send, "on_epoch_begin")
        await on_callers_thread(self.events.send, "on_step_begin")

    async def on_step_end(self, line: Metrics, groups: Sequence[Group]) -> None:
        step, seconds = int(line["step"] or 0), line["time/step"] or 0
        self._window.append(
            logs.of_update(line) | self.events.of_samples(groups) | {"step_time": seconds / float(self.pace)}
        )
        self.events.state.num_input_tokens_seen += logs.tokens_seen(groups)
        self.losses[step] = line["loss"]
        if len(self.events.handler.callbacks) > 1:  # the program's own may look at the model
            await self._take_weights(step)
        await on_callers_thread(self._end_step, step)

    async def on_evaluate(self, metrics: Metrics, groups: Sequence[Group]) -> None:
        await self.events.on_evaluate(metrics, groups)
        self._note_the_best()
        self.output.rewrite_state(self.events.state)
        if self.should_save and self._checkpoint and self._checkpoint.step == self._taken == max(self.losses):
            await self.on_save(self._checkpoint)

    async def on_save(self, checkpoint: Checkpoint) -> None:
        events, args, self._checkpoint = self.events, self.events.args, checkpoint
        self._move_to(checkpoint.step)
        await self._take_weights(checkpoint.step)
        if self.should_save or args.save_strategy != "no":
            kept = None if args.save_only_model else checkpoint
            await on_callers_thread(self.output.write, kept, events.state, self.model.save, args.save_total_limit)
            await on_callers_thread(self.after_save)
            await on_callers_thread(events.send, "on_save")

    def _end_step(self, step: int) -> None:
        """Each of TRL's updates in the round gets its events, so that none of `global_step` is skipped."""
        events, wished = self.events, dict.fromkeys(_WISHES, False)
        first = events.state.global_step + 1
        self._move_to(step)
        for number in range(first, events.state.global_step + 1):
            if number > first:
                events.send("on_step_begin")
            events.state.global_step = number
            events.send("on_step_end")
            wished = {name: wish or getattr(events.control, name) for name, wish in wished.items()}
        vars(events.control).update(wished)
        if events.control.should_epoch_stop:
            raise RunError("a callback has set should_epoch_stop, which can't be honoured. Use should_training_stop.")
        if step % self.plan.steps_per_epoch == 0 or self.should_stop:
            events.send("on_epoch_end")
        if self.should_evaluate and not self.plan.config.data.eval:
            raise RunError("a callback has set should_evaluate. That needs an eval_dataset, and an eval_strategy.")
        if events.control.should_log:
            window, self._window = self._window, []
            names = dict.fromkeys(name for entry in window for name in entry)
            means = {name: mean(entry.get(name) for entry in window) for name in names}
            latest = {name: window[-1][name] for name in _LATEST_ONLY}
            events.log(means | latest | {"num_tokens": events.state.num_input_tokens_seen})

    def _move_to(self, step: int) -> None:
        state = self.events.state
        state.global_step = min(math.ceil(step * self.pace), state.max_steps)
        state.epoch = step / self.plan.steps_per_epoch

    def _note_the_best(self) -> None:
        state, args = self.events.state, self.events.args
        if not args.metric_for_best_model:
            return
        if (name := f"eval_{args.metric_for_best_model.removeprefix('eval_')}") not in self.events.scores:
            raise RunError(f"metric_for_best_model is {name}, but the metrics are {', '.join(self.events.scores)}.")
        score, sign = self.events.scores[name], 1 if args.greater_is_better else -1
        if score is not None and (state.best_metric is None or sign * score > sign * state.best_metric):
            state.best_metric, state.best_global_step = score, state.global_step
            if (path := self.output.path_of(state.global_step)).exists():
                state.best_model_checkpoint = str(path)

    async def _take_weights(self, step: int) -> None:
        if self._learner and self._taken != step and (self.model.has_adapter or Placement(self.plan.config).on_ray):
            await self.model.take_weights(self._learner)
        self._taken = step
