"""Named tensors in a folder of safetensors files. How they are spread over the files means nothing."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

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
    if missing := _read_present(folder, tensors):
        raise _damaged(folder, f"it lacks {min(missing)}")


def read_weights_into(folder: Path, model: nn.Module) -> None:
    """Those that were trained. The others are as the model has them."""
    weights = {f"weight/{name}": weight.detach() for name, weight in model.named_parameters()}
    if len(_read_present(folder, weights)) == len(weights):
        raise _damaged(folder, "it has none of the model's weights")


def _read_present(folder: Path, tensors: Mapping[str, Tensor]) -> set[str]:
    missing = set(tensors)
    try:
        for path in sorted(folder.glob("*.safetensors")):
            with safe_open(path, "pt") as file:
                for name in missing & set(file.keys()):
                    if (saved := file.get_tensor(name)).shape != tensors[name].shape:
                        raise InputError(
                            f"{folder} was saved from another model. Resume with that, or use a new output."
                        )
                    tensors[name].copy_(saved)
                    missing.discard(name)
    except (SafetensorError, OSError) as error:
        raise _damaged(folder, str(error)) from None
    return missing


def _damaged(folder: Path, problem: str) -> InputError:
    return InputError(f"the checkpoint {folder} is damaged: {problem}. Move it away to use an earlier one.")
