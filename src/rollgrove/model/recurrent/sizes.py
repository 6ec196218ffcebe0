"""The hybrid families that the fast path runs, and the sizes of their recurrent layers, read from a model's config."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from transformers import PreTrainedConfig

from rollgrove.model.recurrent.packing import CHUNK_TOKENS
from rollgrove.model.sizes import ModelSizes
from rollgrove.plan.budgets import Workload

_FP32 = torch.float32.itemsize
_LAYER_TYPES = {
    "qwen3_5_text": "linear_attention",
    "qwen3_5_moe_text": "linear_attention",
    "qwen3_next": "linear_attention",
    "lfm2": "conv",
    "lfm2_moe": "conv",
}


def recurrent_layer_type(model_config: PreTrainedConfig) -> str | None:
    """Return the entry of `layer_types` for which the fast path has a recurrent module, or None."""
    return _LAYER_TYPES.get(model_config.get_text_config().model_type)


@dataclass(frozen=True)
class RecurrentSizes:
    """The sizes of a model's recurrent layers. All are 0 for a model that has none which the fast path runs."""

    layers: int = 0
    channels: int = 0
    """The width of a layer's convolution."""
    taps: int = 0
    heads: int = 0
    """The number of the delta rule's value heads, or 0 if a layer is only a convolution."""
    key_size: int = 0
    value_size: int = 0

    @classmethod
    def from_config(cls, model_config: PreTrainedConfig) -> Self:
        config = model_config.get_text_config()
        layer_type = recurrent_layer_type(config)
        if layer_type is None or layer_type not in config.layer_types:
            return cls()
        layers = config.layer_types.count(layer_type)
        if layer_type == "conv":
            return cls(layers, config.hidden_size, config.conv_L_cache)
        heads = config.linear_num_value_heads
        key_size = config.linear_key_head_dim
        value_size = config.linear_value_head_dim
        channels = 2 * config.linear_num_key_heads * key_size + heads * value_size
        return cls(layers, channels, config.linear_conv_kernel_dim, heads, key_size, value_size)

    @property
    def state_size(self) -> int:
        """The number of values in one sequence's `State`."""
        return self.layers * ((self.taps - 1) * self.channels + self._matrix_size)

    @property
    def projection_width(self) -> int:
        """The number of outputs of a recurrent module's large input projections."""
        return self.channels + self.heads * self.value_size if self.heads else 3 * self.channels

    def saved_bytes_per_token(self, dtype_bytes: int) -> int:
        """Return the bytes that one recurrent module keeps for its backward pass, for each token."""
        if not self.heads:  # its input, the three projections, and the convolution's input, output and gated output
            return 7 * dtype_bytes * self.channels
        key_width = self.heads * self.key_size
        value_width = self.heads * self.value_size
        # The gated norm computes in fp32, and so does the norm of the queries and keys.
        in_fp32 = 5 * value_width + self.channels - value_width
        return dtype_bytes * (3 * self.channels + 2 * key_width + value_width) + _FP32 * in_fp32

    def scan_bytes(self, tokens: int, sequences: int, backward: bool) -> int:
        """Return the peak bytes of the delta rule in torch. Only one layer's are held at a time."""
        vectors = self.heads * (7 * self.key_size + 5 * self.value_size + 6 * CHUNK_TOKENS)
        if not backward:
            return _FP32 * (tokens * vectors + 5 * sequences * self._matrix_size)
        # Sequences that part from each other make up to two pieces each, and a piece is at least one chunk.
        chunks = tokens // CHUNK_TOKENS + 2 * sequences
        return _FP32 * (2 * tokens * vectors + (chunks + 4 * sequences) * self._matrix_size)

    @property
    def _matrix_size(self) -> int:
        return self.heads * self.key_size * self.value_size


def tokens_per_state(model_config: PreTrainedConfig, kv_dtype_bytes: int) -> int:
    """Return the tokens of KV cache that take as much memory as one `State`, or 0 for a model that has none.

    The samplers pay for states out of `rollout.cache_tokens`, at this rate.
    """
    recurrent = RecurrentSizes.from_config(model_config)
    if not recurrent.layers:
        return 0
    kv_bytes_per_token = max(1, ModelSizes.from_config(model_config).kv_width * kv_dtype_bytes)
    return math.ceil(_FP32 * recurrent.state_size / kv_bytes_per_token)


def snapshot_demand(workload: Workload) -> int:
    """Return how many copies of earlier states a sampler can use, from which later samples and turns then start.

    A group needs one for its prompt. An episode needs one for its last turn, and may leave up to two more in a turn.
    """
    return 3 * workload.samples_at_once if workload.multi_turn else workload.prompts_at_once + 1


def state_demand(workload: Workload) -> int:
    """Return the number of states that lets all samples run at once."""
    # On a CPU, a running turn has one state for its prompt and one for its completion.
    return snapshot_demand(workload) + workload.samples_at_once * (2 if workload.multi_turn else 1)
