"""Writing a model's folder a file at a time, in the layout that `transformers` and vLLM read."""

import copy
import json
from collections.abc import Awaitable, Callable
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from rollgrove.model.weights import Dtypes, WeightBucket, cast_buckets, save_tensors
from rollgrove.utils.runtime import ComputeFn

FILE_BYTES = 2**30


async def write_model(
    folder: Path,
    model: PreTrainedModel,
    read: Callable[[Dtypes], Awaitable[WeightBucket]],
    compute: ComputeFn,
    dtype: torch.dtype,
    *,
    untie: bool,
) -> None:
    """The config and the weights. `model` gives their names, and may be an outline."""
    first_names = {id(weight): name for name, weight in model.named_parameters()}
    names = {name: first_names[id(weight)] for name, weight in model.named_parameters(remove_duplicate=False)}
    ties = {alias: name for alias, name in names.items() if untie and alias != name}
    buffers = {name: tensor for name, tensor in model.state_dict().items() if name not in names}
    parts = list(cast_buckets(model, dict.fromkeys(names, dtype), FILE_BYTES))
    files: dict[str, str] = {}

    def write(file: str, tensors: dict[str, Tensor]) -> None:
        tensors |= {alias: tensors[name].clone() for alias, name in ties.items() if name in tensors}
        tensors = revert_weight_conversion(model, tensors)
        save_tensors(tensors, folder / file)
        files.update(dict.fromkeys(tensors, file))

    for number, part in enumerate(parts, 1):
        file = f"model-{number:05}-of-{len(parts):05}.safetensors" if len(parts) > 1 else "model.safetensors"
        await compute(write, file, {**await read(part), **(buffers if number == 1 else {})})
    if len(parts) > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], dtype
    if ties:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    if model.is_remote_code():
        custom_object_save(model, folder)
    config.save_pretrained(folder)
