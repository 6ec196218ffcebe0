"""Reading and writing a checkpoint's tensors.

A checkpoint holds named tensors in a folder of safetensors files. Any tensor may be in any of the files.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import PreTrainedModel

from rollgrove.checkpoint.tensor_files import as_bytes, read_header
from rollgrove.checkpoint.text_only_checkpoints import find_renaming, fingerprint_with_towers, rename_key
from rollgrove.errors import InputError
from rollgrove.model.loading.text_only_names import Renaming
from rollgrove.model.weights import WeightBucket, save_tensors
from rollgrove.utils.checksums import Checksums, checksum_of_parts

FILE_BYTES = 2**29
"""The bytes to aim for in one file. Files are written one at a time, so this bounds the copy in host memory."""


def write_tensors(folder: Path, file_number: int, tensors: dict[str, Tensor]) -> Checksums:
    """Write one file of a checkpoint, and return its checksum under its name.

    The tensors are hashed in memory. Reading them back would be slow, and would accept what a faulty disk has stored.
    """
    path = folder / f"tensors-{file_number:04}.safetensors"
    on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    save_tensors(on_host, path)

    with path.open("rb") as file:  # only the header says in which order safetensors has stored the tensors
        header, entries = read_header(file)
    names = sorted(on_host, key=lambda name: entries[name]["data_offsets"])
    return {path.name: checksum_of_parts([header, *(as_bytes(on_host[name]) for name in names)])}


def is_critic_state(key: str) -> bool:
    """Return whether the checkpoint's tensor with this key, `kind/weight name`, belongs to the critic."""
    return key.partition("/")[2].startswith("critic/")


class CheckpointReader:
    """A reader that loads a checkpoint's tensors by name, so that the whole checkpoint is never in memory."""

    def __init__(self, folder: Path, model: PreTrainedModel | None = None) -> None:
        """With `model`, a checkpoint of that model's text-only class is read under the names of `model`."""
        self._folder = folder
        self._model = model
        file_by_key: dict[str, Path] = {}
        for path in sorted(folder.glob("tensors-*.safetensors")):
            with self._report_read_errors(), safe_open(path, "pt") as file:
                file_by_key |= dict.fromkeys(file.keys(), path)
        self._renaming = Renaming() if model is None else find_renaming(file_by_key, model)
        self._keys = {rename_key(key, self._renaming): key for key in file_by_key}
        self.file_by_tensor = {name: file_by_key[key] for name, key in self._keys.items()}

    @property
    def has_critic(self) -> bool:
        return any(map(is_critic_state, self.file_by_tensor))

    def has_tensor(self, name: str, expected: Tensor) -> bool:
        """Return whether the checkpoint has a tensor of this name, with the shape and the values of `expected`."""
        return name in self.file_by_tensor and torch.equal(self._read([name])[name], expected)

    def read(self, shapes: Mapping[str, torch.Size]) -> WeightBucket:
        """Return the tensors that `shapes` names. Raise InputError if one is missing or has another shape."""
        bucket = self._read(shapes)
        self._check_shapes(bucket, shapes)
        return bucket

    def read_fingerprints(self, loaded: Tensor) -> WeightBucket:
        """Return `origin` and `fingerprint`, in the form of `loaded`, which is the fingerprint of the loaded model."""
        bucket = self._read(["origin", "fingerprint"])
        if self._renaming and self._model is not None:
            for name, saved in bucket.items():
                bucket[name] = fingerprint_with_towers(saved, loaded, self._model, self._renaming)
        self._check_shapes(bucket, dict.fromkeys(bucket, loaded.shape))
        return bucket

    def _read(self, names: Collection[str]) -> WeightBucket:
        missing = set(names) - self.file_by_tensor.keys()
        if missing:
            raise self.damaged_error(f"it lacks the tensor {min(missing)}")

        bucket = WeightBucket()
        for path in {self.file_by_tensor[name] for name in names}:
            with self._report_read_errors(), safe_open(path, "pt") as file:
                in_file = [name for name in names if self.file_by_tensor[name] == path]
                bucket.update({name: file.get_tensor(self._keys[name]) for name in in_file})
        return bucket

    def _check_shapes(self, bucket: WeightBucket, shapes: Mapping[str, torch.Size]) -> None:
        if any(bucket[name].shape != shape for name, shape in shapes.items()):
            raise InputError(
                f"{self._folder} was saved from another model. Resume with that model, or use a new output folder."
            )

    def damaged_error(self, problem: str) -> InputError:
        """Return the error to raise for a checkpoint that is incomplete or can't be read."""
        return InputError(f"the checkpoint {self._folder} is damaged: {problem}. Move it away to use an earlier one.")

    @contextmanager
    def _report_read_errors(self) -> Iterator[None]:
        try:
            yield
        except (SafetensorError, OSError) as error:
            raise self.damaged_error(str(error)) from None


def read_weights_into(folder: Path, model: PreTrainedModel) -> None:
    """Copy a checkpoint's weights into `model`. A checkpoint has only the trained weights, so the others are kept."""
    checkpoint = CheckpointReader(folder, model)
    weights = {f"weight/{name}": weight.detach() for name, weight in model.named_parameters()}
    saved_names = [name for name in weights if name in checkpoint.file_by_tensor]
    if not saved_names:
        raise checkpoint.damaged_error("it has none of the model's weights")
    for name in saved_names:
        weight = weights[name]
        weight.copy_(checkpoint.read({name: weight.shape})[name])
