"""Notices about a plan: informational lines that are printed before the run."""

from collections.abc import Iterator

from rollgrove.config import Config
from rollgrove.plan.training_plan import Plan
from rollgrove.utils.text import pluralize


def plan_notices(plan: Plan) -> list[str]:
    """Return lines to print before the run, about valid settings that do less than the user may expect."""
    return [
        *_schedule_notices(plan),
        *_data_notices(plan),
        *_loss_notices(plan),
        *_eval_notices(plan),
        *_rollout_notices(plan),
    ]


def _schedule_notices(plan: Plan) -> Iterator[str]:
    train = plan.config.train
    if train.prompts_per_step > plan.prompts:
        yield (
            f"train.prompts_per_step is {train.prompts_per_step}, but the data has "
            f"{pluralize(plan.prompts, 'prompt')}: each step is one short epoch."
        )
    if (train.prompts_per_update or 0) > train.prompts_per_step:
        yield (
            f"train.prompts_per_update is {train.prompts_per_update}, more than a step has: each step makes one "
            "update. Raise train.prompts_per_step for larger updates."
        )
    if plan.warmup >= plan.total_scheduler_steps:
        yield (
            f"train.warmup_steps is {plan.warmup}: the whole run is warm-up, so the learning rate starts at 0 and "
            "never reaches train.lr."
        )
    if plan.config.is_sft and not plan.config.changed("train.lr"):
        usual = "1e-4" if plan.config.model.lora else "2e-5"
        yield f"train.lr is {train.lr:g}, the default, which suits RL. SFT usually needs more: try {usual}."
    if train.min_lr_ratio and train.schedule == "constant":
        yield "train.min_lr_ratio: no effect, since train.schedule is constant."


def _data_notices(plan: Plan) -> Iterator[str]:
    config = plan.config
    num_unused = plan.prompts - plan.prompts_per_epoch
    if num_unused and not (config.tasks or config.curriculum or config.data.shuffle):
        yield f"data.drop_last without data.shuffle never trains on the last {pluralize(num_unused, 'row')}."
    if config.curriculum and not (plan.repeats_prompts or plan.start.step):
        yield (
            "curriculum: no prompt is skipped in the first pass over the data, which measures the pass rates, and "
            "this run has no second one. Raise train.epochs or train.steps."
        )
    for name, num_draws in plan.draws_by_task().items():
        if not num_draws:
            yield (
                f"the task {name} is never trained on: its share of the run's "
                f"{pluralize(plan.num_prompt_draws, 'prompt')} is less than one. Raise its weight, or train longer."
            )


def _loss_notices(plan: Plan) -> Iterator[str]:
    config = plan.config
    algorithm = config.algorithm
    if plan.updates_per_step == 1 and config.importance != "bypass":
        clip_keys = config.changed("algorithm.clip_", "algorithm.dual_clip", "critic.clip")
        if clip_keys:
            yield f"{clip_keys}: no effect with one update a step, where the probability ratio is always 1."
        elif algorithm.loss == "cispo":
            yield "with one update a step the probability ratio is always 1, so cispo trains the same as grpo."
    yield from _newer_loss_notices(config, plan.updates_per_step)
    if algorithm.kl_coef and algorithm.kl_in == "loss" and algorithm.kl_estimator == "k1":
        yield (
            "algorithm.kl_estimator is k1, which as a loss has a gradient of 0 on average, so it does not keep the "
            "policy near the reference model. Use k2 or k3."
        )
    if plan.start.critic_step + config.critic.warmup_steps >= plan.steps:
        yield f"critic.warmup_steps is {config.critic.warmup_steps}: only the critic ever learns."


def _newer_loss_notices(config: Config, updates_per_step: int) -> Iterator[str]:
    """Yield the notices about DPPO, SAPO, GDPO and sequence rejection."""
    algorithm = config.algorithm
    # The built-in sampler computes the learner's own log-probs, apart from rounding. vLLM's differ by more.
    sampler_is_exact = not config.rollout.max_staleness and config.rollout.engine != "vllm"

    ratio_is_one = updates_per_step == 1 and (config.importance != "bypass" or sampler_is_exact)
    if ratio_is_one and algorithm.loss in ("dppo", "dppo_kl", "sapo"):
        yield (
            f"with one update a step the probability ratio is always 1, so {algorithm.loss} has the gradient of the "
            "clipped loss. Set train.prompts_per_update or train.passes for several updates."
        )

    if algorithm.loss == "dppo" and algorithm.clip_high >= 1:
        yield f"algorithm.clip_high is {algorithm.clip_high:g}: no effect, since dppo limits a change of probability."

    sees_updates = algorithm.reject_by == "opsm" and updates_per_step > 1
    if algorithm.rejects_sequences and sampler_is_exact and not sees_updates:
        yield (
            f"{config.changed('algorithm.reject_')}: only rounding can reject a sample, since the built-in sampler has "
            "the weights that it is compared with. Sequence rejection is for rollout.max_staleness above 0, or vLLM."
        )

    num_rewards = max(sum(entry.weight != 0 for entry in task.reward.functions) for task in config.task_configs())
    if algorithm.normalizes_by_reward and num_rewards == 1 and not algorithm.gdpo_fields:
        yield (
            f"{algorithm.advantage} normalizes each reward on its own, but there is only one for each sample, so it "
            "trains almost like grpo. Add to reward.functions, or name a function's fields in algorithm.gdpo_fields."
        )


def _eval_notices(plan: Plan) -> Iterator[str]:
    eval_keys = plan.config.changed("eval.")
    if eval_keys and not plan.config.has_eval_data:
        yield f"{eval_keys}: no effect without data.eval."


def _rollout_notices(plan: Plan) -> Iterator[str]:
    config = plan.config
    importance_keys = config.changed("algorithm.importance_")
    if importance_keys and config.importance in ("none", "bypass"):
        yield f"{importance_keys}: no effect without importance weights. Set algorithm.importance."
    if config.importance == "none" and config.rollout.max_staleness:
        yield "algorithm.importance is none, so stale samples are trained as if they were on-policy."
    if config.ttrl and not plan.repeats_prompts:
        yield (
            "TTRL collapse detection is off: it compares a prompt's majority answer across epochs, and this run "
            "has at most one. Train for 2 or more."
        )
