"""Tiny random models of real architectures, and a tokenizer for them."""

import json

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

TOKENS = ["<eos>", "<unk>", "<user>", "<assistant>", *"0123456789+=?abcdef \n", "ab"]
EOS = 0
WINDOW = 5
CHAT_TEMPLATE = (
    "{% for message in messages %}<user>{{ message.content }}<eos>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)

_COMMON = {
    "vocab_size": len(TOKENS),
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.15,
    "bos_token_id": None,
    "eos_token_id": EOS,
    "pad_token_id": EOS,
}
_MODERN = {"intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 4096}
_MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "initializer_range": 0.1,  # with larger weights, the stock model too has large errors in bf16
    "linear_value_head_dim": 16,
}
_SHORT_CONV = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
# The last two layers share KV, and the full layers have larger heads.
_GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": WINDOW,
    "head_dim": 8,
    "global_head_dim": 16,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "vocab_size_per_layer_input": len(TOKENS),
    "hidden_size_per_layer_input": 32,
    "final_logit_softcapping": 2.0,
}
# Its full layer has fewer KV heads, and takes its values from the key projection.
_GEMMA4_MOE = {
    "head_dim": 8,
    "global_head_dim": 16,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 16,
}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
    "original_max_position_embeddings": 14,
}

# The families that use the fast path, each with its model type and its config entries.
FAST = {
    "llama": ("llama", _MODERN | {"attention_dropout": 0.5}),
    "llama-tied": ("llama", _MODERN | {"tie_word_embeddings": True}),
    "qwen2": ("qwen2", _MODERN | _MIXED | {"use_sliding_window": True}),
    "qwen3": ("qwen3", _MODERN | _MIXED | {"use_sliding_window": True, "head_dim": 16}),
    "mistral": ("mistral", _MODERN | {"sliding_window": WINDOW}),
    "gemma2": (
        "gemma2",
        _MODERN
        | _MIXED
        | {"head_dim": 8, "query_pre_attn_scalar": 4, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0},
    ),
    "gemma3": ("gemma3_text", _MODERN | _MIXED | {"head_dim": 8, "query_pre_attn_scalar": 4}),
    "gemma4": ("gemma4_text", _MODERN | _GEMMA4),
    "gemma4-moe": ("gemma4_text", _MODERN | _MIXED | _GEMMA4_MOE),
    "phi3": ("phi3", _MODERN | {"sliding_window": WINDOW}),
    "phi": ("phi", _MODERN),  # its output layer has a bias
    "mixtral": ("mixtral", _MODERN | {"num_local_experts": 4, "sliding_window": WINDOW}),
    "qwen3-moe": ("qwen3_moe", _MODERN | _EXPERTS | {"use_sliding_window": True, "sliding_window": WINDOW}),
    "granite": ("granite", _MODERN | {"logits_scaling": 2.0}),
    "cohere": ("cohere", _MODERN | {"logit_scale": 0.5}),
    "gpt-oss": ("gpt_oss", _MODERN | _MIXED | {"num_local_experts": 4, "head_dim": 8}),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "qwen3.5": ("qwen3_5_text", _MODERN | _DELTA_NET),
    "lfm2": ("lfm2", _MODERN | _SHORT_CONV | {"conv_bias": True}),
}
# More families of the fast path, which share most of their code with one above. Fewer tests run them.
FAST_VARIANTS = {
    "qwen3.5-moe": ("qwen3_5_moe_text", _MODERN | _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 16}),
    "qwen3-next": ("qwen3_next", _MODERN | _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 16}),
    "lfm2-moe": ("lfm2_moe", _MODERN | _SHORT_CONV | _EXPERTS | {"num_dense_layers": 1}),
}
# The families that need the fallback path, each with a part of the reason that the user is given.
FALLBACK = {
    "olmo-hybrid": (
        "olmo_hybrid",
        _MODERN | {"layer_types": ["linear_attention", "full_attention"]},
        "linear_attention layers",
    ),
    "mamba": ("mamba", {"state_size": 4}, ""),
    "bloom": ("bloom", {}, ""),
    "phimoe": ("phimoe", _MODERN | {"num_local_experts": 4, "sliding_window": 13}, "sliding window"),
    "longrope": ("phi3", _MODERN | {"rope_parameters": _LONGROPE, "original_max_position_embeddings": 14}, "LongRoPE"),
}


def tiny_model(family="llama", seed=0, **changes):
    kind, settings, *_ = (FAST | FAST_VARIANTS | FALLBACK)[family]
    config = AutoConfig.for_model(kind, **(_COMMON | settings | changes))
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("bias"):  # zeros would hide a forgotten one
                weight.normal_(std=0.1)
            if name.endswith("A_log"):  # at the initial rates, a DeltaNet layer would forget its state within one token
                weight.uniform_(-4, 0)
            if kind == "gemma4_text" and name.endswith("q_norm.weight"):  # its only scale of the attention scores
                weight.fill_(len(weight) ** -0.5)
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):  # Gemma 4's checkpoints have this buffer, and ones would hide its loss
                buffer.uniform_(0.5, 1.5)
    return model


def tiny_tokenizer(chat=True):
    backend = Tokenizer(models.BPE({token: id for id, token in enumerate(TOKENS)}, [("a", "b")], unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(TOKENS[:4])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eos>", pad_token="<eos>", unk_token="<unk>"
    )
    tokenizer.chat_template = CHAT_TEMPLATE if chat else None
    return tokenizer


def save_tiny(folder, family="llama", dtype=torch.float32, **changes):
    tiny_model(family, **changes).to(dtype).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def edit_config(folder, **entries):
    config = json.loads((folder / "config.json").read_text()) | entries
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not None}))
