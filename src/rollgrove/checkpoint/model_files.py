"""Writing a model's config and weights, in the layout that `transformers` and vLLM read.

`save_model` is for a model that this process holds. `ModelWriter` and `write_model` take a few weights at a time, so
neither the whole model nor a whole shard (one safetensors file) is ever in memory.
"""

import copy
import json
import re
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from rollgrove.checkpoint.rounding import cast_for_export, export_dtypes
from rollgrove.checkpoint.tensor_files import TensorFileWriter
from rollgrove.model.loading.source import quiet_transformers
from rollgrove.model.loading.stored_layout import StoredLayout
from rollgrove.model.loading.weight_names import persistent_buffers, weight_aliases
from rollgrove.model.views import with_weights
from rollgrove.model.weights import Dtypes, WeightBucket, cast_buckets, split_into_buckets
from rollgrove.utils.runtime import ComputeFn

SHARD_BYTES = 2**30
_WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def save_model(model: PreTrainedModel, folder: Path, dtype: torch.dtype, stored: StoredLayout | None = None) -> None:
    """Write a model's config, and its weights in `dtype`. The model itself is not changed.

    `stored` is the layout of the files that the model came from.
    """
    stored = stored or StoredLayout()
    dtypes = export_dtypes(model, dtype)
    view = with_weights(model, lambda name, weight: cast_for_export(name, weight, dtypes[name]), trainable=False)
    if stored.unused_weights:
        _save_with_unused_weights(view, folder, dtype, stored)
        return
    # `save_pretrained` refuses inconsistent settings. `ModelSource.export_auxiliary_files` writes the real ones.
    view.generation_config = GenerationConfig()
    with quiet_transformers():
        stored.for_saving(view).save_pretrained(folder)
    _write_config(folder, model, dtype, is_untied=False)


def _save_with_unused_weights(model: PreTrainedModel, folder: Path, dtype: torch.dtype, stored: StoredLayout) -> None:
    """Do the work of `save_pretrained`, which would convert the keys of the unused weights like those of the model."""
    folder.mkdir(parents=True, exist_ok=True)
    # An earlier model's files could hide the new ones. They may also be the files that `stored` has mapped.
    for path in list(folder.iterdir()):
        if _WEIGHT_FILE.fullmatch(path.name):
            path.unlink()
    tensors = dict(model.named_parameters()) | persistent_buffers(model)
    writer = ModelWriter(folder, model, {name: tensor.to("meta") for name, tensor in tensors.items()}, stored)
    for names in split_into_buckets({name: tensor.nbytes for name, tensor in tensors.items()}):
        writer.write({name: tensors[name] for name in names})
    writer.finish(dtype)


class ModelWriter:
    """A model's folder, which is filled with a few weights at a time."""

    def __init__(
        self,
        folder: Path,
        model: PreTrainedModel,
        layout: Mapping[str, Tensor],
        stored: StoredLayout,
        shard_bytes: int | None = None,
    ) -> None:
        """Create the shards. `layout` has a meta tensor with the shape and dtype of everything that will be written.

        The unused weights of `stored` are copied at once.
        """
        self._folder = folder
        self._model = stored.for_saving(model)
        # transformers renames or fuses some weights when it loads them. The files need the original layout.
        file_layout = revert_weight_conversion(self._model, dict(layout))
        file_layout |= {key: weight.to("meta") for key, weight in stored.unused_weights.items()}
        self._split = split_state_dict_into_shards_factory(
            file_layout,
            get_storage_size=lambda tensor: tensor.nbytes,
            filename_pattern="model{suffix}.safetensors",
            max_shard_size=shard_bytes or SHARD_BYTES,
        )
        self._shards = {
            file_name: TensorFileWriter(folder / file_name, {key: file_layout[key] for key in keys})
            for file_name, keys in self._split.filename_to_tensors.items()
        }
        self._append(stored.unused_weights)

    def write(self, tensors: Mapping[str, Tensor]) -> None:
        """Write whole layers, or the next rows of an embedding table, by their names in the model."""
        self._append(revert_weight_conversion(self._model, dict(tensors)))

    def _append(self, tensors_by_key: Mapping[str, Tensor]) -> None:
        for key, tensor in tensors_by_key.items():
            self._shards[self._split.tensor_to_filename[key]].append(key, tensor)

    def finish(self, dtype: torch.dtype, *, is_untied: bool = False) -> None:
        """Write the index of the shards, and the config, which names `dtype`."""
        for shard in self._shards.values():
            shard.check_complete()
        if self._split.is_sharded:
            index = {"metadata": self._split.metadata, "weight_map": self._split.tensor_to_filename}
            (self._folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        _write_config(self._folder, self._model, dtype, is_untied)


async def write_model(
    folder: Path,
    model: PreTrainedModel,
    read_weights: Callable[[Dtypes], Awaitable[WeightBucket]],
    compute: ComputeFn,
    dtype: torch.dtype,
    *,
    untie: bool,
    dtypes: Dtypes | None = None,
    stored: StoredLayout | None = None,
) -> None:
    """Write a model's config, and its weights in `dtype`, or in their own `dtypes` if these are given.

    `model` gives the config, the buffers and the parameters' names, and may be a meta model. The parameters' values
    come from `read_weights`. With `untie`, a tied weight such as `lm_head.weight` is written as a separate copy, and
    the config says that the embeddings are not tied. `compute` runs blocking work without blocking the event loop.
    `stored` is the layout of the files that the model came from.
    """
    weights = dict(model.named_parameters())
    dtypes = dtypes or dict.fromkeys(weights, dtype)
    untied_aliases = weight_aliases(model) if untie else {}
    buffers = persistent_buffers(model)
    layout = {name: torch.empty_like(weight, dtype=dtypes[name], device="meta") for name, weight in weights.items()}
    layout |= {alias: layout[name] for alias, name in untied_aliases.items()}
    layout |= {name: buffer.to("meta") for name, buffer in buffers.items()}
    writer = await compute(ModelWriter, folder, model, layout, stored or StoredLayout())

    def write_bucket(bucket: WeightBucket) -> None:
        writer.write(bucket | {alias: bucket[name] for alias, name in untied_aliases.items() if name in bucket})

    await compute(writer.write, buffers)
    for bucket_dtypes in cast_buckets(model, dtypes):
        # No variable holds the weights, so each bucket is freed before the next is read.
        await compute(write_bucket, await read_weights(bucket_dtypes))
    await compute(writer.finish, dtype, is_untied=bool(untied_aliases))


def _write_config(folder: Path, model: PreTrainedModel, dtype: torch.dtype, is_untied: bool) -> None:
    """Write config.json and, for a model with remote code, its Python files."""
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = dtype
    for sub_config in filter(None, (getattr(config, name, None) for name in config.sub_configs)):
        sub_config.dtype = dtype
    if is_untied:
        config.tie_word_embeddings = False
        config.get_text_config().tie_word_embeddings = False
    if model.is_remote_code():
        custom_object_save(model, folder, config=config)  # type: ignore[arg-type]
    config.save_pretrained(folder)
