"""Exporting the trained weights as folders that `transformers`, PEFT and vLLM can load."""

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
    """A writer of the learner's current weights, for the final model and for weight sync through files."""

    initial_model: InitialModel
    """The model that the run started with. Under LoRA, it also has the frozen base weights."""
    learner: WeightSource
    compute: ComputeFn
    """The function that runs blocking work without blocking the event loop."""

    async def export_model(self, folder: Path) -> None:
        """Write the model in fp32, with its tokenizer. A LoRA adapter is merged into a copy of the base weights."""
        initial_model = self.initial_model
        if not initial_model.adapter and not initial_model.is_meta:
            # The model was trained in this process, so it already holds the trained weights.
            await self.compute(initial_model.source.export, initial_model.model, folder)
            return

        await self.export_weights(folder, torch.float32, untie=False, merged=True)
        await self.compute(initial_model.source.export_auxiliary_files, initial_model.base, folder)
        user_model = initial_model.source.user_model
        if user_model is not None and not initial_model.adapter:
            await self._copy_weights_into(user_model)

    async def export_weights(self, folder: Path, dtype: torch.dtype, *, untie: bool, merged: bool) -> None:
        """Write the model's config and weights, without its tokenizer. See `write_model` for `untie`.

        Under LoRA, this writes the base weights, and `merged` says whether the adapter is added to them.
        """
        adapter_weights = WeightBucket()
        if merged and self.initial_model.adapter:
            adapter_weights = await self._gather_adapter_weights()

        def merge(dtypes: Dtypes) -> WeightBucket:
            return WeightBucket({name: self._merged_weight(name, adapter_weights).to(dtypes[name]) for name in dtypes})

        async def read_base_weights(dtypes: Dtypes) -> WeightBucket:
            return await self.compute(merge, dtypes)

        read_weights = read_base_weights if self.initial_model.adapter else self.learner.gather_weights
        await write_model(folder, self.initial_model.base, read_weights, self.compute, dtype, untie=untie)

    async def export_adapter(self, folder: Path) -> None:
        """Write only the LoRA adapter, in PEFT's format."""
        assert self.initial_model.adapter is not None
        await self.compute(self.initial_model.adapter.save, folder, await self._gather_adapter_weights())

    async def _copy_weights_into(self, user_model: torch.nn.Module) -> None:
        """Update the model object that the user passed in, which must end up trained even if workers trained copies."""
        torch.nn.Module.float(user_model)
        for dtypes in cast_buckets(user_model, dict.fromkeys(self.initial_model.weights, torch.float32)):
            bucket = await self.learner.gather_weights(dtypes)
            for name, weight in bucket.items():
                await self.compute(user_model.get_parameter(name).detach().copy_, weight)

    async def _gather_adapter_weights(self) -> WeightBucket:
        assert self.initial_model.adapter is not None
        return await self.learner.gather_weights(dict.fromkeys(self.initial_model.adapter.shapes, torch.float32))

    def _merged_weight(self, name: str, adapter_weights: WeightBucket) -> Tensor:
        """Return a base parameter on the CPU, plus its LoRA update if `adapter_weights` has one for it."""
        module_name, _, parameter_name = name.rpartition(".")
        weight = self.initial_model.base_weights[name].cpu()
        layer = self.initial_model.model.get_submodule(module_name)
        if parameter_name != "weight":
            return weight

        base_layer = getattr(layer, "base_layer", layer)
        if isinstance(base_layer, QuantizedLinear):
            # The adapter was trained on top of the quantized weight, so that is used and not the original.
            weight = base_layer.dequantized(torch.float32).cpu()
            if base_layer.transposed:
                weight = weight.T

        lora_a = adapter_weights.get(f"{module_name}.lora_A.default.weight")
        lora_b = adapter_weights.get(f"{module_name}.lora_B.default.weight")
        if lora_a is None or lora_b is None:
            return weight
        return weight.float() + lora_delta(layer, lora_a, lora_b).cpu()
