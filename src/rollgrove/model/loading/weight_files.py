"""Reading a few weights from a model's files, under the names and in the shapes that `from_pretrained` gives them.

`from_pretrained` maps all files for as long as the model lives, so each weight that was read stays in the process's
memory. It also fuses the experts of all MoE layers at once. Here, a weight's memory is freed with its tensor.
"""

import copy
import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.modeling_utils import load_state_dict

from rollgrove.errors import InputError
from rollgrove.model.loading.adapter_files import find_file
from rollgrove.model.loading.source import quiet_transformers
from rollgrove.model.loading.weight_names import weight_aliases
from rollgrove.utils.text import error_summary


@dataclass(frozen=True)
class _StoredTensor:
    file: Path
    key: str
    pattern: str | None
    """The pattern of the converter that fuses, splits or reshapes the tensor. None if it is only renamed."""


class WeightFiles:
    """The weight files of a model."""

    def __init__(self, paths: Collection[Path], meta_model: PreTrainedModel) -> None:
        self._model = meta_model
        self._aliases = weight_aliases(meta_model)
        conversions = get_model_conversion_mapping(meta_model)
        renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
        converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
        self._converters = {pattern: converter for converter in converters for pattern in converter.source_patterns}

        file_by_key: dict[str, Path] = {}
        for path in paths:
            with _reporting_read_errors(path):
                file_by_key |= dict.fromkeys(load_state_dict(path, map_location="meta"), path)
        state_dict = meta_model.state_dict()
        prefix = meta_model.base_model_prefix
        self._stored: dict[str, list[_StoredTensor]] = defaultdict(list)
        self._unused: list[tuple[str, _StoredTensor]] = []
        for key in sorted(file_by_key, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, prefix, state_dict)
            if name not in state_dict and key in state_dict:
                name, pattern = rename_source_key(key, [], [], prefix, state_dict)
            if name in state_dict:
                self._stored[name].append(_StoredTensor(file_by_key[key], key, pattern))
            else:
                self._unused.append((name, _StoredTensor(file_by_key[key], key, pattern)))
        self.used_conversions = [entry for entry in conversions if entry.was_used()]
        """The conversions that apply to these files. `from_pretrained` records the same, to undo them when saving."""

    @property
    def names(self) -> list[str]:
        """The names of the model's weights and buffers that the files have."""
        return list(self._stored)

    def read_unused(self, is_wanted: Callable[[str], bool]) -> dict[str, Tensor]:
        """Return tensors for which the model has no place, by their keys. `is_wanted` gets their converted names."""
        keys_by_file = defaultdict(list)
        for name, stored in self._unused:
            if is_wanted(name):
                keys_by_file[stored.file].append(stored.key)
        return {key: tensor for file, keys in keys_by_file.items() for key, tensor in map_tensors(file, keys).items()}

    def read(self, name: str) -> Tensor | None:
        """Return a weight or a buffer in its saved precision, or None if the files lack it.

        Unless it has to be converted, it is memory-mapped, so only the parts that are used take memory.
        """
        first_name = self._aliases.get(name, name)
        tied_names = [alias for alias, target in self._aliases.items() if target == first_name]
        for candidate in (name, first_name, *tied_names):
            if candidate in self._stored:
                return self._convert(candidate)[candidate]

        # A stored tensor that is split into several weights is listed only under the first of them.
        block = name.rsplit(".", 2)[0]
        for candidate, stored in self._stored.items():
            if stored[0].pattern and candidate.startswith(block):
                weight = self._convert(candidate).get(name)
                if weight is not None:
                    return weight
        return None

    def _convert(self, name: str) -> dict[str, Tensor]:
        """Return the weights that are made from the tensors which are listed under `name`."""
        stored = self._stored[name]
        tensors: dict[str, Tensor] = {}
        for file in {entry.file for entry in stored}:
            tensors |= map_tensors(file, [entry.key for entry in stored if entry.file == file])
        if stored[0].pattern is None:
            return {name: tensors[stored[0].key]}

        converter: Any = copy.deepcopy(self._converters[stored[0].pattern])
        for entry in stored:
            converter.add_tensor(name, entry.key, entry.pattern, tensors[entry.key])
        with _reporting_read_errors(stored[0].file):
            converted = converter.convert(name, model=self._model, config=self._model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in converted.items()}


def find_weight_files(path: str, *, download: bool) -> list[Path]:
    """Return the weight files of a folder or a hub repository. The list is empty if any of them can't be found."""
    with quiet_transformers():
        for name in ("model.safetensors", "pytorch_model.bin"):
            single_file = find_file(path, name, download=download)
            if single_file:
                return [single_file]
            index = find_file(path, f"{name}.index.json", download=download)
            if index:
                with _reporting_read_errors(index):
                    names = sorted(set(json.loads(index.read_text())["weight_map"].values()))
                shards = [find_file(path, name, download=download) for name in names]
                return list(filter(None, shards)) if all(shards) else []
    return []


def map_tensors(path: Path, keys: Collection[str] | None = None) -> dict[str, Tensor]:
    """Return the tensors of a file, or only those of `keys`. They are memory-mapped."""
    with _reporting_read_errors(path):
        if path.suffix != ".safetensors":
            tensors = load_state_dict(path)
            return {key: tensors[key] for key in keys or tensors}
        with safe_open(path, "pt") as file:
            return {key: file.get_tensor(key) for key in keys or file.keys()}


@contextmanager
def _reporting_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # safetensors, torch and JSON raise different exception types
        raise InputError(f"{path} can't be read ({error_summary(error)}). Copy or download the model again.") from error
