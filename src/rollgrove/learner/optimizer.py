"""AdamW with gradient clipping, on this rank's rows of each weight."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from rollgrove.config.schema import TrainConfig
from rollgrove.learner.fsdp import Sharding, local_shard
from rollgrove.model.device import tuning_for

_MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimizer:
    STATE = ("step", *_MOMENTS)

    def __init__(self, weights: Mapping[str, nn.Parameter], config: TrainConfig, sharding: Sharding) -> None:
        self.weights = weights
        self._max_norm, self._sharding = config.max_grad_norm, sharding
        self._rows = {name: local_shard(weight) for name, weight in weights.items()}
        self._adamw = torch.optim.AdamW(
            self._rows.values(), betas=config.betas, weight_decay=config.weight_decay, fused=True
        )
        for rows in self._rows.values():
            self._adamw.state[rows] = {"step": rows.new_zeros(())} | {kind: torch.zeros_like(rows) for kind in _MOMENTS}
        self._gradients: dict[str, Tensor] = {}
        if tuning_for(sharding.device).keeps_gradient_buffers and sharding.size == 1:
            self._gradients = {name: torch.empty_like(weight) for name, weight in weights.items()}
        self.clear()

    def begin(self) -> None:
        """Start from a gradient of zeros, not of none: if every sample is skipped, momentum and decay still apply."""
        self.clear()
        for name, weight in self.weights.items():
            weight.grad = self._gradients[name].zero_() if self._gradients else torch.zeros_like(weight)

    def step(self, lr: float) -> float:
        """Apply and clear the gradient, and return its norm before clipping. If that isn't finite, apply nothing."""
        rows = list(self._rows.values())
        for own, weight in zip(rows, self.weights.values(), strict=True):
            assert weight.grad is not None
            own.grad = local_shard(weight.grad)
        norm = nn.utils.get_total_norm([own.grad for own in rows if own.grad is not None])
        norm = self._sharding.all_reduce(norm.to(self._sharding.device, torch.float64).square()).sqrt().float()
        if math.isfinite(norm):
            if self._max_norm is not None and norm > self._max_norm:
                nn.utils.clip_grads_with_norm_(rows, self._max_norm, norm)
            self._adamw.param_groups[0]["lr"] = lr
            self._adamw.step()
        self.clear()
        return float(norm)

    def clear(self) -> None:
        for tensor in (*self.weights.values(), *self._rows.values()):
            tensor.grad = None

    def move_moments(self, device: torch.device) -> None:
        for state in self._adamw.state.values():
            state.update({kind: state[kind].to(device) for kind in _MOMENTS})

    def state(self) -> Iterator[tuple[str, Tensor]]:
        """Live tensors, to be saved or overwritten in place."""
        for name, rows in self._rows.items():
            yield from ((f"{kind}/{name}", tensor) for kind, tensor in self._adamw.state[rows].items())
