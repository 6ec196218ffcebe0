"""Adding a weight's gradient directly to its `grad` tensor."""

from torch import Tensor


def gradient_in_place(weight: Tensor) -> Tensor | None:
    """Return `weight.grad` if a backward function may add to it directly, and None if autograd must do that.

    Adding directly saves a temporary tensor of the weight's size, and a pass over both tensors.
    """
    if weight.is_leaf and type(weight.grad) is Tensor and not weight._backward_hooks:
        return weight.grad
    return None
