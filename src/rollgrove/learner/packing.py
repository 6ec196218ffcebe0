"""Sequence packing: dividing sequences into micro-batches under a token budget, so that shared prefixes stay shared."""

import math
from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from rollgrove.model.attention.prefix_tree import Indices, depth_first_order

# The fixed cost of one more micro-batch, in tokens. It is mostly reading the weights and writing their gradients.
_MICRO_BATCH_COST = 64


def pack_micro_batches(sequences: Sequence[Indices], max_tokens: int, num_ranks: int = 1) -> list[list[int]]:
    """Return micro-batches as lists of indices into `sequences`.

    Each micro-batch runs as a prefix tree: its sequences are packed into one row, so that a shared prefix appears once.
    That row has at most `max_tokens` tokens, unless it is a single longer sequence.

    In depth-first order, a sequence costs only the tokens that it does not share with the previous one. A cut between
    two sequences costs their shared prefix, which the next micro-batch must compute again. The cheapest cuts are
    chosen, so the samples of a prompt stay together where they can.

    Ranks wait for each other in each pass. For several ranks, the micro-batches are therefore made as small as is
    possible without adding a pass, and are sorted from largest to smallest.
    """
    order, shared_lengths = depth_first_order(sequences)
    shared_tokens = np.array(shared_lengths, np.int64)
    new_tokens = np.array([len(sequences[index]) for index in order], np.int64) - shared_tokens
    slices = _cheapest_slices(shared_tokens, new_tokens, max_tokens)
    if num_ranks > 1:
        max_micro_batches = math.ceil(len(slices) / num_ranks) * num_ranks

        def needs_no_more_passes(budget: int) -> bool:
            return len(_cheapest_slices(shared_tokens, new_tokens, budget)) <= max_micro_batches

        smallest_budget = bisect_left(range(max_tokens), True, key=needs_no_more_passes)
        slices = _cheapest_slices(shared_tokens, new_tokens, smallest_budget)
        slices.sort(key=lambda part: -(shared_tokens[part.start] + new_tokens[part].sum()))
    return [order[part] for part in slices]


def _cheapest_slices(shared_tokens: Indices, new_tokens: Indices, max_tokens: int) -> list[slice]:
    """Cut the ordered sequences into slices, by dynamic programming. Both arrays are [sequences].

    `shared_tokens[i]` is the length of the prefix that sequence `i` shares with the previous one, and `new_tokens[i]`
    is the rest of its length.
    """
    num_sequences = len(new_tokens)
    new_tokens_before = np.concatenate([[0], new_tokens.cumsum()])
    # For the first `stop` sequences: the least cost of the cuts, and where the last slice then starts.
    best_cost = np.zeros(num_sequences + 1, np.int64)
    best_start = [0] * (num_sequences + 1)
    earliest_start = 0
    for stop in range(1, num_sequences + 1):
        while earliest_start < stop - 1:
            tree_tokens = shared_tokens[earliest_start] + new_tokens_before[stop] - new_tokens_before[earliest_start]
            if tree_tokens <= max_tokens:
                break
            earliest_start += 1
        cost_by_start = best_cost[earliest_start:stop] + shared_tokens[earliest_start:stop]
        best_start[stop] = earliest_start + int(cost_by_start.argmin())
        best_cost[stop] = cost_by_start.min() + _MICRO_BATCH_COST

    slices = []
    stop = num_sequences
    while stop:
        slices.append(slice(best_start[stop], stop))
        stop = best_start[stop]
    return slices[::-1]
