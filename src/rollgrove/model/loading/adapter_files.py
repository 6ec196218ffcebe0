"""Reading a `peft` adapter's folder or hub repository: its config, its weights, and the files that come with them."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils.hub import cached_file

from rollgrove.errors import InputError
from rollgrove.model.loading.embeddings import embedding_weights
from rollgrove.model.loading.model_class import causal_class_name, is_wrapper
from rollgrove.model.loading.text_only_names import Renaming
from rollgrove.utils.text import error_summary

logger = logging.getLogger(__name__)

FILE_KEY_PREFIX = "base_model.model."
"""The text that `peft` puts before a weight's name in an adapter's file."""


def find_file(path: str, name: str, *, download: bool = True) -> Path | None:
    """Return a file of a folder or a hub repository, or None if it has no such file."""
    try:
        found = cached_file(path, name, local_files_only=not download)
    except (OSError, ValueError):
        return None
    return Path(found) if found else None


def adapter_renaming(path: str, model: PreTrainedModel) -> Renaming:
    """Return the renaming that the adapter needs if it was trained on the text-only class of `model`."""
    if not is_wrapper(model):
        return Renaming()
    read_adapter_config(path)  # for a folder that is no adapter, this has the clearer error
    return Renaming.for_names(read_adapter_weights(path), model)


def read_adapter_config(path: str, renaming: Renaming | None = None) -> Any:
    """Return the adapter's `peft.PeftConfig`."""
    import peft

    try:
        config = peft.PeftConfig.from_pretrained(path)
    except Exception as error:  # the hub, JSON and peft's checks raise different exception types
        raise InputError(
            f"model.lora.adapter is {path}, which holds no peft adapter ({error_summary(error)})."
        ) from error
    if renaming and isinstance(config, peft.LoraConfig):
        adapted = {key.partition(".lora_")[0] for key in read_adapter_weights(path) if ".lora_" in key}
        rename_targets(config, sorted(adapted), renaming)
    return config


def rename_targets(config: Any, adapted: list[str], renaming: Renaming) -> None:
    """Make a `peft.LoraConfig` for a text-only class adapt the same layers in its wrapper, in place.

    `adapted` has those layers' names in the text-only class. They are listed in full, since a short name such as
    `q_proj` may match a layer of a tower too.
    """
    from peft.utils.other import get_pattern_key

    config.target_modules = set(map(renaming, adapted))
    config.exclude_modules = None
    config.layers_to_transform = None
    config.layers_pattern = None
    for option in ("rank_pattern", "alpha_pattern"):
        values = getattr(config, option) or {}
        keys = {name: get_pattern_key(list(values), name) for name in adapted}
        setattr(config, option, {renaming(name): values[key] for name, key in keys.items() if key in values})
    if config.modules_to_save:
        config.modules_to_save = list(map(renaming, config.modules_to_save))


def read_adapter_weights(path: str, renaming: Renaming | None = None) -> dict[str, Tensor]:
    """Return the adapter's tensors, by their keys without `FILE_KEY_PREFIX`. A safetensors file is memory-mapped."""
    import peft

    logger.info("opening the weights of the adapter in model.lora.adapter")
    try:
        saved = peft.load_peft_weights(path, device="cpu")
    except Exception as error:  # the hub and safetensors raise different exception types
        raise InputError(
            f"model.lora.adapter is {path}, whose weights can't be read ({error_summary(error)})."
        ) from error
    rename = renaming or Renaming()
    return {rename(key.removeprefix(FILE_KEY_PREFIX)): weight for key, weight in saved.items()}


def name_base_class(folder: Path, model: PreTrainedModel) -> None:
    """Make a saved adapter's config name the class of its base model, unless `AutoModelForCausalLM` gives that class.

    `AutoPeftModelForCausalLM` then loads the right class. It reads `auto_mapping` only if there is no `task_type`.
    """
    model_class = type(model)
    if not is_wrapper(model) or model.is_remote_code() or causal_class_name(model.config) == model_class.__name__:
        return
    path = folder / "adapter_config.json"
    config = json.loads(path.read_bytes())
    config["task_type"] = None
    config["auto_mapping"] = {"base_model_class": model_class.__name__, "parent_library": model_class.__module__}
    path.write_text(json.dumps(config, indent=2, sort_keys=True))


def modules_to_save(config: Any) -> list[str]:
    """Return the ends of the names of the modules that a `peft` config trains in full."""
    return [*(getattr(config, "modules_to_save", None) or ()), *(getattr(config, "modules_to_tie", None) or ())]


def is_in_modules(weight_name: str, module_names: list[str]) -> bool:
    """Return whether a weight lies in a module whose name ends with one of `module_names`. `peft` matches alike."""
    return any(f".{module_name}." in f".{weight_name}" for module_name in module_names)


def read_saved_embeddings(path: str, model: PreTrainedModel) -> dict[str, Tensor]:
    """Return the values that the adapter brings for the base model's embeddings and LM head, by weight name.

    `peft` saves these layers with an adapter if they were resized. A tied weight is listed under its first name.
    """
    renaming = adapter_renaming(path, model)
    trained_modules = modules_to_save(read_adapter_config(path, renaming))
    saved = read_adapter_weights(path, renaming)
    weights = embedding_weights(model)
    replacements = {}
    for name, weight in model.named_parameters():
        aliases = [alias for alias in weights if weights[alias] is weight]
        value = _base_value(saved, aliases, weight, trained_modules)
        if value is not None:
            replacements[name] = value

    shapes = {name: replacements.get(name, weight).shape for name, weight in model.named_parameters()}
    tables = {name: shape for name, shape in shapes.items() if name in weights}
    has_same_width = all(shape[1:] == weights[name].shape[1:] for name, shape in tables.items())
    if replacements and not (has_same_width and len({shape[0] for shape in tables.values()}) == 1):
        sizes = ", ".join(f"{name} is {list(shape)}" for name, shape in tables.items())
        raise InputError(
            f"model.lora.adapter is {path}, whose embeddings do not fit this model: with them, {sizes}. Set "
            "model.path to the model that it was trained on."
        )
    return replacements


def _base_value(
    saved: Mapping[str, Tensor], aliases: list[str], weight: Tensor, trained_modules: list[str]
) -> Tensor | None:
    """Return the saved value that replaces a base weight, which has the names `aliases`. None if there is none."""
    for alias in aliases:
        key = alias
        if is_in_modules(alias, trained_modules):  # the plain key has the trained copy
            layer_name, _, parameter_name = alias.rpartition(".")
            key = f"{layer_name}.original_module.{parameter_name}"
        if key in saved:
            return saved[key]
    # Only trained copies were saved. They take the weight's place anyway, so the base needs nothing but their size.
    resized = [saved[alias] for alias in aliases if alias in saved and saved[alias].shape != weight.shape]
    return resized[0] if resized else None
