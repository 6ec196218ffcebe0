"""Token sequences merged by their common prefixes, and laid out as one packed row."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


class Segment(NamedTuple):
    """The tokens `start:stop` of the row. They follow the token at `parent`, or begin a tree if that is -1."""

    start: int
    stop: int
    parent: int


@dataclass(frozen=True)
class PrefixTree:
    """The row is in depth-first order, so token j is an ancestor of token i (or i itself) when j <= i < ends[j]."""

    tokens: Indices
    positions: Indices
    ends: Indices
    segments: list[Segment]
    paths: list[Indices]
    """For each sequence, in the order given, where its tokens lie in the row."""

    def parents(self) -> list[int]:
        """The place of the token before each, or -1."""
        parents = list(range(-1, len(self.tokens) - 1))
        for segment in self.segments:
            parents[segment.start] = segment.parent
        return parents

    def ancestors(self, segment: Segment) -> Indices:
        return np.flatnonzero(self.ends[: segment.parent + 1] > segment.start)


def depth_first_order(sequences: Sequence[Indices]) -> tuple[list[int], list[int]]:
    """The order in which a walk of the prefix tree meets the sequences, and how much each shares with the last."""
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].astype(">u4").tobytes())
    shared = [0] * len(order)
    for place in range(1, len(order)):
        before, after = sequences[order[place - 1]], sequences[order[place]]
        length = min(len(before), len(after))
        differences = np.flatnonzero(before[:length] != after[:length])
        shared[place] = int(differences[0]) if len(differences) else length
    return order, shared


def build_prefix_tree(sequences: Sequence[Indices]) -> PrefixTree:
    order, shared = depth_first_order(sequences)
    size = sum(map(len, sequences)) - sum(shared)
    tokens, positions, ends = np.empty((3, size), np.int64)
    path = np.empty(0, np.int64)
    paths = [path] * len(sequences)
    segments, stop = [], 0
    for index, common in zip(order, shared, strict=True):
        sequence = sequences[index]
        start, stop = stop, stop + len(sequence) - common
        if stop > start:
            segments.append(Segment(start, stop, int(path[common - 1]) if common else -1))
        tokens[start:stop] = sequence[common:]
        positions[start:stop] = np.arange(common, len(sequence))
        path = paths[index] = np.concatenate([path[:common], np.arange(start, stop)])
        ends[path] = stop
    return PrefixTree(tokens, positions, ends, segments, paths)
