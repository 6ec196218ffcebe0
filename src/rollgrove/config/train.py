"""The `train` and `eval` config sections.

The sampler is the inference engine (verl's rollout). The learner is the training side (verl's actor worker).
"""

from typing import Annotated, Literal, Self

from pydantic import Field, field_serializer, field_validator, model_validator

from rollgrove.config.base import (
    AdamBeta,
    NonNegativeFloat,
    NonNegativeInt,
    OneOrMore,
    PositiveFloat,
    PositiveFraction,
    PositiveInt,
    Section,
)


class TrainConfig(Section):
    """The `train` section: run length, batch sizes, the optimizer and the learner's memory."""

    epochs: PositiveInt | None = None
    """The number of epochs (verl: `total_epochs`; TRL: `num_train_epochs`). Default: 1, unless `steps` is set."""
    steps: PositiveInt | None = None
    """The total number of training steps, instead of `epochs` (verl: `total_training_steps`)."""
    prompts_per_step: PositiveInt = 8
    """The rollout batch size, in prompts. All of them are sampled with the same weights (verl: `train_batch_size`)."""
    prompts_per_update: PositiveInt | None = None
    """The mini-batch size: prompts per optimizer update (verl: `ppo_mini_batch_size`). Default: the whole step."""
    passes: PositiveInt = 1
    """The number of passes over a step's mini-batches, always in the same order (verl: `ppo_epochs`; TRL:
    `num_iterations`)."""
    lr: PositiveFloat = 1e-6
    """The peak learning rate of AdamW (TRL: `learning_rate`)."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """The learning rate schedule after warm-up: `constant`, `linear` or `cosine` (verl, TRL: `lr_scheduler_type`)."""
    schedule_by: Literal["step", "update"] = "step"
    """The unit of the learning rate schedule and of `warmup_steps`: a `step`, or an optimizer `update`."""
    warmup_steps: NonNegativeFloat = 0
    """Learning rate warmup: the number of steps over which the learning rate rises from 0. A value below 1 is a
    fraction of the run, rounded down (TRL: `warmup_ratio`)."""
    min_lr_ratio: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The learning rate that the schedule decays toward, as a fraction of `lr`."""
    betas: Annotated[tuple[AdamBeta, AdamBeta], OneOrMore] = (0.9, 0.999)
    """AdamW's beta1 and beta2."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay. It applies to all trained weights."""
    max_grad_norm: PositiveFloat | None = 1.0
    """Gradient clipping: the maximum gradient norm (verl: `grad_clip`). `null` turns clipping off."""
    max_logprob_gap: PositiveFloat | None = None
    """The limit on training-inference mismatch. The run stops if the mean absolute difference between the sampler's and
    the learner's log-probs is larger. Default: 0.05 in fp32, 0.3 in bf16."""
    routing_replay: bool = False
    """Routing replay (R3) for a mixture of experts: the learner sends each token to the experts that the sampler chose
    for it (verl: `enable_rollout_routing_replay`)."""
    micro_batch_tokens: PositiveInt | None = None
    """The micro-batch size for gradient accumulation, in tokens. A longer sample gets a micro-batch to itself (verl:
    `ppo_max_token_len_per_gpu`). Default: chosen to fit the free memory."""
    activation_checkpointing: bool | None = None
    """Gradient checkpointing: recompute whole layers in the backward pass (TRL: `gradient_checkpointing`). Default: on
    if memory requires it."""
    reuse_tokens: NonNegativeInt | None = None
    """The size of the activation cache, in tokens: the sampler keeps these activations for the learner to reuse. Used
    only on the CPU, in single-process runs. Default: chosen to fit the free memory."""
    offload: bool | None = None
    """CPU offload: keep the optimizer state and the reference model in host memory while the GPU generates. Default: on
    if memory requires it."""
    workers: PositiveInt = 1
    """The number of learner ranks (the data-parallel world size), each with one device. More than 1 uses FSDP2 on
    Ray."""

    @field_validator("warmup_steps")
    @classmethod
    def _check_warmup_steps(cls, value: float) -> float:
        if value > 1 and value % 1:
            raise ValueError(f"train.warmup_steps is {value}. Use a whole number, or a fraction of the run below 1.")
        return value

    @field_serializer("warmup_steps")
    def _serialize_warmup_steps(self, value: float) -> int | float:
        """Write a whole number as an int: 4, not 4.0."""
        return value if value % 1 else int(value)

    @model_validator(mode="after")
    def _check_run_length(self) -> Self:
        if self.epochs is not None and self.steps is not None:
            raise ValueError(
                f"train.epochs is {self.epochs} and train.steps is {self.steps}, but only one thing can end the run. "
                "Remove one of them."
            )
        return self


class EvalConfig(Section):
    """The `eval` section: when and how `data.eval` is scored."""

    every: NonNegativeInt = 10
    """The number of steps between evaluations (verl: `test_freq`; TRL: `eval_steps`). With 0, evaluation runs only
    before and after training."""
    at_start: bool = True
    """Whether to evaluate before the first step (verl: `val_before_train`; TRL: `eval_on_start`)."""
    samples_per_prompt: PositiveInt = 1
    """The number of completions to score for each eval prompt (verl: `val_kwargs.n`)."""
    temperature: NonNegativeFloat = 0.0
    """The sampling temperature for evaluation. 0 means greedy decoding."""
    top_p: PositiveFraction = 1.0
    """Top-p sampling for evaluation. It is not inherited from `rollout.top_p`."""
    top_k: PositiveInt | None = None
    """Top-k sampling for evaluation. It is not inherited from `rollout.top_k`."""

    @model_validator(mode="after")
    def _check_greedy_options(self) -> Self:
        if self.temperature != 0:
            return self
        for key, default in (("samples_per_prompt", 1), ("top_p", 1.0), ("top_k", None)):
            if getattr(self, key) != default:
                raise ValueError(
                    f"eval.{key} is {getattr(self, key)}, but eval.temperature is 0 (greedy), so all completions of a "
                    f"prompt are the same. Set eval.temperature above 0, or eval.{key} to {default or 'null'}."
                )
        return self
