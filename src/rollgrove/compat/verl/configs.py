"""Which of verl's trainers is meant, and the settings of a config file that the user has written for it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from rollgrove.compat.verl.overrides import CommandLine
from rollgrove.config.yaml_text import parse_yaml
from rollgrove.errors import InputError
from rollgrove.utils.text import did_you_mean, excerpt

Trainer = Literal["ppo", "dapo", "async"]

ENTRY_MODULES: dict[str, Trainer] = {
    "verl.trainer.main_ppo": "ppo",
    "verl.trainer.main_ppo_v0": "ppo",
    "verl.trainer.main_ppo_sync": "ppo",
    "recipe.dapo.main_dapo": "dapo",
    "recipe.dapo.src.main_dapo": "dapo",
    "dapo.main_dapo": "dapo",
    "verl.experimental.fully_async_policy.fully_async_main": "async",
    "recipe.fully_async_policy.fully_async_main": "async",
}
_OWN_CONFIGS: dict[str, Trainer] = {
    "ppo_trainer": "ppo",
    "ppo_megatron_trainer": "ppo",
    "ppo_trainer_ttrl": "ppo",
    "dapo_trainer": "dapo",
    "dapo_megatron_trainer": "dapo",
    "fully_async_ppo_trainer": "async",
    "fully_async_ppo_megatron_trainer": "async",
}
_TELLTALES: dict[str, Trainer] = {
    "async_training": "async",
    "rollout.total_": "async",
    "reward_model.overlong_buffer": "dapo",
}


def read_config(line: CommandLine, module: str | None) -> tuple[Trainer, list[tuple[str, Any]]]:
    """The trainer, and all changes to its defaults in their order."""
    folders = _folders(line, module)
    bases: list[Trainer] = []
    changes = [*(_changes(line.name, folders, bases, ()) if line.name else ()), *line.changes]
    told = (trainer for key, _ in changes for start, trainer in _TELLTALES.items() if key.startswith(start))
    kinds = [ENTRY_MODULES[module]] if module else [*bases, *told]
    return next((kind for kind in kinds if kind != "ppo"), "ppo"), changes


def unread_config(line: CommandLine, module: str | None) -> Path | None:
    """Reading one of verl's own would make each of its defaults a key that is set."""
    stem = (line.name or "ppo_trainer").removesuffix(".yaml")
    paths = (folder / f"{stem}.yaml" for folder in _folders(line, module) if stem in _OWN_CONFIGS)
    return next((path for path in paths if path.is_file() and _in_a_checkout(path)), None)


def _folders(line: CommandLine, module: str | None) -> list[Path]:
    """Hydra looks from the entry module's folder, which is here if this is a checkout."""
    home = Path(*(module or "verl.trainer.main_ppo").split(".")[:-1])
    return [home / (line.folder or "config"), Path(line.folder or ".")]


def _in_a_checkout(path: Path) -> bool:
    return path.parent.name == "config" and bool({"verl", "recipe"} & set(path.parts[-5:-2]))


def _changes(name: str, folders: list[Path], bases: list[Trainer], within: tuple[Path, ...]) -> Iterator[Any]:
    stem = name.removesuffix(".yaml").lstrip("/" * bool(within))
    paths = [path for folder in folders if (path := folder / f"{stem}.yaml").is_file() and path not in within]
    if stem in _OWN_CONFIGS:
        bases.append(_OWN_CONFIGS[stem])
        paths = [path for path in paths if not _in_a_checkout(path)]
        if not paths:
            return
    if not paths:
        raise InputError(
            f"the config {name} is not one of verl's, and not in {' or '.join(map(str, folders))}."
            f"{did_you_mean(stem, _OWN_CONFIGS) or ' Give its folder with --config-path.'}"
        )
    try:
        tree = parse_yaml(paths[0].read_text("utf-8-sig"), str(paths[0])) or {}
    except (OSError, UnicodeError) as error:
        raise InputError(f"{paths[0]} can't be read: {error}. A config is a YAML file in UTF-8.") from None
    if not isinstance(tree, dict) or not isinstance(layers := tree.pop("defaults", []), list):
        raise InputError(f"{paths[0]} should hold a mapping of settings, and perhaps a list of defaults.")
    for layer in layers if "_self_" in layers else [*layers, "_self_"]:
        if layer == "_self_":
            yield from ((str(key), value) for key, value in tree.items())
        elif isinstance(layer, str) and "@" not in layer:
            yield from _changes(layer, [paths[0].parent, *folders], bases, (*within, paths[0]))
        else:
            raise InputError(
                f"{paths[0]} has the config group {excerpt(layer)} among its defaults, and only whole configs can be "
                "read. Base it on ppo_trainer, and write the rest as keys."
            )
