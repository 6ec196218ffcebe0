"""Notices about settings of DPPO, SAPO, GDPO and sequence rejection that can do little or nothing in a run."""

from collections.abc import Iterator

from rollgrove.config import Config


def idle_loss_notices(config: Config, updates_per_step: int) -> Iterator[str]:
    algorithm = config.algorithm
    # The built-in sampler computes the learner's own log-probs, apart from rounding. vLLM's differ by more.
    sampler_is_exact = not config.rollout.max_staleness and config.rollout.engine != "vllm"

    ratio_is_one = updates_per_step == 1 and (config.importance != "bypass" or sampler_is_exact)
    if ratio_is_one and algorithm.loss in ("dppo", "dppo_kl", "sapo"):
        yield (
            f"with one update a step the probability ratio is always 1, so {algorithm.loss} has the gradient of the "
            "clipped loss. Set train.prompts_per_update or train.passes for several updates."
        )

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
