"""Moving weights between processes and to files, in buckets of bounded size, with checksums."""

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

from rollgrove.utils.images import PromptImages

BUCKET_BYTES = 2**28
_CHECKSUM_CHUNK_ELEMENTS = 2**24
# Knuth's constant for multiplicative hashing.
_HASH_MULTIPLIER = 2654435761
_FINGERPRINT_VALUES_PER_WEIGHT = 16

Dtypes = Mapping[str, torch.dtype]
"""A selection of weights by name, with the dtype to which each is cast."""


class WeightBucket(dict[str, Tensor]):
    """A dict of weights that pickles as numpy arrays, which Ray passes through shared memory. They arrive read-only."""

    def __reduce__(self) -> tuple[Any, ...]:
        entries = [
            (name, tensor.dtype, tensor.shape, tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy())
            for name, tensor in self.items()
        ]
        return _unpickle_bucket, (entries,)


def _unpickle_bucket(entries: list[tuple[str, torch.dtype, torch.Size, Any]]) -> WeightBucket:
    bucket = WeightBucket()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch warns that the arrays are read-only
        for name, dtype, shape, raw_bytes in entries:
            bucket[name] = torch.from_numpy(raw_bytes).view(dtype).view(shape)
    return bucket


class WeightSource(Protocol):
    """The learner's side of a weight sync, for a sampler that has its own copy of the weights."""

    async def gather_weights(self, dtypes: Dtypes) -> WeightBucket:
        """Return the named weights, unsharded and cast to their dtypes."""

    async def checksums(self, dtypes: Dtypes) -> dict[str, int]:
        """Return the `checksum` of each named weight, after casting it to its dtype."""

    async def sequence_logprobs(self, tokens: Sequence[int], images: PromptImages = ()) -> list[float]:
        """Return the learner's log-probs of all tokens but the first, to compare with the sampler's."""


def split_into_buckets(sizes: Mapping[str, int], limit: int | None = None) -> Iterator[list[str]]:
    """Yield the names in order, in groups of up to `limit` bytes (default: `BUCKET_BYTES`). `sizes` is in bytes.

    A decoder layer is never split, even if it is larger than the limit, since file formats may fuse its weights.
    """
    bucket: list[str] = []
    bucket_bytes = 0
    for _, layer in itertools.groupby(sizes, key=_layer_name):
        names = list(layer)
        layer_bytes = sum(sizes[name] for name in names)
        if bucket and bucket_bytes + layer_bytes > (limit or BUCKET_BYTES):
            yield bucket
            bucket = []
            bucket_bytes = 0
        bucket += names
        bucket_bytes += layer_bytes
    if bucket:
        yield bucket


def _layer_name(weight_name: str) -> str:
    """Return "model.layers.3" for "model.layers.3.mlp.up_proj.weight". A name without an index is unchanged."""
    return re.sub(r"(\.\d+)\..*", r"\1", weight_name)


def cast_buckets(model: torch.nn.Module, dtypes: Dtypes, limit: int | None = None) -> Iterator[Dtypes]:
    """Split `dtypes` into parts whose weights take up to `limit` bytes after casting."""
    sizes = {
        name: weight.numel() * dtypes[name].itemsize for name, weight in model.named_parameters() if name in dtypes
    }
    return ({name: dtypes[name] for name in names} for names in split_into_buckets(sizes, limit))


def checksum(rows: Tensor, dtype: torch.dtype, first_row: int = 0) -> Tensor:
    """Return an int64 checksum of a weight's bits, after casting to `dtype`. It depends on the order of the rows.

    For a shard, pass the index of its first row. The checksums of all shards then add up to that of the whole weight.
    """
    rows = torch.atleast_1d(rows.detach()).unsqueeze(-1).flatten(1)
    integer_dtype = torch.int16 if dtype.itemsize == 2 else torch.int32
    chunks = rows.split(max(1, _CHECKSUM_CHUNK_ELEMENTS // rows.shape[1]))
    row_sums = torch.cat([chunk.to(dtype).view(integer_dtype).sum(1, dtype=torch.int64) for chunk in chunks])

    row_numbers = torch.arange(first_row + 1, first_row + 1 + len(rows), device=rows.device)
    # The factors are odd, so that no bit of a row's sum is lost when the product overflows.
    row_factors = (row_numbers * row_numbers * _HASH_MULTIPLIER + row_numbers) | 1
    return (row_sums * row_factors).sum()


def fingerprint(weights: Iterable[Tensor]) -> Tensor:
    """Return a few evenly spaced values of each weight as one fp32 vector, for a cheap comparison of weights."""
    parts = []
    for weight in weights:
        values = weight.detach().flatten()
        stride = max(1, len(values) // _FINGERPRINT_VALUES_PER_WEIGHT)
        parts.append(values[::stride].float().cpu())
    return torch.cat(parts)


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """Write a safetensors file. A failure, such as a full disk, raises `OSError`."""
    try:
        save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error
