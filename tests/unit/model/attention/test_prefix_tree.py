from unittest import mock

import torch
from hypothesis import given
from hypothesis import strategies as st
from support.packing import prefixes, sequences

from rollgrove.model.attention.interface import AttentionOptions
from rollgrove.model.attention.prefix_tree import build_prefix_tree
from rollgrove.model.attention.tree_attention import TreeLayout
from rollgrove.model.device import device_tuning


@given(sequences)
def test_a_tree_holds_each_prefix_once(sequences):
    tree = build_prefix_tree(sequences)
    assert len(tree.tokens) == len(prefixes(sequences))
    for sequence, path in zip(sequences, tree.paths, strict=True):
        assert tree.tokens[path].tolist() == sequence.tolist()
        assert tree.positions[path].tolist() == list(range(len(sequence)))
        for depth, token in enumerate(path):
            assert [j for j in range(token + 1) if token < tree.ends[j]] == path[: depth + 1].tolist()


@given(sequences, st.integers(1, 20), st.none() | st.integers(1, 6))
def test_tree_attention_is_each_sequence_attending_to_itself(sequences, block_tokens, window):
    tree = build_prefix_tree(sequences)
    query, key, value = torch.randn(3, len(tree.tokens), 2, 3, generator=torch.Generator().manual_seed(0))
    with mock.patch.object(device_tuning(torch.device("cpu")), "attention_block_tokens", block_tokens):
        output = TreeLayout(tree, torch.device("cpu")).attend(query, key, value, AttentionOptions(0.5, window, None))
    for path in tree.paths:
        distance = torch.arange(len(path))[:, None] - torch.arange(len(path))
        scores = torch.einsum("qhd,khd->hqk", query[path], key[path]) * 0.5
        weights = scores.masked_fill((distance < 0) | (distance >= (window or 99)), -torch.inf).softmax(-1)
        torch.testing.assert_close(output[path], torch.einsum("hqk,khd->qhd", weights, value[path]))
