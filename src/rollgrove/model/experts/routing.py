"""Recording which experts a forward pass chooses. `utils/routing.py` describes how the record is stored."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from rollgrove.model.experts.grouped import GroupedExperts
from rollgrove.model.upload import upload
from rollgrove.utils.routing import RoutingValues

_MAX_EXPERTS = 2**15


class ChosenExperts:
    """The experts that the layers choose in one pass."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._by_layer: dict[int, Tensor] = {}

    def add(self, layer: int, experts: Tensor) -> None:
        """Note a layer's choice. A repeat, as under activation checkpointing, is ignored."""
        if layer not in self._by_layer:
            self._by_layer[layer] = experts

    def __len__(self) -> int:
        return len(self._by_layer)

    def tensor(self) -> Tensor | None:
        """Return [tokens, layers, experts per token] on the device, or None if the model has no experts."""
        if not self._by_layer:
            return None
        layers = list(self._by_layer.values())
        width = max(experts.shape[1] for experts in layers)
        padded = [
            each if each.shape[1] == width else nn.functional.pad(each, (0, width - each.shape[1])) for each in layers
        ]
        return torch.stack(padded, 1).to(self._dtype)

    def numpy(self) -> RoutingValues | None:
        experts = self.tensor()
        return None if experts is None else experts.cpu().numpy()


def has_vision_experts(decoder: nn.Module) -> bool:
    """Return whether image tokens have experts of their own, as in ERNIE 4.5 VL. No router then sees every token."""
    return any("vision" in name and name.endswith(".experts") for name, _ in decoder.named_modules())


class RoutingRecorder:
    """Records the routing of a decoder in a view (a second module tree). For a dense model it does nothing."""

    def __init__(self, decoder: nn.Module) -> None:
        self.layers = [module for module in decoder.modules() if isinstance(module, GroupedExperts)]
        if self.layers and has_vision_experts(decoder):
            self.layers = []
        fits_a_byte = all(layer.num_experts <= 2**8 for layer in self.layers)
        self.dtype = torch.uint8 if fits_a_byte else torch.int16

    @contextmanager
    def recording(self) -> Iterator[ChosenExperts]:
        """Return the context for one forward pass."""
        chosen = ChosenExperts(self.dtype)
        for number, layer in enumerate(self.layers):
            layer.on_routing = functools.partial(chosen.add, number)
        try:
            yield chosen
        finally:
            for layer in self.layers:
                layer.on_routing = None


def routing_digests(experts: Tensor) -> Tensor:
    """Return an int32 for each token of `experts` [tokens, layers, experts per token].

    The order of a layer's experts doesn't matter. Any other difference gives another digest, but for a chance of about
    one in a billion.
    """
    expert_codes, layer_codes = _random_codes(experts.device)
    by_layer = expert_codes[experts.long()].sum(2)
    return ((by_layer * layer_codes[: experts.shape[1]]).sum(1) % 2**31).int()


@functools.cache
def _random_codes(device: torch.device) -> tuple[Tensor, Tensor]:
    """Return a code for each expert and an odd one for each layer. Their products can be summed in int64."""
    # A bit generator's raw stream is the same in every version of numpy, and so on every machine of a cluster.
    bits = np.random.PCG64(0).random_raw((2, _MAX_EXPERTS))
    expert_codes = (bits[0] >> 33).astype(np.int64)
    layer_codes = (bits[1] >> 48).astype(np.int64) | 1
    return upload(expert_codes, device), upload(layer_codes, device)
