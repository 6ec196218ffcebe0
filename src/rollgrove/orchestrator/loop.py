"""The training loop. It obeys the plan, and knows its sampler and learner only by their protocols."""

import contextlib
import time
from dataclasses import dataclass

from rollgrove.errors import RunError
from rollgrove.monitor.console import Console
from rollgrove.monitor.run_logger import RunLogger
from rollgrove.orchestrator.callbacks import TrainerCallback
from rollgrove.orchestrator.checkpoint_manager import CheckpointManager
from rollgrove.orchestrator.evaluation import Evaluator
from rollgrove.orchestrator.group_trainer import GroupTrainer
from rollgrove.orchestrator.health import HealthMonitor
from rollgrove.orchestrator.metrics import StepTimer, batch_metrics
from rollgrove.orchestrator.rollout_scheduler import RolloutScheduler
from rollgrove.plan.training_plan import Plan
from rollgrove.runs.folder import Checkpoint
from rollgrove.types import Metrics, Sampler
from rollgrove.utils.runtime import Runtime, StopRequested

# After a signal a sync gets this many seconds, so that the step's line can be completed.
_SYNC_PATIENCE = 5.0


@dataclass(frozen=True)
class TrainingLoop:
    plan: Plan
    rollout_scheduler: RolloutScheduler
    sampler: Sampler
    trainer: GroupTrainer
    evaluator: Evaluator
    health: HealthMonitor
    run_logger: RunLogger
    checkpoint_manager: CheckpointManager
    console: Console
    runtime: Runtime
    callback: TrainerCallback

    async def run(self, checkpoint: Checkpoint | None) -> None:
        """Train from `checkpoint`, which the learner has restored, to the end of the plan."""
        try:
            step = await self._pick_up(checkpoint)
            while step < self.plan.steps and not self.callback.should_stop:
                step += 1
                record = await self._train_step(step)
                if self.plan.should_save(step, self.checkpoint_manager.seconds_unsaved) or self.callback.should_save:
                    await self.checkpoint_manager.save()
                await self._close_step(step, record)
                if self.callback.should_save or self.callback.should_stop:
                    await self.checkpoint_manager.save()
            await self.rollout_scheduler.cancel_pending()
            await self.checkpoint_manager.export()
        except Exception as error:
            await self.rollout_scheduler.cancel_pending()
            with contextlib.suppress(RunError):  # it must not hide the cause
                saved = await self.checkpoint_manager.save_after_error(error)
                self.run_logger.end(saved, "interrupted" if isinstance(error, StopRequested) else "failed")
            raise
        self.run_logger.end(step, self.plan.stop_reason if step == self.plan.steps else "callback")

    async def _train_step(self, step: int) -> Metrics:
        await self.callback.on_step_begin(step)
        clock, history = StepTimer(lambda: self.rollout_scheduler.idle_seconds), self.run_logger.history

        self.console.phase("sampling", step, lambda: self.sampler.tokens_generated)
        batch = await self.runtime.unless_stopped(self.rollout_scheduler.next_batch(step, history))
        await self.runtime.unless_stopped(self.sampler.release_memory())
        clock.lap("learner_idle")

        self.console.phase("learning")
        step_params = self.plan.step_params(step, self.run_logger.last_record)
        learned = await self.trainer.train(
            self.plan.split_into_updates(batch.groups), step_params, batch.logprob_check_group
        )
        self.checkpoint_manager.mark_weights_changed()
        clock.lap("learn")

        record = {
            "step": step,
            **batch_metrics(step, batch, self.plan.config),
            "lr": step_params.learning_rates[0],
            **learned,
        }
        self.run_logger.log_samples("rollouts", step, batch.groups)
        self.health.check([*history, record])
        self.checkpoint_manager.mark_step_checked(step, record)

        self.console.phase("syncing the weights")
        await self.runtime.unless_stopped(self.sampler.update_weights(step), patience=_SYNC_PATIENCE)
        clock.lap("sync")

        record |= clock.metrics(record["tokens/generated"])  # in place, so that a checkpoint has them too
        self.run_logger.warn(step, self.health.warnings([*history, record], [*batch.groups, *batch.replaced]))
        await self.callback.on_step_end(record, batch.groups)
        return record

    async def _close_step(self, step: int, record: Metrics) -> None:
        """Evaluate if it is due, and write the step's line."""
        if self.plan.should_evaluate(step) or (self.callback.should_evaluate and self.evaluator.datasets):
            started = time.perf_counter()
            self.console.phase("evaluating", step, lambda: self.sampler.tokens_generated)
            metrics, groups = await self.runtime.unless_stopped(self.evaluator.run())
            self.run_logger.log_samples("eval", step, groups)
            self.run_logger.warn(step, self.health.evaluation_warnings(groups))
            record = record | metrics | {"time/eval": time.perf_counter() - started}
            await self.callback.on_evaluate(metrics, groups)
        elif step == 0:
            return
        self.run_logger.log_metrics(record)
        await self.callback.on_log(record)

    async def _pick_up(self, checkpoint: Checkpoint | None) -> int:
        """Close the checkpoint's step, if the run ended before that or an evaluation has become due since."""
        done, last = checkpoint.step if checkpoint else 0, self.run_logger.last_record
        self.console.phase("starting the samplers")
        await self.runtime.unless_stopped(self.sampler.update_weights(done))
        if last.get("step") != done or (self.plan.should_evaluate(done) and "eval/test_id" not in last):
            await self._close_step(done, checkpoint.metrics if checkpoint else {"step": 0})
        return done
