"""The layers that a LoRA adapter covers, and the names with which `peft` finds exactly those."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from rollgrove.errors import InputError
from rollgrove.model.experts.stock import expert_weights
from rollgrove.model.vision.tower import text_backbone, vision_weights
from rollgrove.utils.text import did_you_mean

ALL_LINEAR = "all-linear"
# Experts and routers once were linear layers with these names. In a mixture of experts, `peft` therefore takes such a
# target to mean the fused weights too.
_FORMER_EXPERT_LAYERS = ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")
_FORMER_MOE_LAYERS = ("gate", *_FORMER_EXPERT_LAYERS)
# `peft` refuses to adapt `out_proj` in these families, because Mamba's fused kernels would bypass the adapter.
_MAMBA_FAMILIES = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")


class PeftTargets(NamedTuple):
    modules: list[str]
    """The `target_modules` of `peft`: linear layers."""
    parameters: list[str]
    """The `target_parameters` of `peft`: the fused weights of experts."""


def linear_layers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Return the decoder's linear layers by name. That leaves out the LM head and any image encoder."""
    decoder_modules = set(text_backbone(model).modules())
    return {name: layer for name, layer in _all_linear_layers(model).items() if layer in decoder_modules}


def vision_linear_layers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Return the linear layers of the vision tower and of its projector, by name."""
    weights = set(vision_weights(model).values())
    return {name: layer for name, layer in _all_linear_layers(model).items() if layer.weight in weights}


def decoder_expert_weights(model: PreTrainedModel) -> dict[str, nn.Parameter]:
    """Return the fused weights of the decoder's experts, by name."""
    decoder_weights = set(text_backbone(model).parameters())
    return {name: weight for name, weight in expert_weights(model).items() if weight in decoder_weights}


def peft_targets(targets: Sequence[str] | None, model: PreTrainedModel, train_vision: bool) -> PeftTargets:
    """Check `model.lora.targets`, and return the targets for `peft`."""
    layers = list(linear_layers(model))
    experts = list(decoder_expert_weights(model))
    module_targets: list[str] = []
    chosen_experts: set[str] = set()
    for target in targets or [ALL_LINEAR]:
        if target == ALL_LINEAR:
            module_targets += _default_targets(layers, model.config.model_type)
        elif _matches(layers, target):
            module_targets.append(target)
        else:
            chosen_experts.update(_matching_experts(experts, target, layers))

    all_modules = [name for name, _ in model.named_modules()]
    modules = []
    for target in module_targets:
        chosen = _matches(layers, target)
        is_ambiguous = chosen != _matches(all_modules, target) or (experts and target in _FORMER_MOE_LAYERS)
        modules += chosen if is_ambiguous else [target]
    if train_vision:
        modules += vision_linear_layers(model)
    return PeftTargets(modules, _parameter_targets(chosen_experts, model))


def _default_targets(layers: Sequence[str], model_type: str) -> list[str]:
    return [name for name in _last_parts(layers) if not (name == "out_proj" and model_type in _MAMBA_FAMILIES)]


def _all_linear_layers(model: PreTrainedModel) -> dict[str, nn.Module]:
    return {name: module for name, module in model.named_modules() if type(module) in (nn.Linear, Conv1D)}


def _matches(names: Collection[str], target: str) -> list[str]:
    return [name for name in names if f".{name}".endswith(f".{target}")]


def _last_parts(names: Collection[str], count: int = 1) -> list[str]:
    return sorted({".".join(name.split(".")[-count:]) for name in names})


def _matching_experts(experts: Sequence[str], target: str, layers: Sequence[str]) -> list[str]:
    """Return the fused weights that `target` names, by their own names or by that of their module."""
    matches = [name for name in experts if _matches([name, name.rpartition(".")[0]], target)]
    if matches:
        return matches
    layer_names = _last_parts(layers)
    expert_names = _last_parts(experts, 2)
    hint = did_you_mean(target, layer_names + expert_names)
    if experts and target in _FORMER_EXPERT_LAYERS:
        hint = " In this model it is a part of the fused experts. Write `experts` to adapt those, or leave it out."
    message = (
        f"model.lora.targets has {target}, which is not a linear layer of the decoder.{hint} The linear layers are "
        f"{', '.join(layer_names)}."
    )
    if experts:
        message += f" The fused weights of the experts are {', '.join(expert_names)}."
    raise InputError(message)


def _parameter_targets(chosen: set[str], model: PreTrainedModel) -> list[str]:
    """Return names such as `experts.down_proj` if they match only the chosen weights, and else the full names."""
    short_names = _last_parts(chosen, 2)
    all_weights = [name for name, _ in model.named_parameters()]
    matches = {name for target in short_names for name in _matches(all_weights, target)}
    return short_names if matches == chosen else sorted(chosen)
