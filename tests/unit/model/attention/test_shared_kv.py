"""Gemma 4, whose last layers read the keys and values of earlier ones."""

import gc
import weakref

import pytest
import torch
from support.components import Recording, choose_policy, uneven_groups
from support.decoding import assert_logprobs_match_reference
from support.models import tiny_model
from support.parity import policy_logprobs
from support.reference import PlainTrainer, logprobs, relative_error
from support.vision_models import tiny_vlm

from rollgrove.model.activation_checkpointing import checkpoint_layers
from rollgrove.model.sizes import ModelSizes
from rollgrove.rollout.builtin.cpu.kv_cache import KVCache
from rollgrove.rollout.builtin.cuda.kv_cache import PagedKVCache

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("quick_kernels")
    return request.param


@pytest.mark.parametrize("device", DEVICES, indirect=True)
@pytest.mark.parametrize("family", ["gemma4", "gpt-oss"])
def test_the_gradient_over_split_groups_with_activation_checkpointing(family, device):
    model = tiny_model(family).to(device)
    groups = uneven_groups()[:2]
    plain = PlainTrainer(model)
    ours = Recording(model, budget=30, recompute=True)
    plain.step([groups], 1e-3)
    ours.step([groups])
    assert ours.fallback_reason is None
    assert relative_error(ours.gradients[0], plain.gradients[0]) < 1e-5


def test_a_checkpointed_pass_that_fails_before_its_backward_pass_frees_its_activations():
    """After running out of memory, the learner needs that memory for its retry."""
    policy, _ = choose_policy(tiny_model("gemma4"), torch.float32, 100)
    checkpoint_layers(policy.model, lambda: None)
    layer_inputs = []
    for layer in policy.model.model.layers:
        layer.register_forward_pre_hook(lambda _, inputs: layer_inputs.append(weakref.ref(inputs[0].untyped_storage())))
    assert policy_logprobs(policy, [([4, 5], [6, 7])], 1.0).requires_grad
    gc.collect()
    assert [storage() for storage in layer_inputs] == [None] * 4


@pytest.mark.parametrize("device", DEVICES, indirect=True)
def test_the_kv_cache_stores_shared_layers_once_as_planned(device, monkeypatch):
    caches = []
    cache_class = KVCache if device == "cpu" else PagedKVCache
    create = cache_class.__init__
    monkeypatch.setattr(cache_class, "__init__", lambda cache, *given: caches.append(cache) or create(cache, *given))
    # The layers that are read are not the first of their type.
    model = tiny_model("gemma4", num_hidden_layers=6, layer_types=["sliding_attention", "full_attention"] * 3)
    assert_logprobs_match_reference(model.to(device))
    layers = caches[-1].prompts if device == "cpu" else caches[-1].layers
    stored = sum(2 * layer.keys.shape[1] * layer.keys.shape[-1] for layer in layers)
    assert len(layers) == 4 and stored == ModelSizes.from_config(model.config).kv_width


@pytest.mark.parametrize("device", DEVICES, indirect=True)
def test_the_published_wrapper_caps_its_logits_on_the_fast_path(device):
    model = tiny_vlm("gemma4-vl").to(device)
    pairs = [([20, 21, 22, 23], [24, 25, 26]), ([20, 21, 22, 23], [24, 30])]
    policy, fallback_reason = choose_policy(model, torch.float32, 100)
    assert fallback_reason is None and (device == "cpu" or policy.features.fused_modules)
    assert (policy_logprobs(policy, pairs, 0.7) - torch.cat(logprobs(model, pairs, 0.7))).abs().max() < 1e-4
