"""The prefix tree: token sequences merged by their common prefixes, and laid out as one packed row.

For example, the sequences `a b c d` and `a b e` become:

    index      0  1  2  3  4
    tokens     a  b  c  d  e
    positions  0  1  2  3  2
    ends       5  5  4  4  5

`ends` has the index just past each token's subtree. A sequence's path is the indices of its tokens: here [0, 1, 2, 3]
and [0, 1, 4]. A segment is the tokens that one sequence adds: here 0:4 with no parent, and 4:5 with parent 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
"""A one-dimensional array of token ids, positions or indices."""


class Segment(NamedTuple):
    """The tokens `start:stop` of the row, which one sequence adds to the tree. Each follows the one before it."""

    start: int
    stop: int
    parent: int
    """The index of the token that the first token follows, or -1 if it starts its sequence."""


@dataclass(frozen=True)
class PrefixTree:
    """Sequences with each distinct prefix stored once. The tree has several roots if their first tokens differ.

    The row is in depth-first order, so token j is an ancestor of token i (or i itself) when j <= i < ends[j].
    """

    tokens: Indices
    """[tokens]: the token ids."""
    positions: Indices
    """[tokens]: the position of each token within its sequences."""
    ends: Indices
    """[tokens]: the index just past each token's subtree."""
    segments: list[Segment]
    paths: list[Indices]
    """The indices in the row of each sequence's tokens. The sequences are in the caller's order."""

    def parents(self) -> list[int]:
        """Return the index of each token's parent, or -1 for a root."""
        parents = list(range(-1, len(self.tokens) - 1))
        for segment in self.segments:
            parents[segment.start] = segment.parent
        return parents

    def ancestors(self, segment: Segment) -> Indices:
        """Return the indices of the tokens that come before the segment in its sequence."""
        return np.flatnonzero(self.ends[: segment.parent + 1] > segment.start)


def depth_first_order(sequences: Sequence[Indices]) -> tuple[list[int], list[int]]:
    """Sort the sequences lexicographically, which is the depth-first order of their prefix tree.

    Returns their indices in that order, and the length of the prefix that each shares with the one before it.
    """
    # Big-endian bytes compare in the same order as the token ids. The keys of images, which are negative, come last.
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].astype(">u8").tobytes())
    shared_lengths = [0] * len(order)
    for rank in range(1, len(order)):
        previous = sequences[order[rank - 1]]
        current = sequences[order[rank]]
        length = min(len(previous), len(current))
        differences = np.flatnonzero(previous[:length] != current[:length])
        shared_lengths[rank] = int(differences[0]) if len(differences) else length
    return order, shared_lengths


def build_prefix_tree(sequences: Sequence[Indices]) -> PrefixTree:
    """Merge the sequences. In depth-first order, each appends the tokens that it doesn't share with the previous."""
    order, shared_lengths = depth_first_order(sequences)
    num_tokens = sum(map(len, sequences)) - sum(shared_lengths)
    tokens, positions, ends = np.empty((3, num_tokens), np.int64)
    path = np.empty(0, np.int64)  # the path of the previous sequence
    paths = [path] * len(sequences)
    segments = []

    stop = 0
    for index, shared_length in zip(order, shared_lengths, strict=True):
        sequence = sequences[index]
        start = stop
        stop = start + len(sequence) - shared_length
        if stop > start:
            parent = int(path[shared_length - 1]) if shared_length else -1
            segments.append(Segment(start, stop, parent))
        tokens[start:stop] = sequence[shared_length:]
        positions[start:stop] = np.arange(shared_length, len(sequence))
        path = np.concatenate([path[:shared_length], np.arange(start, stop)])
        paths[index] = path
        ends[path] = stop
    return PrefixTree(tokens, positions, ends, segments, paths)
