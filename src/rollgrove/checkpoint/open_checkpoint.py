"""A checkpoint whose files are held open, so that it can be read to the end even if its run deletes it meanwhile."""

from contextlib import ExitStack
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from rollgrove.checkpoint.state import is_critic_state
from rollgrove.checkpoint.tensor_files import TensorFileReader
from rollgrove.errors import InputError, RunError
from rollgrove.model.loading.text_only_names import Renaming
from rollgrove.utils.text import error_summary

_WEIGHT = "weight/"


class OpenCheckpoint:
    """The policy's trained weights in a checkpoint, without the optimizer's state and the critic."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._readers: dict[str, TensorFileReader] = {}
        with ExitStack() as open_files:
            try:
                for path in sorted(folder.glob("tensors-*.safetensors")):
                    reader = TensorFileReader(open_files.enter_context(path.open("rb")))
                    self._readers |= dict.fromkeys(reader.shapes, reader)
                self.initial_fingerprint = self._readers["origin"].read("origin")
                """A few values of each of the model's weights, frozen ones included, before training."""
                self.trained_fingerprint = self._readers["fingerprint"].read("fingerprint")
                """The same values at the checkpoint's step."""
            except (OSError, KeyError, ValueError) as error:
                raise InputError(f"the checkpoint {folder} can't be read ({error_summary(error)}).") from None
            self._open_files = open_files.pop_all()

        self.shapes: dict[str, torch.Size] = {
            key.removeprefix(_WEIGHT): reader.shapes[key]
            for key, reader in self._readers.items()
            if key.startswith(_WEIGHT) and not is_critic_state(key)
        }
        self._keys = {name: _WEIGHT + name for name in self.shapes}

    def rename(self, renaming: Renaming) -> None:
        """List and read the weights under other names from now on."""
        self.shapes = {renaming(name): shape for name, shape in self.shapes.items()}
        self._keys = {renaming(name): key for name, key in self._keys.items()}

    def read(self, name: str, rows: slice | None = None) -> Tensor:
        """Return a weight in fp32, or some of its rows."""
        key = self._keys[name]
        try:
            return self._readers[key].read(key, rows)
        except OSError as error:
            raise RunError(
                f"the checkpoint {self._folder} can't be read any longer ({error}). On a network file system, this "
                "happens if a run on another machine deletes it. Export a newer step, or raise checkpoint.keep."
            ) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._open_files.close()
