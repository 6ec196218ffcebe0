"""AdamW with gradient clipping, and its state under the names of the weights."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from rollgrove.config.schema import TrainConfig

_STATE = ("step", "exp_avg", "exp_avg_sq")


class Optimizer:
    def __init__(self, weights: Mapping[str, nn.Parameter], config: TrainConfig) -> None:
        self.weights = weights
        self._max_norm = config.max_grad_norm
        self._adamw = torch.optim.AdamW(
            weights.values(), betas=config.betas, weight_decay=config.weight_decay, fused=True
        )
        for weight in weights.values():
            weight.grad = None
            self._adamw.state[weight] = {
                name: weight.new_zeros(()) if name == "step" else torch.zeros_like(weight) for name in _STATE
            }

    def begin(self) -> None:
        """Start from a gradient of zeros, not of none: if every sample is skipped, momentum and decay still apply.

        Allocated now, the gradients also don't end up scattered between activations, fragmenting the heap.
        """
        for weight in self.weights.values():
            weight.grad = torch.zeros_like(weight)

    def step(self, lr: float) -> float:
        """Apply and clear the gradient, and return its norm before clipping. If that isn't finite, apply nothing."""
        weights = list(self.weights.values())
        norm = nn.utils.get_total_norm([weight.grad for weight in weights if weight.grad is not None])
        if math.isfinite(norm):
            if self._max_norm is not None and norm > self._max_norm:
                nn.utils.clip_grads_with_norm_(weights, self._max_norm, norm)
            self._adamw.param_groups[0]["lr"] = lr
            self._adamw.step()
        self.clear()
        return float(norm)

    def clear(self) -> None:
        self._adamw.zero_grad(set_to_none=True)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """The live weights and state, to be saved or overwritten in place."""
        for name, weight in self.weights.items():
            yield f"weight/{name}", weight.detach()
            yield from ((f"{kind}/{name}", self._adamw.state[weight][kind]) for kind in _STATE)
