"""The order in which the delta rule runs over a prefix tree.

A branch starts from the state after its parent token, which can be in the middle of a segment. So the segments are cut
into pieces, after each token whose state is needed. A level is a set of pieces that can run as one batch, because their
parents are all in earlier levels.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from rollgrove.model.attention.prefix_tree import Segment


def split_into_levels(segments: Sequence[Segment], saved_tokens: Collection[int]) -> list[list[Segment]]:
    """Return the levels in order, each with its longest piece first. Each of `saved_tokens` ends a piece."""
    pieces = list(_cut(segments, {*saved_tokens, *(segment.parent for segment in segments)}))
    parents = {piece.parent for piece in pieces}
    depth_after = {-1: 0}  # by the last token of a piece
    levels = defaultdict(list)
    leaves = []
    for piece in pieces:
        depth = depth_after[piece.parent]
        depth_after[piece.stop - 1] = depth + 1
        if piece.stop - 1 in parents:
            levels[depth].append(piece)
        else:
            leaves.append(piece)
    # Completions part after a few tokens, at many depths. Their long ends wait, and then all run together.
    return [sorted(level, key=lambda piece: piece.start - piece.stop) for level in (*levels.values(), leaves)]


def _cut(segments: Sequence[Segment], last_tokens: Collection[int]) -> Iterator[Segment]:
    cuts = np.array(sorted(last_tokens)) + 1
    for start, stop, parent in segments:
        for cut in [*cuts[(start < cuts) & (cuts < stop)].tolist(), stop]:
            yield Segment(start, cut, parent)
            start = cut
            parent = cut - 1
