"""The model that a run starts from, in the form that the run needs."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rollgrove.model.capabilities import ModelCapabilities
from rollgrove.model.device import CheckRunner, run_check_here
from rollgrove.model.hardware import Hardware
from rollgrove.model.loading.capability_probe import probe_capabilities
from rollgrove.model.loading.meta_model import move_buffers, to_meta_model, with_one_layer_of_weights
from rollgrove.model.loading.source import ModelSource
from rollgrove.model.lora import Adapter, base_name, linear_layers, with_lora_layers
from rollgrove.model.quantized import QuantizedLinear
from rollgrove.model.views import sampling_dtypes, with_weights


@dataclass(frozen=True)
class InitialModel:
    source: ModelSource
    capabilities: ModelCapabilities
    model: PreTrainedModel
    """The one that is trained, in place. If other processes hold it, an outline."""
    weights: Mapping[str, Tensor]
    """What to fill an outline with. Of a model that is here, its live weights."""
    base: PreTrainedModel
    """The model without an adapter. It may be an outline."""
    base_weights: Mapping[str, Tensor]
    adapter: Adapter | None = None

    @property
    def is_meta(self) -> bool:
        return self.model.device.type == "meta"


def load_initial_model(
    source: ModelSource,
    adapter: Adapter | None,
    hardware: Hardware,
    longest_sequence: int,
    seed: int,
    *,
    here: bool,
    run_check: CheckRunner = run_check_here,
) -> InitialModel:
    """`here` is true if this process trains or samples. If it doesn't, `run_check` must use a worker's GPU."""

    if here and adapter is None:
        model = source.load(hardware.device)
        capabilities = probe_capabilities(model, hardware, longest_sequence, run_check)
        return InitialModel(source, capabilities, model, _weights(model), model, _weights(model))
    mapped = source.mapped()
    base, base_weights = to_meta_model(mapped, rebuild=source.user_model is None), _weights(mapped)
    capabilities = probe_capabilities(with_one_layer_of_weights(base, mapped), hardware, longest_sequence, run_check)
    if adapter is None:
        return InitialModel(source, capabilities, base, base_weights, base, base_weights)

    model, trained = with_lora_layers(base, adapter.config), adapter.starting_weights(seed)
    for name, layer in linear_layers(model).items() if adapter.settings.quantize else ():
        if ".lora_" not in name:
            weight = base_weights[base_name(f"{name}.weight")]
            model.set_submodule(name, QuantizedLinear(layer, weight, hardware.device if here else torch.device("cpu")))
    weights = {name: trained[name] if name in trained else base_weights[base_name(name)] for name in _weights(model)}
    # A frozen weight needs no more precision than a pass reads of it.
    dtypes = sampling_dtypes(model, hardware.dtype) | dict.fromkeys(trained, torch.float32)
    device = hardware.device if here else torch.device("meta")
    model = with_weights(model, lambda name, _: weights[name].to(device, dtypes[name], copy=True), trainable=True)
    if here:
        move_buffers(model, device)
    return InitialModel(source, capabilities, model, weights, base, base_weights, adapter)


def _weights(model: PreTrainedModel) -> dict[str, Tensor]:
    return {name: weight.detach() for name, weight in model.named_parameters()}
