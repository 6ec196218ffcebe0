"""Putting the training loop together, around a sampler and a learner that have been started."""

from collections.abc import Mapping

from rollgrove.api.build import RunBuilder
from rollgrove.api.task_parts import build_evaluator, build_reward_checks, build_ttrl_scorers
from rollgrove.config import Config
from rollgrove.orchestrator.callbacks import TrainerCallback
from rollgrove.orchestrator.checkpoint_manager import CheckpointManager
from rollgrove.orchestrator.curriculum import Curriculum
from rollgrove.orchestrator.group_trainer import GroupTrainer
from rollgrove.orchestrator.health import HealthMonitor
from rollgrove.orchestrator.loop import BatchSource, StepTrainer, TrainingLoop
from rollgrove.orchestrator.rollout_scheduler import RolloutScheduler
from rollgrove.orchestrator.sft import DemonstrationBatches, HeldOutLoss, OnDemandSampler, SftTrainer
from rollgrove.preflight.checks import PreflightResult
from rollgrove.rewards.scorer import Scorer
from rollgrove.runs.folder import Checkpoint
from rollgrove.types import Learner, Sampler


def build_loop(
    builder: RunBuilder,
    config: Config,
    sampler: Sampler,
    learner: Learner,
    scorers: Mapping[str | None, Scorer],
    checkpoint: Checkpoint | None,
    callback: TrainerCallback,
) -> TrainingLoop:
    """Return a loop that goes on from `checkpoint`, which the learner has already restored."""
    preflight = builder.preflight
    inputs = preflight.inputs
    runtime = builder.runtime
    if config.is_sft:
        sampler = OnDemandSampler(sampler)
    rollout_scheduler = _build_scheduler(preflight, sampler, scorers, checkpoint)

    batches: BatchSource = rollout_scheduler
    trainer: StepTrainer = GroupTrainer(learner, preflight.algorithm, runtime.compute)
    held_out_loss = None
    if config.is_sft:
        decode = inputs.model_source.tokenizer.decode
        batches = DemonstrationBatches(preflight.plan, preflight.train_dataset, decode, runtime.compute)
        trainer = SftTrainer(learner, runtime.compute)
        held_out_loss = HeldOutLoss(learner, runtime.compute)

    return TrainingLoop(
        plan=preflight.plan,
        batches=batches,
        sampler=sampler,
        trainer=trainer,
        evaluator=build_evaluator(inputs, scorers, rollout_scheduler.generate_episodes, held_out_loss),
        health=HealthMonitor(config, inputs.hardware.precision, build_reward_checks(inputs, builder.detokenizer)),
        run_logger=builder.run_logger,
        checkpoint_manager=CheckpointManager(
            learner, batches.state, config, preflight.folder, builder.console, callback
        ),
        console=builder.console,
        runtime=runtime,
        callback=callback,
    )


def _build_scheduler(
    preflight: PreflightResult, sampler: Sampler, scorers: Mapping[str | None, Scorer], checkpoint: Checkpoint | None
) -> RolloutScheduler:
    plan = preflight.plan
    inputs = preflight.inputs
    rewards = {task: scorer.rewards for task, scorer in scorers.items()}
    curriculum = Curriculum(plan, rewards, checkpoint) if plan.config.curriculum else None
    ttrl_scorers = build_ttrl_scorers(inputs, scorers)
    scheduler = RolloutScheduler(
        plan, preflight.train_dataset, sampler, inputs.episodes_by_task, scorers, ttrl_scorers, curriculum
    )
    if checkpoint:
        scheduler.restore(checkpoint.state)
    return scheduler
