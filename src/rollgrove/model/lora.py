"""LoRA, with the layers and the file format of `peft`. The base model is frozen, and is never merged in place.

An adapter has LoRA weights, and may have trained copies of whole modules (`modules_to_save`). In our model such a copy
takes its module's place and name, so every fast path treats it as it would under full fine-tuning.
"""

import copy
import importlib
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

from rollgrove.config.model import LoraConfig
from rollgrove.errors import InputError
from rollgrove.model.experts.linear import as_matrices
from rollgrove.model.experts.router_lora import router_weight_names
from rollgrove.model.experts.stock import is_fused_experts, unwrap_lora
from rollgrove.model.loading.adapter_files import (
    FILE_KEY_PREFIX,
    adapter_renaming,
    is_in_modules,
    modules_to_save,
    read_adapter_config,
    read_adapter_weights,
)
from rollgrove.model.loading.embeddings import embedding_weights, has_tied_embeddings
from rollgrove.model.loading.text_only_names import Renaming
from rollgrove.model.loading.weight_names import weight_aliases
from rollgrove.model.lora_targets import decoder_expert_weights, linear_layers, peft_targets, vision_linear_layers
from rollgrove.model.policy import trained_names
from rollgrove.model.views import with_weights
from rollgrove.model.weights import save_tensors
from rollgrove.utils import extras
from rollgrove.utils.extras import quiet_bitsandbytes
from rollgrove.utils.text import did_you_mean, error_summary

DEFAULT_RANK = 16
ADAPTER_FILE = "adapter_model.safetensors"


@dataclass(frozen=True)
class Adapter:
    """The description of a run's LoRA adapter. It holds no weights."""

    settings: LoraConfig
    """The `model.lora` section of the run's config."""
    config: Any
    """The `peft.LoraConfig`."""
    shapes: dict[str, torch.Size]
    """The shape of each trained weight, by its name in the model."""
    aliases: dict[str, str]
    """For each further name of a tied trained weight, its name in `shapes`."""
    trains_embeddings: bool
    """Whether `modules_to_save` has the input embeddings or the LM head."""
    notices: list[str]
    """Lines to print before training."""
    renaming: Renaming
    """The way from the names in the file of `model.lora.adapter` to those in the model."""

    @property
    def parameters(self) -> int:
        """The number of trained parameters."""
        return sum(shape.numel() for shape in self.shapes.values())

    @property
    def largest_rank(self) -> int:
        return max(shape[0] for name, shape in self.shapes.items() if ".lora_A." in name)

    def initial_weights(self, seed: int) -> dict[str, Tensor]:
        """Return the weights of `model.lora.adapter`, or else new ones: a uniform A and a zero B, as in `peft`.

        New weights are drawn on the CPU in fp32, so that they are the same for any device and precision. They leave out
        `modules_to_save`, which start with the base model's values.
        """
        if self.settings.adapter:
            saved = read_adapter_weights(self.settings.adapter, self.renaming)
            return {name: saved[_file_key(name)].float() for name in self.shapes}
        generator = torch.Generator().manual_seed(seed)
        weights = {}
        for name, shape in self.shapes.items():
            if ".lora_A." in name:
                weights[name] = (2 * torch.rand(shape, generator=generator) - 1) / math.sqrt(shape[1])
            elif ".lora_B." in name:
                weights[name] = torch.zeros(shape)
        return weights

    def save(self, folder: Path, weights: Mapping[str, Tensor]) -> None:
        """Write the adapter in the format that `PeftModel.from_pretrained` reads."""
        self.config.save_pretrained(str(folder))
        # The copies are needed because safetensors refuses tied weights.
        tensors = {adapter_file_key(name): weight.to("cpu", copy=True) for name, weight in weights.items()}
        save_tensors(tensors, folder / ADAPTER_FILE)


def find_adapter(settings: LoraConfig, model: PreTrainedModel, base_path: str, train_vision: bool = False) -> Adapter:
    """Check the settings against the layers of `model`, and describe the adapter. The model's weights are not read.

    With `train_vision`, the adapter also covers the linear layers of the vision tower and its projector.
    """
    if settings.quantize:
        extras.require("qlora", "model.lora.quantize")
        importlib.import_module("bitsandbytes")  # its messages matter now, and `with_lora_layers` would hide them
    if settings.adapter:
        renaming = adapter_renaming(settings.adapter, model)
        config = _read_peft_config(settings.adapter, renaming)
    else:
        renaming = Renaming()
        config = _new_peft_config(settings, model, train_vision)
    config.base_model_name_or_path = base_path
    notices = _check_expert_quantization(settings, model)
    if config.lora_dropout:
        notices.append(
            f"lora_dropout is {config.lora_dropout}, but the adapter is trained without dropout. With it, the trained "
            "policy would differ from the one that sampled."
        )
    config.lora_dropout = 0.0

    try:
        lora_model = with_lora_layers(model, config)
    except (TypeError, ValueError) as error:
        raise InputError(f"model.lora does not fit model.path ({error_summary(error)}).") from error
    trained = {name: weight for name, weight in lora_model.named_parameters() if weight.requires_grad}
    aliases = {alias: name for alias, name in weight_aliases(lora_model).items() if name in trained}
    shapes = {name: weight.shape for name, weight in trained.items()}
    _check_trained_weights(shapes, config, model, lora_model)
    _check_vision_weights(settings, shapes, model, train_vision)
    notices += _check_modules_to_save(settings, config, model, lora_model, train_vision)
    if settings.adapter:
        _check_saved_weights(settings.adapter, shapes, model, renaming)
    trains_embeddings = any(weight.requires_grad for weight in embedding_weights(lora_model).values())
    return Adapter(settings, config, shapes, aliases, trains_embeddings, notices, renaming)


def with_lora_layers(model: PreTrainedModel, config: Any) -> PreTrainedModel:
    """Return a meta model with the adapter of a `peft.LoraConfig` added. Only that adapter requires gradients."""
    import peft

    lora_model = with_weights(
        model, lambda _, weight: torch.empty_like(weight, dtype=torch.float32, device="meta"), trainable=False
    )
    training_config = copy.deepcopy(config)
    training_config.inference_mode = False
    training_config.init_lora_weights = True
    with warnings.catch_warnings(action="ignore"), quiet_bitsandbytes(), torch.random.fork_rng(devices=[]):
        peft.inject_adapter_in_model(training_config, lora_model, low_cpu_mem_usage=True)
    for name, module in list(lora_model.named_modules()):
        if isinstance(module, peft.utils.ModulesToSaveWrapper):
            lora_model.set_submodule(name, module.modules_to_save["default"])
    return lora_model.eval()  # type: ignore[no-any-return]


def check_vllm_can_load(config: Any) -> None:
    """Raise `InputError` if vLLM can't load the adapter of this `peft.LoraConfig`."""
    if config.modules_to_save:
        raise InputError(
            f"rollout.engine is vllm, but the adapter has modules_to_save ({', '.join(config.modules_to_save)}), and "
            "vLLM loads only LoRA weights. Set rollout.engine=builtin, or train without modules_to_save."
        )
    if config.target_parameters:
        raise InputError(
            "rollout.engine is vllm, but the adapter covers the fused experts, and vLLM may skip such weights without "
            "a message. Set rollout.engine=builtin, or leave the experts out of model.lora.targets."
        )


def is_plain_lora(config: Any) -> bool:
    """Return whether a `peft` config is LoRA over an unchanged base model.

    Other initializations, such as PiSSA, begin by changing the base weights, and that would have to be done again.
    """
    import peft

    return type(config) is peft.LoraConfig and config.init_lora_weights in (True, False, "gaussian")


def base_weight_name(name: str) -> str:
    """Return the name that a frozen weight of a LoRA model has in the base model. A and B keep their names."""
    return name if ".lora_" in name else name.replace(".base_layer", "")


def lora_weight_names(lora_model: nn.Module, name: str) -> list[str]:
    """Return the names of the matrices A and B that update the base weight `name`, or none if it has no update."""
    layer_name = _lora_layer_name(lora_model, name)
    return [f"{layer_name}.lora_{matrix}.default.weight" for matrix in "AB"] if layer_name else []


def merge_lora(lora_model: nn.Module, name: str, base_weight: Tensor, adapter_weights: Mapping[str, Tensor]) -> Tensor:
    """Return a weight of the base model plus its LoRA update, if it has one. `adapter_weights` has its A and B."""
    layer_name = _lora_layer_name(lora_model, name)
    if layer_name is None:
        return base_weight
    lora_a, lora_b = (adapter_weights[each] for each in lora_weight_names(lora_model, name))
    return base_weight.float() + lora_delta(lora_model.get_submodule(layer_name), lora_a, lora_b).cpu()


def frozen_linear_layers(lora_model: PreTrainedModel) -> dict[str, nn.Module]:
    """Return the layers that QLoRA holds in 4 bits, by name."""
    return {
        name: layer
        for name, layer in linear_layers(lora_model).items()
        if not any(weight.requires_grad for weight in layer.parameters())
    }


def adapter_file_key(name: str) -> str:
    """Return the key under which an adapter's file has the weight of this name in our model."""
    return FILE_KEY_PREFIX + _file_key(name)


def lora_delta(layer: Any, lora_a: Tensor, lora_b: Tensor) -> Tensor:
    """Return the scaled product B @ A in fp32, which merging adds to the base weight of a `peft` layer.

    `lora_a` is [rank, in features], and `lora_b` is [out features, rank]. For fused experts, they have a rank for each
    expert. The result has the base weight's shape.
    """
    experts, _ = unwrap_lora(layer)
    if is_fused_experts(experts):
        down = as_matrices(lora_a.float(), "lora_a", layer.num_experts)
        up = as_matrices(lora_b.float() * layer.scaling["default"], "lora_b", layer.num_experts)
        return down.mT @ up.mT if experts.is_transposed else up @ down
    delta: Tensor = lora_b.float() @ lora_a.float() * layer.scaling["default"]
    return delta.T if layer.fan_in_fan_out else delta


def _lora_layer_name(lora_model: nn.Module, name: str) -> str | None:
    """Return the name of the `peft` layer that updates the base weight `name`, or None."""
    layer_name, _, weight_name = name.rpartition(".")
    layer = lora_model.get_submodule(layer_name)
    while hasattr(layer, "lora_A"):  # a module of fused experts has one wrapper for each adapted weight
        if getattr(layer, "parameter_name", "weight") == weight_name:
            return layer_name
        layer_name += ".base_layer"
        layer = layer.get_submodule("base_layer")
    return None


def _new_peft_config(settings: LoraConfig, model: PreTrainedModel, train_vision: bool) -> Any:
    import peft

    rank = settings.rank or DEFAULT_RANK
    targets = peft_targets(settings.targets, model, train_vision)
    config = peft.LoraConfig(r=rank, target_modules=targets.modules, task_type="CAUSAL_LM")
    config.target_parameters = targets.parameters or None
    config.lora_alpha = settings.alpha or 2 * rank  # type: ignore[assignment]
    config.modules_to_save = list(settings.modules_to_save) if settings.modules_to_save else None
    config.fan_in_fan_out = any(isinstance(layer, Conv1D) for layer in linear_layers(model).values())
    return config


def _read_peft_config(path: str, renaming: Renaming) -> Any:
    config = read_adapter_config(path, renaming)
    if not is_plain_lora(config) or config.trainable_token_indices:
        raise InputError(
            f"model.lora.adapter is {path}, which is not plain LoRA. Merge it into its base model, and use the result "
            "as model.path."
        )
    return config


def _check_trained_weights(
    shapes: Mapping[str, torch.Size], config: Any, model: PreTrainedModel, lora_model: PreTrainedModel
) -> None:
    layers = linear_layers(model) | vision_linear_layers(model)
    base_weights = [*(f"{name}.weight" for name in layers), *decoder_expert_weights(model), *router_weight_names(model)]
    plain_lora = {each for name in base_weights for each in lora_weight_names(lora_model, name)}
    for name in shapes:
        if not (name in plain_lora or is_in_modules(name, modules_to_save(config))):
            raise InputError(
                f"model.lora would train {name}, but only plain LoRA on the decoder's linear layers, experts and "
                "routers is supported, with or without modules_to_save."
            )


def _check_vision_weights(
    settings: LoraConfig, shapes: Mapping[str, torch.Size], model: PreTrainedModel, train_vision: bool
) -> None:
    """Raise `InputError` unless an existing adapter covers the vision tower exactly if the run trains that."""
    layers = vision_linear_layers(model)
    adapted = [name for name in shapes if name.rpartition(".lora_")[0] in layers]
    if adapted and not train_vision:
        raise InputError(
            f"model.lora would train {adapted[0]}, which is outside the decoder. For an adapter that covers a vision "
            "tower, set model.train_vision=true."
        )
    if settings.adapter and train_vision and not adapted:
        raise InputError(
            f"model.train_vision is true, but the adapter {settings.adapter} has no weights for the vision tower. Set "
            "it to false, or merge the adapter into its base model and start a new one."
        )


def _check_expert_quantization(settings: LoraConfig, model: PreTrainedModel) -> list[str]:
    """Raise `InputError` if there are no experts to quantize. Return a notice if QLoRA leaves experts out."""
    parameters = sum(weight.numel() for weight in decoder_expert_weights(model).values())
    if settings.quantize_experts and not parameters:
        raise InputError("model.lora.quantize_experts is true, but the model has no fused experts. Set it to false.")
    if not (settings.quantize and parameters) or settings.quantize_experts:
        return []
    return [
        f"the experts are {parameters / model.num_parameters():.0%} of the model's weights, and they stay in "
        "model.precision. Set model.lora.quantize_experts=true to hold them in 4 bits too."
    ]


def _check_modules_to_save(
    settings: LoraConfig, config: Any, model: PreTrainedModel, lora_model: PreTrainedModel, train_vision: bool
) -> list[str]:
    """Raise `InputError` for `modules_to_save` that can't be trained and saved. Return notices about the others."""
    all_names = dict(lora_model.named_parameters(remove_duplicate=False)).keys()
    for name in sorted(lora_model.state_dict().keys() - all_names):
        if is_in_modules(name, modules_to_save(config)):
            raise InputError(f"modules_to_save includes {name}, which is a buffer and can't be trained. Remove it.")

    notices = []
    trainable = trained_names(lora_model, train_vision)
    for module_name in config.modules_to_save or ():
        if any(is_in_modules(name, [module_name]) for name in trainable):
            continue
        problem = f"modules_to_save has {module_name}, which is not a module with weights that text passes through"
        if not settings.adapter:
            layer_names = sorted({name.split(".")[-2] for name, _ in model.named_parameters() if "." in name})
            raise InputError(f"model.lora.{problem}.{did_you_mean(module_name, layer_names)}")
        notices.append(f"{problem}, so it is not trained.")
    if has_tied_embeddings(model) and not has_tied_embeddings(lora_model):
        notices.append(
            "the model ties its LM head to its embeddings. As in peft, modules_to_save unties them, so the merged "
            "model has two weights in their place."
        )
    return notices


def _check_saved_weights(
    path: str, shapes: Mapping[str, torch.Size], model: PreTrainedModel, renaming: Renaming
) -> None:
    """Raise `InputError` unless the adapter's file has exactly the weights of `shapes`, and perhaps the embeddings."""
    embedding_layers = [name.rpartition(".")[0] for name in embedding_weights(model)]
    expected_shapes = {_file_key(name): shape for name, shape in shapes.items()}
    saved_shapes = {
        key: weight.shape
        for key, weight in read_adapter_weights(path, renaming).items()
        if key in expected_shapes or not is_in_modules(key, embedding_layers)
    }
    mismatches = expected_shapes.items() ^ saved_shapes.items()
    if mismatches:
        first_key, _ = min(mismatches)
        raise InputError(
            f"model.lora.adapter is {path}, which does not fit this model at {first_key}. Set model.path to the "
            "model that it was trained on."
        )


def _file_key(name: str) -> str:
    """Return the key, without `FILE_KEY_PREFIX`, under which `peft` saves the weight of this name in our model."""
    return name.replace(".default.", ".")
