"""AdamW with gradient clipping, on this rank's shard of each weight."""

import math
from collections.abc import Collection, Iterator, Mapping

import torch
from torch import Tensor, nn

from rollgrove.config.train import TrainConfig
from rollgrove.learner.fsdp import Sharding, local_shard
from rollgrove.model.device import device_tuning

_MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimizer:
    """The optimizer of one model. An update is `begin`, any number of backward passes, and then `step`."""

    STATE = ("step", *_MOMENTS)

    def __init__(
        self,
        weights: Mapping[str, nn.Parameter],
        config: TrainConfig,
        sharding: Sharding,
        may_be_unused: Collection[nn.Parameter] = frozenset(),
    ) -> None:
        """The weights in the set `may_be_unused` don't decay until they have had a gradient."""
        self.weights = weights
        self._max_grad_norm = config.max_grad_norm
        self._sharding = sharding
        self._shards = {name: local_shard(weight) for name, weight in weights.items()}
        self._unused = [
            self._shards[name] for name in weights if config.weight_decay and weights[name] in may_be_unused
        ]
        self._adamw = torch.optim.AdamW(
            self._shards.values(), betas=config.betas, weight_decay=config.weight_decay, fused=True
        )
        # AdamW would create its state at the first step, but a checkpoint must be loaded into it before that.
        for shard in self._shards.values():
            moments = {kind: torch.zeros_like(shard) for kind in _MOMENTS}
            self._adamw.state[shard] = {"step": shard.new_zeros(()), **moments}
        self._gradient_buffers: dict[str, Tensor] = {}
        if device_tuning(sharding.device).keeps_gradient_buffers and sharding.size == 1:
            self._gradient_buffers = {name: torch.empty_like(weight) for name, weight in weights.items()}
        self.clear()

    def begin(self) -> None:
        """Set the gradients to zeros rather than None: if every sample is skipped, AdamW must still take its step."""
        self.clear()
        for name, weight in self.weights.items():
            weight.grad = self._gradient_buffers[name].zero_() if self._gradient_buffers else torch.zeros_like(weight)

    def step(self, learning_rate: float) -> float:
        """Apply and clear the gradient, and return its norm before clipping. A non-finite gradient is not applied."""
        shards = list(self._shards.values())
        gradients = []
        for shard, weight in zip(shards, self.weights.values(), strict=True):
            assert weight.grad is not None
            shard.grad = local_shard(weight.grad)
            gradients.append(shard.grad)
        local_norm = nn.utils.get_total_norm(gradients).to(self._sharding.device, torch.float64)
        norm = self._sharding.all_reduce(local_norm.square()).sqrt().float()
        if math.isfinite(norm):
            if self._max_grad_norm is not None and norm > self._max_grad_norm:
                nn.utils.clip_grads_with_norm_(shards, self._max_grad_norm, norm)
            self._adamw.param_groups[0]["lr"] = learning_rate
            self._skip_unused()
            self._adamw.step()
        self.clear()
        return float(norm)

    def _skip_unused(self) -> None:
        """Leave out the weights that have never had a gradient on any rank. The step would only decay them."""
        if not self._unused:
            return
        state = self._adamw.state
        counts = []
        for shard in self._unused:
            assert shard.grad is not None
            counts.append(shard.grad.count_nonzero() + state[shard]["exp_avg_sq"].count_nonzero())
        total_counts = self._sharding.all_reduce(torch.stack(counts)).tolist()
        self._unused = [shard for shard, count in zip(self._unused, total_counts, strict=True) if not count]
        for shard in self._unused:
            shard.grad = None
            state[shard]["step"] += 1

    def clear(self) -> None:
        """Free the gradients."""
        for tensor in (*self.weights.values(), *self._shards.values()):
            tensor.grad = None

    def move_moments(self, device: torch.device) -> None:
        """Move AdamW's moments to host memory for offloading, or back to the device."""
        for state in self._adamw.state.values():
            state.update({kind: state[kind].to(device) for kind in _MOMENTS})

    def state(self) -> Iterator[tuple[str, Tensor]]:
        """Yield AdamW's own tensors by their checkpoint keys, so that they can be saved or overwritten in place."""
        for name, shard in self._shards.items():
            for kind, tensor in self._adamw.state[shard].items():
                yield f"{kind}/{name}", tensor
