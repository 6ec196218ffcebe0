"""`GRPOConfig`, with TRL's arguments and defaults. table.py says how each argument is handled."""

import inspect
import os
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from transformers import TrainingArguments

from rollgrove.config.best_metric import BestMetric
from rollgrove.errors import InputError
from rollgrove.utils.text import did_you_mean

# TrainingArguments checks these arguments against the hardware, or imports the library that they name. rollgrove
# chooses the hardware settings itself, so TrainingArguments sees these neutral values while it validates.
_NEUTRAL_HARDWARE_ARGUMENTS = {
    "bf16": False,
    "fp16": False,
    "bf16_full_eval": False,
    "tf32": None,
    "deepspeed": None,
    "fsdp": None,
}


class UnknownArgument(InputError, TypeError):
    """An unknown keyword of `GRPOConfig`. Under TRL that is a `TypeError`, so this class is one too."""


@dataclass
class GRPOConfig(TrainingArguments):
    """The arguments of `GRPOTrainer`. Names, defaults and units are those of TRL's `GRPOConfig`."""

    _VALID_DICT_FIELDS: ClassVar[list[str]] = [  # type: ignore[misc]
        *TrainingArguments._VALID_DICT_FIELDS,
        "model_init_kwargs",
        "generation_kwargs",
        "chat_template_kwargs",
        "rollgrove",
        "transformers_continuous_batching_config",
    ]

    learning_rate: float = 1e-6
    logging_steps: float = 10
    bf16: bool = True
    remove_unused_columns: bool = False

    model_init_kwargs: dict[str, Any] | str | None = None
    trust_remote_code: bool = False
    router_aux_loss_coef: float | None = None
    disable_dropout: bool = False
    cast_lm_head_to_fp32: bool = False

    num_generations: int = 8
    num_generations_eval: int | None = None
    generation_batch_size: int | None = None
    steps_per_generation: int | None = None
    num_iterations: int = 1
    shuffle_dataset: bool = True
    chat_template_kwargs: dict[str, Any] | str | None = None
    max_completion_length: int | None = 512
    max_tool_calling_iterations: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = 0
    min_p: float | None = None
    repetition_penalty: float = 1.0
    generation_kwargs: dict[str, Any] | str | None = None

    loss_type: str = "dapo"
    beta: float = 0.0
    use_bias_correction_kl: bool = True
    epsilon: float = 0.2
    epsilon_high: float | None = None
    delta: float | None = None
    importance_sampling_level: str = "token"
    reward_weights: list[float] | None = None
    scale_rewards: str = "group"
    multi_objective_aggregation: str = "sum_then_normalize"
    mask_truncated_completions: bool = False
    entropy_coef: float = 0.0
    top_entropy_quantile: float = 1.0
    off_policy_mask_threshold: float | None = None
    use_adaptive_entropy: bool = False
    entropy_coef_min: float = 0.0
    entropy_coef_max: float = 1.0
    entropy_coef_delta: float = 0.005
    entropy_target: float = 0.2
    sync_ref_model: bool = False
    ref_model_mixup_alpha: float = 0.6
    ref_model_sync_steps: int = 512
    sapo_temperature_neg: float = 1.05
    sapo_temperature_pos: float = 1.0
    vespo_k_pos: float = 2.0
    vespo_lambda_pos: float = 3.0
    vespo_k_neg: float = 3.0
    vespo_lambda_neg: float = 2.0

    use_vllm: bool = False
    vllm_mode: str = "colocate"
    vllm_model_impl: str = "vllm"
    vllm_enable_sleep_mode: bool = False
    vllm_structured_outputs_regex: str | None = None
    vllm_server_base_url: str | None = None
    vllm_server_host: str = "0.0.0.0"
    vllm_server_port: int = 8000
    vllm_server_timeout: float = 240.0
    vllm_group_port: int = 51216
    vllm_gpu_memory_utilization: float = 0.3
    vllm_max_model_length: int | None = None
    vllm_tensor_parallel_size: int = 1
    vllm_importance_sampling_correction: bool = True
    vllm_importance_sampling_mode: str = "sequence_mask"
    vllm_importance_sampling_clip_max: float | None = 3.0
    vllm_importance_sampling_clip_min: float | None = None
    vllm_importance_sampling_cap: float | None = None

    ds3_gather_for_generation: bool = True
    pad_to_multiple_of: int | str | None = "auto"
    cache_implementation: str | None = None
    use_transformers_paged: bool = False
    use_transformers_continuous_batching: bool = False
    transformers_continuous_batching_config: dict[str, Any] | str | None = None

    log_completions: bool = False
    log_multimodal: bool = True
    num_completions_to_print: int | None = None
    log_unique_prompts: bool = False
    log_completions_hub_repo: str | None = None

    # TRL and transformers have removed these arguments, but many scripts still pass them.
    max_prompt_length: int | None = None
    warmup_ratio: float | None = None
    logging_dir: str | None = None
    overwrite_output_dir: bool = False

    rollgrove: dict[str, Any] | str | None = None
    """Overrides of rollgrove's config keys, such as {"train.workers": 4}. They are applied last."""

    @property
    def best_model_metric(self) -> BestMetric | None:
        """The rule of `metric_for_best_model` and `greater_is_better`, with the metric's name in TRL's logs."""
        if not self.metric_for_best_model:
            return None
        name = f"eval_{self.metric_for_best_model.removeprefix('eval_')}"
        return BestMetric(name, lowest=not self.greater_is_better)

    @property
    def keeps_best_model(self) -> bool:
        """Whether each new best step must be saved."""
        return bool(self.load_best_model_at_end or self.save_strategy == "best")

    def __new__(cls, *_: Any, **kwargs: Any) -> Self:
        """Reject unknown keywords with a suggestion, before the generated `__init__` rejects them without one."""
        parameters = inspect.signature(cls.__init__).parameters
        accepts_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        unknown_names = [name for name in kwargs if name not in parameters]
        if accepts_any_keyword or not unknown_names:
            return super().__new__(cls)

        messages = []
        for name in unknown_names:
            # A name without "eval" most likely means the training argument, so don't suggest an eval argument.
            candidates = [known for known in parameters if "eval" in name or "eval" not in known]
            messages.append(f"GRPOConfig has no argument {name}.{did_you_mean(name, candidates)}")
        raise UnknownArgument(" ".join(messages))

    def __post_init__(self) -> None:
        world_size = os.environ.get("WORLD_SIZE", "1")
        if world_size != "1":
            raise InputError(
                f"the script was launched as {world_size} processes, but rollgrove starts its own workers. Run it with "
                f"plain python, and set rollgrove={{'train.workers': {world_size}}} in GRPOConfig. To keep the same "
                f"batch size, multiply per_device_train_batch_size by {world_size}."
            )

        user_values = {name: getattr(self, name) for name in _NEUTRAL_HARDWARE_ARGUMENTS}
        vars(self).update(_NEUTRAL_HARDWARE_ARGUMENTS)
        super().__post_init__()  # type: ignore[no-untyped-call]
        vars(self).update(user_values)

        if self.generation_batch_size is None:
            self.steps_per_generation = self.steps_per_generation or self.gradient_accumulation_steps
            self.generation_batch_size = self.per_device_train_batch_size * self.steps_per_generation
