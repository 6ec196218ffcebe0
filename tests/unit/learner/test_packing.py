import itertools

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.packing import prefixes, sequences

from rollgrove.learner.packing import pack_micro_batches
from rollgrove.model.attention.prefix_tree import build_prefix_tree
from rollgrove.model.attention.tree_attention import TreeLayout


def group(prompt_token, prompt_length, completions, completion_length):
    return [
        np.array([prompt_token] * prompt_length + [100 + completion] * completion_length)
        for completion in range(completions)
    ]


@given(sequences, st.integers(1, 60))
def test_packing_keeps_every_sequence_once_and_obeys_the_budget(sequences, budget):
    batches = pack_micro_batches(sequences, budget)
    assert sorted(itertools.chain(*batches)) == list(range(len(sequences)))
    for batch in batches:
        assert len(batch) == 1 or len(prefixes(sequences[index] for index in batch)) <= budget
    if len(prefixes(sequences)) <= budget:
        assert len(batches) == 1


def test_a_group_is_not_cut_when_it_fits_the_next_micro_batch():
    assert pack_micro_batches(group(1, 50, 4, 40) + group(2, 600, 8, 30), 1000) == [list(range(4)), list(range(4, 12))]


def test_seven_samples_with_room_for_three():
    assert sorted(map(len, pack_micro_batches(group(1, 10, 7, 5), 25))) == [1, 3, 3]


def test_attention_grows_linearly_with_the_samples():
    def scores_computed(completions):
        layout = TreeLayout(build_prefix_tree(group(1, 300, completions, 40)), torch.device("cpu"))
        return sum(len(block.queries) * len(block.keys) for block in layout._blocks)

    assert scores_computed(600) < 10 * scores_computed(60)
