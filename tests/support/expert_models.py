"""Tiny mixtures of experts, one for each kind of router and of fused weights."""

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rollgrove.model.experts.stock import fused_experts
from rollgrove.utils.routing import RoutingSpan
from support.components import uneven_groups
from support.models import _COMMON, _MODERN, tiny_tokenizer

_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_GROUPS = _EXPERTS | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "routed_scaling_factor": 2.5}
_SHARED = _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}

MOE = {
    "qwen3_moe": _EXPERTS | {"num_experts": 4},
    "qwen2_moe": _SHARED,
    "qwen3_5_moe_text": _SHARED | _DELTA_NET | {"head_dim": 8},
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8, "sliding_window": 5},
    "deepseek_v3": _GROUPS | _LATENT | {"first_k_dense_replace": 0, "num_key_value_heads": 4},
    "glm4_moe": _GROUPS | {"first_k_dense_replace": 1, "head_dim": 8},
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 16,
        "head_dim": 8,
        "global_head_dim": 8,
        "hidden_size_per_layer_input": 0,
        "layer_types": ["sliding_attention", "full_attention"],
    },
}


def tiny_moe(model_type, **changes):
    """Return a model whose experts run the plain loop of their own class."""
    config = AutoConfig.for_model(model_type, **(_COMMON | _MODERN | MOE.get(model_type, {}) | changes))
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", experts_implementation="eager")
    for name, tensor in model.state_dict().items():
        if name.endswith(("bias", "per_expert_scale")):  # their initial values would hide a forgotten one
            tensor.add_(0.1 * torch.randn_like(tensor))
    return model.eval()


def save_tiny_moe(folder, model_type):
    tiny_moe(model_type).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def experts_for(tokens, layers, num_experts):
    """Return two experts for each token and layer. They depend on the token alone, and no router would agree."""
    first = np.asarray(tokens)[:, None] + np.arange(layers)
    return (np.stack([first, first + 1 + first % 2], -1) % num_experts).astype(np.uint8)


def groups_with_forced_experts(model):
    layers = list(fused_experts(model).values())
    groups = uneven_groups()[:2]
    for group in groups:
        for each in group.trajectories:
            experts = experts_for([*group.prompt.tokens, *each.tokens], len(layers), len(layers[0].down_proj))
            each.routing = [RoutingSpan(0, experts)]
    return groups
