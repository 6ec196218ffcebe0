import itertools
from unittest import mock

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from rollgrove.learner.packing import pack
from rollgrove.model import tree_attention
from rollgrove.model.attention import LayerOptions
from rollgrove.model.forest import build_forest
from rollgrove.model.tree_attention import TreeLayout

# Few distinct tokens make for many shared prefixes; one above 255 checks the sorting by bytes.
sequences = st.lists(
    st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=12).map(np.array), min_size=1, max_size=14
)


def prefixes(some):
    return {tuple(sequence[:length]) for sequence in some for length in range(1, len(sequence) + 1)}


def group(prompt_token, prompt_length, replies, reply_length):
    return [np.array([prompt_token] * prompt_length + [100 + reply] * reply_length) for reply in range(replies)]


@given(sequences)
def test_a_forest_holds_each_prefix_once(sequences):
    forest = build_forest(sequences)
    assert len(forest.tokens) == len(prefixes(sequences))
    for sequence, path in zip(sequences, forest.paths, strict=True):
        assert forest.tokens[path].tolist() == sequence.tolist()
        assert forest.positions[path].tolist() == list(range(len(sequence)))
        for depth, token in enumerate(path):
            assert [j for j in range(token + 1) if token < forest.ends[j]] == path[: depth + 1].tolist()


@given(sequences, st.integers(1, 20), st.none() | st.integers(1, 6))
def test_tree_attention_is_each_sequence_attending_to_itself(sequences, block_tokens, window):
    forest = build_forest(sequences)
    query, key, value = torch.randn(3, len(forest.tokens), 2, 3, generator=torch.Generator().manual_seed(0))
    with mock.patch.dict(tree_attention.BLOCK_TOKENS, cpu=block_tokens):
        output = TreeLayout(forest, torch.device("cpu")).attend(query, key, value, LayerOptions(0.5, window, None))
    for path in forest.paths:
        distance = torch.arange(len(path))[:, None] - torch.arange(len(path))
        scores = torch.einsum("qhd,khd->hqk", query[path], key[path]) * 0.5
        weights = scores.masked_fill((distance < 0) | (distance >= (window or 99)), -torch.inf).softmax(-1)
        torch.testing.assert_close(output[path], torch.einsum("hqk,khd->qhd", weights, value[path]))


@given(sequences, st.integers(1, 60))
def test_packing_keeps_every_sequence_once_and_obeys_the_budget(sequences, budget):
    batches = pack(sequences, budget)
    assert sorted(itertools.chain(*batches)) == list(range(len(sequences)))
    for batch in batches:
        assert len(batch) == 1 or len(prefixes(sequences[index] for index in batch)) <= budget
    if len(prefixes(sequences)) <= budget:
        assert len(batches) == 1


def test_a_group_is_not_cut_when_it_fits_the_next_micro_batch():
    assert pack(group(1, 50, 4, 40) + group(2, 600, 8, 30), 1000) == [list(range(4)), list(range(4, 12))]


def test_seven_samples_with_room_for_three():
    assert sorted(map(len, pack(group(1, 10, 7, 5), 25))) == [1, 3, 3]


def test_attention_grows_linearly_with_the_samples():
    def scores_computed(replies):
        layout = TreeLayout(build_forest(group(1, 300, replies, 40)), torch.device("cpu"))
        return sum(len(block.queries) * len(block.keys) for block in layout._blocks)

    assert scores_computed(600) < 10 * scores_computed(60)
