"""The shapes of the models that the GPU benchmark builds with random weights. Importing this loads no library."""

_QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "tie_word_embeddings": True,
}
_QWEN2 = {"model_type": "qwen2", "num_hidden_layers": 28, "max_position_embeddings": 32_768}

# Each entry holds the keywords of `AutoConfig.for_model`, with the sizes of the published model.
MODELS = {
    "qwen3-0.6b": _QWEN3 | {"hidden_size": 1024, "intermediate_size": 3072},
    "qwen3-1.7b": _QWEN3 | {"hidden_size": 2048, "intermediate_size": 6144},
    "qwen2.5-1.5b": _QWEN2
    | {
        "vocab_size": 151_936,
        "hidden_size": 1536,
        "intermediate_size": 8960,
        "num_attention_heads": 12,
        "num_key_value_heads": 2,
        "tie_word_embeddings": True,
    },
    "qwen2.5-7b": _QWEN2
    | {
        "vocab_size": 152_064,
        "hidden_size": 3584,
        "intermediate_size": 18_944,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "tie_word_embeddings": False,
    },
    "tiny": _QWEN3
    | {
        "vocab_size": 512,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
    },
}

END_OF_TEXT = 0


def model_config(name: str, **changes):
    """Return the transformers config of `MODELS[name]`, with `changes` on top."""
    from transformers import AutoConfig

    shared = {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1_000_000.0},
        "rms_norm_eps": 1e-6,
        "bos_token_id": None,
        "eos_token_id": END_OF_TEXT,
    }
    return AutoConfig.for_model(**(shared | MODELS[name] | changes))
