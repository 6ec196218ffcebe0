"""Dividing sequences into micro-batches by a token budget."""

from collections.abc import Sequence

import numpy as np

from rollgrove.model.forest import Indices, depth_first

# The fixed cost of one more pass, in tokens: mostly reading the weights and writing their gradients.
_PASS_COST = 64


def pack(sequences: Sequence[Indices], budget: int) -> list[list[int]]:
    """Micro-batches, as lists of indices. Each one's forest is within `budget` tokens, unless it is one long sequence.

    In depth-first order a sequence costs only what it doesn't share with the one before. A cut costs that shared
    part, which the next micro-batch computes again. This finds the cheapest cuts, so groups stay whole when they can.
    """
    order, shared_list = depth_first(sequences)
    shared = np.array(shared_list, np.int64)
    fresh = np.array([len(sequences[index]) for index in order], np.int64) - shared
    before = np.concatenate([[0], fresh.cumsum()])
    cost = np.zeros(len(order) + 1, np.int64)
    starts = [0] * (len(order) + 1)
    first = 0
    for stop in range(1, len(order) + 1):
        while first < stop - 1 and shared[first] + before[stop] - before[first] > budget:
            first += 1
        options = cost[first:stop] + shared[first:stop]
        starts[stop] = first + int(options.argmin())
        cost[stop] = options.min() + _PASS_COST
    batches, stop = [], len(order)
    while stop:
        batches.append(order[starts[stop] : stop])
        stop = starts[stop]
    return batches[::-1]
