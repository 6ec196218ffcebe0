"""The training prompts of several tasks as one dataset."""

import itertools
from bisect import bisect_right
from collections.abc import Sequence
from typing import overload

import xxhash

from rollgrove.data.dataset import PromptDataset
from rollgrove.data.images.counts import ImageCounts
from rollgrove.types import Prompt


class MixedDataset(PromptDataset):
    """A view of the tasks' datasets, one after another. Its counts are their totals."""

    def __init__(self, parts: Sequence[PromptDataset]) -> None:
        super().__init__("train")
        self._parts = parts
        self._starts = [0, *itertools.accumulate(map(len, parts))]
        self.rows = sum(part.rows for part in parts)
        self.bad_rows = sum(part.bad_rows for part in parts)
        self.cut = sum(part.cut for part in parts)
        self.labelled = sum(part.labelled for part in parts)
        self.num_demonstrations = sum(part.num_demonstrations for part in parts)
        self.demonstration_tokens = sum(part.demonstration_tokens for part in parts)
        self.most_demonstrations = max(part.most_demonstrations for part in parts)
        self.longest_target = max(part.longest_target for part in parts)
        self.trained_tokens = sum(part.trained_tokens for part in parts)
        self.longest_demonstration = max(part.longest_demonstration for part in parts)
        self.longest = max(part.longest for part in parts)
        self.prompt_columns = list(dict.fromkeys(name for part in parts for name in part.prompt_columns))
        self.answer_columns = list(dict.fromkeys(name for part in parts for name in part.answer_columns))
        self.images = ImageCounts.total([part.images for part in parts])
        self.reads_images = any(part.reads_images for part in parts)
        self.dates = parts[0].dates

    @property
    def fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest(" ".join(part.fingerprint for part in self._parts).encode())

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, index: int) -> Prompt: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Prompt]: ...
    def __getitem__(self, index: int | slice) -> Prompt | Sequence[Prompt]:
        positions = range(len(self))[index]
        if isinstance(positions, range):
            return [self[position] for position in positions]
        part = bisect_right(self._starts, positions) - 1
        return self._parts[part][positions - self._starts[part]]
