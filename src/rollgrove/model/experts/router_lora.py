"""LoRA on the weight of a router, which is a bare parameter and not a linear layer.

rollgrove's own adapters leave it out, but `peft` adds it for `target_modules="all-linear"`.
"""

from typing import Any

import torch
from torch import nn

from rollgrove.model.experts.stock import ROUTER_NAMES, fused_experts


def router_weight_names(model: nn.Module) -> list[str]:
    """Return the names of the matrices with which routers score the fused experts."""
    blocks = [name.rpartition(".")[0] for name in fused_experts(model)]
    weights = dict(model.named_parameters())
    names = [f"{block}.{router}.weight" for block in blocks for router in ROUTER_NAMES]
    return [name for name in names if name in weights]


class LoraRouter(nn.Module):
    """A replacement for `peft`'s wrapper of a router, which would register the weight anew in each pass."""

    def __init__(self, wrapper: Any) -> None:
        super().__init__()
        self.base_layer = wrapper.base_layer
        self.down = wrapper.lora_A["default"].weight
        self.up = wrapper.lora_B["default"].weight
        self.scaling = wrapper.scaling["default"]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(self.down.device.type, enabled=False):
            weight = torch.addmm(self.base_layer.weight, self.up, self.down, alpha=self.scaling)
        return torch.func.functional_call(self.base_layer, {"weight": weight}, args, kwargs)
