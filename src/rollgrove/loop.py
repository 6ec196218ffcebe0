"""The training loop. It obeys the plan, and knows its sampler and learner only by their protocols."""

import contextlib
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from rollgrove.errors import Diverged, RanksLost, RunError
from rollgrove.evaluation import Evaluator
from rollgrove.health import Health
from rollgrove.metrics import batch_metrics, summarise
from rollgrove.observer import Observer
from rollgrove.pipeline import Pipeline
from rollgrove.plan import Plan
from rollgrove.runs.console import Console
from rollgrove.runs.folder import Checkpoint, RunFolder
from rollgrove.runtime import Runtime, Stopped
from rollgrove.types import Group, Learner, Metrics, Sampler

# After a signal a sync gets this many seconds, so that the step's line can be completed.
_SYNC_PATIENCE = 5.0


@dataclass
class Loop:
    plan: Plan
    pipeline: Pipeline
    sampler: Sampler
    learner: Learner
    evaluator: Evaluator
    health: Health
    folder: RunFolder
    console: Console
    runtime: Runtime
    observer: Observer

    _history: list[dict[str, Any]] = field(default_factory=list)
    _examples: Sequence[Group] = ()
    _unsaved: tuple[int, Metrics] | None = None
    """The last step that passed its checks, if no checkpoint has it and the learner has finished none since."""
    _saved_at: float = field(default_factory=time.monotonic)

    async def run(self, checkpoint: Checkpoint | None) -> dict[str, Any]:
        """Train from `checkpoint`, which the learner has restored, to the end of the plan. Returns the summary."""
        try:
            step = await self._pick_up(checkpoint)
            while step < self.plan.steps and not self.observer.wants("stop"):
                step += 1
                line = await self._train_step(step)
                if self.plan.saves(step, time.monotonic() - self._saved_at) or self.observer.wants("save"):
                    await self._save()
                await self._close_step(step, line)
                if self.observer.wants("save") or self.observer.wants("stop"):
                    await self._save()
        except Exception as error:
            await self.pipeline.drop()
            with contextlib.suppress(RunError):  # it must not hide the cause
                await self._rescue(error)
            raise
        await self.pipeline.drop()
        self.console.phase("writing the model")
        await self.folder.save_products(self.learner.products, self.learner.export)
        summary = summarise(self._history, step, self.plan.stop_reason if step == self.plan.steps else "callback")
        self.folder.write_summary(summary)
        self.console.finish(
            summary, self._examples, self.folder.warnings(), self.folder.path / self.learner.products[-1]
        )
        return summary

    async def _train_step(self, step: int) -> Metrics:
        await self.observer.step_begins(step)
        started, idle = time.perf_counter(), self.pipeline.idle_seconds
        self.console.phase("sampling", step, lambda: self.sampler.tokens_generated)
        batch = await self.runtime.unless_stopped(self.pipeline.batch(step, self._history))
        await self.runtime.unless_stopped(self.sampler.give_way())
        sampled, groups = time.perf_counter(), batch.groups

        self.console.phase("learning")
        lesson = self.plan.lesson(step, self._history[-1] if self._history else {})
        learned = await self.learner.train(self.plan.updates(groups), lesson, batch.probe)
        self._unsaved, trained = None, time.perf_counter()
        line = {"step": step, **batch_metrics(step, batch, self.plan.config), "lr": lesson.rates[0], **learned}
        self.folder.log_samples("rollouts", step, groups, self.plan.config.log.rollout_mb)
        self.health.check([*self._history, line])
        self._unsaved, self._examples = (step, line), groups[:3]

        self.console.phase("syncing the weights")
        await self.runtime.unless_stopped(self.sampler.publish(step), patience=_SYNC_PATIENCE)
        ended = time.perf_counter()
        line |= {
            "time/step": ended - started,
            "time/learner_idle": sampled - started,
            "time/learn": trained - sampled,
            "time/sync": ended - trained,
            "time/sampler_idle": self.pipeline.idle_seconds - idle,
            "time/tokens_per_s": (line["tokens/generated"] or 0) / (ended - started),
        }
        self._warn(step, self.health.warnings([*self._history, line], [*groups, *batch.replaced]))
        await self.observer.trained(line, groups)
        return line

    async def _close_step(self, step: int, line: Metrics) -> None:
        """Evaluate if it is due, and write the step's line."""
        if self.plan.evaluates(step) or (self.observer.wants("evaluate") and self.evaluator.datasets):
            started = time.perf_counter()
            self.console.phase("evaluating", step, lambda: self.sampler.tokens_generated)
            metrics, groups = await self.runtime.unless_stopped(self.evaluator.run())
            self.folder.log_samples("eval", step, groups, self.plan.config.log.rollout_mb)
            self._warn(step, self.health.evaluation_warnings(groups))
            line, self._examples = line | metrics | {"time/eval": time.perf_counter() - started}, groups[:3]
            await self.observer.evaluated(metrics, groups)
        elif step == 0:
            return
        again = bool(self._history) and self._history[-1]["step"] == step
        self._history[len(self._history) - again :] = [line]
        self.folder.rewrite_metrics(self._history) if again else self.folder.log_metrics(line)
        self.console.step(line)

    async def _pick_up(self, checkpoint: Checkpoint | None) -> int:
        """Close the checkpoint's step, if the run ended before that or an evaluation has become due since."""
        done, self._history = checkpoint.step if checkpoint else 0, self.folder.history()
        self.console.phase("starting the samplers")
        await self.runtime.unless_stopped(self.sampler.publish(done))
        last = self._history[-1] if self._history else {}
        if last.get("step") != done or (
            self.plan.evaluates(done) and last.get("eval/test_id") != self.evaluator.test_id
        ):
            await self._close_step(done, checkpoint.metrics if checkpoint else {"step": 0})
        return done

    async def _save(self) -> None:
        if self._unsaved is not None:
            (step, line), self._unsaved = self._unsaved, None
            self.console.phase("saving")
            state, keep = self.pipeline.state(step), self.plan.config.checkpoint.keep
            await self.observer.saved(await self.folder.save_checkpoint(step, line, state, self.learner.save, keep))
            self._saved_at = time.monotonic()

    async def _rescue(self, error: Exception) -> None:
        """Keep the last finished step, if the weights are still its result and are sound."""
        if self.learner.intact and not isinstance(error, Diverged):
            try:
                await self._save()
            except RunError as failure:
                self.console.warn(str(failure))
        saved = self.folder.latest_checkpoint()
        if saved and not isinstance(error, RanksLost):
            how = self.observer.how_to_resume or f"rollgrove train {self.folder.path}/config.yaml"
            self.console.note(f"Step {saved.step} is saved. To resume: {how}")
        reason = "interrupted" if isinstance(error, Stopped) else "failed"
        self.folder.write_summary(summarise(self._history, saved.step if saved else 0, reason))

    def _warn(self, step: int, warnings: Iterable[tuple[str, str]]) -> None:
        for kind, message in warnings:
            self.folder.log_warning(step, kind, message)
            self.console.warn(f"step {step}: {message}")
