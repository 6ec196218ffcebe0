"""The vision tower of a VLM, by which we mean all that lies between an image's pixels and the decoder's input."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

_OTHER_MODALITIES = ("audio", "speech")


def text_backbone(model: PreTrainedModel) -> nn.Module:
    """Return the language model without its LM head, and without any image or audio encoder."""
    is_text_only = model.config.get_text_config() is model.config
    backbone: nn.Module = model.base_model if is_text_only else model.get_decoder()
    return backbone


def output_layer(model: PreTrainedModel) -> Any:
    """Return the LM head, or None. A wrapper that holds a whole causal model may not name that model's head itself."""
    head = model.get_output_embeddings()
    inner = getattr(model, "language_model", None)
    return inner.get_output_embeddings() if head is None and isinstance(inner, PreTrainedModel) else head


def set_output_layer(model: PreTrainedModel, layer: nn.Module) -> None:
    """Put `layer` in the place of the LM head."""
    head = output_layer(model)
    model.set_submodule(next(name for name, module in model.named_modules() if module is head), layer)


def weights_outside_decoder(model: PreTrainedModel) -> dict[str, nn.Parameter]:
    """Return the weights that text doesn't pass through, by name: those of the towers and their projectors."""
    ids = {id(weight) for weight in model.base_model.parameters()}
    for module in (text_backbone(model), output_layer(model)):
        ids -= {id(weight) for weight in module.parameters()} if module is not None else set()
    return {name: weight for name, weight in model.named_parameters() if id(weight) in ids}


def vision_weights(model: PreTrainedModel) -> dict[str, nn.Parameter]:
    """Return the weights of the vision tower and its projector, by name."""
    weights = weights_outside_decoder(model)
    return {name: weight for name, weight in weights.items() if not any(word in name for word in _OTHER_MODALITIES)}


def use_stock_attention(view: PreTrainedModel) -> None:
    """Give the towers of a view their own attention back. Ours serves only the decoder."""
    decoder = set(text_backbone(view).modules())
    for module in view.modules():
        if not isinstance(module, PreTrainedModel) or module.config is view.config:
            continue
        if decoder.isdisjoint(module.modules()):
            module.config._attn_implementation = "sdpa" if module._supports_sdpa else "eager"


class _ReachedDecoder(Exception):
    """Ends a forward pass where the decoder would begin."""


def decoder_arguments(model: PreTrainedModel, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Run the model's own forward pass up to its decoder, and return the arguments with which it calls the decoder.

    Each family has its own code for running the tower and for placing the result. This way, we use it as it is.
    """
    arguments: dict[str, Any] = {}

    def stop(decoder: nn.Module, positional: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        arguments.update(zip(inspect.signature(decoder.forward).parameters, positional, strict=False), **keywords)
        raise _ReachedDecoder

    on_device = {name: _to_device(value, model.device) for name, value in inputs.items()}
    with text_backbone(model).register_forward_pre_hook(stop, with_kwargs=True), suppress(_ReachedDecoder):
        model(**on_device, use_cache=False)
    return arguments


def _to_device(value: Any, device: torch.device) -> Any:
    return value.to(device) if isinstance(value, Tensor) else value
