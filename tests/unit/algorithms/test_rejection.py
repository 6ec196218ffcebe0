"""Sequence rejection: its decisions by hand, and its gradient against the plain implementation."""

import pytest
import torch
from support.algorithms import STILL
from support.components import Recording, stale_groups
from support.models import tiny_model
from support.reference import PlainTrainer, relative_error

from rollgrove.algorithms.rejection import reject_sequences
from rollgrove.config.algorithm import AlgorithmConfig

BOUNDS = "algorithm={reject_above: 0.1, reject_below: -0.2}"


@pytest.mark.parametrize(
    ("rule", "below", "above", "expected"),
    [
        ("mean_k1", -0.4, 0.4, [0, 0, 1]),
        ("mean_k1", None, 0.2, [0, 1, 0]),
        ("sum_k1", -0.6, 0.8, [0, 1, 0]),
        ("mean_k2", None, 0.1, [1, 0, 1]),  # 0.5, 0.045, 0.125
        ("sum_k2", None, 0.13, [1, 1, 0]),
        ("max_k2", None, 0.13, [1, 0, 0]),
        ("mean_k3", None, 0.14, [1, 0, 1]),  # 0.543, 0.041, 0.149
        ("max_k3", None, 0.6, [1, 0, 0]),  # 0.718 in the first
        ("opsm", None, 0.9, [1, 0, 0]),  # 1, 1.3, 0.5 under the current policy, but the second has a positive advantage
    ],
)
def test_decisions_by_hand(rule, below, above, expected):
    old = torch.full((6,), -2.0)
    sampler = old + torch.tensor([1, -1, 0.3, 0.3, 0.3, -0.5])
    config = AlgorithmConfig(reject_by=rule, reject_below=below, reject_above=above)
    rejection = reject_sequences(config, old - 1, [2, 3, 1], old, sampler, torch.tensor([-1.0, -1, 1, 1, 1, -1]))
    assert rejection.rejected.tolist() == expected and rejection.judged.tolist() == [True, rule != "opsm", True]
    assert rejection.token_mask([2, 3, 1]).tolist() == [expected[index] for index in (0, 0, 1, 1, 1, 2)]


@pytest.mark.parametrize("budget", [1, 1000])
def test_the_gradient_of_every_update_is_the_plain_one(budget):
    def weigh(ratios):
        return torch.full_like(ratios, -0.2 <= -ratios.log().mean() <= 0.1)

    model, groups = tiny_model(), stale_groups()
    updates = [groups[:2], groups[2:]]
    plain = PlainTrainer(model, kl_coef=0.2, weigh=weigh)
    ours = Recording(model, [BOUNDS, "algorithm.kl_coef=0.2"], budget=budget)
    plain.step(updates, STILL)
    assert 0.2 < ours.step(updates, STILL)["reject_fraction"] < 0.8
    assert all(relative_error(*pair) < 1e-5 for pair in zip(ours.gradients, plain.gradients, strict=True))


@pytest.mark.parametrize("importance", ["none", "bypass"])
def test_the_same_samples_are_rejected_however_the_step_is_split_into_updates(importance):
    def fraction(updates):
        return Recording(tiny_model(), [BOUNDS, f"algorithm.importance={importance}"]).step(updates, lr=0.1)

    whole = fraction([stale_groups()])["reject_fraction"]
    assert 0 < whole == fraction([[group] for group in stale_groups()])["reject_fraction"]
