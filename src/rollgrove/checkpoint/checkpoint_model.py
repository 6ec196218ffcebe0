"""The model at a checkpoint's step, read one weight at a time.

A checkpoint has only the weights that were trained. The frozen ones come from the base model, the model that the run
started from. The checkpoint's fingerprints, which have a few values of every weight, prove that it is the right one.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rollgrove.checkpoint.open_checkpoint import OpenCheckpoint
from rollgrove.checkpoint.rounding import RoundingEstimate
from rollgrove.checkpoint.text_only_checkpoints import fingerprint_size
from rollgrove.errors import InputError
from rollgrove.model.loading.dequantization import Quantization, remove_quantization
from rollgrove.model.loading.embeddings import has_tied_embeddings, with_untied_head
from rollgrove.model.loading.source import as_input_error, quiet_transformers
from rollgrove.model.loading.stored_layout import StoredLayout, quantization_of_files, read_stored_layout
from rollgrove.model.loading.text_only_names import Renaming
from rollgrove.model.loading.weight_files import WeightFiles, find_weight_files
from rollgrove.model.loading.weight_names import weight_aliases
from rollgrove.model.lora import Adapter, base_weight_name, with_lora_layers
from rollgrove.model.qlora import quantize, weights_to_quantize
from rollgrove.model.weights import fingerprint

BASE_MODEL_ADVICE = "Give the folder of the model that the run started from, with --base-model (base_model= in Python)."


@dataclass(frozen=True)
class BaseModel:
    """Where the weights are that a checkpoint does not have."""

    meta_model: PreTrainedModel
    path: str | None
    """A folder or a hub name. None if the model was a Python object that had no files."""
    fallback: Path | None = None
    """Another folder with the same frozen weights, for the case that `path` is gone."""
    embeddings: Mapping[str, Tensor] = field(default_factory=dict)
    """The embedding weights that replace those in the files. A tied weight is listed under its first name."""


class CheckpointModel:
    """The trained and the frozen weights of a step."""

    def __init__(self, checkpoint: OpenCheckpoint, base: BaseModel, adapter: Adapter | None) -> None:
        self.checkpoint = checkpoint
        self.base = base
        self.adapter = adapter
        self._renaming = Renaming.for_names(checkpoint.shapes, base.meta_model)
        checkpoint.rename(self._renaming)
        self._aliases = weight_aliases(base.meta_model)
        self._quantized: dict[str, str] = {}
        self._loaded_dtype: torch.dtype | None = None
        """The precision in which the run loaded the base model, if that has rounded its weights."""

        self._lay_out(base.meta_model)
        if self._problem() and has_tied_embeddings(base.meta_model):
            # transformers does not tie two weights that a model's files store with different values.
            self._lay_out(with_untied_head(base.meta_model))
        problem = self._problem()
        if problem:
            raise InputError(f"the checkpoint does not fit the config of its model: {problem}. {BASE_MODEL_ADVICE}")
        self._initial_values = self._split(checkpoint.initial_fingerprint)
        self._trained_values = self._split(checkpoint.trained_fingerprint)

    def _lay_out(self, meta_model: PreTrainedModel) -> None:
        self.plain_model = meta_model
        """The meta model without an adapter."""
        self.trained_model = meta_model
        """The meta model as it was trained: with its adapter, if it has one."""
        if self.adapter:
            self.trained_model = with_lora_layers(meta_model, self.adapter.config)
            self._quantized = weights_to_quantize(self.trained_model, self.adapter.settings)

        # A fingerprint has the values of all weights in order. The weight of a 4-bit layer is not among them.
        shapes = {base_weight_name(name): weight.shape for name, weight in self.trained_model.named_parameters()}
        self._shapes = {name: shape for name, shape in shapes.items() if name not in self._quantized}
        # Neither is a tower, if the first release has trained the text-only class.
        self._fingerprint_sizes = {
            name: fingerprint_size(shape) for name, shape in self._shapes.items() if self._renaming.saved_name(name)
        }

    def _problem(self) -> str | None:
        for name, shape in self.checkpoint.shapes.items():
            if self._shapes.get(name) != shape:
                return f"the model has no weight {name} of the shape {list(shape)}"
        if sum(self._fingerprint_sizes.values()) != len(self.checkpoint.initial_fingerprint):
            return "the run's model had other layers"
        return None

    def _split(self, values: Tensor) -> dict[str, Tensor]:
        sizes = self._fingerprint_sizes
        return dict(zip(sizes, values.split(list(sizes.values())), strict=True))

    @property
    def frozen_names(self) -> list[str]:
        """The weights that come from the base model, except those that were held in 4 bits."""
        return [name for name in self._shapes if name not in self.checkpoint.shapes]

    @cached_property
    def stored_layout(self) -> StoredLayout:
        """The layout of the base model's files, as far as they are on this machine."""
        return read_stored_layout(self.plain_model, self._find_base_files(download=False))

    def _find_base_files(self, *, download: bool) -> str | None:
        """Return the folder or the hub name that has the frozen weights, or None."""
        paths = map(str, filter(None, (self.base.path, self.base.fallback)))
        return next((path for path in paths if find_weight_files(path, download=download)), None)

    @cached_property
    def _read_base(self) -> Callable[[str], Tensor | None]:
        """The function that returns a weight or a buffer of the base model, or None if its files lack it."""
        path = self._find_base_files(download=True)
        if path is None:
            problem = f"no weights were found at {self.base.path}" if self.base.path else "it was a Python object"
            raise InputError(
                f"the checkpoint has only the trained weights, and the others come from the base model, but {problem}. "
                f"{BASE_MODEL_ADVICE}"
            )
        quantization = quantization_of_files(path)
        if quantization:
            return _dequantize(path, quantization, type(self.base.meta_model)).state_dict().get
        return WeightFiles(find_weight_files(path, download=False), self.base.meta_model).read

    def read(self, name: str, rows: slice | None = None) -> Tensor:
        """Return a trained weight, or else a frozen one, without any LoRA update. `rows` selects a part of it."""
        if name in self.checkpoint.shapes:
            return self.checkpoint.read(name, rows)
        weight = self._read_frozen(name)
        if name in self._quantized:
            # The adapter was trained on top of the quantized weight, so that is used and not the original.
            weight = weight.to(self._loaded_dtype or weight.dtype)
            return quantize(self.trained_model, self._quantized[name], weight, torch.device("cpu")).rounded_weight()
        dtype = self._verify(name, weight)
        return (weight if rows is None else weight[rows]).to(dtype)

    def read_buffer(self, name: str) -> Tensor | None:
        """Return a buffer of the base model, or None if its files do not store it."""
        return self._read_base(name)

    def verify_base(self) -> None:
        """Raise InputError unless the base model has the frozen weights that the run had."""
        for name in self.frozen_names:
            if len(self._shapes[name]) < 3:  # Fused MoE experts would be read whole, so they are verified when used.
                self._verify(name, self._read_frozen(name))

    def _read_frozen(self, name: str) -> Tensor:
        weight = self.base.embeddings.get(self._aliases.get(name, name))
        if weight is None:
            weight = self._read_base(name)
        if weight is None:
            raise self._wrong_base_error(f"it lacks {name}")
        if weight.shape != self.plain_model.get_parameter(name).shape:
            raise self._wrong_base_error(f"its {name} has another shape")
        return weight

    def _verify(self, name: str, weight: Tensor) -> torch.dtype:
        """Return the precision in which the run loaded a frozen weight. It may be lower than that of the files."""
        if name not in self._initial_values:  # a tower that the run has never loaded
            return weight.dtype
        values = fingerprint([weight])
        if torch.equal(values, self._initial_values[name]):
            return weight.dtype
        for dtype in (torch.bfloat16, torch.float16):
            if torch.equal(values.to(dtype).float(), self._initial_values[name]):
                self._loaded_dtype = dtype
                return dtype
        raise self._wrong_base_error(f"its {name} has other values")

    def _wrong_base_error(self, problem: str) -> InputError:
        return InputError(
            f"{self.base.path} is not the model that the run started from: {problem}. {BASE_MODEL_ADVICE}"
        )

    def count_rounding(self, rounding: RoundingEstimate, name: str, dtype: torch.dtype) -> None:
        """Add a trained weight to the estimate. The fingerprints have its values before and after training."""
        rounding.add_samples(self._initial_values[name], self._trained_values[name], self._shapes[name].numel(), dtype)


def _dequantize(path: str, quantization: Quantization, model_class: Any) -> PreTrainedModel:
    """Load a quantized base model whole, in the same way as the run did."""
    with as_input_error(path, "its weights can't be dequantized", "the base model"), quiet_transformers():
        config = model_class.config_class.from_pretrained(path)
        remove_quantization(config)
        return quantization.load(partial(model_class.from_pretrained, path), config)
