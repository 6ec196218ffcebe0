"""Named tensors in a folder of safetensors files. How they are spread over the files means nothing."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from rollgrove.errors import InputError
from rollgrove.model.weights import WeightBucket, save_tensors

FILE_BYTES = 2**29  # bounds the copy in host memory


def write_tensors(folder: Path, number: int, tensors: dict[str, Tensor]) -> None:
    save_tensors(tensors, folder / f"tensors-{number:04}.safetensors")


class CheckpointReader:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.files: dict[str, Path] = {}
        for path in sorted(folder.glob("*.safetensors")):
            with self._blaming(), safe_open(path, "pt") as file:
                self.files |= dict.fromkeys(file.keys(), path)

    def read(self, shapes: Mapping[str, torch.Size]) -> WeightBucket:
        if missing := shapes.keys() - self.files.keys():
            raise self.damaged(f"it lacks {min(missing)}")
        bucket = WeightBucket()
        for path in {self.files[name] for name in shapes}:
            with self._blaming(), safe_open(path, "pt") as file:
                bucket.update({name: file.get_tensor(name) for name in shapes if self.files[name] == path})
        if any(bucket[name].shape != shape for name, shape in shapes.items()):
            raise InputError(f"{self._folder} was saved from another model. Resume with that, or use a new output.")
        return bucket

    def damaged(self, problem: str) -> InputError:
        return InputError(f"the checkpoint {self._folder} is damaged: {problem}. Move it away to use an earlier one.")

    @contextmanager
    def _blaming(self) -> Iterator[None]:
        try:
            yield
        except (SafetensorError, OSError) as error:
            raise self.damaged(str(error)) from None


def read_weights_into(folder: Path, model: nn.Module) -> None:
    """Those that were trained. The others are as the model has them."""
    saved = CheckpointReader(folder)
    weights = {key: w.detach() for name, w in model.named_parameters() if (key := f"weight/{name}") in saved.files}
    if not weights:
        raise saved.damaged("it has none of the model's weights")
    for key, weight in weights.items():
        weight.copy_(saved.read({key: weight.shape})[key])
