"""Replicas (built-in samplers that have their own copy of the weights), and the back end that syncs those copies.

Async training and runs on Ray need such copies. New weights take effect between two decode steps.

The weights come from the learner (the training side) in buckets, which are lists of tensors that are sent together.
A weight version is the number of finished training steps.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rollgrove.errors import RunError
from rollgrove.model.capabilities import ModelCapabilities
from rollgrove.model.loading.meta_model import materialize
from rollgrove.model.policy import trained_names
from rollgrove.model.views import sampling_dtypes, with_weights
from rollgrove.model.weights import Dtypes, WeightBucket, WeightSource, cast_buckets, checksum
from rollgrove.rollout.builtin.engines import SamplerContext
from rollgrove.rollout.builtin.sampler import BuiltinSampler
from rollgrove.rollout.pool import RolloutWorker, call_live_workers
from rollgrove.utils.runtime import ComputeFn
from rollgrove.utils.text import pluralize


class SamplerReplica(BuiltinSampler):
    """A built-in sampler with its own copy of the weights. It generates nothing before its first weight sync.

    A weight sync calls `pause`, then `load_weights` for each bucket, and then `commit_weights`.
    """

    lost: str | None = None
    """Always None, since a replica can't be lost separately from its process."""

    def __init__(
        self,
        model: PreTrainedModel,
        capabilities: ModelCapabilities,
        dtype: torch.dtype,
        device: torch.device,
        sampler_context: SamplerContext,
        compute: ComputeFn,
    ) -> None:
        dtypes = sampling_dtypes(model, dtype)

        def share_or_create(name: str, weight: Tensor) -> Tensor:
            # A frozen weight that has data belongs to a learner in this process, which never changes it.
            if not weight.is_meta and not weight.requires_grad and weight.dtype == dtypes[name]:
                return weight
            return torch.empty_like(weight, dtype=dtypes[name], device="meta")

        model_copy = with_weights(model, share_or_create, trainable=False)
        materialize(model_copy, device)
        super().__init__(capabilities.policy(model_copy, dtype), sampler_context, compute)
        self._weights = dict(model_copy.named_parameters())
        self._weights_ready.clear()

    async def pause(self) -> None:
        """Stop decoding until `commit_weights`, so that no token is sampled from a mix of two weight versions."""
        self._weights_ready.clear()

    async def load_weights(self, bucket: WeightBucket) -> None:
        await self._compute(self._copy_weights, bucket)

    async def commit_weights(self, version: int, checksums: Mapping[str, int]) -> None:
        """Verify the loaded weights against the learner's `checksums`, and resume decoding with them."""
        await self._compute(self._activate_weights, version, checksums)
        self._version = version
        self._weights_ready.set()

    async def close(self) -> None:
        if self._engine_task is not None:
            self._engine_task.cancel()

    def _copy_weights(self, bucket: WeightBucket) -> None:
        for name, weight in bucket.items():
            self._weights[name].copy_(weight)

    def _activate_weights(self, version: int, checksums: Mapping[str, int]) -> None:
        self._verify_checksums(version, checksums)
        self._policy.refresh_weights()
        engine = self._engine  # read once, because the event loop's thread may drop the engine at any time
        if engine is not None:
            engine.weights_changed()

    def _verify_checksums(self, version: int, expected: Mapping[str, int]) -> None:
        weights = [self._weights[name] for name in expected]
        actual = torch.stack([checksum(weight, weight.dtype) for weight in weights]).tolist()
        mismatched = [name for name, value in zip(expected, actual, strict=True) if value != expected[name]]
        if mismatched:
            raise RunError(
                f"the weight sync after step {version} failed: a sampler's checksum differs from the learner's for "
                f"{pluralize(len(mismatched), 'weight')}, such as {mismatched[0]}. Nothing was sampled from them. If "
                "it happens again after resuming, check the memory and the network of the sampler's machine."
            )


class WeightReceiver(RolloutWorker, Protocol):
    """A `SamplerReplica` in this process, or a handle to one in another process."""

    async def pause(self) -> None: ...

    async def commit_weights(self, version: int, checksums: Mapping[str, int]) -> None: ...


ReplicaT = TypeVar("ReplicaT", bound=WeightReceiver)


@dataclass(frozen=True)
class BuiltinBackend(Generic[ReplicaT]):
    """The `RolloutBackend` of the built-in sampler."""

    size: int
    start: Callable[[int], Awaitable[ReplicaT]]
    send: Callable[[Sequence[ReplicaT], Dtypes], Awaitable[None]]
    """An async function that copies one bucket of weights, given by names and dtypes, from the learner to replicas."""
    learner: WeightSource
    model: PreTrainedModel
    dtype: torch.dtype
    train_vision: bool = False
    _synced_before: set[ReplicaT] = field(default_factory=set)

    async def sync_weights(self, workers: Sequence[ReplicaT], version: int) -> None:
        """Send the learner's weights in buckets. Frozen weights are sent only if one of the workers is new."""
        dtypes = sampling_dtypes(self.model, self.dtype)
        if self._synced_before.issuperset(workers):
            dtypes = {name: dtypes[name] for name in trained_names(self.model, self.train_vision)}
        self._synced_before.update(workers)
        checksums = await self.learner.checksums(dtypes)

        await call_live_workers(workers, lambda worker: worker.pause())
        for bucket_dtypes in cast_buckets(self.model, dtypes):
            await self.send(workers, bucket_dtypes)
        await call_live_workers(workers, lambda worker: worker.commit_weights(version, checksums))
