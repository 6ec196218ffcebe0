import math

import numpy as np
import pytest
import torch
from parts import Recording, group_of, stale_groups, uneven_groups
from reference import flat_weights, relative_error
from tiny import tiny_model
from torch.utils._python_dispatch import TorchDispatchMode

from rollgrove.algorithms.advantages import grpo
from rollgrove.algorithms.losses import clipped_policy_loss, k3
from rollgrove.config.schema import AlgorithmConfig


def test_advantages():
    assert grpo([0.0, 1.0]) == pytest.approx([-0.5 / (0.5**0.5 + 1e-6), 0.5 / (0.5**0.5 + 1e-6)], rel=1e-12)
    assert grpo([1.0, None, 2.0, 3.0]) == [pytest.approx(-1, abs=1e-5), None, 0, pytest.approx(1, abs=1e-5)]
    assert grpo([7.0, 7.0, 7.0]) == grpo([0.1, 0.1, 0.1]) == [0, 0, 0]
    assert grpo([3.0]) == [0]
    assert grpo([None, None]) == [None, None]


def test_clipped_loss_by_hand():
    logprobs = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.1]).log().requires_grad_()
    losses, clipped = clipped_policy_loss(logprobs, torch.zeros(5), torch.tensor([1.0, -1, 1, -1, 2]), 0.2, 0.3)
    losses.sum().backward()
    assert losses.tolist() == pytest.approx([-1.3, 1.5, -0.5, 0.8, -2.2])
    assert clipped.tolist() == [True, False, False, True, False]
    assert logprobs.grad.tolist() == pytest.approx([0, 1.5, -0.5, 0, -2.2])


def test_k3_by_hand():
    assert k3(torch.tensor([0.5, 0.25]).log(), torch.tensor([0.5, 0.5]).log()).tolist() == pytest.approx(
        [0, 1 - math.log(2)]
    )


def test_huge_log_ratios_give_a_finite_loss_and_gradient():
    logprobs = torch.tensor([100.0, -100.0] * 3, requires_grad=True)
    losses, _ = clipped_policy_loss(logprobs, torch.zeros(6), torch.tensor([1.0, 1, -1, -1, 0, 0]), 0.2, 0.2)
    loss = (losses + k3(logprobs, torch.zeros(6))).sum()
    loss.backward()
    assert loss.isfinite() and logprobs.grad.isfinite().all()


def test_a_gradient_that_is_not_finite_changes_nothing():
    model, twin, groups = tiny_model(), tiny_model(), uneven_groups()
    faulty, clean = Recording(model), Recording(twin)
    with model.lm_head.weight.register_hook(lambda gradient: gradient * torch.nan):
        metrics = faulty.step([groups])
    assert (metrics["updates/applied"], metrics["updates/not_finite"], metrics["grad_norm"]) == (0, 1, None)
    faulty.step([groups])
    clean.step([groups])
    assert torch.equal(flat_weights(model), flat_weights(twin))


CHANGES = {
    "algorithm.clip_low": 0.01,
    "algorithm.clip_high": 0.01,
    "algorithm.kl_coef": 0.5,
    "algorithm.importance": "mask",
    "algorithm.importance_level": "sequence",
    "algorithm.importance_min": 0.9,
    "algorithm.importance_max": 1.1,
    "rollout.temperature": 0.5,
    "train.betas": [0.5, 0.9],
    "train.weight_decay": 1.0,
    "train.max_grad_norm": 0.001,
}


@pytest.mark.parametrize("key", CHANGES)
def test_each_setting_changes_the_update(key):
    assert {f"algorithm.{name}" for name in AlgorithmConfig.model_fields} - {"algorithm.name"} <= CHANGES.keys()

    def movement(overrides):
        model, groups = tiny_model(), stale_groups()
        start = flat_weights(model)
        Recording(model, {"algorithm.importance": "truncate"} | overrides).step(
            [groups[:1], groups[1:3], groups[3:]], lr=1e-3
        )
        return flat_weights(model) - start

    assert relative_error(movement({key: CHANGES[key]}), movement({})) > 1e-3


def passes(learner, updates):
    """The tokens of each forward pass, negative for one without a gradient."""
    seen = []

    def note(_module, ids, _output):
        seen.append(ids[0].numel() * (1 if torch.is_grad_enabled() else -1))

    with learner.trainer._policy.model.get_input_embeddings().register_forward_hook(note):
        learner.step(updates)
    return seen


def test_no_work_is_done_twice_or_in_vain():
    learner = Recording(tiny_model())
    useful = group_of([4] * 20, [[5, 6, 7], [8, 9], [10, 11, 12, 13]], [0.0, 1.0, 0.0])
    useless = group_of([9] * 30, [[5, 6], [7, 8]], [1.0, 1.0])
    assert passes(learner, [[useful, useless]]) == [20 + 2 + 1 + 3]
    assert passes(learner, [[useful], [useful]]) == [-26, 26, 26]
    assert passes(learner, [[useless]]) == [-31]  # one sample, for logprob_gap


def test_the_gap_is_measured_before_the_weights_move():
    model, groups = tiny_model(), uneven_groups()
    twin = tiny_model()
    one, three = Recording(model).step([groups], 0.1), Recording(twin).step([groups[:1], groups[1:3], groups[3:]], 0.1)
    assert one["logprob_gap"] == pytest.approx(three["logprob_gap"], rel=1e-5)


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.slow
def test_logits_of_a_large_vocabulary_are_never_held_whole():
    learner = Recording(tiny_model("llama-tied", vocab_size=150_000), budget=10_000)

    def measure(samples):
        replies = np.random.default_rng(0).integers(150_000, size=(samples, 256)).tolist()
        kept = []
        with (
            LargestTensor() as largest,
            torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t),
        ):
            learner.step([[group_of([1, 2, 3], replies, list(map(float, range(samples))))]])
        assert sum(kept) < samples * 256 * 150_000 / 20
        return largest.size

    assert measure(2) == measure(8) < 8 * 256 * 150_000 / 15


def test_recomputing_activations_keeps_far_less():
    def kept(recompute):
        learner, sizes = Recording(tiny_model(num_hidden_layers=4), recompute=recompute), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            learner.step([uneven_groups()])
        return sum(sizes)

    assert kept(True) < kept(False) / 5
