"""The fast paths against the plain implementation in reference.py."""

import numpy as np
import pytest
import reference
import torch
from parts import Operators, Recording, choose_policy, group_of, sample, uneven_groups
from reference import PlainTrainer, flat_weights, relative_error
from tiny import FAST, PLAIN, TOKENS, tiny_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from rollgrove import InputError
from rollgrove.model import head, kernels, linear, tree_attention
from rollgrove.model.policy import Scored, TreePolicy
from rollgrove.types import Request, Sampling


def score_for(family):
    # With LongRoPE, one pass over a whole sequence is not what the model computed while it generated.
    return reference.stepwise_logprobs if family == "longrope" else reference.logprobs


def pairs_of(groups):
    return [(group.prompt.tokens, reply.tokens) for group in groups for reply in group.trajectories]


def policy_logprobs(policy, pairs, temperature):
    sequences = [Scored(np.array([*p, *r]), np.arange(len(p), len(p) + len(r))) for p, r in pairs]
    return policy.logprobs(sequences, temperature)


@pytest.mark.parametrize("family", FAST | PLAIN)
def test_logprobs_and_the_choice_of_path(family):
    model, pairs = tiny_model(family), pairs_of(uneven_groups())
    policy, reason = choose_policy(model, torch.float32, 1000)
    if family in FAST:
        assert (type(policy), reason) == (TreePolicy, None)
    else:
        assert reason and PLAIN[family][2] in reason
    expected = torch.cat(score_for(family)(model, pairs, 0.7))
    assert (policy_logprobs(policy, pairs, 0.7) - expected).abs().max() < 1e-4


@pytest.mark.parametrize("family", FAST | PLAIN)
def test_gradient(family):
    model, groups = tiny_model(family), uneven_groups()
    plain = PlainTrainer(model, temperature=0.7, score=score_for(family))
    ours = Recording(model, {"rollout.temperature": 0.7})
    plain.step([groups], 1e-3)
    metrics = ours.step([groups])
    assert relative_error(ours.gradients[0], plain.gradients[0]) < 1e-5
    assert metrics["grad_norm"] == pytest.approx(float(plain.gradients[0].norm()), rel=1e-5)
    assert metrics["samples/skipped"] == 3


@pytest.mark.parametrize("family", FAST | PLAIN)
def test_sampler_logprobs(family):
    model, sampling = tiny_model(family), Sampling(14, temperature=0.8)
    requests = [Request(group.prompt.tokens, 5, sampling, (number,)) for number, group in enumerate(uneven_groups())]
    groups = sample(model, requests, cache_tokens=170, stop_ids=(0, 5), prefill_tokens=16)
    pairs = [(request.tokens, reply.tokens) for request, group in zip(requests, groups, strict=True) for reply in group]
    reported = torch.tensor([logprob for group in groups for reply in group for logprob in reply.logprobs])
    assert len({len(reply) for _, reply in pairs}) > 2
    assert (reported - torch.cat(score_for(family)(model, pairs, 0.8))).abs().max() < 1e-4


@pytest.mark.parametrize("budget", [1, 12, 20, 33, 64, 10_000])
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("family", ["llama-tied", "gemma2", "gpt2"])
def test_gradient_does_not_depend_on_the_micro_batch(family, budget, recompute):
    model, groups = tiny_model(family), uneven_groups()
    plain, ours = PlainTrainer(model), Recording(model, budget=budget, recompute=recompute)
    plain.step([groups], 1e-3)
    ours.step([groups])
    assert relative_error(ours.gradients[0], plain.gradients[0]) < 1e-5


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2"])
def test_long_branches_and_many_chunks_of_logits(family, device, monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, device, 100 * len(TOKENS))
    monkeypatch.setitem(tree_attention.BLOCK_TOKENS, device, 128)
    tokens = np.random.default_rng(0).integers(len(TOKENS), size=(7, 300)).tolist()
    replies = [tokens[1], tokens[1][:150] + tokens[2][:140], tokens[3][:5], tokens[4][:60], tokens[5][:60], tokens[6]]
    groups = [group_of(tokens[0][:200], replies, [0.0, 1.0, 2.0, 3.0, 4.0, 9.0])]
    model = tiny_model(family).to(device)
    plain, ours = PlainTrainer(model), Recording(model, budget=2000)
    plain.step([groups], 1e-3)
    ours.step([groups])
    assert relative_error(ours.gradients[0], plain.gradients[0]) < 1e-5


@pytest.mark.parametrize("library", ["kernels", "default", "onednn"])
@pytest.mark.parametrize(
    ("family", "recompute"),
    [("llama-tied", False), ("qwen2", True), ("phi", False), ("gemma2", False), ("qwen3-moe", True)],
)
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
    (replies,) = sample(model, [Request([4, 5, 6], 8, Sampling(12), (0,))])
    expected = torch.cat(reference.logprobs(model, [([4, 5, 6], reply.tokens) for reply in replies]))
    assert [logprob for reply in replies for logprob in reply.logprobs] == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("hint", [None, 1.0, 0.3])
@pytest.mark.parametrize("family", ["gemma2", "phi", "llama-tied"])
def test_a_hint_of_the_slopes_saves_a_sweep_and_a_wrong_one_changes_nothing(family, hint, monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 7 * len(TOKENS))
    model, pairs, sweeps, run = tiny_model(family), pairs_of(uneven_groups()), [], head._Sweep.run
    expected = torch.cat(reference.logprobs(model, pairs, 0.7))
    slopes = torch.randn(len(expected))
    expected.backward(slopes)
    wanted = reference.flat_gradient(model)
    model.zero_grad(set_to_none=family == "phi")
    monkeypatch.setattr(head._Sweep, "run", lambda *arguments: sweeps.append(1) or run(*arguments))
    sequences = [Scored(np.array([*p, *r]), np.arange(len(p), len(p) + len(r))) for p, r in pairs]
    policy, _ = choose_policy(model, torch.float32, 100)
    policy.logprobs(sequences, 0.7, False, hint and (lambda numbers, _: hint * slopes[None, numbers])).backward(slopes)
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
@pytest.mark.parametrize("family", ["llama-tied", "qwen3", "gemma2", "mixtral", "gpt2", "lfm2"])
def test_bf16_is_close_to_fp32(family, device):
    model, groups = tiny_model(family).to(device), uneven_groups()
    request = Request(groups[0].prompt.tokens, 8, Sampling(12), (0,))
    (replies,) = sample(model, [request], dtype=torch.bfloat16)
    expected = torch.cat(reference.logprobs(model, [(request.tokens, reply.tokens) for reply in replies])).cpu()
    assert 0 < (torch.tensor([p for reply in replies for p in reply.logprobs]) - expected).abs().mean() < 0.05
    plain, ours = PlainTrainer(model), Recording(model, {"algorithm.kl_coef": 0.1}, dtype=torch.bfloat16)
    plain.step([groups], 1e-3)
    assert ours.step([groups])["kl"] == 0
    assert ours.gradients[0].dtype == torch.float32
    assert 0 < relative_error(ours.gradients[0], plain.gradients[0]) < 0.2


def test_a_leak_between_samples_is_found_however_small():
    model = tiny_model()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output + 1e-9 * output.roll(1, dims=1).tril())
    assert "leak" in choose_policy(model, torch.float32, 100)[1]


def test_an_unknown_change_to_the_logits_is_found():
    model = tiny_model()
    model.lm_head.register_forward_hook(lambda _, __, logits: logits * 1.05)
    assert "differ" in choose_policy(model, torch.float32, 100)[1]


def test_an_output_layer_with_further_parameters_is_found_also_while_they_change_nothing():
    model = tiny_model()
    model.lm_head.scale = torch.nn.Parameter(torch.ones(()))
    model.lm_head.register_forward_hook(lambda layer, _, logits: logits * layer.scale)
    assert "further parameters" in choose_policy(model, torch.float32, 100)[1]


@pytest.mark.parametrize("family", ["phimoe", "longrope"])
def test_a_limit_that_the_run_never_reaches_keeps_the_fast_path(family):
    assert choose_policy(tiny_model(family), torch.float32, 13)[1] is None


def test_a_model_that_sees_the_future_is_refused():
    config = AutoConfig.for_model(
        "bert", vocab_size=30, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, initializer_range=0.3
    )
    with pytest.raises(InputError, match="see later tokens"):
        choose_policy(AutoModelForCausalLM.from_config(config), torch.float32, 100)


def test_multimodal_gemma_trains_its_text_model_alone():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=tiny_model("gemma3").config.to_dict(),
        vision_config=vision | {"image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    model, groups = AutoModelForImageTextToText.from_config(config).eval(), uneven_groups()
    tower = flat_weights(model.model.vision_tower)
    plain, ours = PlainTrainer(model), Recording(model, {"train.weight_decay": 0.5})
    plain.step([groups], 1e-3)
    ours.step([groups])
    assert ours.plain_reason is None
    assert relative_error(ours.gradients[0], plain.gradients[0]) < 1e-5
    assert torch.equal(tower, flat_weights(model.model.vision_tower))


def test_only_a_failure_in_the_models_own_code_chooses_the_plain_path(monkeypatch):
    def refuse_packed_input(_module, _arguments, keywords):
        if "layout" in keywords:
            raise ValueError("no packing here")

    model = tiny_model()
    model.model.layers[0].register_forward_pre_hook(refuse_packed_input, with_kwargs=True)
    assert "no packing here" in choose_policy(model, torch.float32, 100)[1]
    monkeypatch.setattr(tree_attention, "BLOCK_TOKENS", {})
    with pytest.raises(KeyError):
        choose_policy(tiny_model("gemma2"), torch.float32, 100)
