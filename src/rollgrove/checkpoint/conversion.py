"""Converting a checkpoint to the files of a model or of a LoRA adapter, with about one layer in memory at a time."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rollgrove.checkpoint.checkpoint_model import CheckpointModel
from rollgrove.checkpoint.model_files import ModelWriter
from rollgrove.checkpoint.rounding import RoundingEstimate, cast_for_export, export_dtypes, sample_values
from rollgrove.checkpoint.tensor_files import TensorFileWriter
from rollgrove.model.loading.adapter_files import name_base_class
from rollgrove.model.loading.embeddings import (
    embedding_weights,
    merged_meta_model,
)
from rollgrove.model.loading.weight_names import persistent_buffers, weight_aliases
from rollgrove.model.lora import ADAPTER_FILE, adapter_file_key, lora_weight_names, merge_lora
from rollgrove.model.weights import split_into_buckets

logger = logging.getLogger(__name__)

PIECE_BYTES = 2**26
"""The fp32 bytes to read at a time. A decoder layer is read whole, even if it is larger."""
_OVERFLOW_ADVICE = "Export it in bf16 or fp32."


def convert_to_model(
    weights: CheckpointModel, folder: Path, dtype: torch.dtype, shard_bytes: int | None
) -> RoundingEstimate:
    """Write the config and the weights of the model, with any adapter merged in."""
    model = merged_meta_model(weights.plain_model, weights.trained_model)
    dtypes = export_dtypes(model, dtype)
    shapes = {name: weight.shape for name, weight in model.named_parameters()}
    buffers = _stored_buffers(weights)
    layout = {name: torch.empty(shape, dtype=dtypes[name], device="meta") for name, shape in shapes.items()}
    layout |= {name: buffer.to("meta") for name, buffer in buffers.items()}
    writer = ModelWriter(folder, model, layout, weights.stored_layout, shard_bytes)
    writer.write(buffers)

    rounding = RoundingEstimate()
    for name in shapes.keys() & weights.checkpoint.shapes.keys():
        weights.count_rounding(rounding, name, dtypes[name])

    def read(name: str, rows: slice | None) -> Tensor:
        weight = weights.read(name, rows)
        lora_weights = _read_lora_weights(weights, name)
        if lora_weights:
            initial_values = sample_values(weight)
            weight = merge_lora(weights.trained_model, name, weight, lora_weights)
            rounding.add(initial_values, weight, dtypes[name])
        return cast_for_export(name, weight, dtypes[name], _OVERFLOW_ADVICE)

    for names, rows in _pieces(model, shapes):
        logger.debug("writing %s", names[0])
        writer.write({name: read(name, rows) for name in names})
    writer.finish(dtype)
    return rounding


def convert_to_adapter(
    weights: CheckpointModel, folder: Path, dtype: torch.dtype, *, with_embeddings: bool
) -> RoundingEstimate:
    """Write the adapter in the format of `peft`. `with_embeddings` adds the base model's embeddings and LM head."""
    adapter = weights.adapter
    assert adapter is not None
    model = weights.trained_model
    aliases = weight_aliases(model)
    names = [*adapter.shapes, *adapter.aliases, *(embedding_weights(model) if with_embeddings else ())]
    shapes = {name: model.get_parameter(name).shape for name in names}

    adapter.config.save_pretrained(str(folder))
    name_base_class(folder, weights.plain_model)
    layout = {adapter_file_key(name): torch.empty(shape, dtype=dtype, device="meta") for name, shape in shapes.items()}
    writer = TensorFileWriter(folder / ADAPTER_FILE, layout)
    for piece, rows in _pieces(model, shapes):
        for name in piece:
            weight = weights.read(aliases.get(name, name), rows)
            writer.append(adapter_file_key(name), cast_for_export(name, weight, dtype, _OVERFLOW_ADVICE))
    writer.check_complete()

    rounding = RoundingEstimate()
    for name in weights.checkpoint.shapes:
        # A starts at random and hardly moves. Rounding changes the product B @ A by only a tiny fraction anyway.
        if ".lora_A." not in name:
            weights.count_rounding(rounding, name, dtype)
    return rounding


def _stored_buffers(weights: CheckpointModel) -> dict[str, Tensor]:
    buffers = {name: weights.read_buffer(name) for name in persistent_buffers(weights.plain_model)}
    return {name: buffer for name, buffer in buffers.items() if buffer is not None}


def _read_lora_weights(weights: CheckpointModel, name: str) -> dict[str, Tensor]:
    """Return the matrices A and B that update the weight `name`, or nothing if it has none."""
    return {each: weights.read(each) for each in lora_weight_names(weights.trained_model, name)}


def _pieces(model: PreTrainedModel, shapes: Mapping[str, torch.Size]) -> Iterator[tuple[list[str], slice | None]]:
    """Yield the names of the weights to read together, and the rows to read if that is only a part of one weight.

    The embeddings and the LM head are split, because each can be several times as large as a decoder layer.
    """
    tables = {f"{name}.weight" for name, module in model.named_modules() if type(module) is nn.Embedding}
    tables.update(embedding_weights(model))
    sizes = {name: shape.numel() * torch.float32.itemsize for name, shape in shapes.items()}
    for names in split_into_buckets(sizes, PIECE_BYTES):
        name = names[0]
        if len(names) > 1 or name not in tables:
            yield names, None
            continue
        num_rows = shapes[name][0]
        rows_per_piece = max(1, PIECE_BYTES * num_rows // sizes[name])
        for start in range(0, num_rows, rows_per_piece):
            yield names, slice(start, start + rows_per_piece)
