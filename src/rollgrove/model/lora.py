"""LoRA, with the layers and the file format of `peft`. The base model is frozen, and is never merged in place."""

import copy
import logging
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from rollgrove.config.schema import LoraConfig
from rollgrove.errors import InputError
from rollgrove.model.policy import text_backbone
from rollgrove.model.views import with_weights
from rollgrove.model.weights import save_tensors
from rollgrove.utils import extras
from rollgrove.utils.text import did_you_mean, error_summary

logger = logging.getLogger(__name__)

_DEFAULT_RANK = 16


@dataclass(frozen=True)
class Adapter:
    """The description of a run's LoRA adapter. It holds no weights."""

    settings: LoraConfig
    """The `model.lora` section of the run's config."""
    config: Any
    """The `peft.LoraConfig`."""
    shapes: dict[str, torch.Size]
    """The shape of each trained weight, by its name in the model."""

    @property
    def parameters(self) -> int:
        """The number of trained parameters."""
        return sum(shape.numel() for shape in self.shapes.values())

    @property
    def largest_rank(self) -> int:
        return max(shape[0] for name, shape in self.shapes.items() if ".lora_A." in name)

    def initial_weights(self, seed: int) -> dict[str, Tensor]:
        """Return the weights of `model.lora.adapter`, or else new ones: a uniform A and a zero B, as in `peft`.

        New weights are drawn on the CPU in fp32, so that they are the same for any device and precision.
        """
        if self.settings.adapter:
            return self._read_weights(self.settings.adapter)
        generator = torch.Generator().manual_seed(seed)
        weights = {}
        for name, shape in self.shapes.items():
            if ".lora_A." in name:
                weights[name] = (2 * torch.rand(shape, generator=generator) - 1) / math.sqrt(shape[1])
            else:
                weights[name] = torch.zeros(shape)
        return weights

    def save(self, folder: Path, weights: Mapping[str, Tensor]) -> None:
        """Write the adapter in the format that `PeftModel.from_pretrained` reads."""
        self.config.save_pretrained(str(folder))
        tensors = {_peft_file_key(name): weight for name, weight in weights.items()}
        save_tensors(tensors, folder / "adapter_model.safetensors")

    def _read_weights(self, path: str) -> dict[str, Tensor]:
        import peft

        logger.info("reading the weights of the adapter in model.lora.adapter")
        try:
            saved = peft.load_peft_weights(path, device="cpu")
        except Exception as error:  # the hub and safetensors raise different exception types
            raise InputError(
                f"model.lora.adapter is {path}, whose weights can't be read ({error_summary(error)})."
            ) from error
        logger.info("read the adapter's %d weights", len(saved))

        expected_shapes = {_peft_file_key(name): shape for name, shape in self.shapes.items()}
        saved_shapes = {key: weight.shape for key, weight in saved.items()}
        mismatches = expected_shapes.items() ^ saved_shapes.items()
        if mismatches:
            first_key, _ = min(mismatches)
            raise InputError(
                f"model.lora.adapter is {path}, which does not fit this model at {first_key}. Set model.path to the "
                "model that it was trained on."
            )
        return {name: saved[_peft_file_key(name)].float() for name in self.shapes}


def find_adapter(settings: LoraConfig, model: PreTrainedModel, base_path: str) -> Adapter:
    """Check the settings against the layers of `model`, and describe the adapter. No weights are read."""
    if settings.quantize:
        extras.require("qlora", "model.lora.quantize")
    config = _read_peft_config(settings.adapter) if settings.adapter else _new_peft_config(settings, model)
    config.base_model_name_or_path = base_path
    config.lora_dropout = 0.0

    try:
        lora_model = with_lora_layers(model, config)
    except ValueError as error:
        raise InputError(f"model.lora does not fit model.path ({error_summary(error)}).") from error
    shapes = {name: weight.shape for name, weight in lora_model.named_parameters() if weight.requires_grad}

    layers = linear_layers(model)
    for name, shape in shapes.items():
        layer_name = name.rpartition(".lora_")[0]
        if layer_name not in layers or len(shape) != 2:
            raise InputError(
                f"model.lora would train {name}, but only plain LoRA on the decoder's linear layers is supported."
            )
    return Adapter(settings, config, shapes)


def with_lora_layers(model: PreTrainedModel, config: Any) -> PreTrainedModel:
    """Return a meta model with the LoRA layers of a `peft.LoraConfig` added. Only their weights require gradients."""
    import peft

    lora_model = with_weights(
        model, lambda _, weight: torch.empty_like(weight, dtype=torch.float32, device="meta"), trainable=False
    )
    training_config = copy.deepcopy(config)
    training_config.inference_mode = False
    training_config.init_lora_weights = True
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        peft.inject_adapter_in_model(training_config, lora_model, low_cpu_mem_usage=True)
    return lora_model.eval()  # type: ignore[no-any-return]


def is_plain_lora(config: Any) -> bool:
    """Return whether a `peft` config is LoRA over an unchanged base model.

    Other initializations, such as PiSSA, begin by changing the base weights, and that would have to be done again.
    """
    import peft

    return type(config) is peft.LoraConfig and config.init_lora_weights in (True, False, "gaussian")


def linear_layers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Return the decoder's linear layers by name. That leaves out the LM head and any image encoder."""
    decoder_modules = set(text_backbone(model).modules())
    return {
        name: module
        for name, module in model.named_modules()
        if module in decoder_modules and type(module) in (nn.Linear, Conv1D)
    }


def base_weight_name(name: str) -> str:
    """Return the name that a frozen weight of a LoRA model has in the base model."""
    return name.replace(".base_layer.", ".")


def lora_delta(layer: Any, lora_a: Tensor, lora_b: Tensor) -> Tensor:
    """Return the scaled product B @ A in fp32, which merging adds to the base weight of a `peft` layer.

    `lora_a` is [rank, in features], and `lora_b` is [out features, rank]. The result has the base weight's shape.
    """
    delta: Tensor = lora_b.float() @ lora_a.float() * layer.scaling["default"]
    return delta.T if layer.fan_in_fan_out else delta


def _new_peft_config(settings: LoraConfig, model: PreTrainedModel) -> Any:
    import peft

    rank = settings.rank or _DEFAULT_RANK
    config = peft.LoraConfig(r=rank, target_modules=_target_modules(settings, model), task_type="CAUSAL_LM")
    config.lora_alpha = settings.alpha or 2 * rank  # type: ignore[assignment]
    config.fan_in_fan_out = any(isinstance(layer, Conv1D) for layer in linear_layers(model).values())
    return config


def _target_modules(settings: LoraConfig, model: PreTrainedModel) -> list[str]:
    """Check `model.lora.targets`, and return the `target_modules` for `peft`."""
    layer_names = list(linear_layers(model))
    short_names = sorted({name.rpartition(".")[2] for name in layer_names})
    for target in settings.targets or ():
        if not any(f".{name}".endswith(f".{target}") for name in layer_names):
            raise InputError(
                f"model.lora.targets has {target}, which is not a linear layer of the decoder."
                f"{did_you_mean(target, short_names)} The linear layers are {', '.join(short_names)}."
            )

    targets = list(settings.targets or short_names)
    suffixes = tuple(f".{target}" for target in targets)
    matches = [name for name, _ in model.named_modules() if name.endswith(suffixes)]
    if set(matches) <= set(layer_names):
        return targets
    # The suffixes also match layers outside the decoder, as in an image encoder, so give `peft` the full names.
    return [name for name in matches if name in layer_names]


def _read_peft_config(path: str) -> Any:
    import peft

    try:
        config = peft.PeftConfig.from_pretrained(path)
    except Exception as error:  # the hub, JSON and peft's checks raise different exception types
        raise InputError(
            f"model.lora.adapter is {path}, which holds no peft adapter ({error_summary(error)})."
        ) from error
    if not is_plain_lora(config):
        raise InputError(
            f"model.lora.adapter is {path}, which is not plain LoRA. Merge it into its base model, and use the result "
            "as model.path."
        )
    return config


def _peft_file_key(name: str) -> str:
    """Return the key under which `peft` saves the adapter weight that has this name in our model."""
    return f"base_model.model.{name.replace('.default.', '.')}"
