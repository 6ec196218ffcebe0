"""A model for other processes to hold. This one keeps its outline, and never has all its weights in fp32."""

import copy
import re

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rollgrove.model.views import with_weights


def to_meta_model(model: PreTrainedModel, *, rebuild: bool) -> PreTrainedModel:
    """The model in fp32, with its buffers and without its weights.

    `rebuild` is for one loaded in a lower precision, which has rounded the buffers that it computes for itself.
    """
    if not rebuild:
        twin = with_weights(model, lambda _, weight: torch.empty_like(weight, device="meta"), trainable=True)
        nn.Module.float(twin)
        move_buffers(twin, torch.device("cpu"))
        return twin

    def emptied(_module: nn.Module, _name: str, weight: nn.Parameter) -> nn.Parameter | None:
        return None if weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(emptied):  # type: ignore[arg-type]
        meta_model: PreTrainedModel = type(model)._from_config(copy.deepcopy(model.config), dtype=torch.float32)
    saved = model.state_dict()
    for name, buffer in meta_model.named_buffers():
        if name in saved:
            buffer.copy_(saved[name])
    # A config may tie weights that the files hold apart, and the files win.
    for name in dict(model.named_parameters()).keys() - dict(meta_model.named_parameters()).keys():
        owner, _, leaf = name.rpartition(".")
        setattr(meta_model.get_submodule(owner), leaf, nn.Parameter(torch.empty(saved[name].shape, device="meta")))
    meta_model.generation_config = model.generation_config
    meta_model._weight_conversions = getattr(model, "_weight_conversions", None)  # type: ignore[assignment]
    meta_model.eval()
    return meta_model


def with_one_layer_of_weights(meta_model: PreTrainedModel, model: PreTrainedModel) -> PreTrainedModel:
    """The whole architecture in the memory of one layer: every layer has the weights of the first of its kind."""
    first: dict[tuple[str, torch.Size], Tensor] = {}

    def shared(name: str, weight: Tensor) -> Tensor:
        kind = re.sub(r"\.\d+\.", ".", name, count=1), weight.shape
        if kind not in first:
            first[kind] = model.get_parameter(name).detach().to("cpu", torch.float32, copy=True)
        return first[kind]

    return with_weights(meta_model, shared, trainable=True)


def materialize(module: nn.Module, device: torch.device) -> None:
    """Replace the weights that have no memory by ones that do, with arbitrary values. Tied ones stay tied."""
    real = {
        weight: nn.Parameter(torch.empty_like(weight, device=device), weight.requires_grad)
        for weight in module.parameters()
        if weight.is_meta
    }
    for owner in module.modules():
        for name, weight in list(owner.named_parameters(recurse=False, remove_duplicate=False)):
            if weight in real:
                setattr(owner, name, real[weight])
    move_buffers(module, device)


def move_buffers(module: nn.Module, device: torch.device) -> None:
    for owner in module.modules():
        for name, buffer in list(owner.named_buffers(recurse=False)):
            setattr(owner, name, buffer.to(device))
