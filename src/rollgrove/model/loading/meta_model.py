"""Meta models, whose parameters are on torch's `meta` device and so have shapes but no memory.

The driver keeps a meta model when workers hold the weights. It then never has all the weights in fp32.
"""

import copy
import re

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rollgrove.model.views import with_weights


def to_meta_model(model: PreTrainedModel, *, rebuild: bool) -> PreTrainedModel:
    """Return an fp32 copy of the model that has meta parameters and real buffers.

    `rebuild` constructs the copy from the config. Use it if `model` may have been loaded in a lower precision, which
    rounds the buffers that a model computes for itself.
    """
    if rebuild:
        return _rebuild_from_config(model)
    meta_model = with_weights(model, lambda _, weight: torch.empty_like(weight, device="meta"), trainable=True)
    nn.Module.float(meta_model)
    move_buffers(meta_model, torch.device("cpu"))
    return meta_model


def _rebuild_from_config(model: PreTrainedModel) -> PreTrainedModel:
    def move_to_meta(_module: nn.Module, _name: str, weight: nn.Parameter) -> nn.Parameter | None:
        return None if weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(move_to_meta):  # type: ignore[arg-type]
        meta_model: PreTrainedModel = type(model)._from_config(copy.deepcopy(model.config), dtype=torch.float32)

    state_dict = model.state_dict()
    for name, buffer in meta_model.named_buffers():
        if name in state_dict:
            buffer.copy_(state_dict[name])

    # A config may tie two weights that the checkpoint stores separately. The checkpoint wins, so untie them.
    for name in dict(model.named_parameters()).keys() - dict(meta_model.named_parameters()).keys():
        module_name, _, attribute = name.rpartition(".")
        untied = nn.Parameter(torch.empty(state_dict[name].shape, device="meta"))
        setattr(meta_model.get_submodule(module_name), attribute, untied)

    meta_model.generation_config = model.generation_config
    meta_model._weight_conversions = getattr(model, "_weight_conversions", None)  # type: ignore[assignment]
    meta_model.eval()
    return meta_model


def with_one_layer_of_weights(meta_model: PreTrainedModel, model: PreTrainedModel) -> PreTrainedModel:
    """Return a model that runs the whole architecture, in fp32 on the CPU, in about the memory of one layer.

    Every layer shares the weights that `model` has in the first layer of the same kind (same names and shapes).
    """
    shared_weights: dict[tuple[str, torch.Size], Tensor] = {}

    def shared_weight(name: str, weight: Tensor) -> Tensor:
        name_without_layer_index = re.sub(r"\.\d+\.", ".", name, count=1)
        key = (name_without_layer_index, weight.shape)
        if key not in shared_weights:
            shared_weights[key] = model.get_parameter(name).detach().to("cpu", torch.float32, copy=True)
        return shared_weights[key]

    return with_weights(meta_model, shared_weight, trainable=True)


def materialize(module: nn.Module, device: torch.device) -> None:
    """Replace each meta parameter by an uninitialized one on `device`, and move the buffers. Tied weights stay tied."""
    replacements = {
        weight: nn.Parameter(torch.empty_like(weight, device=device), weight.requires_grad)
        for weight in module.parameters()
        if weight.is_meta
    }
    for submodule in module.modules():
        for name, weight in list(submodule.named_parameters(recurse=False, remove_duplicate=False)):
            if weight in replacements:
                setattr(submodule, name, replacements[weight])
    move_buffers(module, device)


def move_buffers(module: nn.Module, device: torch.device) -> None:
    """Move the buffers to `device`, and leave the parameters where they are."""
    for submodule in module.modules():
        for name, buffer in list(submodule.named_buffers(recurse=False)):
            setattr(submodule, name, buffer.to(device))
