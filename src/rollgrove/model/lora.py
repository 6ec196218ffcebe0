"""LoRA, with the layers and the file format of `peft`. The base is frozen, and nothing is ever merged into it."""

import copy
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

_DEFAULT_RANK = 16


@dataclass(frozen=True)
class Adapter:
    settings: LoraConfig
    config: Any
    """peft's."""
    shapes: dict[str, torch.Size]

    @property
    def parameters(self) -> int:
        return sum(shape.numel() for shape in self.shapes.values())

    @property
    def largest_rank(self) -> int:
        return max(shape[0] for name, shape in self.shapes.items() if ".lora_A." in name)

    def starting_weights(self, seed: int) -> dict[str, Tensor]:
        """Drawn here, so that they are the same on any device and in any precision."""
        if self.settings.adapter:
            return self._read(self.settings.adapter)
        stream = torch.Generator().manual_seed(seed)
        return {
            name: (2 * torch.rand(shape, generator=stream) - 1) / math.sqrt(shape[1])
            if ".lora_A." in name
            else torch.zeros(shape)
            for name, shape in self.shapes.items()
        }

    def save(self, folder: Path, weights: Mapping[str, Tensor]) -> None:
        self.config.save_pretrained(str(folder))
        save_tensors(
            {_file_key(name): weight for name, weight in weights.items()}, folder / "adapter_model.safetensors"
        )

    def _read(self, path: str) -> dict[str, Tensor]:
        import peft

        try:
            saved = peft.load_peft_weights(path, device="cpu")
        except Exception as error:  # the hub and safetensors raise their own kinds
            raise InputError(
                f"model.lora.adapter is {path}, whose weights can't be read ({error_summary(error)})."
            ) from error
        wanted = {_file_key(name): shape for name, shape in self.shapes.items()}
        if odd := wanted.items() ^ {key: weight.shape for key, weight in saved.items()}.items():
            raise InputError(
                f"model.lora.adapter is {path}, which does not fit this model at {min(odd)[0]}. Set model.path to the "
                "model that it was trained on."
            )
        return {name: saved[_file_key(name)].float() for name in self.shapes}


def find_adapter(settings: LoraConfig, model: PreTrainedModel, base_path: str) -> Adapter:
    """Checks the settings against `model`, of which it reads no weights."""
    import peft

    if settings.quantize:
        extras.require("qlora", "model.lora.quantize")
    if settings.adapter:
        config = _saved_config(settings.adapter)
    else:
        rank = settings.rank or _DEFAULT_RANK
        config = peft.LoraConfig(r=rank, target_modules=_targets(settings, model), task_type="CAUSAL_LM")
        config.lora_alpha = settings.alpha or 2 * rank  # type: ignore[assignment]
        config.fan_in_fan_out = any(isinstance(layer, Conv1D) for layer in linear_layers(model).values())
    config.base_model_name_or_path, config.lora_dropout = base_path, 0.0
    try:
        twin = with_lora_layers(model, config)
    except ValueError as error:
        raise InputError(f"model.lora does not fit model.path ({error_summary(error)}).") from error
    shapes = {name: weight.shape for name, weight in twin.named_parameters() if weight.requires_grad}
    layers = linear_layers(model)
    if odd := [name for name in shapes if name.rpartition(".lora_")[0] not in layers or len(shapes[name]) != 2]:
        raise InputError(f"model.lora would train {odd[0]}, but only plain LoRA on the decoder's linear layers works.")
    return Adapter(settings, config, shapes)


def with_lora_layers(model: PreTrainedModel, config: Any) -> PreTrainedModel:
    """An outline with the adapter's layers, in which only they are trained."""
    import peft

    twin = with_weights(model, lambda _, w: torch.empty_like(w, dtype=torch.float32, device="meta"), trainable=False)
    fresh = copy.deepcopy(config)
    fresh.inference_mode, fresh.init_lora_weights = False, True
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        peft.inject_adapter_in_model(fresh, twin, low_cpu_mem_usage=True)
    return twin.eval()  # type: ignore[no-any-return]


def is_plain_lora(config: Any) -> bool:
    """The other ways to initialise it begin by changing the base, which would have to be done again."""
    import peft

    return type(config) is peft.LoraConfig and config.init_lora_weights in (True, False, "gaussian")


def linear_layers(model: PreTrainedModel) -> dict[str, nn.Module]:
    inside = set(text_backbone(model).modules())
    return {name: each for name, each in model.named_modules() if each in inside and type(each) in (nn.Linear, Conv1D)}


def base_name(name: str) -> str:
    """What a frozen weight of an adapted model is called without the adapter."""
    return name.replace(".base_layer.", ".")


def lora_delta(layer: Any, down: Tensor, up: Tensor) -> Tensor:
    """What the adapter adds to the weight of one of peft's layers."""
    product: Tensor = up.float() @ down.float() * layer.scaling["default"]
    return product.T if layer.fan_in_fan_out else product


def _targets(settings: LoraConfig, model: PreTrainedModel) -> list[str]:
    layers = list(linear_layers(model))
    leaves = sorted({name.rpartition(".")[2] for name in layers})
    for target in settings.targets or ():
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            raise InputError(
                f"model.lora.targets has {target}, which is no linear layer of the decoder."
                f"{did_you_mean(target, leaves)} Those are {', '.join(leaves)}."
            )
    short = list(settings.targets or leaves)
    endings = tuple(f".{target}" for target in short)
    # peft would also match the like-named layers of an image encoder.
    matches = [name for name, _ in model.named_modules() if name.endswith(endings)]
    return short if set(matches) <= set(layers) else [name for name in matches if name in layers]


def _saved_config(path: str) -> Any:
    import peft

    try:
        config = peft.PeftConfig.from_pretrained(path)
    except Exception as error:  # the hub, JSON and peft's own checks all raise their own kinds
        raise InputError(
            f"model.lora.adapter is {path}, which holds no peft adapter ({error_summary(error)})."
        ) from error
    if not is_plain_lora(config):
        raise InputError(
            f"model.lora.adapter is {path}, which is not plain LoRA. Merge it, and use that as model.path."
        )
    return config


def _file_key(name: str) -> str:
    return f"base_model.model.{name.replace('.default.', '.')}"
