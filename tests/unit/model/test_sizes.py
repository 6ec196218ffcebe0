import pytest
import torch
from support.models import save_tiny, tiny_model
from transformers import AutoConfig

from rollgrove.model.capabilities import config_fallback_reason
from rollgrove.model.hardware import Hardware
from rollgrove.model.loading.overrides import apply_overrides
from rollgrove.model.sizes import ModelSizes, layer_settings
from rollgrove.plan.budgets import Workload
from rollgrove.preflight.memory_estimate import estimate_memory


@pytest.mark.parametrize("family", ["gemma4", "gemma4-moe", "qwen3"])
def test_each_layer_has_the_sizes_of_its_weights(family):
    model = tiny_model(family)
    sizes = ModelSizes.from_config(model.config)
    for layer, module in zip(sizes.by_layer, model.model.layers, strict=True):
        attention = module.self_attn
        assert layer.query_width == attention.q_proj.out_features
        assert layer.kv_width == (2 * attention.k_proj.out_features if hasattr(attention, "k_proj") else 0)
        routed = model.config.top_k_experts * module.experts.down_proj.shape[2] if hasattr(module, "experts") else 0
        assert layer.intermediate == module.mlp.up_proj.out_features + routed
    tables = [weight.numel() for name, weight in model.named_parameters() if "embed_tokens_per_layer" in name]
    assert sizes.per_layer_embedding_parameters == sum(tables)


@pytest.mark.parametrize(("kind", "attention_layers"), [("qwen3_5_text", 2), ("mamba", 0), ("llama", 8)])
def test_only_attention_layers_have_kv(kind, attention_layers):
    config = AutoConfig.for_model(kind, num_hidden_layers=8, num_key_value_heads=2, head_dim=16)
    hardware = Hardware(torch.device("cpu"), "fp32", 10**9, "")
    memory = estimate_memory(config, 10**6, Workload(10, 10, 2, 2), hardware)
    assert memory.kv_bytes_per_token == max(1, attention_layers * 2 * 2 * 16 * 4)


def test_any_setting_may_differ_by_layer():
    config = AutoConfig.for_model(
        "llama", num_hidden_layers=2, attention_chunk_size=None, per_layer_config={1: {"attention_chunk_size": 8}}
    )
    assert config_fallback_reason(config, 8) is None
    assert config_fallback_reason(config, 9) == "it attends in chunks"


def test_a_setting_that_differs_by_layer_can_be_overridden(tmp_path):
    config = AutoConfig.from_pretrained(save_tiny(tmp_path, "gemma4"))
    overridden = apply_overrides(config, str(tmp_path), {"head_dim": 4})
    assert layer_settings(overridden, "head_dim") == [4, 16, 4, 16]
