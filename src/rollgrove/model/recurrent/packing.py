"""The index tensors for sequences that lie end to end. They are built once for a pass, and all layers share them."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollgrove.model.upload import upload

CHUNK_TOKENS = 64


class Chunks(NamedTuple):
    """The sequences cut into chunks of equal size: first the first chunk of each, then the second, and so on."""

    size: int
    counts: list[int]
    """The number of sequences that have a first chunk, a second chunk, and so on."""
    tokens: Tensor
    """[chunks * size]: the index of the token at each place. Padding has the index just past the last token."""
    places: Tensor
    """[tokens]: the place of each token."""


class Packing:
    """Sequences of these lengths, of which the longest comes first and the shortest last."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self._lengths = np.array(lengths, np.int64)
        self._starts = np.r_[0, self._lengths.cumsum()]
        self._device = device

    @cached_property
    def boundaries(self) -> tuple[Tensor, Tensor]:
        """[sequences + 1]: the start of each sequence, and the end of the last. On the device, and on the host."""
        return upload(self._starts, self._device), torch.from_numpy(self._starts)

    @cached_property
    def chunks(self) -> Chunks:
        longest = int(self._lengths[0])
        num_steps = -(-longest // CHUNK_TOKENS)
        size = -(-longest // num_steps)  # the smallest size that needs no more steps, for the least padding
        steps, sequences = np.nonzero(size * np.arange(num_steps)[:, None] < self._lengths)
        offsets = size * steps[:, None] + np.arange(size)
        is_token = offsets < self._lengths[sequences, None]
        num_tokens = self._starts[-1]
        tokens = np.where(is_token, self._starts[sequences, None] + offsets, num_tokens).ravel()
        places = np.argsort(tokens)[:num_tokens]
        return Chunks(size, np.bincount(steps).tolist(), upload(tokens, self._device), upload(places, self._device))
