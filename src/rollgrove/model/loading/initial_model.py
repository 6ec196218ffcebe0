"""The model that a run starts from, in the form that the run needs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rollgrove.model.capabilities import ModelCapabilities
from rollgrove.model.cuda.kernel_check import KernelCheck
from rollgrove.model.hardware import Hardware
from rollgrove.model.loading.capability_probe import find_cuda_support, probe_capabilities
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
    check_kernels: Callable[[KernelCheck], dict[str, str]] = KernelCheck.run,
) -> InitialModel:
    """`here` is true if this process trains or samples. If it doesn't, `check_kernels` must use a worker's GPU."""

    def route_of(model: PreTrainedModel) -> ModelCapabilities:
        capabilities = probe_capabilities(model, longest_sequence)
        if capabilities.fallback_reason or hardware.device.type != "cuda":
            return capabilities
        return replace(capabilities, cuda=find_cuda_support(model, hardware, check_kernels))

    if here and adapter is None:
        model = source.load(hardware.device)
        return InitialModel(source, route_of(model), model, _weights(model), model, _weights(model))
    mapped = source.mapped()
    base, base_weights = to_meta_model(mapped, rebuild=source.user_model is None), _weights(mapped)
    capabilities = route_of(with_one_layer_of_weights(base, mapped))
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
