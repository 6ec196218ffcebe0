"""The learner on a GPU, against tests/support/reference.py."""

import itertools

import numpy as np
import pytest
import torch
from support.components import Recording, choose_policy, uneven_groups
from support.models import FAST, TOKENS, tiny_model
from support.parity import pairs_of, policy_logprobs
from support.reference import PlainTrainer, logprobs, relative_error

from rollgrove.learner.worker import LearnerWorker
from rollgrove.model.cuda import flash_attention
from rollgrove.model.cuda.linear import MixedPrecisionLinear
from rollgrove.model.cuda.policy import CudaPolicy
from rollgrove.model.device import device_tuning

pytestmark = pytest.mark.gpu
BF16_ERROR = 0.06
"""The error of a bf16 gradient on the tiny models. Rounding can send a token to another expert, so MoEs get more."""


def with_random_norms(model):
    """Weights of 1 would hide a norm that forgets its weight."""
    for name, weight in model.named_parameters():
        if "norm" in name or "sinks" in name:
            weight.detach().add_(0.2 * torch.randn_like(weight))
    return model.cuda()


def gradient_error(model, settings=(), plain_options=None, **options):
    groups = uneven_groups()
    plain, ours = PlainTrainer(model, **(plain_options or {})), Recording(model, settings, **options)
    assert isinstance(ours.trainer.policy, CudaPolicy)
    plain.step([groups], 1e-3)
    ours.step([groups])
    return relative_error(ours.gradients[0], plain.gradients[0])


@pytest.mark.parametrize("family", FAST)
def test_logprobs_and_gradient_of_every_family_in_fp32(family):
    model, pairs = with_random_norms(tiny_model(family)), pairs_of(uneven_groups())
    policy = choose_policy(model, torch.float32, 1000)[0]
    assert policy.features.fused_modules == (family not in ("phi", "cohere", "gpt2", "qwen3.5", "lfm2"))
    with torch.no_grad():
        assert (policy_logprobs(policy, pairs, 0.7) - torch.cat(logprobs(model, pairs, 0.7))).abs().max() < 1e-4
    assert gradient_error(model, {"rollout.temperature": 0.7}, {"temperature": 0.7}) < 1e-5


@pytest.mark.parametrize("family", FAST)
def test_gradient_of_every_family_in_bf16(family, quick_kernels, monkeypatch):
    calls, apply = [], flash_attention._FlashAttention.apply
    monkeypatch.setattr(flash_attention._FlashAttention, "apply", lambda *given: calls.append(1) or apply(*given))
    error = gradient_error(with_random_norms(tiny_model(family)), dtype=torch.bfloat16)
    assert 0 < error < (0.2 if family in ("mixtral", "qwen3-moe", "gpt-oss", "gemma4-moe") else BF16_ERROR)
    assert len(calls) == {"gemma2": 0, "gemma4": 4, "qwen3.5": 1, "lfm2": 1}.get(family, 2)


@pytest.mark.parametrize(("budget", "recompute"), [(1000, False), (20, True)])
def test_bf16_through_the_triton_kernels_in_chunks_and_micro_batches(budget, recompute, monkeypatch):
    monkeypatch.setattr(device_tuning(torch.device("cuda")), "logits_per_chunk", 16 * len(TOKENS))
    model = with_random_norms(tiny_model("qwen3"))
    assert gradient_error(model, dtype=torch.bfloat16, budget=budget, recompute=recompute) < BF16_ERROR


def test_a_planted_wrong_mask_is_seen(quick_kernels, monkeypatch):
    monkeypatch.setattr(
        "rollgrove.model.attention.prefix_tree.PrefixTree.ancestors", lambda _, segment: np.arange(segment.start)
    )
    assert gradient_error(tiny_model().cuda(), dtype=torch.bfloat16) > 3 * BF16_ERROR


@pytest.mark.parametrize(
    "settings",
    [
        ["algorithm.entropy_coef=0.5"],
        ["algorithm.name=gspo", "algorithm.kl_coef=0.5"],
        ["algorithm.name=ppo", "critic.lr=0.01"],
        ["model.lora.rank=4", "algorithm.kl_coef=0.5"],
    ],
    ids=lambda settings: settings[0],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.12)], ids=["fp32", "bf16"])
def test_later_steps_match_the_cpu(settings, dtype, tolerance, quick_kernels):
    """The CPU's gradients for these settings are tested against plain implementations."""
    cpu, gpu = Recording(tiny_model("qwen2"), settings), Recording(tiny_model("qwen2").cuda(), settings, dtype=dtype)
    for _ in range(3):
        for learner in (cpu, gpu):
            learner.step([uneven_groups()], 0.01)
        assert relative_error(gpu.gradients[-1].cpu(), cpu.gradients[-1]) < tolerance
        for ours, plain in zip(gpu.critic_gradients[-1:], cpu.critic_gradients[-1:], strict=True):
            flat = (torch.cat([each.flatten().cpu() for each in by_name.values()]) for by_name in (ours, plain))
            assert relative_error(*flat) < tolerance
        # Adam turns rounding in a tiny gradient into a whole step, so both go on from the same weights.
        gpu.trainer.load_state(cpu.trainer.gather_state(dict.fromkeys(cpu.trainer.state_shapes(), torch.float32)))


def test_there_is_one_bf16_copy_which_follows_each_update_in_place(quick_kernels):
    learner, groups = Recording(tiny_model("qwen2").cuda(), dtype=torch.bfloat16), uneven_groups()
    learner.step([groups])
    policy = learner.trainer.policy
    layers = [module for module in policy.model.modules() if isinstance(module, MixedPrecisionLinear)]
    addresses, accumulate = [layer.weight_copy.data_ptr() for layer in layers], learner.trainer._accumulate_gradient

    def checked(*arguments):
        assert all(torch.equal(layer.weight_copy, layer.weight.bfloat16()) for layer in layers)
        return accumulate(*arguments)

    learner.trainer._accumulate_gradient = checked
    learner.step([groups[:2], groups[2:]], 0.01)
    assert [layer.weight_copy.data_ptr() for layer in layers] == addresses and policy.for_sampling() is policy
    storages = {layer.weight_copy.untyped_storage().data_ptr(): layer.weight_copy for layer in layers}
    held = sum(copy.untyped_storage().nbytes() for copy in storages.values())
    assert len(layers) == 2 * 7 + 1 and held == sum(2 * layer.weight.numel() for layer in layers)


def limit_memory(learner, fits):
    """Run out of memory in each pass of which `fits(tokens)` is false. With a gradient, that is halfway through it."""

    def fail(*_):
        raise torch.OutOfMemoryError("injected")

    def watch(_module, ids, output):
        if not fits(ids[0].numel()):
            output.register_hook(fail) if output.requires_grad else fail()

    for network in filter(None, (learner.trainer._actor, learner.trainer._critic)):
        network.policy.model.get_input_embeddings().register_forward_hook(watch)


def retrying(monkeypatch, settings=(), **options):
    notices, build = [], LearnerWorker.__init__
    with monkeypatch.context() as patch:
        patch.setattr(LearnerWorker, "__init__", lambda *given: build(*given, on_retry=notices.append))
        return Recording(tiny_model().cuda(), settings, **options), notices


@pytest.mark.parametrize("settings", [["algorithm.importance=truncate"], ["algorithm.name=ppo", "train.passes=2"]])
def test_running_out_of_memory_is_retried_with_the_same_gradient(settings, quick_kernels, monkeypatch):
    roomy, (tight, notices) = Recording(tiny_model().cuda(), settings), retrying(monkeypatch, settings)
    limit_memory(tight, lambda tokens: tokens <= 30)
    expected, metrics = (learner.step([uneven_groups()], lr=0) for learner in (roomy, tight))
    assert metrics == pytest.approx(expected, rel=1e-4, abs=1e-6)
    for actual, wanted in zip(tight.gradients, roomy.gradients, strict=True):
        assert relative_error(actual, wanted) < 1e-5
    assert notices and all("set train.micro_batch_tokens to" in notice for notice in notices)
    seen = len(notices)
    tight.step([uneven_groups()])
    assert len(notices) == seen


def test_a_retry_keeps_no_logprobs_of_the_failed_attempt(quick_kernels, monkeypatch):
    (learner, notices), passes, given = retrying(monkeypatch, budget=40), itertools.count(1), []
    limit_memory(learner, lambda _: next(passes) != 2)
    backward = learner.trainer._policy_backward
    learner.trainer._policy_backward = lambda *a, **k: given.append("old_logprobs" in a[1]) or backward(*a, **k)
    learner.step([uneven_groups()])
    assert len(notices) == 1 and len(given) > 3 and not any(given)


def test_a_single_sequence_is_retried_with_activation_checkpointing(quick_kernels, monkeypatch):
    roomy, (tight, notices) = Recording(tiny_model().cuda()), retrying(monkeypatch)
    limit_memory(tight, lambda _: any("activation_checkpointing=true" in notice for notice in notices))
    for learner in (roomy, tight):
        learner.step([uneven_groups()])
    assert relative_error(tight.gradients[0], roomy.gradients[0]) < 1e-5
    assert type(tight.trainer.policy.model.model.layers[0]).__name__ == "_CheckpointedLayer"


def test_when_nothing_helps_or_on_a_rank_it_is_an_error(quick_kernels, monkeypatch):
    alone, on_rank = retrying(monkeypatch)[0], Recording(tiny_model().cuda())
    passes = itertools.count()
    limit_memory(alone, lambda _: False)
    limit_memory(on_rank, lambda _: next(passes) > 0)
    for learner in (alone, on_rank):
        with pytest.raises(torch.OutOfMemoryError):
            learner.step([uneven_groups()])
