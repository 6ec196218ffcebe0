"""Sharding a model with FSDP2, which splits each weight by rows. A single rank keeps the model unsharded.

A row is an index of a tensor's first dimension. `Policy` is the wrapper that runs a model and returns log-probs. A meta
model is on torch's meta device, and has no weights yet.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rollgrove.model.activation_checkpointing import decoder_layers
from rollgrove.model.fallback_policy import FallbackPolicy
from rollgrove.model.lm_head import TokenGradFn
from rollgrove.model.loading.meta_model import materialize
from rollgrove.model.policy import Policy, TargetSequence
from rollgrove.model.vision.tower import text_backbone, vision_weights


def local_shard(tensor: Tensor) -> Tensor:
    """Return this rank's rows of a sharded or unsharded tensor, without copying them."""
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


@dataclass(frozen=True)
class Sharding:
    """This process's position among the learner's ranks, and the collectives between them."""

    device: torch.device
    rank: int = 0
    size: int = 1
    """The world size."""

    def row_range(self, shape: torch.Size) -> slice:
        """Return this rank's rows of a tensor with this shape. The last ranks can have fewer rows, or none."""
        rows_per_rank = math.ceil(shape[0] / self.size) if shape else 1
        return slice(self.rank * rows_per_rank, (self.rank + 1) * rows_per_rank)

    def shard_of(self, full_tensor: Tensor) -> Tensor:
        return full_tensor[self.row_range(full_tensor.shape)] if full_tensor.dim() else full_tensor

    def gather(self, shard: Tensor, shape: torch.Size) -> Tensor:
        """Return the full tensor of the given shape, from the shard of each rank. Scalars are not sharded."""
        if self.size == 1 or not shape:
            return shard
        padded = shard.new_empty(self.size, math.ceil(shape[0] / self.size), *shape[1:], device=self.device)
        padded[self.rank, : len(shard)] = shard
        dist.all_gather(list(padded), padded[self.rank].clone())
        return padded.flatten(0, 1)[: shape[0]]

    def all_reduce(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def shard_policy(self, policy: Policy) -> Policy:
        """Allocate and shard the weights of a meta model. Only one layer is unsharded at a time."""
        if self.size == 1:
            materialize(policy.model, self.device)
            return policy
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(self.device.type, (self.size,))
        if isinstance(policy, FallbackPolicy):
            policy = replace(policy, lockstep=True)
        # A tower is part of the root and not split by layer, since the ranks run it different numbers of times.
        root = _Root(policy)
        for module in (*decoder_layers(text_backbone(policy.model)), root):
            materialize(module, self.device)
            sharded: Any = fully_shard(module, mesh=mesh)
            # The gradients are summed, not averaged: each token's loss is already weighted for the whole update.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
        return _ShardedPolicy(policy.model, policy.dtype, root)


class _Root(nn.Module):
    """The root module. FSDP2 gathers weights only inside a `forward`, so this wraps the backbone and our LM head."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.model = policy.model
        self._policy = policy

    def forward(self, method: str, *arguments: Any) -> Tensor:
        output: Tensor = getattr(self._policy, method)(*arguments)
        encoder = self._policy.image_encoder
        if encoder is not None and encoder.trains_tower and torch.is_grad_enabled():
            # All ranks must sum the same gradients, also one whose micro-batch has no image.
            output = output + sum(weight.flatten()[:0].sum() for weight in vision_weights(self.model).values())
        return output.clone()  # FSDP2 puts a hook on the output, which must not be a view


@dataclass(frozen=True)
class _ShardedPolicy(Policy):
    """A policy whose calls go through the FSDP2 root module."""

    root: Any

    def logprobs(
        self,
        sequences: Sequence[TargetSequence],
        temperature: float,
        entropy: bool = False,
        token_grad_fn: TokenGradFn | None = None,
    ) -> Tensor:
        return self._call("logprobs", sequences, temperature, entropy, token_grad_fn)

    def values(self, sequences: Sequence[TargetSequence]) -> Tensor:
        return self._call("values", sequences)

    def _call(self, *arguments: Any) -> Tensor:
        output: Tensor = self.root(*arguments)
        # FSDP2 keeps the root's weights gathered until a backward pass. Without one, they would become stale.
        if not torch.is_grad_enabled():
            self.root.reshard()
        return output
