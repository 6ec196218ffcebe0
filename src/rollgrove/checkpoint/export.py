"""Exporting the trained weights as folders that `transformers`, PEFT and vLLM can load."""

from pathlib import Path

import torch
from torch import Tensor, nn

from rollgrove.checkpoint.model_files import save_model, write_model
from rollgrove.checkpoint.rounding import EXPORT_DTYPES, RoundingEstimate, cast_for_export, export_dtypes, sample_values
from rollgrove.model.loading.adapter_files import name_base_class
from rollgrove.model.loading.embeddings import (
    embedding_weights,
    merged_meta_model,
)
from rollgrove.model.loading.initial_model import InitialModel
from rollgrove.model.loading.stored_layout import read_stored_layout
from rollgrove.model.lora import merge_lora
from rollgrove.model.qlora import quantized_weight
from rollgrove.model.weights import Dtypes, WeightBucket, WeightSource, cast_buckets
from rollgrove.utils.runtime import ComputeFn


class Exporter:
    """A writer of the learner's current weights, for the final model and for weight sync through files."""

    def __init__(
        self, initial_model: InitialModel, learner: WeightSource, compute: ComputeFn, export_dtype: str = "fp32"
    ) -> None:
        """Call this before training begins. `compute` runs blocking work without blocking the event loop."""
        self.initial_model = initial_model
        """The model that the run started with. Under LoRA, it also has the frozen base weights."""
        self._learner = learner
        self._compute = compute
        self._export_dtype = export_dtype
        self._stored = read_stored_layout(initial_model.base, initial_model.source.path)
        # Full fine-tuning overwrites the starting weights, against which the rounding error is measured.
        self._initial_samples: dict[str, Tensor] = {}
        if export_dtype != "fp32" and not initial_model.adapter:
            self._initial_samples = {name: sample_values(weight) for name, weight in initial_model.weights.items()}

    async def export(self, export_format: str, folder: Path, *, is_final: bool = True) -> list[str]:
        """Write a run's `model` or `adapter`, with the tokenizer and the other files. Return any warnings."""
        initial_model = self.initial_model
        rounding = RoundingEstimate()
        if export_format == "adapter":
            await self.export_adapter(folder, with_embeddings=initial_model.source.has_own_embeddings)
            await self._compute(name_base_class, folder, initial_model.base)
        elif initial_model.adapter:
            await self._write_merged_model(folder, rounding)
        elif initial_model.is_meta:
            await self._write_gathered_model(folder, rounding)
            # Until the run ends, the user's model holds the initial weights, which restarted workers load again.
            if is_final and initial_model.source.user_model is not None:
                await self._copy_weights_into(initial_model.source.user_model)
        else:
            await self._compute(self._save_local_model, folder, rounding)
        await self._compute(initial_model.source.export_auxiliary_files, initial_model.base, folder)

        warnings = [rounding.warning(self._export_dtype), end_of_turn_warning(initial_model.source.end_of_turn_text)]
        return [warning for warning in warnings if warning]

    async def export_weights(self, folder: Path, dtype: torch.dtype, *, untie: bool) -> None:
        """Write the config and the weights for a sampler, without any LoRA adapter. See `write_model` for `untie`."""

        def cast_base_weights(dtypes: Dtypes) -> WeightBucket:
            return WeightBucket({name: self._base_weight(name).to(dtypes[name]) for name in dtypes})

        async def read_weights(dtypes: Dtypes) -> WeightBucket:
            if self.initial_model.adapter:
                return await self._compute(cast_base_weights, dtypes)
            return await self._learner.gather_weights(dtypes)

        await write_model(
            folder, self.initial_model.base, read_weights, self._compute, dtype, untie=untie, stored=self._stored
        )

    async def export_adapter(self, folder: Path, *, with_embeddings: bool = False) -> None:
        """Write the LoRA adapter in PEFT's format. `with_embeddings` adds the base model's embeddings and LM head."""
        initial_model = self.initial_model
        assert initial_model.adapter is not None
        weights = await self._gather_adapter_weights()
        if with_embeddings:
            for name in embedding_weights(initial_model.base).keys() - weights.keys():
                weights[name] = initial_model.base_weights[name]
        await self._compute(initial_model.adapter.save, folder, weights)

    def _save_local_model(self, folder: Path, rounding: RoundingEstimate) -> None:
        """Write a model that was trained in this process, and so holds the trained weights itself."""
        model = self.initial_model.model
        dtype = EXPORT_DTYPES[self._export_dtype]
        save_model(model, folder, dtype, self._stored)
        dtypes = export_dtypes(model, dtype)
        for name, initial_values in self._initial_samples.items():
            rounding.add(initial_values, model.get_parameter(name), dtypes[name])

    async def _write_gathered_model(self, folder: Path, rounding: RoundingEstimate) -> None:
        """Write a model that workers have trained, a few layers at a time."""
        base = self.initial_model.base
        dtype = EXPORT_DTYPES[self._export_dtype]
        dtypes = export_dtypes(base, dtype)

        def cast(bucket: WeightBucket) -> WeightBucket:
            for name in bucket.keys() & self._initial_samples.keys():
                rounding.add(self._initial_samples[name], bucket[name], dtypes[name])
            return WeightBucket({name: cast_for_export(name, bucket[name], dtypes[name]) for name in bucket})

        async def read_weights(selection: Dtypes) -> WeightBucket:
            weights = await self._learner.gather_weights(dict.fromkeys(selection, torch.float32))
            return await self._compute(cast, weights)

        await write_model(
            folder, base, read_weights, self._compute, dtype, untie=False, dtypes=dtypes, stored=self._stored
        )

    async def _write_merged_model(self, folder: Path, rounding: RoundingEstimate) -> None:
        """Write a copy of the base weights with the LoRA adapter merged in, a few layers at a time."""
        model = merged_meta_model(self.initial_model.base, self.initial_model.model)
        dtype = EXPORT_DTYPES[self._export_dtype]
        dtypes = export_dtypes(model, dtype)
        adapter_weights = await self._gather_adapter_weights()

        def merge(selection: Dtypes) -> WeightBucket:
            bucket = WeightBucket()
            for name in selection:
                base_weight = self._base_weight(name)
                weight = self._merged_weight(name, base_weight, adapter_weights)
                rounding.add(sample_values(base_weight), weight, dtypes[name])
                bucket[name] = cast_for_export(name, weight, dtypes[name])
            return bucket

        async def read_weights(selection: Dtypes) -> WeightBucket:
            return await self._compute(merge, selection)

        await write_model(
            folder, model, read_weights, self._compute, dtype, untie=False, dtypes=dtypes, stored=self._stored
        )

    async def _copy_weights_into(self, user_model: nn.Module) -> None:
        """Update the model object that the user passed in, which must end up trained even if workers trained copies."""
        nn.Module.float(user_model)
        for dtypes in cast_buckets(user_model, dict.fromkeys(self.initial_model.weights, torch.float32)):
            bucket = await self._learner.gather_weights(dtypes)
            for name, weight in bucket.items():
                await self._compute(user_model.get_parameter(name).detach().copy_, weight)

    async def _gather_adapter_weights(self) -> WeightBucket:
        """Return the adapter's trained weights. A tied weight is listed under each of its names."""
        adapter = self.initial_model.adapter
        assert adapter is not None
        weights = await self._learner.gather_weights(dict.fromkeys(adapter.shapes, torch.float32))
        weights.update({alias: weights[name] for alias, name in adapter.aliases.items()})
        return weights

    def _base_weight(self, name: str) -> Tensor:
        """Return a weight of the base model under a LoRA adapter, on the CPU."""
        quantized = quantized_weight(self.initial_model.model, name)
        if quantized is None:
            return self.initial_model.base_weights[name].cpu()
        # The adapter was trained on top of the quantized weight, so that is used and not the original.
        return quantized.rounded_weight().cpu()

    def _merged_weight(self, name: str, base_weight: Tensor, adapter_weights: WeightBucket) -> Tensor:
        """Return a base weight as the adapter changes it: replaced by its trained copy, or plus its LoRA update."""
        if name in adapter_weights:
            return adapter_weights[name]
        return merge_lora(self.initial_model.model, name, base_weight, adapter_weights)


def end_of_turn_warning(end_of_turn_text: str | None) -> str | None:
    """Return the warning for a model whose turns end with a text that is not one token."""
    # `stop_strings` in generation_config.json would make `generate` fail for every caller that passes no tokenizer.
    if end_of_turn_text is None:
        return None
    return (
        f"the model was trained to end its turn with the text {end_of_turn_text!r}, which is not one token, so it "
        "can't be saved as an EOS token. When you generate, pass it as a stop string (`stop_strings` in transformers, "
        "`stop` in vLLM)."
    )
