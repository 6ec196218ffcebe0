"""Decoding on a CPU: shared rows, and the compiled kernels."""

import logging

import numpy as np
import pytest
import torch
from support.components import Operators, Recording, choose_policy, group_of
from support.decoding import PROMPTS, assert_logprobs_match_reference, needs_gcc
from support.models import tiny_model, tiny_tokenizer

from rollgrove.model.cpu import kernels
from rollgrove.model.detokenizer import Detokenizer
from rollgrove.plan.budgets import MemoryBudgets, Workload
from rollgrove.rollout.builtin.cpu.engine import CpuEngine
from rollgrove.rollout.requests import RequestState
from rollgrove.types import GenerationRequest, SamplingParams


def started_engine(model, samples, sampling):
    engine = CpuEngine(
        choose_policy(model, torch.float32, 100)[0],
        MemoryBudgets(99, 9999, False),
        Workload(9, 40, samples, 3),
        samples,
    )
    detokenizer = Detokenizer(tiny_tokenizer(), frozenset())
    states = [
        RequestState(GenerationRequest(prompt, samples, sampling, (n,)), detokenizer)
        for n, prompt in enumerate(PROMPTS)
    ]
    engine.step(states, 0)
    return engine, states


@pytest.fixture
def without_kernels(monkeypatch):
    monkeypatch.setattr(kernels, "library", lambda: None)


def test_each_distinct_prefix_is_computed_once():
    model, input_sizes = tiny_model(), []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: input_sizes.append(ids[0].numel()))
    engine, states = started_engine(model, 12, SamplingParams(8, 0.2))
    input_sizes.clear()
    while states[0].unfinished:
        engine.step([], 0)
    prefixes = {
        (state, *sample.trajectory.tokens[:size])
        for state in states
        for sample in state.samples
        for size in range(1, 8)
    }
    assert sum(input_sizes) == len(prefixes) < 3 * 12 * 7 * 0.9


@pytest.mark.parametrize("cache_tokens", [500, 10_000])
@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gpt-oss"])
@pytest.mark.slow
def test_branches_split_correctly_without_the_kernels(family, cache_tokens, without_kernels):
    assert_logprobs_match_reference(tiny_model(family), cache_tokens=cache_tokens)


@needs_gcc
@pytest.mark.parametrize(("family", "head_size"), [("llama", 64), ("qwen3", 112), ("gemma2", 16), ("mistral", 128)])
def test_branches_split_correctly_with_the_kernels(family, head_size, monkeypatch):
    calls, attend = [], kernels.decode_attention
    monkeypatch.setattr(kernels, "decode_attention", lambda *arguments: calls.append(1) or attend(*arguments))
    assert_logprobs_match_reference(tiny_model(family, head_dim=head_size, initializer_range=0.1), cache_tokens=900)
    assert calls


def test_a_compiler_that_fails_leaves_the_work_to_torch(monkeypatch, caplog):
    caplog.set_level(logging.INFO, kernels.__name__)
    monkeypatch.setattr(kernels, "FLAGS", ("--no-such-flag",))
    assert kernels.library.__wrapped__() is None
    assert "using torch instead" in caplog.text


def test_reads_from_the_device_do_not_grow_with_layers_or_samples(without_kernels):
    def reads(layers, samples):
        model = tiny_model(num_hidden_layers=layers)
        learner, (engine, _) = Recording(model), started_engine(model, samples, SamplingParams(9))
        completions = np.random.default_rng(0).integers(20, size=(samples, 5)).tolist()
        with Operators() as used:
            engine.step([], 0)
            learner.step([[group_of([1, 2], completions, list(map(float, range(samples))))]])
        return sum(any(s in name for s in (".item", "local_scalar", "nonzero")) for name, _ in used.calls)

    assert reads(2, 3) == reads(4, 12) > 0
