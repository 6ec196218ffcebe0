"""Choosing the class that a model is loaded as: the one that it was published with.

Many models are published as a wrapper, which holds a language model and a vision or audio tower. For some of them,
`AutoModelForCausalLM` gives the language model alone, with other weight names. Servers and `peft` expect the wrapper.
"""

from typing import Any

from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMultimodalLM,
    PreTrainedConfig,
)

_WRAPPER_LOADERS = (
    (AutoModelForImageTextToText, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING),
    (AutoModelForMultimodalLM, MODEL_FOR_MULTIMODAL_LM_MAPPING),
)


def auto_class(config: PreTrainedConfig, trust_remote_code: bool = False) -> Any:
    """Return the `AutoModelFor...` class of transformers that gives the published class of a model with this config."""
    own_code = getattr(config, "auto_map", None) or {}
    if trust_remote_code and AutoModelForCausalLM.__name__ in own_code:
        return AutoModelForCausalLM
    if _is_saved_as_causal_lm(config):
        return AutoModelForCausalLM
    for loader, known_configs in _WRAPPER_LOADERS:
        if type(config) in known_configs or loader.__name__ in own_code:
            return loader
    return AutoModelForCausalLM


def _is_saved_as_causal_lm(config: PreTrainedConfig) -> bool:
    """Return whether the config names the very class that `AutoModelForCausalLM` gives for it."""
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return False
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return model_class.__name__ in (config.architectures or ())
