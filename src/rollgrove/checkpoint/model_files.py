"""Writing a model's config and weights, in the layout that `transformers` and vLLM read.

`save_model` is for a model that this process holds. `write_model` fetches and writes one shard (one safetensors file)
at a time, so the whole model is never in memory.
"""

import copy
import json
from collections.abc import Awaitable, Callable
from pathlib import Path

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from rollgrove.checkpoint.rounding import cast_for_export, export_dtypes
from rollgrove.model.loading.source import quiet_transformers
from rollgrove.model.views import with_weights
from rollgrove.model.weights import Dtypes, WeightBucket, cast_buckets, save_tensors
from rollgrove.utils.runtime import ComputeFn

SHARD_BYTES = 2**30


def save_model(model: PreTrainedModel, folder: Path, dtype: torch.dtype) -> None:
    """Write a model's config, and its weights in `dtype`. The model itself is not changed."""
    dtypes = export_dtypes(model, dtype)
    view = with_weights(model, lambda name, weight: cast_for_export(name, weight, dtypes[name]), trainable=False)
    # `save_pretrained` refuses inconsistent settings. `ModelSource.export_auxiliary_files` writes the real ones.
    view.generation_config = GenerationConfig()
    with quiet_transformers():
        view.save_pretrained(folder)
    _write_config(folder, model, dtype, is_untied=False)


async def write_model(
    folder: Path,
    model: PreTrainedModel,
    read_weights: Callable[[Dtypes], Awaitable[WeightBucket]],
    compute: ComputeFn,
    dtype: torch.dtype,
    *,
    untie: bool,
) -> None:
    """Write a model's config, and its weights in `dtype`.

    `model` gives the config, the buffers and the parameters' names, and may be a meta model. The parameters' values
    come from `read_weights`. With `untie`, a tied weight such as `lm_head.weight` is written as a separate copy, and
    the config says that the embeddings are not tied. `compute` runs blocking work without blocking the event loop.
    """
    # A tied parameter has several names. Its primary name is the first, which is the only one that torch usually lists.
    primary_name_by_id = {id(weight): name for name, weight in model.named_parameters()}
    primary_names = {
        name: primary_name_by_id[id(weight)] for name, weight in model.named_parameters(remove_duplicate=False)
    }
    untied_aliases = {}
    if untie:
        untied_aliases = {alias: name for alias, name in primary_names.items() if alias != name}
    buffers = {name: tensor for name, tensor in model.state_dict().items() if name not in primary_names}
    shards = list(cast_buckets(model, dict.fromkeys(primary_names, dtype), SHARD_BYTES))
    weight_map: dict[str, str] = {}

    def write_shard(file_name: str, tensors: dict[str, Tensor]) -> None:
        tensors |= {alias: tensors[name].clone() for alias, name in untied_aliases.items() if name in tensors}
        # transformers renames or fuses some weights when it loads them. The files need the original layout.
        tensors = revert_weight_conversion(model, tensors)
        save_tensors(tensors, folder / file_name)
        weight_map.update(dict.fromkeys(tensors, file_name))

    is_sharded = len(shards) > 1
    for number, shard in enumerate(shards, 1):
        file_name = f"model-{number:05}-of-{len(shards):05}.safetensors" if is_sharded else "model.safetensors"
        shard_buffers = buffers if number == 1 else {}
        # No variable holds the weights, so each shard is freed before the next is read.
        await compute(write_shard, file_name, {**await read_weights(shard), **shard_buffers})
    if is_sharded:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    _write_config(folder, model, dtype, is_untied=bool(untied_aliases))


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
