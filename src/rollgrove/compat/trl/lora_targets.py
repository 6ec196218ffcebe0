"""Fitting a script's `peft_config` to a wrapper: a model that holds a language model and a vision or audio tower."""

import copy
import warnings
from typing import Any

from peft.tuners.tuners_utils import check_target_module_exists
from transformers import PreTrainedModel

from rollgrove.model.loading.adapter_files import rename_targets
from rollgrove.model.loading.model_class import is_wrapper
from rollgrove.model.loading.text_only_names import Renaming
from rollgrove.model.lora_targets import linear_layers
from rollgrove.model.vision.tower import weights_outside_decoder


def for_language_model(peft_config: Any, model: PreTrainedModel) -> Any:
    """Return a config that adapts only the language model. `all-linear` and `q_proj` match layers of a tower too."""
    if not is_wrapper(model) or not peft_config.target_modules:
        return peft_config
    config = copy.deepcopy(peft_config)
    renaming = Renaming.into_wrapper(model)
    layers = list(linear_layers(model))
    targets = [name for name in layers if _is_target(config, name)]
    if not targets:  # The script may have been written for the text-only class, whose layers have other names.
        adapted = [name for name in filter(None, map(renaming.saved_name, layers)) if _is_target(config, name)]
        if adapted:
            rename_targets(config, adapted, renaming)
        return config

    in_towers = [name.removesuffix(".weight") for name in weights_outside_decoder(model) if name.endswith(".weight")]
    if any(_is_target(config, name) for name in in_towers):
        warnings.warn(
            "peft_config: target_modules also matches layers outside the language model, such as those of a vision "
            "tower. They get no adapter, unless you set rollgrove={'model.train_vision': True}.",
            stacklevel=2,
        )
        config.target_modules = set(targets)
    return config


def _is_target(config: Any, name: str) -> bool:
    if config.target_modules == "all-linear":  # peft replaces this word by the layers' names before it matches them
        config = copy.copy(config)
        config.target_modules = ".*"
    return bool(check_target_module_exists(config, name))
