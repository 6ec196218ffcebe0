"""The description of the model that a run trains: its config, tokenizer, stop tokens, adapter and base model.

A run stores these in its folder `tokenizer/` when it starts, because its config names neither Python objects nor the
state of another folder on that day. For a run without that folder, they are put together from its other files.
"""

import contextlib
import json
import os
import re
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rollgrove.checkpoint.checkpoint_model import BASE_MODEL_ADVICE, BaseModel
from rollgrove.config import FROM_PYTHON, Config
from rollgrove.config.load import read_config_text
from rollgrove.config.messages import format_validation_error
from rollgrove.config.model import ModelConfig
from rollgrove.config.paths import relocate_run
from rollgrove.config.yaml_text import parse_yaml
from rollgrove.errors import InputError
from rollgrove.model.loading.adapter_files import find_file
from rollgrove.model.loading.embeddings import embedding_weights
from rollgrove.model.loading.find import find_saved_model, has_tokenizer
from rollgrove.model.loading.initial_model import InitialModel
from rollgrove.model.loading.source import ModelSource
from rollgrove.model.loading.weight_files import map_tensors
from rollgrove.model.loading.weight_names import weight_aliases
from rollgrove.model.lora import ADAPTER_FILE, Adapter, find_adapter
from rollgrove.model.weights import save_tensors
from rollgrove.runs import files, identity
from rollgrove.runs.branching import has_trained
from rollgrove.runs.folder import RunFolder

TOKENIZER_FOLDER = "tokenizer"
BASE_MODEL_FORMAT = 1
_BASE_MODEL_FILE = "base_model.json"
# With the name config.json, tools would take the folder for a model.
_CONFIG_FILE = "model_config.json"
_EMBEDDINGS_FILE = "embeddings.safetensors"
_INITIAL_ADAPTER_FOLDER = "initial_adapter"
_MODEL_IN_PLAN = re.compile(r"(.+): \S+, [\d,]+ parameters")


def save_run_model(run: RunFolder, initial_model: InitialModel, *, is_resumed: bool) -> None:
    """Write the run's `tokenizer/`."""
    # A branch starts as a resumed run, and its folder may still have the files of an attempt with another model.
    if is_resumed and has_trained(run) and (run.path / TOKENIZER_FOLDER).exists():
        return  # An export may be reading it.
    source = initial_model.source
    path = str(Path(source.path).absolute()) if os.path.isdir(source.path) else source.path  # noqa: PTH112
    base_model = {"format": BASE_MODEL_FORMAT, "path": None if path == FROM_PYTHON else path}
    with files.new_folder(run.path / TOKENIZER_FOLDER) as folder:
        source.export_auxiliary_files(initial_model.base, folder)
        (source.stored_config or source.config).to_json_file(folder / _CONFIG_FILE)
        (folder / _BASE_MODEL_FILE).write_text(files.to_json(base_model))
        if initial_model.adapter and initial_model.adapter.settings.adapter:
            _copy_initial_adapter(initial_model.adapter.settings.adapter, folder / _INITIAL_ADAPTER_FOLDER)
        if source.has_own_embeddings and not source.adapter_embeddings:
            # A script has resized the embeddings under a LoRA adapter, so they are in no other file.
            names = embedding_weights(source.meta_model).keys() - weight_aliases(source.meta_model).keys()
            save_tensors(
                {name: source.meta_model.get_parameter(name).detach() for name in names}, folder / _EMBEDDINGS_FILE
            )


def _copy_initial_adapter(adapter: str, target: Path) -> None:
    """Copy the adapter that the run continues. Only its config has settings such as alpha."""
    config_file = find_file(adapter, "adapter_config.json", download=False)
    weight_files = (find_file(adapter, name, download=False) for name in (ADAPTER_FILE, "adapter_model.bin"))
    weight_file = next(filter(None, weight_files), None)
    if config_file and weight_file:
        target.mkdir()
        for file in (config_file, weight_file):
            shutil.copyfile(file, target / file.name)


@dataclass(frozen=True)
class RunModel:
    """What an export needs of a run, besides the checkpoint."""

    source: ModelSource
    adapter: Adapter | None
    base: BaseModel
    has_saved_files: bool
    """Whether the config and the tokenizer come from the run's folder, and not from the base model."""
    warnings: list[str]


def read_run_config(run: RunFolder) -> Config:
    """Return the run's config. Unlike `load_config`, this accepts the markers that stand for secrets."""
    config = _validate(_read_config_tree(run), run)
    experiment = (run.read_run_info() or {})["experiment"]
    changes = [change for change in identity.differences(experiment, config) if change.startswith("model.")]
    changes = [change for change in changes if not change.startswith("model.path")]  # its weights are verified
    if changes:
        raise InputError(f"{run.path / 'config.yaml'} was edited after training: {changes[0]}. Undo that change.")
    return config


def find_run_model(run: RunFolder, config: Config, base_model: str | None) -> RunModel:
    """Describe the run's model. `base_model` replaces the path of the model that the run started from."""
    saved = run.path / TOKENIZER_FOLDER
    stored = files.read_json(saved / _BASE_MODEL_FILE, BASE_MODEL_FORMAT) if saved.exists() else {}
    base_path = base_model or _find_base_path(run, config, stored)
    settings = _model_settings(run, config, base_path)
    is_gone = base_path is None or _is_missing_folder(base_path)

    tokenizer_folder = next(filter(has_tokenizer, (saved, run.model, run.adapter)), None)
    is_object = config.model.path == FROM_PYTHON
    config_path = None
    if stored and not settings.trust_remote_code:  # A model with its own code needs a config that lies beside it.
        config_path = saved / _CONFIG_FILE
        if not config_path.is_file():
            raise files.DamagedFile(config_path, "is missing")
    elif not settings.lora and has_tokenizer(run.model) and (is_gone or is_object):
        config_path = run.model
    if config_path is None and is_gone:
        problem = f"{base_path} no longer exists" if base_path else "that was a Python object"
        raise InputError(
            f"the export needs the config and the tokenizer of the run's base model, but {problem}. {BASE_MODEL_ADVICE}"
        )

    source = find_saved_model(settings, config_path, tokenizer_folder)
    for task_config in config.task_configs():
        source = source.for_chat(task_config)
    if not stored and not config.data.chat_template:
        source = source.for_templated_text(_first_prompt_tokens(run))
    warnings = []
    if is_object and tokenizer_folder is None:
        warnings.append(
            f"the run was given its model as a Python object, and has not stored its tokenizer. The export has the "
            f"config and the tokenizer of {base_path}. If the script changed them, make the same changes to the export."
        )

    adapter = (
        find_adapter(settings.lora, source.meta_model, base_path or "", settings.train_vision)
        if settings.lora
        else None
    )
    if (saved / _EMBEDDINGS_FILE).exists():
        source = replace(source, has_own_embeddings=True, adapter_embeddings=map_tensors(saved / _EMBEDDINGS_FILE))
    fallback = run.model if not settings.lora and run.model.is_dir() else None
    base = BaseModel(source.meta_model, base_path, fallback, source.adapter_embeddings)
    return RunModel(source, adapter, base, config_path is not None, warnings)


def _read_config_tree(run: RunFolder, model_path: str | None = None) -> dict[str, Any]:
    """Return the content of config.yaml, with the paths that have moved together with the run corrected."""
    path = run.path / "config.yaml"
    if not path.is_file():
        raise files.DamagedFile(path, "is missing")
    tree = parse_yaml(read_config_text(path, str(path)), str(path))
    if not isinstance(tree, dict):
        raise files.DamagedFile(path, "is not a config")
    if model_path:
        tree["model"]["path"] = model_path
    relocate_run(tree, run.path)
    return tree


def _validate(tree: dict[str, Any], run: RunFolder) -> Config:
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        raise InputError(f"{run.path / 'config.yaml'} is not valid: {format_validation_error(error)}") from None


def _find_base_path(run: RunFolder, config: Config, stored: dict[str, Any]) -> str | None:
    """Return the folder or the hub name of the base model. Return None for a Python object that had neither."""
    if config.model.path != FROM_PYTHON:
        return config.model.path
    path = stored.get("path")
    if not stored:
        # Such a run has the name of the object's files only in the text of its plan, as the script wrote it.
        lines = (run.read_run_info() or {})["plan"].get("in_words", [])
        match = _MODEL_IN_PLAN.match(dict(lines).get("model", ""))
        if match and match[1] != FROM_PYTHON:
            candidates = (folder / match[1] for folder in (*run.path.parents, Path.cwd()))
            path = next((str(folder) for folder in candidates if (folder / "config.json").is_file()), match[1])
    return _read_config_tree(run, path)["model"]["path"] if path else None


def _model_settings(run: RunFolder, config: Config, base_path: str | None) -> ModelConfig:
    lora = config.model.lora
    initial_adapter = run.path / TOKENIZER_FOLDER / _INITIAL_ADAPTER_FOLDER
    if lora and initial_adapter.is_dir():
        lora = lora.model_copy(update={"adapter": str(initial_adapter)})
    elif lora:
        is_adapter_gone = lora.adapter is not None and _is_missing_folder(lora.adapter)
        is_undescribed = config.model.path == FROM_PYTHON and not (run.path / TOKENIZER_FOLDER).exists()
        if run.adapter.is_dir() and (is_adapter_gone or is_undescribed):
            # The final adapter has the same config as the first one, and any embeddings that a script has resized.
            lora = lora.model_copy(update={"adapter": str(run.adapter)})
        elif is_adapter_gone:
            raise InputError(
                f"the run continued the adapter {lora.adapter}, whose config the export needs, but it no longer "
                f"exists. Restore it, or correct model.lora.adapter in {run.path / 'config.yaml'}."
            )
    return config.model.model_copy(update={"path": base_path or FROM_PYTHON, "lora": lora})


def _is_missing_folder(path: str) -> bool:
    """A run stores its folders with absolute paths. Any other name is a hub name."""
    return Path(path).is_absolute() and not Path(path).is_dir()


def _first_prompt_tokens(run: RunFolder) -> list[int]:
    """Return the tokens of a stored prompt, or nothing if the run has stored none."""
    for _, path in (*run.list_steps("rollouts"), *run.list_steps("eval")):
        with contextlib.suppress(OSError, ValueError, KeyError), path.open("rb") as file:
            return list(json.loads(file.readline())["prompt_tokens"])
    return []
