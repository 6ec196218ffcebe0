"""Choosing the class that a model is loaded as: the one that it was published with.

Many models are published as a wrapper, which holds a language model and a vision or audio tower. For some of them,
`AutoModelForCausalLM` gives the language model alone, with other weight names. Servers and `peft` expect the wrapper.
"""

import inspect
from typing import Any

from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMultimodalLM,
    PreTrainedConfig,
    PreTrainedModel,
)

from rollgrove.model.vision.tower import output_layer

_WRAPPER_LOADERS = (
    (AutoModelForImageTextToText, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING),
    (AutoModelForMultimodalLM, MODEL_FOR_MULTIMODAL_LM_MAPPING),
)


def auto_class(config: PreTrainedConfig, trust_remote_code: bool = False) -> Any:
    """Return the `AutoModelFor...` class of transformers that gives the published class of a model with this config."""
    own_code = getattr(config, "auto_map", None) or {}
    if trust_remote_code and AutoModelForCausalLM.__name__ in own_code:
        return AutoModelForCausalLM
    if causal_class_name(config) in (config.architectures or ()):
        return AutoModelForCausalLM
    for loader, known_configs in _WRAPPER_LOADERS:
        if type(config) in known_configs:
            return loader
    if AutoModelForCausalLM.__name__ in own_code:
        return AutoModelForCausalLM
    return next((loader for loader, _ in _WRAPPER_LOADERS if loader.__name__ in own_code), AutoModelForCausalLM)


def causal_class_name(config: PreTrainedConfig) -> str | None:
    """Return the name of the class that `AutoModelForCausalLM` gives for the config, or None if it has none."""
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return None
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return str(model_class.__name__)


def is_wrapper(model: PreTrainedModel) -> bool:
    """Return whether the model holds a language model together with something else, such as a vision tower."""
    return model.config.get_text_config() is not model.config


def differs_from_causal_class(model: PreTrainedModel) -> bool:
    """Return whether the model is a wrapper, for which `AutoModelForCausalLM` would load only the text-only class."""
    return is_wrapper(model) and causal_class_name(model.config) not in (None, type(model).__name__)


def find_obstacle(model: PreTrainedModel) -> str | None:
    """Return why the class can't be trained on text, and what to do. Return None if its interface allows it."""
    if type(model).forward is nn.Module.forward and hasattr(model, "thinker"):
        return (
            "which joins several models, and has no forward pass. Its language model is the attribute `thinker`. "
            "Save that and the tokenizer to a folder with `save_pretrained`, and train that folder"
        )
    parameters = inspect.signature(model.forward).parameters.values()
    required = [
        each.name for each in parameters if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
    ]
    other_inputs = [name for name in required if name != "input_ids"]
    if other_inputs:
        return f"which can't run on text alone: it always needs {other_inputs[0]}. Use another model"
    # A text model with code of its own need not name its layers, since the fallback path only calls it.
    if model.is_remote_code() and not is_wrapper(model):
        return None
    if not (model.can_generate() and _has_token_layers(model)):
        return "which does not generate text token by token with an LM head. Use a causal language model"
    return None


def _has_token_layers(model: PreTrainedModel) -> bool:
    """Return whether the model has input embeddings, an LM head, and a config that gives their size."""
    try:
        layers = (model.get_input_embeddings(), output_layer(model))
        return None not in layers and hasattr(model.config.get_text_config(), "vocab_size")
    except (AttributeError, NotImplementedError, ValueError):
        return False
