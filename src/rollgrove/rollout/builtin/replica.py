"""Built-in samplers with weights of their own, which go live between two decode steps."""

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
from rollgrove.rollout.builtin.sampler import BuiltinSampler, SamplerContext
from rollgrove.rollout.pool import RolloutWorker, call_live_workers
from rollgrove.utils.runtime import ComputeFn
from rollgrove.utils.text import pluralize


class SamplerReplica(BuiltinSampler):
    lost: str | None = None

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

        def blank(name: str, weight: Tensor) -> Tensor:
            if not (weight.is_meta or weight.requires_grad) and weight.dtype == dtypes[name]:
                return weight  # the learner is in this process, and never changes it
            return torch.empty_like(weight, dtype=dtypes[name], device="meta")

        own = with_weights(model, blank, trainable=False)
        materialize(own, device)
        super().__init__(capabilities.policy(own, dtype), sampler_context, compute)
        self._weights = dict(own.named_parameters())
        self._live.clear()

    async def pause(self) -> None:
        """No token may come from half of one version and half of another."""
        self._live.clear()

    async def load_weights(self, bucket: WeightBucket) -> None:
        await self._compute(self._copy_weights, bucket)

    def _copy_weights(self, bucket: WeightBucket) -> None:
        for name, weight in bucket.items():
            self._weights[name].copy_(weight)

    async def commit_weights(self, version: int, checksums: Mapping[str, int]) -> None:
        await self._compute(self._take_over, version, checksums)
        self._version = version
        self._live.set()

    async def close(self) -> None:
        if self._driver is not None:
            self._driver.cancel()

    def _take_over(self, version: int, checksums: Mapping[str, int]) -> None:
        own = torch.stack([checksum(self._weights[name], self._weights[name].dtype) for name in checksums]).tolist()
        if wrong := [name for name, value in zip(checksums, own, strict=True) if value != checksums[name]]:
            raise RunError(
                f"the weight sync after step {version} failed: a sampler's checksum differs from the learner's for "
                f"{pluralize(len(wrong), 'weight')}, such as {wrong[0]}. Nothing was sampled from them. If it happens "
                "again after resuming, suspect the memory or the network of the sampler's machine."
            )
        self._policy.refresh_weights()
        if engine := self._engine:
            engine.refresh()


class WeightReceiver(RolloutWorker, Protocol):
    """A Replica, here or in another process."""

    async def pause(self) -> None: ...

    async def commit_weights(self, version: int, checksums: Mapping[str, int]) -> None: ...


R = TypeVar("R", bound=WeightReceiver)


@dataclass(frozen=True)
class BuiltinBackend(Generic[R]):
    size: int
    start: Callable[[int], Awaitable[R]]
    send: Callable[[Sequence[R], Dtypes], Awaitable[None]]
    """Gets these weights from the learner to the replicas."""
    learner: WeightSource
    model: PreTrainedModel
    dtype: torch.dtype
    _filled: set[R] = field(default_factory=set)

    async def sync(self, workers: Sequence[R], version: int) -> None:
        """Frozen weights are sent only once."""
        dtypes = sampling_dtypes(self.model, self.dtype)
        if self._filled.issuperset(workers):
            dtypes = {name: dtypes[name] for name in trained_names(self.model)}
        self._filled.update(workers)
        checksums = await self.learner.checksums(dtypes)
        await call_live_workers(workers, lambda worker: worker.pause())
        for some in cast_buckets(self.model, dtypes):
            await self.send(workers, some)
        await call_live_workers(workers, lambda worker: worker.commit_weights(version, checksums))
