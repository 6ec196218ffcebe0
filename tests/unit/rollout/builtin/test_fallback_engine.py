"""Batches of several requests on the fallback path, and the probe that allows them."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support.components import choose_policy
from support.models import tiny_model, tiny_tokenizer
from support.reference import flat_weights, logprobs
from transformers import AutoConfig, AutoModelForCausalLM

from rollgrove import InputError
from rollgrove.model.detokenizer import Detokenizer
from rollgrove.model.fallback_policy import Decoding
from rollgrove.model.policy import TargetSequence
from rollgrove.plan.budgets import MemoryBudgets, Workload
from rollgrove.rollout.builtin.fallback_engine import FallbackEngine
from rollgrove.rollout.requests import RequestState
from rollgrove.types import GenerationRequest, SamplingParams

NEVER_STOPS = Detokenizer(tiny_tokenizer(), frozenset())


def request(length, new_tokens=4, samples=1, seed=0, **options):
    tokens = [4 + (3 * position + seed) % 17 for position in range(length)]
    return GenerationRequest(tokens, samples, SamplingParams(new_tokens), (length, seed), **options)


MIXED = [request(9, 6, samples=2), request(2, 3), request(9, 2, seed=1), request(5, 7)]


def policy_of(model, dtype=torch.float32):
    policy, reason = choose_policy(model, dtype, 1000)
    assert reason
    return policy


def run(policy, requests, cache_tokens=10_000, longest_sequence=40, after_step=lambda engine: None):
    """Return each request's trajectories, and the shape of the input of each forward pass."""
    shapes = []
    hook = policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: shapes.append(ids[0].shape))
    workload = Workload(20, 20, 1, len(requests), sequence_limit=longest_sequence)
    engine = FallbackEngine(policy, MemoryBudgets(1000, cache_tokens, False), workload, None)
    arrivals = states = [RequestState(each, NEVER_STOPS) for each in requests]
    while any(state.unfinished for state in states):
        engine.step(arrivals, 0)
        after_step(engine)
        arrivals = []
    hook.remove()
    return [[sample.trajectory for sample in state.samples] for state in states], shapes


def largest_error(model, requests, groups):
    pairs = [(each.tokens, sample.tokens) for each, group in zip(requests, groups, strict=True) for sample in group]
    reported = torch.tensor([logprob for group in groups for sample in group for logprob in sample.logprobs])
    return (reported - torch.cat(logprobs(model, pairs))).abs().max()


def tokens_of(groups):
    return [[sample.tokens for sample in group] for group in groups]


@pytest.mark.parametrize("family", ["mamba", "bloom", "phimoe"])
def test_requests_share_a_batch_and_get_the_samples_that_they_get_alone(family):
    model = tiny_model(family)
    policy = policy_of(model)
    groups, shapes = run(policy, MIXED)
    alone, _ = run(replace(policy, decoding=Decoding()), MIXED)
    assert tokens_of(groups) == tokens_of(alone) and largest_error(model, MIXED, groups) < 1e-4
    # The group's prompt is prefilled once, and finished samples leave.
    assert shapes == [(4, 9), (5, 1), (4, 1), (3, 1), (3, 1), (3, 1), (1, 1)]


def test_padding_is_finite_in_bf16():
    model = tiny_model("phimoe", num_local_experts=2)
    groups, shapes = run(policy_of(model, torch.bfloat16), MIXED)
    assert shapes[0] == (4, 9) and largest_error(model, MIXED, groups) < 0.3


def test_a_model_that_reads_its_padding_batches_only_equal_lengths():
    model = tiny_model("mamba")
    model.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | {"attention_mask": None}), with_kwargs=True)
    groups, shapes = run(policy_of(model), MIXED)
    assert [shape for shape in shapes if shape[1] > 1] == [(2, 9), (1, 2), (1, 5)]
    assert largest_error(model, MIXED, groups) < 1e-4


def test_a_model_that_mixes_the_rows_of_a_batch_samples_one_at_a_time():
    model = tiny_model("mamba")
    model.get_input_embeddings().register_forward_hook(lambda _, __, output: output + output.mean(0))
    policy = policy_of(model)
    assert policy.decoding.cache_name and {rows for rows, _ in run(policy, MIXED)[1]} == {1}


def test_finished_rows_stay_in_a_cache_that_cannot_remove_them(monkeypatch):
    monkeypatch.setattr("transformers.Cache.reorder_cache", lambda *_: None)
    model = tiny_model("bloom")
    groups, shapes = run(policy_of(model), MIXED)
    assert shapes == [(5, 9), *[(5, 1)] * 6] and largest_error(model, MIXED, groups) < 1e-4


def test_longrope_is_never_padded_since_a_long_row_would_switch_the_others():
    assert policy_of(tiny_model("longrope")).decoding.padding is None


def stock_model(model_type, **settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, vocab_size=30, hidden_size=16, num_hidden_layers=2, **settings)
    return AutoModelForCausalLM.from_config(config).eval()


def test_a_cache_is_not_used_if_it_has_a_window_that_the_forward_pass_lacks():
    model = stock_model("moshi", num_attention_heads=2, ffn_dim=16, sliding_window=13, initializer_range=0.3)
    requests = [request(12, 8)]
    assert largest_error(model, requests, run(policy_of(model), requests)[0]) < 1e-4


def test_rwkv_does_not_rescale_the_trained_weights():
    model = stock_model("rwkv", rescale_every=1)
    before = flat_weights(model)
    run(policy_of(model), MIXED)
    assert flat_weights(model).equal(before)


@pytest.mark.parametrize("lowest", [torch.finfo(torch.float32).min, -torch.inf])
def test_a_model_that_bans_a_token_takes_the_fallback_path_and_has_a_finite_entropy(lowest):
    model = tiny_model()
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, torch.tensor([3]), lowest))
    sequence = TargetSequence(np.array([4, 5, 6]), np.array([1, 2]))
    assert policy_of(model).logprobs([sequence], 0.5, entropy=True).isfinite().all()


def test_a_model_without_a_backward_pass_is_refused():
    def fail(_gradient):
        raise AssertionError("call model.train() first")

    def fail_in_backward(_module, _inputs, output):
        if output.requires_grad:
            output.register_hook(fail)

    model = tiny_model("mamba")
    model.lm_head.register_forward_hook(fail_in_backward)
    with pytest.raises(InputError, match=r"backward pass fails.*call model.train"):
        policy_of(model)


def test_padding_does_not_make_a_batch_longer_than_the_longest_sequence():
    model = tiny_model("bloom")
    requests = [request(10, 2), request(2, 10)]
    groups, shapes = run(policy_of(model), requests, longest_sequence=12)
    assert [shape for shape in shapes if shape[1] > 1] == [(2, 10), (1, 5)]
    assert largest_error(model, requests, groups) < 1e-4


def test_a_batch_has_the_urgent_request_and_those_of_the_nearest_length():
    requests = [request(3), request(12), request(4), request(11, high_priority=True)]
    _, shapes = run(policy_of(tiny_model("bloom")), requests, cache_tokens=90)
    assert [shape for shape in shapes if shape[1] > 1] == [(2, 12), (2, 4)]


def test_a_large_recurrent_state_makes_the_batches_smaller():
    requests = [request(3, 1, seed=seed) for seed in range(8)]
    rows = [run(policy_of(tiny_model("mamba", state_size=size)), requests, 400)[1][0][0] for size in (4, 128)]
    assert rows == [8, 2]


def test_new_weights_continue_the_running_samples():
    policy = policy_of(tiny_model("mamba"))
    groups, _ = run(policy, MIXED, after_step=FallbackEngine.weights_changed)
    assert tokens_of(groups) == tokens_of(run(policy, MIXED)[0])
