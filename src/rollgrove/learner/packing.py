"""Dividing sequences into micro-batches by a token budget."""

import math
from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from rollgrove.model.attention.prefix_tree import Indices, depth_first_order

# The fixed cost of one more pass, in tokens: mostly reading the weights and writing their gradients.
_PASS_COST = 64


def pack_micro_batches(sequences: Sequence[Indices], budget: int, ranks: int = 1) -> list[list[int]]:
    """Micro-batches, as lists of indices. Each one's forest is within `budget` tokens, unless it is one long sequence.

    In depth-first order a sequence costs only what it doesn't share with the one before. A cut costs that shared
    part, which the next micro-batch computes again. This finds the cheapest cuts, so groups stay whole when they can.

    Ranks make their passes together, so for several the micro-batches are as small as the same passes allow, and
    come largest first.
    """
    order, shared_list = depth_first_order(sequences)
    shared = np.array(shared_list, np.int64)
    fresh = np.array([len(sequences[index]) for index in order], np.int64) - shared
    runs = _cheapest_runs(shared, fresh, budget)
    if ranks > 1:
        places = math.ceil(len(runs) / ranks) * ranks
        least = bisect_left(range(budget), True, key=lambda size: len(_cheapest_runs(shared, fresh, size)) <= places)
        runs = sorted(_cheapest_runs(shared, fresh, least), key=lambda run: -shared[run.start] - fresh[run].sum())
    return [order[run] for run in runs]


def _cheapest_runs(shared: Indices, fresh: Indices, budget: int) -> list[slice]:
    before = np.concatenate([[0], fresh.cumsum()])
    cost = np.zeros(len(fresh) + 1, np.int64)
    starts = [0] * (len(fresh) + 1)
    first = 0
    for stop in range(1, len(fresh) + 1):
        while first < stop - 1 and shared[first] + before[stop] - before[first] > budget:
            first += 1
        options = cost[first:stop] + shared[first:stop]
        starts[stop] = first + int(options.argmin())
        cost[stop] = options.min() + _PASS_COST
    runs, stop = [], len(fresh)
    while stop:
        runs.append(slice(starts[stop], stop))
        stop = starts[stop]
    return runs[::-1]
