"""Saving a tiny random model of a family, as a folder like those on the Hub."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    CONFIG_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMultimodalLM,
    PreTrainedModel,
    PreTrainedTokenizerFast,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
)

# The multimodal families are those that read images, and those that read audio.
FAMILIES = sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES})
_MAX_PARAMETERS = 30_000_000


def is_image_text(family: str) -> bool:
    return family in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def byte_tokenizer(**options: object) -> PreTrainedTokenizerFast:
    tokens = ["<pad>", "<eos>", "<bos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    special = {"pad_token": "<pad>", "eos_token": "<eos>", "bos_token": "<bos>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **special, **options)


def save_model(family: str, configs: Iterable[dict], folder: Path) -> Iterator[None]:
    """Save a model for each config in turn. If none of them can be built, raise the error of the first."""
    errors = []
    has_saved = False
    for settings in configs:
        try:
            _random_model(family, settings).save_pretrained(folder)
        except Exception as error:
            errors.append(error)
            continue
        has_saved = True
        yield
    if not has_saved:
        raise errors[0]


def _random_model(family: str, settings: dict) -> PreTrainedModel:
    config = CONFIG_MAPPING[family](**settings)
    with torch.device("meta"):
        sizes = {name: weight.numel() for name, weight in _loader(family).from_config(config).named_parameters()}
    if sum(sizes.values()) > _MAX_PARAMETERS:
        raise ValueError(f"it still has {sum(sizes.values()):,} parameters, most of all in {max(sizes, key=sizes.get)}")

    torch.manual_seed(0)
    model = _loader(family).from_config(config, dtype=torch.float32)
    with torch.no_grad():
        # Biases and gates start at zero, and the other weights are small. That would hide a part that is left out.
        for weight in model.parameters():
            if weight.is_floating_point():
                weight.add_(torch.randn_like(weight), alpha=0.05)
    # rollgrove reads a sampled placeholder as an ordinary token. A wrapper fails on it, or reads it as padding.
    ids = [getattr(config, f"{kind}_token_id", None) for kind in ("image", "video", "audio")]
    if model.can_generate() and any(ids):
        model.generation_config.eos_token_id = [token for token in ids if token]
    return model


def load_model(family: str, folder: Path) -> PreTrainedModel:
    """Load a model with plain transformers, and with the simplest attention that it has."""
    model, report = _loader(family).from_pretrained(
        folder, attn_implementation="eager", dtype=torch.float32, output_loading_info=True
    )
    if report["missing_keys"]:
        raise ValueError(f"transformers does not find {min(report['missing_keys'])} in the files that it has saved")
    return model.eval()


def _loader(family: str) -> type:
    if is_image_text(family):
        return AutoModelForImageTextToText
    return AutoModelForCausalLM if family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES else AutoModelForMultimodalLM
