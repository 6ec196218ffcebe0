import numpy as np
import pytest
import torch
from support.components import Recording, group_of, uneven_groups
from support.models import tiny_model
from support.reference import flat_weights
from torch.utils._python_dispatch import TorchDispatchMode


def test_a_gradient_that_is_not_finite_changes_nothing():
    model, second_model, groups = tiny_model(), tiny_model(), uneven_groups()
    faulty, clean = Recording(model), Recording(second_model)
    with model.lm_head.weight.register_hook(lambda gradient: gradient * torch.nan):
        metrics = faulty.step([groups])
    assert (metrics["updates/applied"], metrics["updates/not_finite"], metrics["grad_norm"]) == (0, 1, None)
    faulty.step([groups])
    clean.step([groups])
    assert torch.equal(flat_weights(model), flat_weights(second_model))


def passes(learner, updates):
    """The tokens of each forward pass, negative for one without a gradient."""
    seen = []

    def note(_module, ids, _output):
        seen.append(ids[0].numel() * (1 if torch.is_grad_enabled() else -1))

    with learner.trainer._actor.policy.model.get_input_embeddings().register_forward_hook(note):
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
    second_model = tiny_model()
    one, three = (
        Recording(model).step([groups], 0.1),
        Recording(second_model).step([groups[:1], groups[1:3], groups[3:]], 0.1),
    )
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
        completions = np.random.default_rng(0).integers(150_000, size=(samples, 256)).tolist()
        kept = []
        with (
            LargestTensor() as largest,
            torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t),
        ):
            learner.step([[group_of([1, 2, 3], completions, list(map(float, range(samples))))]])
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
