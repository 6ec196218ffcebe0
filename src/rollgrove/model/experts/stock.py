"""Finding the experts of a stock `transformers` model.

`transformers` holds all experts of a layer in one module, as fused 3-D weights. Nearly all such modules follow its
experts interface (`use_experts_implementation`), whose attributes describe the weights. Only those are found here.
"""

from typing import Any

from torch import nn

ROUTER_NAMES = ("gate", "router")
"""The names that a router has in the module that also holds its experts."""

_INTERFACE = ("has_gate", "has_bias", "is_transposed")


def is_fused_experts(module: nn.Module) -> bool:
    """Return whether the module follows the experts interface, and has no hook or method that we would bypass."""
    if not all(name in vars(module) for name in _INTERFACE):
        return False
    is_customized = "forward" in vars(module) or module._forward_hooks or module._forward_pre_hooks
    return not is_customized and all(hasattr(module, name) for name in projection_names(module))


def projection_names(experts: Any) -> tuple[str, str]:
    """Return the names of the two fused weights, in the order in which a token passes through them."""
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def fused_experts(model: nn.Module) -> dict[str, nn.Module]:
    """Return the model's modules of fused experts, by name."""
    return {name: module for name, module in model.named_modules() if is_fused_experts(module)}


def expert_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the fused weights of the model's experts, by name. Biases and weights in 4 bits are left out."""
    return {
        f"{module_name}.{name}": weight
        for module_name, experts in fused_experts(model).items()
        for name, weight in experts.named_parameters(recurse=False)
        if name in projection_names(experts)
    }


def unwrap_lora(module: Any) -> tuple[Any, dict[str, Any]]:
    """Return the module inside `peft`'s wrappers of single parameters, and each wrapper by its parameter's name."""
    wrappers = {}
    while "parameter_name" in vars(module):
        wrappers[module.parameter_name] = module
        module = module.base_layer
    return module, wrappers
