"""Loading a model that was published with quantized weights. Those can't be trained, so they are dequantized."""

import copy
import importlib.util
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from rollgrove.errors import InputError
from rollgrove.model.loading.meta_model import to_meta_model
from rollgrove.model.views import with_weights

# For each method that transformers can dequantize on a CPU, the packages that it needs for that.
_METHODS = {
    "mxfp4": (),
    "fp8": (),
    "mxfp8": (),
    "compressed-tensors": ("compressed_tensors",),
    "bitsandbytes": ("bitsandbytes",),
}


@dataclass(frozen=True)
class Quantization:
    """The way in which the weights in a model's files are quantized."""

    settings: Mapping[str, Any]
    """The entry `quantization_config` of config.json."""

    @property
    def method(self) -> str:
        if self.settings.get("load_in_4bit") or self.settings.get("load_in_8bit"):
            return "bitsandbytes"  # its older configs name no method
        return str(self.settings.get("quant_method", "an unnamed method")).lower()

    def check(self, path: str) -> None:
        """Raise `InputError` unless the weights can be dequantized on this machine."""
        if self.method not in _METHODS:
            raise InputError(
                f"model.path is {path}, whose weights are quantized with {self.method}, which transformers can't "
                "dequantize for training. Use the unquantized model."
            )
        for package in _METHODS[self.method]:
            if importlib.util.find_spec(package) is None:
                raise InputError(
                    f"model.path is {path}, whose weights are quantized with {self.method}. To dequantize them, run "
                    f"`pip install {package.replace('_', '-')}`, or use the unquantized model."
                )

    def notice(self, path: str) -> str:
        return (
            f"the weights of {path} are quantized with {self.method}. They are dequantized on load, so the model takes "
            "more memory than its files do, and a trained model is saved without quantization."
        )

    def load(self, from_pretrained: Callable[..., PreTrainedModel], config: PreTrainedConfig) -> PreTrainedModel:
        """Return a plain model with the dequantized weights, on the CPU. `config` is that of the plain model.

        The precision depends only on the config, so that every process of a run gets the same values.
        """
        dtype = config.dtype if config.dtype in (torch.float32, torch.float16) else torch.bfloat16
        quantized_config = copy.deepcopy(config)
        if self.method == "bitsandbytes":
            quantized_config.quantization_config = dict(self.settings)
            loaded = from_pretrained(config=quantized_config, dtype=dtype, device_map="cpu").dequantize()
        else:
            quantized_config.quantization_config = {**self.settings, "dequantize": True}
            loaded = from_pretrained(config=quantized_config, dtype=dtype, device_map="cpu")
        remove_quantization(loaded.config)
        # A model that is built anew has no traces of the quantizer, and its own buffers are not rounded to `dtype`.
        plain = to_meta_model(loaded, rebuild=True)
        return with_weights(plain, lambda name, _: loaded.get_parameter(name).detach(), trainable=True)


def quantization_in(entries: Mapping[str, Any]) -> Quantization | None:
    """Return the quantization that the content of a config.json names, if any."""
    settings = entries.get("quantization_config") or (entries.get("text_config") or {}).get("quantization_config")
    return Quantization(settings) if settings else None


def remove_quantization(config: PreTrainedConfig) -> Quantization | None:
    """Make the config describe a model that is not quantized, in place. Return what it said before."""
    quantization = quantization_in(config.to_dict())
    for each in (config, getattr(config, "text_config", None) or config):
        vars(each).pop("quantization_config", None)
    return quantization
