"""Translating verl's settings for images.

verl trains the vision tower unless a script freezes it. That matters only if the data has images, so the data is read
up to its first one. In verl's keys, `arr.` stands for `actor_rollout_ref.`.
"""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

from rollgrove.compat.verl.keys import default_value
from rollgrove.compat.verl.settings import VerlSettings
from rollgrove.errors import InputError

# A JSON file may leave the column out of its rows without images. Only this many of those are read.
_MAX_ROWS_WITHOUT_COLUMN = 200


def translate_vision(verl: VerlSettings, translated: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings for images. `translated` has the settings of the model and of the data."""
    lora = translated["model.lora"]
    column = verl.get_str("data.image_key") if verl.is_set("data.image_key") else default_value("data.image_key")
    present_files = list(filter(os.path.isfile, translated["data.train"]))
    has_images = any(_has_images(file, column) for file in present_files)
    if present_files and not has_images:
        if verl.is_set("data.image_key"):
            verl.add_notice(f"{verl.describe('data.image_key')}, but no training row has an image in that column.")
        return {}
    if has_images and _reads_only_text(translated["model.path"]):  # verl ignores the column then
        return {}

    settings: dict[str, Any] = {"model.processor_kwargs": verl.get_subtree("data.mm_processor_kwargs")}
    if has_images or column != default_value("data.image_key"):
        settings["data.image_column"] = column
    if has_images:
        settings["model.train_vision"] = _trains_vision_under_lora(verl) if lora else _trains_vision(verl)
    elif verl.is_set("data.image_key") and not lora and _trains_vision(verl):
        verl.add_notice(
            "the data is not here, so it is unknown whether it has images. If it has, verl trains the vision tower "
            "too. To do the same, add model.train_vision: true to this config."
        )
    return settings


def _reads_only_text(model_path: str) -> bool:
    """Return whether the model is known to have no vision tower. Its own code, if it has any, is not run."""
    from transformers import AutoConfig

    from rollgrove.model.vision.processor import reads_images

    try:
        return not reads_images(AutoConfig.from_pretrained(model_path, trust_remote_code=False))
    except Exception:  # the run reports what is wrong with the model
        return False


def _trains_vision(verl: VerlSettings) -> bool:
    return not verl.get_bool("arr.actor.freeze_vision_tower")


def _trains_vision_under_lora(verl: VerlSettings) -> bool:
    """Return whether the adapter covers the vision tower."""
    if verl.get_paths("arr.model.lora_adapter_path"):
        return False
    if verl.get_int("arr.model.lora_rank"):
        adapts_all_layers = verl.get("arr.model.target_modules") == "all-linear"
        return adapts_all_layers and not verl.get("arr.model.exclude_modules") and _trains_vision(verl)

    freezes_tower = verl.get_bool("arr.model.lora.freeze_vision_model")
    if freezes_tower != verl.get_bool("arr.model.lora.freeze_vision_projection"):
        verl.refuse(
            "arr.model.lora.freeze_vision_projection",
            "the vision tower and its projector are trained together or not at all. Set it like freeze_vision_model.",
        )
    if not freezes_tower:
        verl.add_notice("the vision tower gets an adapter too. Under Megatron's LoRA, it would be trained in full.")
    return not freezes_tower


def _has_images(file: str, column: str) -> bool:
    from rollgrove.data.readers.context import ReadContext
    from rollgrove.data.readers.sources import read_source

    context = ReadContext(is_prompt_column=lambda _: True, notify=lambda _: None)
    with contextlib.suppress(InputError):  # The run reports that when it loads the data.
        for number, record in enumerate(read_source("data.train", file, context)):
            if record.row.get(column):
                return True
            if column not in record.row and number >= _MAX_ROWS_WITHOUT_COLUMN:
                break
    return False
