"""Loading the model that a run starts from: on this process's device or as a meta model, with or without LoRA.

A meta model has its parameters on torch's `meta` device, so they have shapes but no memory.
"""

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
from rollgrove.model.lora import Adapter, base_weight_name, with_lora_layers
from rollgrove.model.qlora import quantize_in_place
from rollgrove.model.views import sampling_dtypes, with_weights


@dataclass(frozen=True)
class InitialModel:
    """The model at the start of a run, and the fastest correct way to run it."""

    source: ModelSource
    capabilities: ModelCapabilities
    model: PreTrainedModel
    """The model that is trained, in place. It is a meta model if only worker processes hold the weights."""
    weights: Mapping[str, Tensor]
    """The values with which to fill a meta model. If this process trains all weights, these are the live tensors."""
    base: PreTrainedModel
    """The model without its LoRA adapter. It may be a meta model."""
    base_weights: Mapping[str, Tensor]
    """The weights of `base`. Under LoRA, a tied weight is listed under each of its names."""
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
    in_process: bool,
    run_check: CheckRunner = run_check_here,
) -> InitialModel:
    """Load the model, test which optimizations it can use, and add the LoRA adapter if there is one.

    `in_process` is true if this process trains or samples. Otherwise the result has a meta model, and `run_check` must
    use a worker's GPU.
    """
    if in_process and adapter is None:
        model = source.load(hardware.device)
        capabilities = probe_capabilities(model, hardware, longest_sequence, run_check, source.new_image_encoder())
        return InitialModel(source, capabilities, model, _named_weights(model), model, _named_weights(model))

    return from_mmap_model(
        source,
        source.load_mmap(),
        adapter,
        hardware,
        longest_sequence,
        seed,
        in_process=in_process,
        run_check=run_check,
    )


def from_mmap_model(
    source: ModelSource,
    mmap_model: PreTrainedModel,
    adapter: Adapter | None,
    hardware: Hardware,
    longest_sequence: int,
    seed: int,
    *,
    in_process: bool,
    run_check: CheckRunner,
) -> InitialModel:
    """Do the work of `load_initial_model` without ever holding all weights in fp32. No adapter means a meta model."""
    # The model is tested with one layer's weights.
    base = to_meta_model(mmap_model, rebuild=source.user_model is None)
    capabilities = probe_capabilities(
        with_one_layer_of_weights(base, mmap_model), hardware, longest_sequence, run_check, source.new_image_encoder()
    )
    if adapter is None:
        return InitialModel(source, capabilities, base, _named_weights(mmap_model), base, _named_weights(mmap_model))

    # `modules_to_save` unties the embeddings, and then both layers start from the tied weight.
    base_weights = {name: weight.detach() for name, weight in mmap_model.named_parameters(remove_duplicate=False)}
    model = with_lora_layers(base, adapter.config)
    adapter_weights = adapter.initial_weights(seed)
    quantize_in_place(model, adapter.settings, base_weights, hardware.device if in_process else torch.device("cpu"))
    weights = {}
    for name, _ in model.named_parameters():
        weights[name] = adapter_weights[name] if name in adapter_weights else base_weights[base_weight_name(name)]

    # The adapter is trained in fp32. A frozen weight needs only the precision in which a forward pass reads it.
    dtypes = sampling_dtypes(model, hardware.dtype) | dict.fromkeys(adapter.shapes, torch.float32)
    device = hardware.device if in_process else torch.device("meta")
    model = with_weights(model, lambda name, _: weights[name].to(device, dtypes[name], copy=True), trainable=True)
    if in_process:
        move_buffers(model, device)
    return InitialModel(source, capabilities, model, weights, base, base_weights, adapter)


def _named_weights(model: PreTrainedModel) -> dict[str, Tensor]:
    return {name: weight.detach() for name, weight in model.named_parameters()}
