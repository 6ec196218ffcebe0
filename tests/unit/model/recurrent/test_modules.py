"""Hybrid models in training, against the stock models. The tests of every family cover the default settings."""

import pytest
import torch
from support.components import Recording, choose_policy, uneven_groups
from support.models import FAST_VARIANTS, tiny_model
from support.reference import PlainTrainer, relative_error

from rollgrove.model.recurrent import modules

ON_GPU = pytest.param("cuda", marks=pytest.mark.gpu)


def gradient_error(model, **options):
    groups = uneven_groups()
    plain = PlainTrainer(model)
    ours = Recording(model, **options)
    assert ours.fallback_reason is None
    plain.step([groups], 1e-3)
    ours.step([groups])
    return relative_error(ours.gradients[0], plain.gradients[0])


@pytest.mark.parametrize("family", FAST_VARIANTS)
def test_the_gradient_of_related_families(family):
    assert gradient_error(tiny_model(family)) < 1e-5


@pytest.mark.parametrize("device", ["cpu", ON_GPU])
@pytest.mark.parametrize("family", ["qwen3.5", "lfm2"])
def test_split_groups_with_activation_checkpointing(family, device, request):
    if device == "cuda":
        request.getfixturevalue("quick_kernels")
    assert gradient_error(tiny_model(family).to(device), budget=20, recompute=True) < 1e-5


def test_the_probe_finds_a_module_that_differs_from_the_stock_one(monkeypatch):
    monkeypatch.setattr(modules, "_L2_NORM_EPSILON", 0.1)
    assert "differ" in choose_policy(tiny_model("qwen3.5"), torch.float32, 100)[1]
