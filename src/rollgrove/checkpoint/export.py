"""The trained weights as folders that other programs load."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from rollgrove.checkpoint.model_files import write_model
from rollgrove.model.loading.initial_model import InitialModel
from rollgrove.model.lora import lora_delta
from rollgrove.model.quantized import QuantizedLinear
from rollgrove.model.weights import Dtypes, WeightBucket, WeightSource, cast_buckets
from rollgrove.utils.runtime import ComputeFn


@dataclass(frozen=True)
class Exporter:
    start: InitialModel
    learner: WeightSource
    compute: ComputeFn

    async def model(self, folder: Path) -> None:
        """In fp32 with its tokenizer, and with any adapter merged into a copy of the base."""
        start, given = self.start, self.start.source.user_model
        if not (start.adapter or start.is_meta):
            await self.compute(start.source.export, start.model, folder)
            return
        await self.weights(folder, torch.float32, untie=False, merged=True)
        await self.compute(start.source.export_companions, start.base, folder)
        if given is not None and not start.adapter:  # the caller's object is trained in place, wherever that is done
            torch.nn.Module.float(given)
            for dtypes in cast_buckets(given, dict.fromkeys(start.weights, torch.float32)):
                for name, weight in (await self.learner.gather_weights(dtypes)).items():
                    await self.compute(given.get_parameter(name).detach().copy_, weight)

    async def weights(self, folder: Path, dtype: torch.dtype, *, untie: bool, merged: bool) -> None:
        trained = await self._adapter_weights() if merged and self.start.adapter else WeightBucket()

        async def of_base(dtypes: Dtypes) -> WeightBucket:
            return await self.compute(lambda: WeightBucket({n: self._merged(n, trained).to(dtypes[n]) for n in dtypes}))

        read = of_base if self.start.adapter else self.learner.gather_weights
        await write_model(folder, self.start.base, read, self.compute, dtype, untie=untie)

    async def adapter(self, folder: Path) -> None:
        assert self.start.adapter is not None
        await self.compute(self.start.adapter.save, folder, await self._adapter_weights())

    async def _adapter_weights(self) -> WeightBucket:
        assert self.start.adapter is not None
        return await self.learner.gather_weights(dict.fromkeys(self.start.adapter.shapes, torch.float32))

    def _merged(self, name: str, trained: WeightBucket) -> Tensor:
        owner, _, leaf = name.rpartition(".")
        weight, layer = self.start.base_weights[name].cpu(), self.start.model.get_submodule(owner)
        if leaf != "weight":
            return weight
        if isinstance(frozen := getattr(layer, "base_layer", layer), QuantizedLinear):  # what the adapter has seen
            weight = frozen.dequantized(torch.float32).cpu()
            weight = weight.T if frozen.transposed else weight
        down, up = (trained.get(f"{owner}.lora_{half}.default.weight") for half in "AB")
        return weight if down is None or up is None else weight.float() + lora_delta(layer, down, up).cpu()
