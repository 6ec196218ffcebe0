"""A rank's part of the model. FSDP2 splits every weight by rows; a process on its own has them all."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rollgrove.model.activation_checkpointing import decoder_layers
from rollgrove.model.lm_head import TokenGradFn
from rollgrove.model.loading.meta_model import materialize
from rollgrove.model.policy import FallbackPolicy, Policy, TargetSequence


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's rows, in the same memory."""
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


@dataclass(frozen=True)
class Sharding:
    device: torch.device
    rank: int = 0
    size: int = 1

    def row_range(self, shape: torch.Size) -> slice:
        chunk = math.ceil(shape[0] / self.size) if shape else 1
        return slice(self.rank * chunk, (self.rank + 1) * chunk)

    def shard_of(self, whole: Tensor) -> Tensor:
        return whole[self.row_range(whole.shape)] if whole.dim() else whole

    def gather(self, part: Tensor, shape: torch.Size) -> Tensor:
        if self.size == 1 or not shape:
            return part
        padded = part.new_empty(self.size, math.ceil(shape[0] / self.size), *shape[1:], device=self.device)
        padded[self.rank, : len(part)] = part
        dist.all_gather(list(padded), padded[self.rank].clone())
        return padded.flatten(0, 1)[: shape[0]]

    def all_reduce(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def shard_policy(self, policy: Policy) -> Policy:
        """Give a policy over an outline its memory, a layer at a time, and keep this rank's rows of each."""
        if self.size == 1:
            materialize(policy.model, self.device)
            return policy
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(self.device.type, (self.size,))
        root = _Root(replace(policy, lockstep=True) if isinstance(policy, FallbackPolicy) else policy)
        for module in (*decoder_layers(policy.model), root):
            materialize(module, self.device)
            sharded: Any = fully_shard(module, mesh=mesh)
            # Each micro-batch's loss is already divided by the count of the whole update.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
        return _ShardedPolicy(policy.model, policy.dtype, root)


class _Root(nn.Module):
    """FSDP2 gathers weights for a module's forward pass. This makes one of the body and our chunked head."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.model, self._policy = policy.model, policy

    def forward(self, method: str, *arguments: Any) -> Tensor:
        output: Tensor = getattr(self._policy, method)(*arguments)
        return output.clone()  # FSDP2 hooks its output, which must be no view


@dataclass(frozen=True)
class _ShardedPolicy(Policy):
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
        if not torch.is_grad_enabled():  # the root's weights stay whole for a backward pass, and would go stale
            self.root.reshard()
        return output
