"""Qwen models without weights, and the memory plans that they get on a GPU."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rollgrove.model.capabilities import expected_capabilities
from rollgrove.model.experts.counts import ExpertWeights
from rollgrove.model.hardware import Hardware
from rollgrove.model.lora import find_adapter
from rollgrove.plan.budgets import Workload
from rollgrove.plan.placement import Placement
from rollgrove.preflight.fit_budgets import fit_budgets
from rollgrove.preflight.memory_estimate import estimate_memory
from support.components import config_with

PROMPT_TOKENS, PROMPTS, SAMPLES = 200, 64, 8


def qwen_meta_model(name):
    """The published shapes of Qwen models, without weights."""
    kind, hidden, intermediate, heads, key_heads, vocabulary, tied = {
        "0.6B": ("qwen3", 1024, 3072, 16, 8, 151_936, True),
        "1.5B": ("qwen2", 1536, 8960, 12, 2, 151_936, True),
        "1.7B": ("qwen3", 2048, 6144, 16, 8, 151_936, True),
        "7B": ("qwen2", 3584, 18_944, 28, 4, 152_064, False),
    }[name]
    widths = {"hidden_size": hidden, "intermediate_size": intermediate, "head_dim": 128, "vocab_size": vocabulary}
    counts = {"num_hidden_layers": 28, "num_attention_heads": heads, "num_key_value_heads": key_heads}
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(
            AutoConfig.for_model(kind, tie_word_embeddings=tied, **widths, **counts)
        )


def qwen_moe_meta_model(layers=48):
    """The published shape of Qwen3-30B-A3B, without weights."""
    widths = {"hidden_size": 2048, "moe_intermediate_size": 768, "head_dim": 128, "vocab_size": 151_936}
    counts = {"num_attention_heads": 32, "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8}
    config = AutoConfig.for_model("qwen3_moe", num_hidden_layers=layers, norm_topk_prob=True, **widths, **counts)
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config)


def planned(meta_model, new_tokens, gigabytes, settings=()):
    config = config_with([f"rollout.max_new_tokens={new_tokens}", *settings])
    hardware = Hardware(torch.device("cuda", 0), "bf16", int(gigabytes * 1e9), "")
    work = Workload(PROMPT_TOKENS, new_tokens, SAMPLES, PROMPTS)
    adapter = config.model.lora and find_adapter(config.model.lora, meta_model, "")
    memory = estimate_memory(
        meta_model.config,
        sum(weight.numel() for weight in meta_model.parameters()),
        work,
        hardware,
        reference=config.algorithm.kl_coef > 0,
        capabilities=expected_capabilities(meta_model, hardware, work.longest_sequence),
        placement=Placement(config),
        adapter=adapter.parameters if adapter else 0,
        quantized=bool(adapter and adapter.settings.quantize),
        experts=ExpertWeights.of(meta_model, adapter),
    )
    return config, adapter, memory, fit_budgets(config, memory, hardware)
