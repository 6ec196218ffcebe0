"""The attributes and methods of TRL's trainer that a script can replace, such as `trainer.beta` or `compute_loss`.

A run reads them when it starts. Each change up to then takes effect, or is refused by name.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

import torch
import transformers
from transformers import GenerationConfig

from rollgrove.compat.trl.arguments import GRPOConfig
from rollgrove.compat.trl.changes import Identity, changed_names
from rollgrove.compat.trl.shims import Shim
from rollgrove.errors import InputError

# TRL copies these arguments to attributes of the same name, and then reads the attributes.
_COPIED_ARGUMENTS = """
    beta chat_template_kwargs entropy_coef epsilon_high importance_sampling_level loss_type mask_truncated_completions
    max_completion_length max_tool_calling_iterations min_p multi_objective_aggregation num_generations
    num_generations_eval num_iterations off_policy_mask_threshold repetition_penalty router_aux_loss_coef scale_rewards
    shuffle_dataset temperature top_entropy_quantile top_k top_p use_adaptive_entropy use_vllm
    vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min vllm_importance_sampling_correction
    vllm_importance_sampling_mode
"""
_ARGUMENT_OF_ATTRIBUTE = {name: name for name in _COPIED_ARGUMENTS.split()} | {"epsilon_low": "epsilon"}
_ARGUMENT_OF_GENERATION_SETTING = {
    "max_new_tokens": "max_completion_length",
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")},
}
# TRL's training loop uses these attributes. rollgrove's does not, or has used them in the constructor.
_FIXED_ATTRIBUTES = """
    chat_template compute_loss_func compute_metrics data_collator environment_factories eos_token_ids generation_kwargs
    lr_scheduler model_init optimizer processing_class ref_model rollout_func vllm_generation
"""
# The methods that TRL's trainer adds to `transformers.Trainer`.
_GRPO_METHODS = """
    _calculate_rewards _compute_loss _generate _generate_and_score_completions _generate_single_turn
    _get_per_token_logps_and_entropies _get_tool_suffix_ids _log_completion_extra _log_metric _tokenize_prompts
    _tool_call_loop get_gamma_weights get_high_entropy_mask get_off_policy_mask
"""
# These methods of `transformers.Trainer` can't change the training, so a script may replace them.
_HARMLESS_METHODS = """
    _set_signature_columns_if_needed end floating_point_ops get_optimizer_group get_test_dataloader
    hyperparameter_search predict
"""


class TrainerAttributes:
    """The attributes of one trainer. The constructor adds them to it, with the values of its `args`."""

    def __init__(self, trainer: Any, num_rewards: int, own_methods: Mapping[str, Any]) -> None:
        """`own_methods` are the members of rollgrove's trainer class, as they were when the class was defined."""
        self._own_methods = own_methods
        args = trainer.args
        values = {name: copy.copy(getattr(args, argument)) for name, argument in _ARGUMENT_OF_ATTRIBUTE.items()}
        values["chat_template_kwargs"] = values["chat_template_kwargs"] or {}
        values["num_generations_eval"] = args.num_generations_eval or args.num_generations
        if args.epsilon_high is None:
            values["epsilon_high"] = 5.0 if args.loss_type == "cispo" else args.epsilon

        # The environment's reward is the last one. `args.reward_weights` has no entry for it.
        self._num_rewards = num_rewards
        self._has_environment_reward = len(trainer.reward_funcs) > num_rewards
        weights = self._with_environment_weight(args.reward_weights or [1.0] * num_rewards)
        values["reward_weights"] = torch.tensor(weights, dtype=torch.float32)

        generation_config = GenerationConfig(do_sample=True)
        for name, argument in _ARGUMENT_OF_GENERATION_SETTING.items():
            setattr(generation_config, name, getattr(args, argument))
        vars(trainer).update(values, generation_config=generation_config)
        self._initial_values = _adjustable_values(trainer)
        # What a subclass has set before this is overwritten under TRL, so it has no effect there either.
        self._initial_fixed_values = _fixed_values(trainer)

    def effective_args(self, trainer: Any) -> GRPOConfig:
        """Return a copy of `trainer.args` with the attributes that the script has changed. Refuse other changes."""
        refuse_loop_replacements(trainer, self._own_methods)
        unsupported = changed_names(self._initial_fixed_values, _fixed_values(trainer))
        args: GRPOConfig = copy.copy(trainer.args)
        if args.reward_weights:
            args.reward_weights = self._with_environment_weight(args.reward_weights)

        for label in changed_names(self._initial_values, _adjustable_values(trainer)):
            owner, _, name = label.rpartition(".")
            if name == "reward_weights":
                args.reward_weights = _reward_weights(trainer)
            elif owner == "trainer":
                setattr(args, _ARGUMENT_OF_ATTRIBUTE[name], getattr(trainer, name))
            elif name in _ARGUMENT_OF_GENERATION_SETTING:
                setattr(args, _ARGUMENT_OF_GENERATION_SETTING[name], getattr(trainer.generation_config, name))
            else:
                unsupported.append(label)
            if name == "epsilon_low":  # without a value of its own, the upper limit would move too
                args.epsilon_high = args.epsilon_high or trainer.epsilon_high

        if unsupported:
            raise InputError(
                f"the script has changed {', '.join(unsupported)} after it built the trainer, which is not supported. "
                "Remove the change. If GRPOTrainer or GRPOConfig has such an argument, pass the value there."
            )
        return args

    def snapshot(self, trainer: Any) -> dict[str, Any]:
        """Return everything but the datasets and the model that a run reads from the trainer, by the script's name."""
        values: dict[str, Any] = {
            f"args.{field.name}": repr(getattr(trainer.args, field.name)) for field in fields(GRPOConfig)
        }
        values |= _adjustable_values(trainer) | _fixed_values(trainer)
        values |= dict.fromkeys((f"trainer.{name}" for name in _replaced_methods(trainer, self._own_methods)), True)
        for name in ("args", "callback_handler"):
            values[f"trainer.{name}"] = Identity(getattr(trainer, name))
        for name in ("reward_funcs", "tools"):
            values[f"trainer.{name}"] = [Identity(function) for function in as_list(getattr(trainer, name))]
        values["trainer.reward_func_names"] = repr(trainer.reward_func_names)

        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        for name in ("chat_template", "eos_token"):
            values[f"processing_class.{name}"] = repr(getattr(tokenizer, name, None))
        values["the tokens of processing_class"] = len(getattr(tokenizer, "added_tokens_decoder", ()))
        return values

    def _with_environment_weight(self, weights: list[float]) -> list[float]:
        if self._has_environment_reward and len(weights) == self._num_rewards:
            return [*weights, 1.0]
        return list(weights)


def refuse_loop_replacements(
    trainer: Any, own_methods: Mapping[str, Any], optimizers: Sequence[Any] = (), rollout_func: Any = None
) -> None:
    """Raise `InputError` for the replaced methods and the arguments that only TRL's training loop could use."""
    names = [f"the method {name}" for name in _replaced_methods(trainer, own_methods)]
    if any(item is not None for item in optimizers):
        names.append("optimizers")
    if rollout_func:
        names.append("rollout_func")
    if names:
        raise InputError(f"rollgrove runs its own training loop, which can't use {' or '.join(names)}. Remove that.")


def as_list(value: Any) -> list[Any]:
    """Return an argument that may be None, a single value or a list of values as a list."""
    if value is None:
        return []
    if isinstance(value, list | tuple):
        return list(value)
    return [value]


def _replaced_methods(trainer: Any, own_methods: Mapping[str, Any]) -> list[str]:
    members: dict[str, Any] = {}
    for namespace in (*reversed(type(trainer).__mro__), trainer):
        members.update(vars(namespace))

    # A run evaluates by itself. It does call the trainer's other methods, such as `log` and `save_model`.
    replaced = [] if members["evaluate"] is own_methods["evaluate"] else ["evaluate"]
    for name, member in members.items():
        if name.startswith("__") or name in own_methods or name in _HARMLESS_METHODS.split():
            continue
        if not (callable(member) or isinstance(member, classmethod)) or name == "processing_class":
            continue
        # `transformers.Trainer` takes a while to import, which is needed only if the script has added a method.
        if name in _GRPO_METHODS.split() or callable(getattr(transformers.Trainer, name, None)):
            replaced.append(name)
    return replaced


def _adjustable_values(trainer: Any) -> dict[str, Any]:
    values = {f"trainer.{name}": repr(getattr(trainer, name)) for name in _ARGUMENT_OF_ATTRIBUTE}
    values["trainer.reward_weights"] = repr(_reward_weights(trainer))
    for name, value in vars(trainer.generation_config).items():
        if value is not None and not name.startswith("_"):
            values[f"trainer.generation_config.{name}"] = repr(value)
    return values


def _fixed_values(trainer: Any) -> dict[str, Any]:
    values: dict[str, Any] = {"args.model_init_kwargs": repr(trainer.args.model_init_kwargs)}
    for name in _FIXED_ATTRIBUTES.split():
        value = vars(trainer).get(name)
        values[f"trainer.{name}"] = Identity(None if isinstance(value, Shim) else value)
    return values


def _reward_weights(trainer: Any) -> list[float]:
    return [float(weight) for weight in trainer.reward_weights]
