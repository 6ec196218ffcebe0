"""The training loop.

Each step collects rollouts, trains on them, checks the result and syncs the new weights to the sampler. Then it saves a
checkpoint and evaluates, if these are due. Synchronous and asynchronous runs use this same loop: they differ only in
how early the `RolloutScheduler` starts a step's rollouts. The loop knows the sampler and the learner only by their
protocols, so it is also the same for every back end.

The `Plan` computes every count of a run (steps, prompts per step, ...) from the config and the dataset's size. It also
says at which steps to save and to evaluate.
"""

import contextlib
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from rollgrove.errors import RunError
from rollgrove.monitor.console import Console
from rollgrove.monitor.run_logger import RunLogger
from rollgrove.orchestrator.best_checkpoint import BestCheckpoint
from rollgrove.orchestrator.callbacks import TrainerCallback
from rollgrove.orchestrator.checkpoint_manager import CheckpointManager
from rollgrove.orchestrator.evaluation import RunEvaluator
from rollgrove.orchestrator.health import HealthMonitor
from rollgrove.orchestrator.metrics import StepTimer, batch_metrics
from rollgrove.plan.training_plan import Plan
from rollgrove.runs.folder import Checkpoint
from rollgrove.types import Group, JsonRecord, Metrics, RolloutBatch, Sampler, StepParams
from rollgrove.utils.logs import log_phase
from rollgrove.utils.runtime import Runtime

logger = logging.getLogger(__name__)

# After a stop signal, a running weight sync gets this long to finish, so that the step's metrics can be completed.
_SYNC_GRACE_SECONDS = 5.0


class BatchSource(Protocol):
    """The producer of each step's groups: the `RolloutScheduler`, or the rows of the data under SFT."""

    @property
    def idle_seconds(self) -> float:
        """The total number of seconds so far in which the sampler had no request."""

    async def next_batch(self, step: int, history: Sequence[JsonRecord]) -> RolloutBatch:
        """Wait for the groups of `step`. `history` has the metrics records of the earlier steps."""

    def finish_step(self, step: int) -> Metrics:
        """Take note that `step` has been trained, and return any metrics of the choice of prompts."""

    def state(self, step: int) -> dict[str, Any]:
        """Return the state to store in the checkpoint of `step`."""

    async def cancel_pending(self) -> None:
        """Cancel the work for later steps."""


class StepTrainer(Protocol):
    """The bridge from a step's groups to the learner."""

    async def train(
        self, updates: Sequence[Sequence[Group]], step_params: StepParams, logprob_check_group: Group | None = None
    ) -> Metrics:
        """Make one optimizer update from each list of groups."""


@dataclass(frozen=True)
class TrainingLoop:
    plan: Plan
    batches: BatchSource
    sampler: Sampler
    trainer: StepTrainer
    evaluator: RunEvaluator
    health: HealthMonitor
    run_logger: RunLogger
    checkpoint_manager: CheckpointManager
    console: Console
    runtime: Runtime
    callback: TrainerCallback

    @property
    def _best_checkpoint(self) -> BestCheckpoint:
        return BestCheckpoint(self.checkpoint_manager, self.plan.start.step)

    async def run(self, checkpoint: Checkpoint | None) -> None:
        """Train from `checkpoint`, which the learner has already restored, to the run's last step."""
        checkpoint_manager = self.checkpoint_manager
        try:
            step = await self._start_from(checkpoint)
            while step < self.plan.steps and not self.callback.should_stop:
                step += 1
                record = await self._train_step(step)
                if self.plan.should_save(step, checkpoint_manager.seconds_since_save) or self.callback.should_save:
                    await checkpoint_manager.save()
                await self._evaluate_and_log(step, record)
                # The callback is asked again, because it has only now seen the step's complete metrics.
                if self.callback.should_save or self.callback.should_stop:
                    await checkpoint_manager.save()
            await self.batches.cancel_pending()
            self.run_logger.warn(step, await checkpoint_manager.export())
        except Exception as error:
            # The cause is written first, because a job scheduler may kill the process before the checkpoint is saved.
            self.run_logger.end_early(error)
            await self.batches.cancel_pending()
            with contextlib.suppress(RunError):  # A failure to save must not hide the original error.
                await checkpoint_manager.save_after_error(error)
            self.run_logger.end_early(error)
            raise
        stop_reason = self.plan.stop_reason if step == self.plan.steps else "callback"
        self.run_logger.end(step, stop_reason)

    async def _start_from(self, checkpoint: Checkpoint | None) -> int:
        """Give the sampler its first weights, and return the number of finished steps.

        This also runs the evaluation before training. On resume, it completes the checkpoint's step if the earlier run
        ended before it wrote that step's metrics, or if the new settings ask for an evaluation there.
        """
        step = checkpoint.step if checkpoint else 0
        last_record = self.run_logger.last_record
        await self._best_checkpoint.start(self.run_logger.history)
        await self.checkpoint_manager.add_models(step)

        if not self.plan.config.is_sft:  # SFT starts its samplers only when an evaluation needs them.
            self.console.phase("starting the samplers")
        with log_phase(logger, f"step {step}: sampler start-up and weight sync"):
            await self.runtime.unless_stopped(self.sampler.update_weights(step))

        is_logged = last_record.get("step") == step
        lacks_evaluation = self.plan.should_evaluate(step) and "eval/test_id" not in last_record
        if not is_logged or lacks_evaluation:
            await self._evaluate_and_log(step, checkpoint.metrics if checkpoint else {"step": 0})
        return step

    async def _train_step(self, step: int) -> Metrics:
        """Run the rollouts, the training and the weight sync of one step. Return its metrics record."""
        self.run_logger.begin_step(step)
        self.console.phase("running the callbacks", step)
        await self.callback.on_step_begin(step)
        is_sft = self.plan.config.is_sft
        timer = StepTimer(lambda: self.batches.idle_seconds)
        history = self.run_logger.own_history

        if is_sft:
            self.console.phase("reading the rows", step)
        else:
            self.console.phase("sampling", step, lambda: self.sampler.tokens_generated)
        with log_phase(logger, f"step {step}: rollouts"):
            batch = await self.runtime.unless_stopped(self.batches.next_batch(step, history))
            await self.runtime.unless_stopped(self.sampler.release_memory())
        timer.lap("learner_idle")

        self.console.phase("training")
        with log_phase(logger, f"step {step}: training"):
            step_params = self.plan.step_params(step, self.run_logger.last_record)
            updates = self.plan.split_into_updates(batch.groups)
            train_metrics = await self.trainer.train(updates, step_params, batch.logprob_check_group)
            self.checkpoint_manager.mark_weights_changed()
        timer.lap("learn")

        record = {
            "step": step,
            **batch_metrics(step, batch, self.plan.config),
            **self.batches.finish_step(step),
            "lr": step_params.learning_rates[0],
            **train_metrics,
        }
        self.run_logger.log_samples("rollouts", step, batch.groups)
        self.health.check([*history, record])
        self.checkpoint_manager.mark_step_checked(step, record)

        if not is_sft:
            self.console.phase("syncing the weights")
        with log_phase(logger, f"step {step}: weight sync"):
            await self.runtime.unless_stopped(self.sampler.update_weights(step), grace_seconds=_SYNC_GRACE_SECONDS)
        timer.lap("sync")

        # The update is in place, so that the checkpoint manager's reference to the record gets the timings too.
        record |= timer.sft_metrics(record["tokens/trained"]) if is_sft else timer.metrics(record["tokens/generated"])
        self.run_logger.warn(step, self.health.warnings([*history, record], [*batch.groups, *batch.replaced]))
        self.console.phase("running the callbacks")
        await self.callback.on_step_end(record, batch.groups)
        return record

    async def _evaluate_and_log(self, step: int, record: Metrics) -> None:
        """Evaluate if the plan or the callback asks for it, and then write the step's metrics record."""
        if self.plan.should_evaluate(step) or (self.callback.should_evaluate and self.evaluator.evaluators):
            start_time = time.perf_counter()
            self.console.phase("evaluating", step, lambda: self.sampler.tokens_generated)
            with log_phase(logger, f"step {step}: evaluation"):
                eval_metrics, groups = await self.runtime.unless_stopped(self.evaluator.run())
            if groups:  # SFT without rewards has only a loss.
                self.run_logger.log_samples("eval", step, groups)
                scores = self.evaluator.prompt_scores(groups, self.run_logger.stored_plan)
                if scores.rows:
                    self.run_logger.log_prompt_scores(step, scores)
            self.run_logger.warn(step, self.health.evaluation_warnings(eval_metrics, groups))
            record = record | eval_metrics | {"time/eval": time.perf_counter() - start_time}
            self.console.phase("running the callbacks")
            await self.callback.on_evaluate(eval_metrics, groups)
            record |= self.callback.extra_eval_metrics
        elif step == 0:
            return  # Without an evaluation, step 0 has nothing to log.
        self.run_logger.log_metrics(record)
        await self._best_checkpoint.after_step(self.run_logger.history)
        self.console.phase("running the callbacks")
        await self.callback.on_log(record)
