"""Attention sinks on the fused kernels, against the formula in fp64."""

import numpy as np
import pytest
import torch
from support.decoding import assert_logprobs_match_reference, needs_gcc
from support.models import tiny_model
from support.reference import relative_error

from rollgrove.model.attention.interface import AttentionOptions
from rollgrove.model.attention.prefix_tree import build_prefix_tree
from rollgrove.model.attention.tree_attention import TreeLayout
from rollgrove.model.cpu.tree_attention import CpuTreeLayout
from rollgrove.model.cuda import flash_attention
from rollgrove.model.device import device_tuning
from rollgrove.rollout.builtin.cpu.decode import DecodeLayout


def plain_attention(tree, query, key, value, sinks, scale, window):
    visible = torch.zeros(len(query), len(query), dtype=torch.bool)
    for path in tree.paths:
        for depth, token in enumerate(path):
            visible[token, path[: depth + 1][-(window or len(query)) :]] = True
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    weights = (torch.einsum("qhd,khd->hqk", query, key) * scale).exp() * visible
    weights = weights / (weights.sum(-1, keepdim=True) + sinks.exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights, value)


@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize(
    ("layout", "device", "dtype", "tolerance"),
    [
        (TreeLayout, "cpu", torch.float32, 1e-5),
        pytest.param(CpuTreeLayout, "cpu", torch.float32, 1e-5, marks=needs_gcc),
        pytest.param(TreeLayout, "cuda", torch.float32, 1e-5, marks=pytest.mark.gpu),
        pytest.param(flash_attention.FlashTreeLayout, "cuda", torch.bfloat16, 1e-2, marks=pytest.mark.gpu),
    ],
)
def test_the_output_and_all_gradients(layout, device, dtype, tolerance, window, monkeypatch):
    monkeypatch.delattr(TreeLayout, "_attend_in_slices" if layout is TreeLayout else "attend")
    # Blocks with and without ancestors and branches, and several calls of FlashAttention.
    monkeypatch.setattr(device_tuning(torch.device(device)), "attention_block_tokens", 8)
    monkeypatch.setattr(flash_attention, "_MIN_GATHER_LIMIT", 1)
    tree = build_prefix_tree([np.r_[np.zeros(12, int), np.full(length, length)] for length in (1, 2, 3, 20)])
    random = torch.Generator().manual_seed(0)
    states = [torch.randn(len(tree.tokens), heads, 16, generator=random).to(dtype) for heads in (4, 2, 2, 4)]
    grad = states.pop()
    inputs = [*states, torch.tensor([-2.0, 0.5, 2.0, 4.0])]

    ours = [tensor.to(device, copy=True).requires_grad_() for tensor in inputs]
    output = layout(tree, torch.device(device)).attend(*ours[:3], AttentionOptions(0.3, window, None, ours[3]))
    actual = [output, *torch.autograd.grad(output, ours, grad.to(device))]
    plain = [tensor.double().requires_grad_() for tensor in inputs]
    output = plain_attention(tree, *plain, 0.3, window)
    expected = [output, *torch.autograd.grad(output, plain, grad.double())]
    for result, wanted in zip(actual, expected, strict=True):
        assert relative_error(result.detach().cpu().double(), wanted.detach()) < tolerance


@needs_gcc
def test_the_cpu_decodes_with_its_kernel(monkeypatch):
    monkeypatch.delattr(DecodeLayout, "_attend_in_torch")
    model = tiny_model("gpt-oss", head_dim=16)
    for layer in model.model.layers:
        layer.self_attn.sinks.detach().copy_(torch.tensor([-2.0, 0.5, 2.0, 200.0]))
    assert_logprobs_match_reference(model)
