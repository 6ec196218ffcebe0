"""Tiny random vision-language models in their published wrappers, with processors, and images for them."""

import io
import json

import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

from rollgrove.config.model import ModelConfig
from rollgrove.model.loading.find import find_model
from rollgrove.utils.images import ImageFile

_SPECIAL = ["<eos>", "<user>", "<assistant>", "<boi>", "<eoi>", "<soft>", "<audio>", "<boa>", "<eoa>", "<|video|>"]
_SPECIAL += ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_SPECIAL += ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
IDS = {token: index for index, token in enumerate(_SPECIAL)}

_TEXT = {
    "vocab_size": len(_SPECIAL) + 256,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 4096,
    "initializer_range": 0.15,
    "bos_token_id": None,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
_GEMMA_TEXT = _TEXT | {"head_dim": 16, "sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
_SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
_QWEN_TEXT = _TEXT | {"head_dim": 16, "rope_parameters": _MROPE}
_QWEN_TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_QWEN_TOWER |= {"patch_size": 4, "initializer_range": 0.15}
_QWEN_IDS = {
    "image_token_id": IDS["<|image_pad|>"],
    "video_token_id": IDS["<|video_pad|>"],
    "vision_start_token_id": IDS["<|vision_start|>"],
    "vision_end_token_id": IDS["<|vision_end|>"],
}
_QWEN_MARKER = "<|vision_start|><|image_pad|><|vision_end|>"
_QWEN_PIXELS = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "patch_size": 4,
    "size": {"shortest_edge": 128, "longest_edge": 768},
}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": _MROPE | {"partial_rotary_factor": 1.0},
}

# For each family: its model type, its config, the text for an image, and the settings of its two processor files.
VISION = {
    "smolvlm": (
        "idefics3",
        {
            "text_config": _TEXT | {"model_type": "llama"},
            "vision_config": _SIGLIP | {"image_size": 16, "patch_size": 4, "initializer_range": 0.15},
            "image_token_id": IDS["<image>"],
            "pad_token_id": 0,
            "scale_factor": 2,
        },
        "<image>",
        {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 32},
            "max_image_size": {"longest_edge": 16},
        },
        {"image_seq_len": 4},
    ),
    "qwen2.5-vl": (
        "qwen2_5_vl",
        {
            "text_config": _TEXT | {"rope_parameters": _MROPE},
            "vision_config": _QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]},
            **_QWEN_IDS,
        },
        _QWEN_MARKER,
        _QWEN_PIXELS,
        {},
    ),
    "qwen3-vl": (
        "qwen3_vl",
        {
            "text_config": _QWEN_TEXT,
            "vision_config": _QWEN_TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
            **_QWEN_IDS,
        },
        _QWEN_MARKER,
        _QWEN_PIXELS,
        {},
    ),
    "qwen3.5-vl": (
        "qwen3_5",
        {
            "text_config": _QWEN_TEXT | _DELTA_NET,
            "vision_config": _QWEN_TOWER | {"num_position_embeddings": 16},
            **_QWEN_IDS,
        },
        _QWEN_MARKER,
        _QWEN_PIXELS,
        {},
    ),
    "gemma3-vl": (
        "gemma3",
        {
            "text_config": _GEMMA_TEXT | {"query_pre_attn_scalar": 16},
            "vision_config": _SIGLIP | {"image_size": 16, "patch_size": 4, "vision_use_head": False},
            "mm_tokens_per_image": 4,
            "image_token_index": IDS["<soft>"],
            "boi_token_index": IDS["<boi>"],
            "eoi_token_index": IDS["<eoi>"],
        },
        "<boi>",
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 16, "width": 16}},
        {"image_seq_length": 4},
    ),
    "gemma4-vl": (
        "gemma4",
        {
            "text_config": _GEMMA_TEXT
            | {
                "global_head_dim": 32,
                "use_bidirectional_attention": "vision",
                "final_logit_softcapping": 2.0,
                "vocab_size_per_layer_input": _TEXT["vocab_size"],
                "hidden_size_per_layer_input": 8,
            },
            "vision_config": _SIGLIP
            | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 2, "pooling_kernel_size": 2}
            | {"position_embedding_size": 128, "initializer_range": 0.15},
            "image_token_id": IDS["<soft>"],
            "video_token_id": IDS["<|video|>"],
            "audio_token_id": IDS["<audio>"],
            "boi_token_id": IDS["<boi>"],
            "eoi_token_id": IDS["<eoi>"],
        },
        "<soft>",
        {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 2, "pooling_kernel_size": 2}
        | {"max_soft_tokens": 70},
        {},
    ),
}


def vision_tokenizer(marker):
    """Return a tokenizer with a token for each byte. Its chat template writes `marker` for an image part."""
    vocabulary = _SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(_SPECIAL)
    gemma_tokens = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<soft>"}
    gemma_tokens |= {"boa_token": "<boa>", "eoa_token": "<eoa>", "audio_token": "<audio>"}
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<eos>",
        pad_token="<eos>",
        extra_special_tokens=gemma_tokens if marker in gemma_tokens.values() else {},
    )
    tokenizer.chat_template = (
        "{% for message in messages %}{{ '<assistant>' if message.role == 'assistant' else '<user>' }}"
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        "{% if part.type == 'image' %}" + marker + "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<eos>"
        "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
    )
    return tokenizer


def tiny_vlm(family="smolvlm", seed=0):
    kind, settings, *_ = VISION[family]
    config = AutoConfig.for_model(kind, **json.loads(json.dumps(settings)))
    torch.manual_seed(seed)
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for weight in model.parameters():
            if not weight.any():  # zeros would hide a forgotten bias, and Gemma's projector would hide the image
                weight.normal_(std=0.1)
    return model


def save_tiny_vlm(folder, family="smolvlm", seed=0):
    _, _, marker, image_settings, processor_settings = VISION[family]
    tiny_vlm(family, seed).save_pretrained(folder)
    vision_tokenizer(marker).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(image_settings))
    (folder / "processor_config.json").write_text(json.dumps(processor_settings))
    return folder


def vlm_source(folder, **settings):
    """Return the `ModelSource` of a run with images. `settings` are keys of the `model` section."""
    config = ModelConfig(path=str(folder), **settings)
    return find_model(config).with_image_processor(config)


def noise_png(seed, size=(24, 16)):
    pixels = np.random.default_rng(seed).integers(256, size=(size[1], size[0], 3), dtype=np.uint8)
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, "PNG")
    return encoded.getvalue()


def noise_image(seed, size=(24, 16)):
    return ImageFile.from_bytes(noise_png(seed, size))


def plain_logprobs(model, processor, text, files, completion, temperature=1.0):
    """Return the log-probs of a completion from the model's own forward pass over the whole sequence."""
    if files:
        inputs = dict(processor(text, [file.open() for file in files]))
    else:
        inputs = {"input_ids": torch.tensor([processor.encode(text, [])[0]])}
    targets = torch.tensor([completion])
    inputs["input_ids"] = torch.cat([inputs["input_ids"], targets], 1)
    inputs.pop("attention_mask", None)
    for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(completion)))
    if hasattr(model.model, "rope_deltas"):  # Qwen-VL keeps the positions of its last call
        model.model.rope_deltas = None
    inputs = {name: value.to(model.device) if torch.is_tensor(value) else value for name, value in inputs.items()}
    logits = model(**inputs, use_cache=False).logits[0, -len(completion) - 1 : -1]
    return (logits / temperature).log_softmax(-1).gather(1, targets.T.to(model.device))[:, 0]


def example_prompts(processor):
    """Return `(text, files)` pairs: the same words with different images, two images, a shared image, and no image."""
    first, second, tall = noise_image(1), noise_image(2), noise_image(3, (16, 40))
    marker = processor.marker
    return [
        (f"<user>{marker}What?<eos><assistant>", [first]),
        (f"<user>{marker}What?<eos><assistant>", [second]),
        (f"<user>{marker}Where?<eos><assistant>", [first]),
        (f"<user>{marker} and {marker}\nWhich?<eos><assistant>", [first, tall]),
        ("<user>What?<eos><assistant>", []),
    ]
