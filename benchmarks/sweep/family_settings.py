"""The settings of those families for which the general rules are not enough.

Most are needed because the default config leaves out a value that every published model has.
"""

_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_GLM_TEXT = {"text_config": {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}}}
_COMPASS = {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [2, 2, 4]}}}
_DOTS3 = {"kv_lora_rank": 16, "per_layer_config": {}}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 64,
    "indexer_compress_ratio": 4,
}

FAMILY_SETTINGS: dict[str, dict] = {
    "apertus1p5": {"audio_config": {"codebook_dim": 64}, "image_token_offset": 300, "audio_token_offset": 364},
    "chameleon": {"vocabulary_map": {"<image>": 400, "IMGIMGAZ": 401}},
    "cohere_compass": {"text_config": _COMPASS},
    "cohere_compass_text": _COMPASS,
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}},
    "deepseek_ocr2": {"text_config": {"mlp_layer_types": ["dense", "sparse", "sparse"]}},
    "diffusion_gemma": {"text_config": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}},
    "dots3_note": {"text_config": _DOTS3},
    "dots3_note_text": _DOTS3,
    "emu3": {"vocabulary_map": {"<image>": 400, "<|extra_200|>": 401, "<|visual token 000000|>": 402}},
    "falcon_h1": {"mamba_d_ssm": 128, "mamba_d_head": 16},
    "florence2": {"vision_config": {"embed_dim": [8] * 4, "num_heads": [2] * 4, "num_groups": [2] * 4}},
    "glm46v": _GLM_TEXT,
    "glm4v": _GLM_TEXT,
    "glm_ocr": _GLM_TEXT,
    "glmga": _GLM_TEXT,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "num_layers": 2, "window_size": 8},
    "granite4_vision": {"downsample_rate": "1/2", "deepstack_layer_map": [[-1, 0]]},
    "hunyuan_vl": {"text_config": {"rope_parameters": _ROPE | {"mrope_section": [2, 2, 2, 2]}}},
    "inkling_mm_model": {"vision_config": {"patch_size": 4, "num_hidden_layers": 2}},
    "kolibri1_1": {"kv_source_layers": None, "index_layers": None, "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention", "conv"]},
    "mamba2": {"num_heads": 8},
    # With its large factor on the tied embeddings, a random model only repeats its last token.
    "minicpm3": {"scale_emb": 1, "dim_model_base": 32},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "step3p7": {"text_config": {"sliding_window": 8}},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 4, "layers_block_type": ["linear_attention", "hybrid"] * 2},
}

# The arguments of the processor. Those of its image processor are under "image_processor".
PROCESSOR_SETTINGS: dict[str, dict] = {
    "aya_vision": {"img_size": 56, "patch_size": 28},
}
