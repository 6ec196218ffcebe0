"""The C kernels against references formulas in fp64, at each processor's vector width."""

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.decoding import assert_logprobs_match_reference, needs_gcc
from support.models import tiny_model

from rollgrove.model.attention.interface import AttentionOptions
from rollgrove.model.attention.prefix_tree import build_prefix_tree
from rollgrove.model.cpu import kernels
from rollgrove.model.cpu.tree_attention import CpuTreeLayout

pytestmark = needs_gcc
# Runs of one token, so that long stretches are shared.
runs = st.lists(st.tuples(st.integers(0, 2), st.integers(1, 70)), min_size=1, max_size=4)


@pytest.fixture(scope="module", params=[4, 8, 16], autouse=True)
def lanes(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "FLAGS", (*kernels.FLAGS, f"-DLANES={request.param}"))
        compiled = kernels.library.__wrapped__()
        patch.setattr(kernels, "library", lambda: compiled)
        assert compiled.lanes() == request.param
        yield request.param


@pytest.mark.slow
def test_matmul():
    for rows, outputs, depth in [(0, 3, 5), (1, 1, 1), (7, 13, 33), (17, 6, 16), (33, 100, 70), (70, 7, 257)]:
        inputs, weight = torch.randn(rows, depth), torch.randn(outputs, depth)
        result = kernels.matmul(inputs, weight)
        assert torch.allclose(result.double(), inputs.double() @ weight.double().T, atol=1e-4)
        assert torch.equal(kernels.matmul(inputs[-1:], weight), result[-1:])


def test_decoding():
    assert_logprobs_match_reference(tiny_model("qwen3"))


@settings(max_examples=40, deadline=None)
@example([[(0, 1)]], None, (1, 1), (1, 1), 1)
@given(
    st.lists(runs, min_size=1, max_size=6),
    st.none() | st.integers(1, 100),
    st.sampled_from([(1, 1), (3, 3), (2, 7)]),
    st.sampled_from([(1, 1), (3, 2), (4, 5)]),
    st.sampled_from([1, 8]),
)
@pytest.mark.slow
def test_tree_attention_and_its_gradients(lanes, sequences, window, heads, widths, sharpness):
    tree = build_prefix_tree([np.repeat(*zip(*sequence, strict=True)) for sequence in sequences])
    (key_heads, group), tokens, random = heads, len(tree.tokens), torch.Generator().manual_seed(0)
    shapes = [(key_heads * group, widths[0]), (key_heads, widths[0]), (key_heads, widths[1])]
    states = [torch.randn(tokens, count, width * lanes, generator=random).requires_grad_() for count, width in shapes]
    scale = sharpness * states[0].shape[2] ** -0.5
    output = CpuTreeLayout(tree, torch.device("cpu")).attend(*states, AttentionOptions(scale, window, None))
    assert "Kernel" in output.grad_fn.name()

    visible = torch.zeros(tokens, tokens, dtype=torch.bool)
    for path in tree.paths:
        for depth, token in enumerate(path):
            visible[token, path[: depth + 1][-(window or tokens) :]] = True
    key, value = (tensor.double().repeat_interleave(group, 1) for tensor in states[1:])
    scores = torch.einsum("qhd,khd->hqk", states[0].double(), key) * scale
    expected = torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), value)
    grad = torch.randn(output.shape, generator=random)
    ours, references = ([tensor, *torch.autograd.grad(tensor, states, grad)] for tensor in (output, expected))
    for actual, reference in zip(ours, references, strict=True):
        assert (actual - reference).norm() <= 1e-5 * max(reference.norm(), grad.norm())
