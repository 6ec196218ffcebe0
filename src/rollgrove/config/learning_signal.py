"""Checks that a config has something to learn from (rewards, a teacher, or SFT's completions), and nothing unused."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rollgrove.config.schema import Config

_SFT_ONLY_KEYS = ("data.completion_column", "data.min_reward", "data.max_sequence_tokens")
# The settings of sampling for training, and of what RL does with the samples.
_RL_ONLY_KEYS = (
    "algorithm.",
    "critic.",
    "teacher.",
    "curriculum.",
    "ttrl.",
    "rollout.samples_per_prompt",
    "rollout.temperature",
    "rollout.top_",
    "rollout.max_staleness",
    "train.reuse_tokens",
    "train.max_logprob_gap",
)
# Under SFT, these settings matter only to an evaluation that samples completions for the reward functions.
_SAMPLING_KEYS = (
    "rollout.",
    "vllm.",
    "reward.",
    "train.offload",
    "episode.agent",
    "episode.environment",
    "episode.max_",
    "episode.timeout_s",
    "episode.concurrency",
    "eval.samples_per_prompt",
    "eval.temperature",
    "eval.top_",
)


def check_learning_signal(config: "Config") -> None:
    """Raise ValueError if the algorithm lacks its input, or if a setting means nothing to it."""
    if config.is_sft:
        _check_sft(config)
        return

    algorithm = config.algorithm
    sft_keys = config.changed(*_SFT_ONLY_KEYS)
    if sft_keys:
        raise ValueError(f"{sft_keys} is set, but only algorithm.name=sft reads it. Remove it, or use sft.")
    if algorithm.loss == "cross_entropy":
        raise ValueError("algorithm.loss is cross_entropy, which ignores the rewards. For SFT, set algorithm.name=sft.")
    if algorithm.trains_on_rewards:
        if not config.reward.functions:
            raise ValueError(
                f"reward.functions is missing, and {algorithm.name} learns from rewards. Set it to a built-in reward "
                "such as math, or to file.py:function."
            )
        return
    _check_distillation(config)


def _check_sft(config: "Config") -> None:
    unused = config.changed(*_RL_ONLY_KEYS)
    if unused:
        raise ValueError(
            f"{unused}: no effect with algorithm.name=sft, which trains on the completions in the data and "
            "samples none for training. Remove it, or set it in the RL stage that follows."
        )
    if not config.reward.functions:
        sampling_keys = config.changed(*_SAMPLING_KEYS)
        if sampling_keys:
            raise ValueError(
                f"{sampling_keys}: no effect with algorithm.name=sft and no reward.functions, because nothing is "
                "sampled. Remove it, or add reward.functions to score completions in each evaluation."
            )
    elif config.data.eval is None:
        raise ValueError(
            "reward.functions is set, but with algorithm.name=sft rewards only score the evaluations, and there is no "
            "data.eval. Set data.eval, or remove the rewards with reward=null. To filter saved samples by their "
            "reward, use data.min_reward."
        )


def _check_distillation(config: "Config") -> None:
    algorithm = config.algorithm
    cause = "algorithm.name is distill" if algorithm.name == "distill" else "algorithm.advantage is none"
    if config.teacher is None:
        raise ValueError(f"{cause}, which learns from a teacher alone, but teacher.path is not set. Set it.")
    unused = config.changed("algorithm.max_resamples", "ttrl.")
    if algorithm.kl_coef and algorithm.kl_in == "reward":
        unused = "algorithm.kl_in=reward"
    if unused:
        raise ValueError(
            f"{unused} needs an algorithm that learns from rewards, but {cause}. Remove it, or use a preset such as "
            "grpo, which adds the teacher's term to the reward's advantage."
        )
    if not config.reward.functions:
        unused = config.changed("reward.", "curriculum.")
        if unused:
            raise ValueError(
                f"{unused} needs rewards, but there are no reward.functions. Remove it, or add a reward: distillation "
                "measures rewards and does not train on them."
            )
