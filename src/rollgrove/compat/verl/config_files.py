"""Reading the Hydra config files that a user has written for verl, and finding out which trainer they are for.

The configs that ship with verl are never read, since their defaults are in keys.yaml. Reading one would make each
default look like a key that the user has set.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from rollgrove.compat.verl.hydra_arguments import HydraArguments
from rollgrove.config.load import read_config_text
from rollgrove.config.yaml_text import parse_yaml
from rollgrove.errors import InputError
from rollgrove.utils.text import did_you_mean, excerpt

TrainerKind = Literal["ppo", "dapo", "async"]
"""One of verl's trainers: the standard one, the one of verl's DAPO recipe, or the fully-async one."""

ENTRY_MODULES: dict[str, TrainerKind] = {
    "verl.trainer.main_ppo": "ppo",
    "verl.trainer.main_ppo_v0": "ppo",
    "verl.trainer.main_ppo_sync": "ppo",
    "recipe.dapo.main_dapo": "dapo",
    "recipe.dapo.src.main_dapo": "dapo",
    "dapo.main_dapo": "dapo",
    "verl.experimental.fully_async_policy.fully_async_main": "async",
    "recipe.fully_async_policy.fully_async_main": "async",
}
_BUILTIN_CONFIGS: dict[str, TrainerKind] = {
    "ppo_trainer": "ppo",
    "ppo_megatron_trainer": "ppo",
    "ppo_trainer_ttrl": "ppo",
    "dapo_trainer": "dapo",
    "dapo_megatron_trainer": "dapo",
    "fully_async_ppo_trainer": "async",
    "fully_async_ppo_megatron_trainer": "async",
}
# Keys that start like this belong to one trainer only, so they identify it when the entry module is unknown.
_TRAINER_BY_KEY_PREFIX: dict[str, TrainerKind] = {
    "async_training": "async",
    "rollout.total_": "async",
    "reward_model.overlong_buffer": "dapo",
}


def read_config(arguments: HydraArguments, module: str | None) -> tuple[TrainerKind, list[tuple[str, Any]]]:
    """Return the trainer, and all overrides of its defaults: first from config files, then from the command line.

    `module` is the entry module that the script runs, if it is known.
    """
    candidates: list[TrainerKind] = []
    overrides: list[tuple[str, Any]] = []
    if arguments.config_name:
        overrides += _file_overrides(arguments.config_name, _search_folders(arguments, module), candidates)
    overrides += arguments.overrides
    if module:
        return ENTRY_MODULES[module], overrides

    for key, _ in overrides:
        candidates += [trainer for prefix, trainer in _TRAINER_BY_KEY_PREFIX.items() if key.startswith(prefix)]
    # The other trainers' configs are based on PPO's, so any other candidate is more specific.
    return next((trainer for trainer in candidates if trainer != "ppo"), "ppo"), overrides


def find_skipped_config(arguments: HydraArguments, module: str | None) -> Path | None:
    """Return the file in a verl checkout that Hydra would read and rollgrove does not, if there is one."""
    stem = (arguments.config_name or "ppo_trainer").removesuffix(".yaml")
    if stem not in _BUILTIN_CONFIGS:
        return None
    for folder in _search_folders(arguments, module):
        path = folder / f"{stem}.yaml"
        if path.is_file() and _is_in_verl_checkout(path):
            return path
    return None


def _search_folders(arguments: HydraArguments, module: str | None) -> list[Path]:
    """Return the folders that may hold a config file, in the order in which they are searched."""
    # Hydra searches relative to the entry module, which is below the working directory if that is a verl checkout.
    module_folder = Path(*(module or "verl.trainer.main_ppo").split(".")[:-1])
    return [module_folder / (arguments.config_path or "config"), Path(arguments.config_path or ".")]


def _is_in_verl_checkout(path: Path) -> bool:
    """Return whether a file is in a folder such as verl/trainer/config or recipe/dapo/config."""
    return path.parent.name == "config" and bool({"verl", "recipe"} & set(path.parts[-5:-2]))


def _file_overrides(
    name: str, folders: list[Path], base_trainers: list[TrainerKind], including_files: tuple[Path, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """Yield the top-level keys and values of the config `name`, and of the configs in its `defaults` list.

    The trainer of each built-in config that is reached is appended to `base_trainers`. `including_files` are the files
    whose `defaults` led here. They are skipped in the search, so that a file can't include itself.
    """
    stem = name.removesuffix(".yaml")
    if including_files:
        stem = stem.lstrip("/")  # in a `defaults` list, a leading slash means the root of Hydra's search path
    paths = [folder / f"{stem}.yaml" for folder in folders]
    paths = [path for path in paths if path.is_file() and path not in including_files]
    if stem in _BUILTIN_CONFIGS:
        base_trainers.append(_BUILTIN_CONFIGS[stem])
        paths = [path for path in paths if not _is_in_verl_checkout(path)]
        if not paths:
            return
    if not paths:
        hint = did_you_mean(stem, _BUILTIN_CONFIGS) or " Give its folder with --config-path."
        raise InputError(f"the config {name} is not one of verl's, and not in {' or '.join(map(str, folders))}.{hint}")

    path = paths[0]
    settings, defaults = _load_file(path)
    for entry in defaults:
        if entry == "_self_":
            yield from ((str(key), value) for key, value in settings.items())
        elif isinstance(entry, str) and "@" not in entry:
            yield from _file_overrides(entry, [path.parent, *folders], base_trainers, (*including_files, path))
        else:
            raise InputError(
                f"{path} has the config group {excerpt(entry)} among its defaults, and only whole configs can be "
                "read. Base it on ppo_trainer, and write the rest as keys."
            )


def _load_file(path: Path) -> tuple[dict[Any, Any], list[Any]]:
    """Return a config file's settings and its `defaults` list. As in Hydra, `_self_` comes last unless it is listed."""
    settings = parse_yaml(read_config_text(path, str(path)), str(path)) or {}
    if not isinstance(settings, dict) or not isinstance(settings.get("defaults", []), list):
        raise InputError(f"{path} should hold a mapping of settings. If it has the key defaults, that must be a list.")

    defaults = settings.pop("defaults", [])
    if "_self_" not in defaults:
        defaults = [*defaults, "_self_"]
    return settings, defaults
