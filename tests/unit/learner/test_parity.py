"""The fast paths against the plain implementation in reference.py."""

import numpy as np
import pytest
import torch
from support import reference
from support.components import Operators, Recording, choose_policy, group_of, sample, uneven_groups
from support.models import FALLBACK, FAST, TOKENS, tiny_model
from support.parity import pairs_of, score_for
from support.reference import PlainTrainer, flat_weights, relative_error

from rollgrove.model.cpu import kernels, linear
from rollgrove.model.cpu import lm_head as cpu_lm_head
from rollgrove.model.device import device_tuning
from rollgrove.model.policy import TargetSequence
from rollgrove.types import GenerationRequest, SamplingParams


@pytest.mark.parametrize("family", FAST | FALLBACK)
def test_gradient(family):
    model, groups = tiny_model(family), uneven_groups()
    plain = PlainTrainer(model, temperature=0.7, score=score_for(family))
    ours = Recording(model, {"rollout.temperature": 0.7})
    plain.step([groups], 1e-3)
    metrics = ours.step([groups])
    assert relative_error(ours.gradients[0], plain.gradients[0]) < 1e-5
    assert metrics["grad_norm"] == pytest.approx(float(plain.gradients[0].norm()), rel=1e-5)
    assert metrics["samples/skipped"] == 3


@pytest.mark.parametrize("budget", [1, 12, 20, 33, 64, 10_000])
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("family", ["llama-tied", "gemma2", "gpt2"])
@pytest.mark.slow
def test_gradient_does_not_depend_on_the_micro_batch(family, budget, recompute):
    model, groups = tiny_model(family), uneven_groups()
    plain, ours = PlainTrainer(model), Recording(model, budget=budget, recompute=recompute)
    plain.step([groups], 1e-3)
    ours.step([groups])
    assert relative_error(ours.gradients[0], plain.gradients[0]) < 1e-5


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2"])
def test_long_branches_and_many_chunks_of_logits(family, device, monkeypatch):
    monkeypatch.setattr(device_tuning(torch.device(device)), "logits_per_chunk", 100 * len(TOKENS))
    monkeypatch.setattr(device_tuning(torch.device(device)), "attention_block_tokens", 128)
    tokens = np.random.default_rng(0).integers(len(TOKENS), size=(7, 300)).tolist()
    completions = [
        tokens[1],
        tokens[1][:150] + tokens[2][:140],
        tokens[3][:5],
        tokens[4][:60],
        tokens[5][:60],
        tokens[6],
    ]
    groups = [group_of(tokens[0][:200], completions, [0.0, 1.0, 2.0, 3.0, 4.0, 9.0])]
    model = tiny_model(family).to(device)
    plain, ours = PlainTrainer(model), Recording(model, budget=2000)
    plain.step([groups], 1e-3)
    ours.step([groups])
    assert relative_error(ours.gradients[0], plain.gradients[0]) < 1e-5


@pytest.mark.parametrize("library", ["kernels", "default", "onednn"])
@pytest.mark.parametrize(
    ("family", "recompute"),
    [("llama-tied", False), ("qwen2", True), ("phi", False), ("gemma2", False), ("qwen3-moe", True), ("gemma4", False)],
)
@pytest.mark.slow
def test_each_way_to_multiply_on_a_cpu(family, recompute, library, monkeypatch):
    if library == "onednn" and not torch.backends.mkldnn.is_available():
        pytest.skip("needs oneDNN")
    monkeypatch.setattr(linear, "MIN_WEIGHTS", 1)
    monkeypatch.setattr(linear, "ONEDNN", library == "onednn")
    if library != "kernels":
        monkeypatch.setattr(kernels, "library", lambda: None)
    model, groups = tiny_model(family), uneven_groups()
    plain, ours = PlainTrainer(model, kl_coef=0.1), Recording(model, {"algorithm.kl_coef": 0.1}, recompute=recompute)
    plain.step([groups], 1e-2)
    with Operators() as used:
        ours.step([groups], 1e-2)
    assert any("_linear_pointwise" in name for name, *_ in used.calls) == (library == "onednn")
    assert relative_error(ours.gradients[0], plain.gradients[0]) < 1e-5
    (completions,) = sample(model, [GenerationRequest([4, 5, 6], 8, SamplingParams(12), (0,))])
    expected = torch.cat(reference.logprobs(model, [([4, 5, 6], completion.tokens) for completion in completions]))
    assert [logprob for completion in completions for logprob in completion.logprobs] == pytest.approx(
        expected.tolist(), abs=1e-4
    )


@pytest.mark.parametrize("hint", [None, 1.0, 0.3])
@pytest.mark.parametrize("family", ["gemma2", "phi", "llama-tied"])
def test_a_gradient_hint_saves_a_pass_over_the_logits_and_a_wrong_one_changes_nothing(family, hint, monkeypatch):
    monkeypatch.setattr(device_tuning(torch.device("cpu")), "logits_per_chunk", 7 * len(TOKENS))
    model, pairs, sweeps, run = tiny_model(family), pairs_of(uneven_groups()), [], cpu_lm_head._LogitsPass.run
    expected = torch.cat(reference.logprobs(model, pairs, 0.7))
    token_grad_fn = torch.randn(len(expected))
    expected.backward(token_grad_fn)
    wanted = reference.flat_gradient(model)
    model.zero_grad(set_to_none=family == "phi")
    monkeypatch.setattr(cpu_lm_head._LogitsPass, "run", lambda *arguments: sweeps.append(1) or run(*arguments))
    sequences = [TargetSequence(np.array([*p, *r]), np.arange(len(p), len(p) + len(r))) for p, r in pairs]
    policy, _ = choose_policy(model, torch.float32, 100)
    policy.logprobs(sequences, 0.7, False, hint and (lambda numbers, _: hint * token_grad_fn[None, numbers])).backward(
        token_grad_fn
    )
    assert relative_error(reference.flat_gradient(model), wanted) < 1e-5 and len(sweeps) == (1 if hint == 1 else 2)


def test_tokens_outside_the_loss_mask_are_context_only():
    model, groups = tiny_model(), uneven_groups()
    groups[0].trajectories[3].loss_mask[4:9] = [False] * 5
    groups[0].trajectories[2].loss_mask[-3:] = [False] * 3
    groups[1].trajectories[2].loss_mask[:] = [False] * 4
    plain, ours = PlainTrainer(model), Recording(model)
    plain.step([groups], 1e-3)
    ours.step([groups])
    assert relative_error(ours.gradients[0], plain.gradients[0]) < 1e-5


@pytest.mark.parametrize("budget", [1, 1000])
def test_several_updates_with_kl_and_clipping(budget):
    model, groups = tiny_model(), uneven_groups()
    plain = PlainTrainer(model, kl_coef=0.3, clip=(0.1, 0.15))
    settings = {"algorithm.kl_coef": 0.3, "algorithm.clip_low": 0.1, "algorithm.clip_high": 0.15}
    ours = Recording(model, settings, budget=budget)
    updates = [groups[:2], groups[2:3], groups[3:]]
    plain.step(updates, 3e-3)
    # Adam turns rounding in a tiny gradient into a whole step, so both sides take the same steps.
    replay, step = PlainTrainer(model), ours.trainer.optimizer.step

    def follow(lr):
        norm = step(lr)
        torch.nn.utils.vector_to_parameters(plain.gradients[len(ours.gradients) - 1], gradients)
        for weight, gradient in zip(replay.model.parameters(), gradients, strict=True):
            weight.grad = gradient.clone()
        torch.nn.utils.clip_grad_norm_(replay.model.parameters(), 1.0)
        replay.optimizer.param_groups[0]["lr"] = lr
        replay.optimizer.step()
        model.load_state_dict(replay.model.state_dict())
        return norm

    gradients = [torch.zeros_like(weight) for weight in model.parameters()]
    ours.trainer.optimizer.step = follow
    metrics = ours.step(updates, 3e-3)
    assert metrics["clip_fraction"] > 0 and metrics["kl"] > 0 and metrics["samples/skipped"] == 0
    for actual, expected in zip(ours.gradients, plain.gradients, strict=True):
        assert relative_error(actual, expected) < 1e-5


def test_an_update_of_skipped_samples_still_applies_momentum_and_decay():
    model, groups = tiny_model(), uneven_groups()
    start = flat_weights(model)
    plain = PlainTrainer(model, weight_decay=0.1, betas=(0.8, 0.9), max_norm=0.5)
    ours = Recording(model, {"train.weight_decay": 0.1, "train.betas": [0.8, 0.9], "train.max_grad_norm": 0.5})
    for some in (groups[:2], groups[2:3], groups[3:]):
        before = flat_weights(model)
        plain.step([some], 1e-3)
        ours.step([some], 1e-3)
        assert not torch.equal(before, flat_weights(model))
    assert not ours.gradients[1].any()
    assert relative_error(flat_weights(model) - start, flat_weights(plain.model) - start) < 1e-3


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["llama-tied", "qwen3", "gemma2", "mixtral", "gpt2", "olmo-hybrid"])
def test_bf16_is_close_to_fp32(family, device):
    model, groups = tiny_model(family).to(device), uneven_groups()
    request = GenerationRequest(groups[0].prompt.tokens, 8, SamplingParams(12), (0,))
    (completions,) = sample(model, [request], dtype=torch.bfloat16)
    expected = torch.cat(
        reference.logprobs(model, [(request.tokens, completion.tokens) for completion in completions])
    ).cpu()
    assert (
        0
        < (torch.tensor([p for completion in completions for p in completion.logprobs]) - expected).abs().mean()
        < 0.05
    )
    plain, ours = PlainTrainer(model), Recording(model, {"algorithm.kl_coef": 0.1}, dtype=torch.bfloat16)
    plain.step([groups], 1e-3)
    assert ours.step([groups])["kl"] == 0
    assert ours.gradients[0].dtype == torch.float32
    assert 0 < relative_error(ours.gradients[0], plain.gradients[0]) < 0.2
