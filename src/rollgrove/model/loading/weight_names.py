"""The tensors of a model's state dict that `named_parameters` does not list."""

from torch import Tensor, nn


def weight_aliases(model: nn.Module) -> dict[str, str]:
    """Return, for each further name of a tied weight, its first name. Only that one is in `named_parameters`."""
    first_names = {id(weight): name for name, weight in model.named_parameters()}
    return {
        name: first_names[id(weight)]
        for name, weight in model.named_parameters(remove_duplicate=False)
        if name != first_names[id(weight)]
    }


def persistent_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Return the buffers that are saved with the weights, such as the bias of some MoE routers."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    return {name: tensor for name, tensor in model.state_dict().items() if name not in weights}
