"""The weights of a LoRA model that QLoRA holds in 4 bits: the decoder's frozen linear layers, and its fused experts."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rollgrove.config.model import LoraConfig
from rollgrove.model.lora import base_weight_name, frozen_linear_layers
from rollgrove.model.lora_targets import decoder_expert_weights
from rollgrove.model.quantized import QuantizedLinear, QuantizedWeight


def weights_to_quantize(lora_model: PreTrainedModel, settings: LoraConfig) -> dict[str, str]:
    """Return, by the name of each such weight in the base model, the path of what its 4-bit module replaces.

    That is a whole linear layer, or one fused weight of the experts.
    """
    paths: dict[str, str] = {}
    if settings.quantize:
        paths |= {base_weight_name(f"{path}.weight"): path for path in frozen_linear_layers(lora_model)}
    if settings.quantize_experts:
        experts = decoder_expert_weights(lora_model)
        paths |= {base_weight_name(path): path for path, weight in experts.items() if not weight.requires_grad}
    return paths


def quantize(lora_model: nn.Module, path: str, weight: Tensor, device: torch.device) -> QuantizedWeight:
    """Return the 4-bit module for `path`, with the values `weight`. The quantization runs on `device`."""
    parent, _, name = path.rpartition(".")
    replaced = getattr(lora_model.get_submodule(parent), name)
    if isinstance(replaced, nn.Module):
        return QuantizedLinear(replaced, weight, device)
    return QuantizedWeight(weight, device)


def quantize_in_place(
    lora_model: PreTrainedModel, settings: LoraConfig, base_weights: Mapping[str, Tensor], device: torch.device
) -> None:
    """Put the 4-bit modules into the model. With 4-bit experts it can then run only as a `model_view`."""
    for weight_name, path in weights_to_quantize(lora_model, settings).items():
        quantized = quantize(lora_model, path, base_weights[weight_name], device)
        parent_name, _, name = path.rpartition(".")
        parent = lora_model.get_submodule(parent_name)
        if not isinstance(quantized, QuantizedLinear):  # torch refuses to put a module in a parameter's place
            delattr(parent, name)
        parent.add_module(name, quantized)


def quantized_weight(lora_model: nn.Module, name: str) -> QuantizedWeight | None:
    """Return the 4-bit module that holds the base model's weight `name`, or None if it is not quantized."""
    layer_name, _, weight_name = name.rpartition(".")
    layer = lora_model.get_submodule(layer_name)
    while hasattr(layer, "base_layer"):
        layer = layer.get_submodule("base_layer")
    holder = layer if weight_name == "weight" else getattr(layer, weight_name)
    return holder if isinstance(holder, QuantizedWeight) else None
