"""The settings of those families for which the general rules are not enough.

Most are needed because the default config leaves out a value that every published model has.
"""

_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_GLM_TEXT = {"text_config": {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}}}
_QWEN_TEXT = {"text_config": {"rope_parameters": _ROPE | {"mrope_section": [4, 2, 2]}}}
_COMPASS = {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [2, 2, 4]}}}
_DOTS3 = {"kv_lora_rank": 16, "per_layer_config": {}}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 64,
    "indexer_compress_ratio": 4,
}
_GEMMA4_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "patch_size": 4,
    "pooling_kernel_size": 2,
    "position_embedding_size": 128,
}
_GEMMA4_UNIFIED_TOWER = {"patch_size": 4, "pooling_kernel_size": 2, "mm_embed_dim": 32, "output_proj_dims": 32}
_LLAMA4_TOWER = {
    "intermediate_size": 256,
    "vision_output_dim": 32,
    "projector_input_dim": 32,
    "projector_output_dim": 32,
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
    "gemma4": {"vision_config": _GEMMA4_TOWER, "text_config": {"use_bidirectional_attention": "vision"}},
    "gemma4_unified": {"vision_config": _GEMMA4_UNIFIED_TOWER},
    "glm46v": _GLM_TEXT,
    "glm4v": _GLM_TEXT,
    "glm_ocr": _GLM_TEXT,
    "glmga": _GLM_TEXT,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "num_layers": 2, "window_size": 8},
    "granite4_vision": {"downsample_rate": "1/2", "deepstack_layer_map": [[-1, 0]]},
    "hunyuan_vl": {"text_config": {"rope_parameters": _ROPE | {"mrope_section": [2, 2, 2, 2]}}},
    "inkling_mm_model": {"vision_config": {"patch_size": 4, "num_hidden_layers": 2}},
    "internvl": {"vision_config": {"image_size": [56, 56]}},
    "kolibri1_1": {"kv_source_layers": None, "index_layers": None, "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention", "conv"]},
    "lighton_ocr": {"vision_config": {"image_size": 168}},  # a narrow image must keep enough patches to merge
    "llama4": {"vision_config": _LLAMA4_TOWER},
    "llava_onevision": {"image_grid_pinpoints": [[56, 56], [56, 112], [112, 56]]},
    "mamba2": {"num_heads": 8},
    # With its large factor on the tied embeddings, a random model only repeats its last token.
    "minicpm3": {"scale_emb": 1, "dim_model_base": 32},
    "mllama": {"vision_config": {"vision_output_dim": 192}},
    "qwen2_5_vl": _QWEN_TEXT,
    "qwen2_vl": _QWEN_TEXT,
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "step3p7": {"text_config": {"sliding_window": 8}},
    "voxtral": {"text_config": {"num_key_value_heads": 2}},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 4, "layers_block_type": ["linear_attention", "hybrid"] * 2},
}

# The arguments of the processor. Those of its image processor are under "image_processor".
PROCESSOR_SETTINGS: dict[str, dict] = {
    "aya_vision": {"img_size": 56, "patch_size": 28},
}

# Special tokens that a processor needs, although its code treats them as optional.
FURTHER_TOKENS = dict.fromkeys(("gemma4", "gemma4_unified"), ("audio_token", "boa_token", "eoa_token"))

_ENCODER_DECODERS = ("florence2", "pix2struct", "pp_formulanet", "t5gemma2", "udop", "vision-encoder-decoder")
_NOT_CAUSAL = ("cpmant", "diffusion_gemma", "paligemma", "prophetnet", "xlm", "xlnet")
_NEED_MORE_THAN_TEXT = ("blip", "blip-2", "idefics", "instructblip", "instructblipvideo", "kosmos-2", "pi0", "pi05")
_OTHERS = ("qwen2_5_omni", "qwen3_omni_moe", "reformer", "voxtral_realtime")
_REFUSED = {*_ENCODER_DECODERS, *_NOT_CAUSAL, *_NEED_MORE_THAN_TEXT, *_OTHERS}

# The families that rollgrove refuses on purpose. Any other refusal of a working model fails the sweep, because a bug of
# ours can end in a refusal too.
KNOWN_REFUSALS = {"text": _REFUSED, "images": {*_REFUSED, "mllama"}}
