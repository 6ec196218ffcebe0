"""Faster versions of the stock (`transformers`) norm, MLP and attention modules, over the same parameters.

Only the classes listed here are replaced. A similar class can differ in a way that no short test shows: for example, it
may scale queries after position 8,192. Other modules are kept, and still get our attention and the bf16 weights.
"""

from collections.abc import MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from rollgrove.model.attention.interface import AttentionLayout, AttentionOptions
from rollgrove.model.attention.shared_kv import kv_source
from rollgrove.model.cuda.inputs import Activation
from rollgrove.model.cuda.linear import ParallelLinears, has_hooks
from rollgrove.model.cuda.operators import Operators

_FAMILIES = ("Llama", "Qwen2", "Qwen3", "Qwen3Moe", "Mistral", "Mixtral", "Granite", "Phi3", "Gemma2", "Gemma3")
_GEMMA4_FAMILIES = ("Gemma4", "Gemma4Unified")
_NORMS = {f"{family}RMSNorm" for family in (*_FAMILIES, *_GEMMA4_FAMILIES, "GptOss")}
_MLPS = {f"{family}MLP" for family in _FAMILIES} | {f"{family}TextMLP" for family in _GEMMA4_FAMILIES}
_GEMMA4_ATTENTIONS = {f"{family}TextAttention" for family in _GEMMA4_FAMILIES}
_ATTENTIONS = {f"{family}Attention" for family in (*_FAMILIES, "GptOss")}
# These scale by 1 + weight.
_NORMS_WITH_OFFSET = {"Gemma2RMSNorm", "Gemma3RMSNorm"}
# These read the sliding window from the config. The others have it as an attribute of each layer, or have none.
_WINDOW_IN_CONFIG = {"MistralAttention", "MixtralAttention", "Phi3Attention"}
_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "gelu_pytorch_tanh": "gelu_tanh"}


class FusedRMSNorm(nn.Module):
    """RMSNorm as one operator."""

    def __init__(self, stock: Any, operators: Operators, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = getattr(stock, "weight", None)  # Gemma 4 has none for its values and its router
        self.eps = stock.eps if hasattr(stock, "eps") else stock.variance_epsilon
        self.offset = 1.0 if type(stock).__name__ in _NORMS_WITH_OFFSET else 0.0
        self.operators = operators
        self.dtype = dtype

    def forward(self, hidden_states: Tensor) -> Tensor:
        weight = hidden_states.new_ones(hidden_states.shape[-1]) if self.weight is None else self.weight
        return self.operators.rms_norm(hidden_states, weight, self.eps, self.offset, self.dtype)


class FusedMLP(nn.Module):
    """A gated MLP (SwiGLU or GeGLU) whose activation and product are one operator."""

    def __init__(self, stock: Any, activation: Activation, operators: Operators) -> None:
        super().__init__()
        if hasattr(stock, "gate_up_proj"):
            self.gate_up = ParallelLinears([stock.gate_up_proj])
        else:
            self.gate_up = ParallelLinears([stock.gate_proj, stock.up_proj])
        self.down_proj = stock.down_proj
        self.activation = activation
        self.operators = operators

    def forward(self, hidden_states: Tensor) -> Tensor:
        projected = self.gate_up(hidden_states)
        if len(projected) == 1:
            projected = projected[0].chunk(2, -1)
        gate, up = projected
        output: Tensor = self.down_proj(self.operators.gated_activation(gate, up, self.activation))
        return output


class FusedAttention(nn.Module):
    """An attention module that applies RoPE to queries and keys in one operator."""

    def __init__(self, stock: Any, operators: Operators) -> None:
        super().__init__()
        config = stock.config
        if hasattr(stock, "qkv_proj"):
            self.qkv = ParallelLinears([stock.qkv_proj])
        else:
            self.qkv = ParallelLinears([stock.q_proj, stock.k_proj, stock.v_proj])
        self.o_proj = stock.o_proj
        self.q_norm = getattr(stock, "q_norm", nn.Identity())
        self.k_norm = getattr(stock, "k_norm", nn.Identity())
        self.sinks = getattr(stock, "sinks", None)
        self.head_size = stock.head_dim
        heads = config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads
        self.widths = [number * stock.head_dim for number in heads]
        name = type(stock).__name__
        self.scale = stock.scaling
        window_owner = config if name in _WINDOW_IN_CONFIG else stock
        self.window = getattr(window_owner, "sliding_window", None) or None
        self.softcap = stock.attn_logit_softcapping if name == "Gemma2Attention" else None
        self.angles_are_repeated = name != "GptOssAttention"
        self.operators = operators

    def forward(
        self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], layout: AttentionLayout, **_: Any
    ) -> tuple[Tensor, None]:
        """Return the output, and None for the attention weights. `hidden_states` is [1, tokens, hidden size]."""
        projected = self.qkv(hidden_states)
        if len(projected) == 1:
            projected = projected[0].split(self.widths, -1)
        query, key, value = (states.squeeze(0).unflatten(1, (-1, self.head_size)) for states in projected)

        pairs = position_embeddings[0].shape[-1]
        if self.angles_are_repeated:  # `transformers` stores each RoPE angle twice, once for each half of a head
            pairs //= 2
        cos, sin = (angles[0, :, :pairs] for angles in position_embeddings)
        query, key = self.operators.rotary(self.q_norm(query), self.k_norm(key), cos, sin)
        output = layout.attend(query, key, value, AttentionOptions(self.scale, self.window, self.softcap, self.sinks))
        return self.o_proj(output.flatten(1).unsqueeze(0)), None


class FusedGemma4Attention(nn.Module):
    """Gemma 4's attention. A layer may take its values from the key projection, or its KV from an earlier layer."""

    def __init__(self, stock: Any, operators: Operators) -> None:
        super().__init__()
        projections = [getattr(stock, name, None) for name in ("q_proj", "k_proj", "v_proj")]
        self.qkv = ParallelLinears([projection for projection in projections if projection is not None])
        self.o_proj = stock.o_proj
        self.q_norm = stock.q_norm
        if not stock.is_kv_shared_layer:
            self.k_norm = stock.k_norm
            self.v_norm = stock.v_norm
        self.head_size = stock.head_dim
        self.layer_type = stock.layer_type
        self.lends_kv = stock.store_full_length_kv
        self.options = AttentionOptions(stock.scaling, stock.sliding_window, None, kv_source=kv_source(stock))
        self.operators = operators

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        shared_kv_states: MutableMapping[str, tuple[Tensor, Tensor]],
        layout: AttentionLayout,
        **_: Any,
    ) -> tuple[Tensor, None]:
        """Return the output, and None for the attention weights. `hidden_states` is [1, tokens, hidden size]."""
        query, *own_kv = (states.squeeze(0).unflatten(1, (-1, self.head_size)) for states in self.qkv(hidden_states))
        query = self.q_norm(query)
        cos, sin = (angles[0, :, : angles.shape[-1] // 2] for angles in position_embeddings)
        if own_kv:
            query, key = self.operators.rotary(query, self.k_norm(own_kv[0]), cos, sin)
            value = self.v_norm(own_kv[-1])
        else:
            query = self.operators.rotary(query, query[:, :1], cos, sin)[0]  # the operator needs a key too
            key, value = shared_kv_states[self.layer_type]
        if self.lends_kv:
            shared_kv_states[self.layer_type] = key, value
        output = layout.attend(query, key, value, self.options)
        return self.o_proj(output.flatten(1).unsqueeze(0)), None


def has_fused_modules(model: nn.Module) -> bool:
    """Return whether the model is of a family whose modules are replaced."""
    return any(_stock_name(module) in _ATTENTIONS | _GEMMA4_ATTENTIONS for module in model.modules())


def fuse_modules(module: nn.Module, operators: Operators, dtype: torch.dtype) -> None:
    """Replace the known modules in place. `dtype` is that of the computation.

    `module` belongs to a view: a second module tree that shares the model's weights.
    """
    for name, child in module.named_children():
        fuse_modules(child, operators, dtype)
        stock_name = _stock_name(child)
        if stock_name in _NORMS:
            module.add_module(name, FusedRMSNorm(child, operators, dtype))
        elif stock_name in _ATTENTIONS:
            module.add_module(name, FusedAttention(child, operators))
        elif stock_name in _GEMMA4_ATTENTIONS:
            module.add_module(name, FusedGemma4Attention(child, operators))
        elif stock_name in _MLPS:
            activation = getattr(child.config, "hidden_activation", None) or getattr(child.config, "hidden_act", "")
            if activation in _ACTIVATIONS:
                module.add_module(name, FusedMLP(child, _ACTIVATIONS[activation], operators))


def _stock_name(module: nn.Module) -> str | None:
    """Return the class name of a module that is exactly as `transformers` ships it, or None for any other module.

    The name alone is not enough, because a model's own code may use the same names.
    """
    is_stock = type(module).__module__.startswith("transformers.models.") and "forward" not in vars(module)
    if not is_stock or has_hooks(module):
        return None
    return type(module).__name__
