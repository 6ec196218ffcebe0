"""Named tensors in a folder of safetensors files. How they are spread over the files means nothing."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from rollgrove.errors import InputError

_FILE_BYTES = 2**29  # bounds the copy in host memory


def write_tensors(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    files: list[dict[str, Tensor]] = []
    room = 0
    for name, tensor in tensors:
        if tensor.nbytes > room:
            files.append({})
            room = _FILE_BYTES
        files[-1][name] = tensor
        room -= tensor.nbytes
    for number, contents in enumerate(files):
        try:
            on_host = {name: tensor.cpu().contiguous() for name, tensor in contents.items()}
            save_file(on_host, folder / f"tensors-{number:04}.safetensors")
        except SafetensorError as error:
            raise OSError(str(error)) from error


def read_tensors_into(folder: Path, tensors: Mapping[str, Tensor]) -> None:
    missing = set(tensors)
    try:
        for path in sorted(folder.glob("*.safetensors")):
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    saved = file.get_tensor(name)
                    if name not in tensors or saved.shape != tensors[name].shape:
                        raise InputError(f"{folder} was saved from another model: {name} doesn't fit this one.")
                    tensors[name].copy_(saved)
                    missing.discard(name)
        problem = f"it lacks {min(missing)}" if missing else None
    except (SafetensorError, OSError) as error:
        problem = str(error)
    if problem:
        raise InputError(f"the checkpoint {folder} is damaged: {problem}. Move it away to resume from an earlier one.")
