"""The config sections that name models: `model`, `model.lora` and `teacher`."""

from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, model_validator

from rollgrove.config.base import (
    NonEmptyStr,
    NonEmptyStrs,
    PositiveFloat,
    PositiveInt,
    Section,
)


class LoraConfig(Section):
    """The `model.lora` section: LoRA and QLoRA."""

    rank: PositiveInt | None = None
    """The LoRA rank (`r` in `peft`). Default: 16."""
    alpha: PositiveFloat | None = None
    """The LoRA alpha (`lora_alpha`). The adapter is scaled by alpha / rank. Default: twice the rank."""
    targets: NonEmptyStrs | None = None
    """The linear layers to adapt (`target_modules`), matched by the ends of their names. Default: all linear layers in
    the decoder layers, for which `all-linear` also stands. `experts` adapts the fused experts of an MoE model."""
    modules_to_save: NonEmptyStrs | None = None
    """Modules to train in full and to save with the adapter, matched by the ends of their names. To learn new tokens,
    use `[embed_tokens, lm_head]`."""
    adapter: NonEmptyStr | None = None
    """An existing `peft` adapter to continue training, as a folder or a hub name. It defines the rank, alpha,
    targets and `modules_to_save`."""
    quantize: bool = False
    """QLoRA: store the frozen layers with 4-bit quantization. Needs the `qlora` extra."""
    quantize_experts: bool = False
    """Whether `quantize` also stores the fused experts of a mixture of experts in 4 bits."""
    merge: bool = True
    """Whether to export the merged weights to `model/`, in addition to the adapter in `adapter/`."""

    @model_validator(mode="after")
    def _check_quantize_experts(self) -> Self:
        if self.quantize_experts and not self.quantize:
            raise ValueError(
                "model.lora.quantize_experts is true, but model.lora.quantize is false. Set both, or neither."
            )
        return self

    @model_validator(mode="after")
    def _check_adapter_conflicts(self) -> Self:
        if not self.adapter:
            return self
        for key in ("rank", "alpha", "targets", "modules_to_save"):
            if getattr(self, key) is not None:
                raise ValueError(
                    f"model.lora.{key} is set, but model.lora.adapter already defines it. Remove one of them."
                )
        return self


class ModelConfig(Section):
    """The `model` section: the policy model."""

    path: NonEmptyStr
    """The model to train: a Hugging Face hub name or a local folder."""
    lora: LoraConfig | None = None
    """LoRA settings, with the keys below. Default: full fine-tuning of all weights."""
    overrides: dict[str, JsonValue] = Field(default_factory=dict)
    """Values that replace entries of the model's `config.json`, such as `max_position_embeddings` (verl:
    `override_config`)."""
    trust_remote_code: bool = False
    """Whether to run the Python code that comes with the model or its tokenizer."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    """The device: `cpu`, `cuda` or `cuda:N`. `auto` uses a GPU if there is one."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """The compute dtype (mixed precision): `fp32` or `bf16`. Master weights and optimizer state are always fp32. `auto`
    is bf16 on a GPU that supports it, and fp32 otherwise."""
    export_dtype: Literal["fp32", "bf16", "fp16"] = "fp32"
    """The dtype of the weights in `model/`: `fp32`, `bf16` or `fp16`. Checkpoints and adapters are always fp32."""
    processor_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    """Settings of the model's processor for images, such as `do_image_splitting` or `max_pixels`."""
    train_vision: bool = False
    """Whether to train the vision tower and its projector too. By default they are frozen."""
    image_cache_gb: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 1.0
    """The host memory in which each process keeps the vision tower's outputs for later steps. With `train_vision` it
    keeps the processed pixels."""


class TeacherConfig(Section):
    """The `teacher` section: on-policy distillation from a frozen model."""

    path: NonEmptyStr
    """The teacher: a Hugging Face hub name or a local folder. It must have the vocabulary of `model.path`."""
    weight: PositiveFloat = 1.0
    """The weight of the distillation term. Each token's advantage gains this weight × (the teacher's log-prob − the
    student's log-prob)."""
    clip: PositiveFloat | None = None
    """The largest size of that difference of log-probs. A larger one is clipped (verl: `loss_max_clamp`)."""
