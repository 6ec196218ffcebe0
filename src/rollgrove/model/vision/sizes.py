"""The sizes of a model's towers, and an estimate of the activations of its vision tower, in bytes."""

from dataclasses import dataclass
from typing import Self

from transformers import PreTrainedModel

from rollgrove.model.vision.tower import vision_weights, weights_outside_decoder

_FP32 = 4


@dataclass(frozen=True)
class TowerSizes:
    """The defaults are those of a model without a tower."""

    parameters: int = 0
    """The parameters of all towers and their projectors."""
    trained_parameters: int = 0
    """The part of them that `model.train_vision` trains."""
    layers: int = 0
    hidden: int = 0
    intermediate: int = 0
    patches_per_token: int = 0
    """How many of the vision tower's patches become one placeholder token."""
    image_tokens: int = 0
    """The most placeholder tokens in one prompt."""

    @classmethod
    def of(cls, model: PreTrainedModel, train_vision: bool, image_tokens: int) -> Self:
        config = getattr(model.config, "vision_config", None)

        def size(*names: str, default: int) -> int:
            values = (getattr(source, name, None) for name in names for source in (config, model.config))
            return next((value for value in values if isinstance(value, int) and value), default)

        hidden = size("embed_dim", "hidden_size", default=1024)
        patches_per_token = size("spatial_merge_size", "scale_factor", "pooling_kernel_size", default=2) ** 2
        tokens_per_tile = size("mm_tokens_per_image", "image_seq_length", default=0)
        patches_per_side = size("image_size", default=0) // size("patch_size", default=14)
        if tokens_per_tile and patches_per_side:
            patches_per_token = max(1, patches_per_side**2 // tokens_per_tile)
        return cls(
            parameters=sum(weight.numel() for weight in weights_outside_decoder(model).values()),
            trained_parameters=sum(weight.numel() for weight in vision_weights(model).values()) if train_vision else 0,
            layers=size("depth", "num_hidden_layers", default=24),
            hidden=hidden,
            intermediate=size("intermediate_size", default=4 * hidden),
            patches_per_token=patches_per_token,
            image_tokens=image_tokens,
        )

    def forward_pass(self, dtype_bytes: int) -> int:
        """Return the peak bytes without a gradient. The tower runs on one image at a time."""
        return self.image_tokens * self._layer_bytes_per_token(dtype_bytes)

    def training_pass(self, image_tokens: int, dtype_bytes: int, activation_checkpointing: bool) -> int:
        """Return the bytes that a trained tower adds to a pass over this many placeholder tokens."""
        if not self.trained_parameters:
            return 0
        if activation_checkpointing:
            inputs_of_layers = self.layers * image_tokens * self.patches_per_token * _FP32 * self.hidden
            return inputs_of_layers + 2 * self.forward_pass(dtype_bytes)
        return self.layers * image_tokens * self._layer_bytes_per_token(dtype_bytes)

    def _layer_bytes_per_token(self, dtype_bytes: int) -> int:
        """Return what one layer keeps: the inputs of two norms (in fp32), the attention and the MLP."""
        per_patch = 2 * _FP32 * self.hidden + dtype_bytes * (6 * self.hidden + 3 * self.intermediate)
        return self.patches_per_token * per_patch
