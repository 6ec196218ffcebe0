"""The training loop. It obeys the plan, and knows its sampler and learner only by their protocols."""

import contextlib
import time
from dataclasses import dataclass

from rollgrove.errors import RunError
from rollgrove.monitor.console import Console
from rollgrove.monitor.run_logger import Journal
from rollgrove.orchestrator.callbacks import Observer
from rollgrove.orchestrator.checkpoint_manager import Saver
from rollgrove.orchestrator.evaluation import Evaluator
from rollgrove.orchestrator.health import Health
from rollgrove.orchestrator.metrics import StepClock, batch_metrics
from rollgrove.orchestrator.rollout_scheduler import Pipeline
from rollgrove.plan.training_plan import Plan
from rollgrove.runs.folder import Checkpoint
from rollgrove.types import Learner, Metrics, Sampler
from rollgrove.utils.runtime import Runtime, Stopped

# After a signal a sync gets this many seconds, so that the step's line can be completed.
_SYNC_PATIENCE = 5.0


@dataclass(frozen=True)
class Loop:
    plan: Plan
    pipeline: Pipeline
    sampler: Sampler
    learner: Learner
    evaluator: Evaluator
    health: Health
    journal: Journal
    saver: Saver
    console: Console
    runtime: Runtime
    observer: Observer

    async def run(self, checkpoint: Checkpoint | None) -> None:
        """Train from `checkpoint`, which the learner has restored, to the end of the plan."""
        wants = self.observer.wants
        try:
            step = await self._pick_up(checkpoint)
            while step < self.plan.steps and not wants("stop"):
                step += 1
                line = await self._train_step(step)
                if self.plan.saves(step, self.saver.seconds_unsaved) or wants("save"):
                    await self.saver.save()
                await self._close_step(step, line)
                if wants("save") or wants("stop"):
                    await self.saver.save()
            await self.pipeline.drop()
            await self.saver.export()
        except Exception as error:
            await self.pipeline.drop()
            with contextlib.suppress(RunError):  # it must not hide the cause
                saved = await self.saver.rescue(error)
                self.journal.end(saved, "interrupted" if isinstance(error, Stopped) else "failed")
            raise
        self.journal.end(step, self.plan.stop_reason if step == self.plan.steps else "callback")

    async def _train_step(self, step: int) -> Metrics:
        await self.observer.step_begins(step)
        clock, history = StepClock(lambda: self.pipeline.idle_seconds), self.journal.history

        self.console.phase("sampling", step, lambda: self.sampler.tokens_generated)
        batch = await self.runtime.unless_stopped(self.pipeline.batch(step, history))
        await self.runtime.unless_stopped(self.sampler.give_way())
        clock.lap("learner_idle")

        self.console.phase("learning")
        lesson = self.plan.lesson(step, self.journal.last)
        learned = await self.learner.train(self.plan.updates(batch.groups), lesson, batch.probe)
        self.saver.weights_moved()
        clock.lap("learn")

        line = {"step": step, **batch_metrics(step, batch, self.plan.config), "lr": lesson.rates[0], **learned}
        self.journal.samples("rollouts", step, batch.groups)
        self.health.check([*history, line])
        self.saver.accept(step, line)

        self.console.phase("syncing the weights")
        await self.runtime.unless_stopped(self.sampler.publish(step), patience=_SYNC_PATIENCE)
        clock.lap("sync")

        line |= clock.metrics(line["tokens/generated"])  # in place, so that a checkpoint has them too
        self.journal.warn(step, self.health.warnings([*history, line], [*batch.groups, *batch.replaced]))
        await self.observer.trained(line, batch.groups)
        return line

    async def _close_step(self, step: int, line: Metrics) -> None:
        """Evaluate if it is due, and write the step's line."""
        if self.plan.evaluates(step) or (self.observer.wants("evaluate") and self.evaluator.datasets):
            started = time.perf_counter()
            self.console.phase("evaluating", step, lambda: self.sampler.tokens_generated)
            metrics, groups = await self.runtime.unless_stopped(self.evaluator.run())
            self.journal.samples("eval", step, groups)
            self.journal.warn(step, self.health.evaluation_warnings(groups))
            line = line | metrics | {"time/eval": time.perf_counter() - started}
            await self.observer.evaluated(metrics, groups)
        elif step == 0:
            return
        self.journal.write(line)
        await self.observer.logged(line)

    async def _pick_up(self, checkpoint: Checkpoint | None) -> int:
        """Close the checkpoint's step, if the run ended before that or an evaluation has become due since."""
        done, last = checkpoint.step if checkpoint else 0, self.journal.last
        self.console.phase("starting the samplers")
        await self.runtime.unless_stopped(self.sampler.publish(done))
        if last.get("step") != done or (self.plan.evaluates(done) and "eval/test_id" not in last):
            await self._close_step(done, checkpoint.metrics if checkpoint else {"step": 0})
        return done
