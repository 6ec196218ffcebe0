"""The recurrent operations over a prefix tree, against one token at a time along each sequence."""

import numpy as np
import pytest
import torch
from support.reference import relative_error

from rollgrove.model.attention.prefix_tree import build_prefix_tree
from rollgrove.model.cpu import kernels
from rollgrove.model.recurrent.delta_rule import chunked_scan, delta_rule_step
from rollgrove.model.recurrent.interface import DeltaInputs
from rollgrove.model.recurrent.tree import TreeRecurrence

CPU = torch.device("cpu")
PROMPT = [0] * 70
# Forks inside a chunk and inside a convolution's window, branches of branches, a duplicate, a prefix and a second root.
SEQUENCES = [
    PROMPT + [1] * 75,
    [*PROMPT, 1, 2],
    PROMPT + [1, 2, 2, 3] + [4] * 9,
    [*PROMPT, 1, 2, 2, 5],
    [*PROMPT, 1, 2, 2, 5],
    PROMPT[:1] + [6] * 3,
    PROMPT[:33],
    [7],
]
TREE = build_prefix_tree([np.array(sequence) for sequence in SEQUENCES])


def random_inputs(tokens, value_size=5):
    """The first head hardly decays, and the last forgets everything at once."""
    torch.manual_seed(0)
    query, key = torch.nn.functional.normalize(torch.randn(2, tokens, 3, 4), dim=-1)
    log_decay = -torch.rand(tokens, 3) * torch.tensor([0.01, 1.0, 60.0])
    return DeltaInputs(query, key, torch.randn(tokens, 3, value_size), log_decay, torch.rand(tokens, 3))


def plain_step(state, query, key, value, log_decay, beta):
    state = state * log_decay.exp()[:, None, None]
    error = value - torch.einsum("hk,hkv->hv", key, state)
    state = state + torch.einsum("h,hk,hv->hkv", beta, key, error)
    return state, torch.einsum("hk,hkv->hv", query, state)


def plain_delta_rule(*inputs):
    states = {-1: torch.zeros(DeltaInputs(*inputs).state_shape)}
    outputs = []
    for token, (parent, *token_inputs) in enumerate(zip(TREE.parents(), *inputs, strict=True)):
        states[token], output = plain_step(states[parent], *token_inputs)
        outputs.append(output)
    return torch.stack(outputs)


def plain_convolution(inputs, weight):
    outputs = {}
    for path in TREE.paths:
        padded = torch.nn.functional.pad(inputs[path].T, (weight.shape[1] - 1, 0))
        outputs.update(zip(path, torch.conv1d(padded, weight[:, None], groups=len(weight)).T, strict=True))
    return torch.stack([outputs[token] for token in range(len(inputs))])


def assert_same_with_gradients(function, plain, inputs):
    inputs = [tensor.clone().requires_grad_() for tensor in inputs]
    actual = function(*inputs)
    expected = plain(*inputs)
    upstream = torch.randn_like(expected)
    gradients = zip(*(torch.autograd.grad(output, inputs, upstream) for output in (actual, expected)), strict=True)
    for ours, theirs in [(actual, expected), *gradients]:
        assert relative_error(ours.detach(), theirs.detach()) < 1e-5


def test_the_delta_rule():
    def ours(*inputs):
        return TreeRecurrence(TREE.segments, CPU).delta_rule(DeltaInputs(*inputs), chunked_scan)

    assert_same_with_gradients(ours, plain_delta_rule, random_inputs(len(TREE.tokens)))


@pytest.mark.parametrize("taps", [1, 3, 4])
def test_the_convolution(taps):
    inputs = torch.randn(len(TREE.tokens), 6), torch.randn(6, taps)
    assert_same_with_gradients(TreeRecurrence(TREE.segments, CPU).convolve, plain_convolution, inputs)


def test_completions_run_as_one_batch_wherever_they_part():
    tree = build_prefix_tree([np.array([0] * shared + [1] * 20) for shared in range(30, 36)])
    batches = []

    def scan(inputs, initial, packing):
        batches.append((len(initial), len(inputs.key)))
        return chunked_scan(inputs, initial, packing)

    TreeRecurrence(tree.segments, CPU).delta_rule(random_inputs(len(tree.tokens)), scan)
    assert batches == [(1, 30), *[(1, 1)] * 4, (6, 121)]


@pytest.mark.parametrize("step", [delta_rule_step, kernels.delta_rule_step])
def test_a_decode_step(step):
    if step is kernels.delta_rule_step and not kernels.library():
        pytest.skip("needs gcc")
    inputs = random_inputs(2, value_size=144)
    memory = torch.randn(2, 2, *inputs.state_shape)
    before = memory.clone()
    outputs = step(inputs, memory[:, 1])
    for row, row_inputs in enumerate(zip(*inputs, strict=True)):
        torch.testing.assert_close((memory[row, 1], outputs[row]), plain_step(before[row, 1], *row_inputs))
    assert torch.equal(memory[:, 0], before[:, 0])
