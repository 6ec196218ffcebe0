"""The linear layers' results from sampling, kept so that the learner's forward pass need not compute them again.

A token's results depend only on the weights and on the tokens before it, so the tape is a tree of tokens.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from rollgrove.model.attention.prefix_tree import Indices, PrefixTree

ROOT, ABSENT = -1, -2
"""In place of a token's row: before the first token of a sequence, and for one that is not on the tape."""


@dataclass
class Recording:
    """Of one pass of the sampler."""

    results: dict[int, Tensor]
    capacity: int
    tokens: int
    sources: Tensor
    start: int
    calls: list[int] = field(default_factory=list)

    def keep(self, weight: Tensor, output: Tensor) -> None:
        if output.shape[:-1] != (1, self.tokens):  # such as an expert's, whose rows are not the tokens
            return
        self.calls.append(key := weight.data_ptr())
        if key not in self.results and self.start == 0:
            self.results[key] = output.new_empty(self.capacity, output.shape[-1])
        if key in self.results:
            torch.index_select(output[0], 0, self.sources, out=self.results[key][self.start :][: len(self.sources)])


@dataclass(frozen=True)
class Playback:
    """For one pass of the learner."""

    results: dict[int, Tensor]
    rows: Tensor
    missing: Tensor
    """The tokens that have to be computed."""


running: ContextVar[Recording | Playback | None] = ContextVar("tape", default=None)
"""What the linear layers look for. Models hand no keyword down that far."""


class ActivationCache:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._rows: dict[tuple[int, int], int] = {}
        """By the row of the token before, and the token."""
        self._results: dict[int, Tensor] = {}
        """By where a layer's weight lies in memory, so that no other weights can be taken for it."""

    def __bool__(self) -> bool:
        return bool(self._rows and self._results)

    def clear(self) -> None:
        """The weights are about to change."""
        self._rows.clear()

    def row_after(self, before: int, token: int) -> int:
        return self._rows.get((before, token), ABSENT)

    def rows_of(self, tree: PrefixTree) -> Indices:
        rows = [ABSENT] * len(tree.tokens)
        for place, (parent, token) in enumerate(zip(tree.parents(), tree.tokens.tolist(), strict=True)):
            rows[place] = self.row_after(ROOT if parent < 0 else rows[parent], token)
        return np.array(rows, np.int64)

    @contextmanager
    def recording(self, tokens: Indices, before: Sequence[int], parents: Sequence[int] = ()) -> Iterator[list[int]]:
        """Keep a pass over `tokens`, as far as there is room, and yield their rows.

        Each follows the row that `before` has for it, or else the token of this pass that `parents` names.
        """
        start, sources, rows = len(self._rows), [], list[int]()
        for place, token in enumerate(tokens.tolist()):
            last = rows[parents[place]] if parents and parents[place] >= 0 else before[place]
            if last != ABSENT and (last, token) not in self._rows and len(self._rows) < self._capacity:
                self._rows[last, token] = len(self._rows)
                sources.append(place)
            rows.append(self.row_after(last, token))
        recording = Recording(self._results, self._capacity, len(tokens), torch.tensor(sources), start)
        with _running(recording if sources else None):
            yield rows
        if sources and sorted(recording.calls) != sorted(self._results):
            for key in [key for key in self._results if recording.calls.count(key) != 1]:
                del self._results[key]

    @contextmanager
    def playing(self, tree: PrefixTree, fresh: Indices) -> Iterator[None]:
        """For a forward and its backward pass. The tokens at the places `fresh` are computed in any case."""
        rows = self.rows_of(tree)
        rows[fresh] = ABSENT
        missing = torch.from_numpy(np.flatnonzero(rows == ABSENT))
        playback = Playback(self._results, torch.from_numpy(rows.clip(min=0)), missing)
        with _running(playback if len(missing) < len(rows) else None):
            yield


@contextmanager
def _running(state: Recording | Playback | None) -> Iterator[None]:
    token = running.set(state)
    try:
        yield
    finally:
        running.reset(token)
