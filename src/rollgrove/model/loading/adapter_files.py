"""Reading a `peft` adapter's folder or hub repository: its config, its weights, and the files that come with them."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils.hub import cached_file

from rollgrove.errors import InputError
from rollgrove.model.loading.embeddings import embedding_weights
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


def read_adapter_config(path: str) -> Any:
    """Return the adapter's `peft.PeftConfig`."""
    import peft

    try:
        return peft.PeftConfig.from_pretrained(path)
    except Exception as error:  # the hub, JSON and peft's checks raise different exception types
        raise InputError(
            f"model.lora.adapter is {path}, which holds no peft adapter ({error_summary(error)})."
        ) from error


def read_adapter_weights(path: str) -> dict[str, Tensor]:
    """Return the adapter's tensors, by their keys without `FILE_KEY_PREFIX`. A safetensors file is memory-mapped."""
    import peft

    logger.info("opening the weights of the adapter in model.lora.adapter")
    try:
        saved = peft.load_peft_weights(path, device="cpu")
    except Exception as error:  # the hub and safetensors raise different exception types
        raise InputError(
            f"model.lora.adapter is {path}, whose weights can't be read ({error_summary(error)})."
        ) from error
    return {key.removeprefix(FILE_KEY_PREFIX): weight for key, weight in saved.items()}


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
    trained_modules = modules_to_save(read_adapter_config(path))
    saved = read_adapter_weights(path)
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
