"""Writing and reading a safetensors file piece by piece.

The `safetensors` library writes a file only from tensors that are all in memory, and reads it only by its name. An
export needs more: a shard may be larger than the memory, and a running run may delete a checkpoint while it is read.

A safetensors file has the length of its header in 8 bytes, then the header as JSON, then the tensors without gaps.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor
from transformers.modeling_utils import str_to_torch_dtype

_HEADER_LENGTH_BYTES = 8
_DTYPE_NAMES = {dtype: name for name, dtype in str_to_torch_dtype.items()}


def read_header(file: BinaryIO) -> tuple[bytes, dict[str, Any]]:
    """Read the start of a file. Return the bytes before the first tensor, and each tensor's entry in the header."""
    length = file.read(_HEADER_LENGTH_BYTES)
    header = file.read(int.from_bytes(length, "little"))
    entries: dict[str, Any] = json.loads(header)
    entries.pop("__metadata__", None)
    return length + header, entries


def as_bytes(tensor: Tensor) -> Any:
    """Return the bytes of a contiguous CPU tensor as a numpy array that shares its memory."""
    return tensor.reshape(-1).view(torch.uint8).numpy()


class TensorFileWriter:
    """A safetensors file that is filled in any order."""

    def __init__(self, path: Path, layout: Mapping[str, Tensor]) -> None:
        """Write the header. `layout` has a meta tensor with the shape and the dtype of each of the file's tensors."""
        self._path = path
        self._layout = layout
        offsets = {}
        end = 0
        # With the widest types first, every tensor is aligned.
        for name in sorted(layout, key=lambda name: -layout[name].itemsize):
            offsets[name] = (end, end + layout[name].nbytes)
            end += layout[name].nbytes

        entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        for name, span in offsets.items():
            tensor = layout[name]
            entries[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
        header = json.dumps(entries, separators=(",", ":")).encode()
        header += b" " * (-len(header) % _HEADER_LENGTH_BYTES)
        start = path.write_bytes(len(header).to_bytes(_HEADER_LENGTH_BYTES, "little") + header)
        self._positions = {name: start + first for name, (first, _) in offsets.items()}
        self._ends = {name: start + last for name, (_, last) in offsets.items()}

    def append(self, name: str, rows: Tensor) -> None:
        """Write a whole tensor, or the rows that follow those that are already written."""
        expected = self._layout[name]
        if rows.dtype != expected.dtype or rows.shape[1:] != expected.shape[1:]:
            raise ValueError(f"{name} is {rows.dtype} {rows.shape}, and not {expected.dtype} {expected.shape}")
        with self._path.open("r+b") as file:
            file.seek(self._positions[name])
            self._positions[name] += file.write(as_bytes(rows.detach().cpu().contiguous()))

    def check_complete(self) -> None:
        """Raise unless exactly the bytes of every tensor were written. A gap would be read as zeros."""
        for name, end in self._ends.items():
            if self._positions[name] != end:
                raise ValueError(f"{name} was not written whole to {self._path}")


class TensorFileReader:
    """An open safetensors file. It can still be read after it was renamed or deleted."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        header, self._entries = read_header(file)
        self._start = len(header)
        self.shapes = {name: torch.Size(entry["shape"]) for name, entry in self._entries.items()}

    def read(self, name: str, rows: slice | None = None) -> Tensor:
        """Return a copy of a tensor, or of some of its rows. A failure raises `OSError`."""
        entry = self._entries[name]
        meta = torch.empty(entry["shape"], dtype=str_to_torch_dtype[entry["dtype"]], device="meta")
        if rows is not None:
            meta = meta[rows]
        tensor = torch.empty(meta.shape, dtype=meta.dtype)
        self._file.seek(self._start + entry["data_offsets"][0] + int(meta.storage_offset()) * meta.itemsize)
        if self._file.readinto(as_bytes(tensor)) != tensor.nbytes:  # type: ignore[attr-defined]
            raise OSError(f"the file ends within {name}")
        return tensor
