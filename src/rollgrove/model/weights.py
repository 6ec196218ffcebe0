"""Named tensors on their way between processes and files: in buckets of bounded size, with checksums."""

import itertools
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

BUCKET_BYTES = 2**28
_CHECKSUM_CHUNK = 2**24

Dtypes = Mapping[str, torch.dtype]


class WeightBucket(dict[str, Tensor]):
    """It pickles as plain arrays, which Ray passes through shared memory. They arrive read-only."""

    def __reduce__(self) -> tuple[Any, ...]:
        parts = [
            (name, tensor.dtype, tensor.shape, tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy())
            for name, tensor in self.items()
        ]
        return _unpacked, (parts,)


def _unpacked(parts: list[tuple[str, torch.dtype, torch.Size, Any]]) -> WeightBucket:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # that the arrays are not writable
        return WeightBucket({name: torch.from_numpy(raw).view(dtype).view(shape) for name, dtype, shape, raw in parts})


class WeightSource(Protocol):
    """The learner, as a sampler with weights of its own sees it."""

    async def gather_weights(self, dtypes: Dtypes) -> WeightBucket:
        """These weights, whole and cast."""

    async def checksums(self, dtypes: Dtypes) -> dict[str, int]: ...

    async def sequence_logprobs(self, tokens: Sequence[int]) -> list[float]: ...


def buckets(sizes: Mapping[str, int], limit: int | None = None) -> Iterator[list[str]]:
    """Runs of names, of up to `limit` bytes. A layer stays whole, since file formats may fuse its weights."""
    bucket: list[str] = []
    used = 0
    for _, run in itertools.groupby(sizes, key=lambda name: re.sub(r"(\.\d+)\..*", r"\1", name)):
        names = list(run)
        size = sum(sizes[name] for name in names)
        if bucket and used + size > (limit or BUCKET_BYTES):
            yield bucket
            bucket, used = [], 0
        bucket += names
        used += size
    if bucket:
        yield bucket


def cast_buckets(model: torch.nn.Module, dtypes: Dtypes, limit: int | None = None) -> Iterator[Dtypes]:
    sizes = {
        name: weight.numel() * dtypes[name].itemsize for name, weight in model.named_parameters() if name in dtypes
    }
    return ({name: dtypes[name] for name in names} for names in buckets(sizes, limit))


def checksum(rows: Tensor, dtype: torch.dtype, first_row: int = 0) -> Tensor:
    """Of the bits after casting. It depends on each row's place, and those of a tensor's shards add up to its own."""
    rows = torch.atleast_1d(rows.detach()).unsqueeze(-1).flatten(1)
    bits = torch.int16 if dtype.itemsize == 2 else torch.int32
    parts = rows.split(max(1, _CHECKSUM_CHUNK // rows.shape[1]))
    sums = torch.cat([part.to(dtype).view(bits).sum(1, dtype=torch.int64) for part in parts])
    places = torch.arange(first_row + 1, first_row + 1 + len(rows), device=rows.device)
    return (sums * (places * places * 2654435761 + places | 1)).sum()


def fingerprint(weights: Iterable[Tensor]) -> Tensor:
    """A few values from every weight."""
    flat = (weight.detach().flatten() for weight in weights)
    return torch.cat([values[:: max(1, len(values) // 16)].float().cpu() for values in flat])


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error
