import pytest
import torch
from support.components import Recording, group_of, stale_groups
from support.models import tiny_model
from support.reference import PlainTrainer, relative_error

from rollgrove.algorithms.importance import bound_importance_weights, importance_ratios


def test_importance_weights_by_hand():
    old, sampled = torch.tensor([0.3, 0.1, 0.2]).log(), torch.tensor([0.1, 0.4, 0.2]).log()
    ratios = importance_ratios(old, sampled, None)
    assert ratios.tolist() == pytest.approx([3, 0.25, 1])
    assert importance_ratios(old, sampled, [2, 1]).tolist() == pytest.approx([0.75, 0.75, 1])
    assert bound_importance_weights(ratios, "truncate", 0.5, 2)[0].tolist() == pytest.approx([2, 0.5, 1])
    assert [part.tolist() for part in bound_importance_weights(ratios, "mask", 0.5, 2)] == [
        [0, 0, 1],
        [True, True, False],
    ]
    assert importance_ratios(torch.tensor([100.0, -100.0]), torch.zeros(2), None).isfinite().all()


@pytest.mark.parametrize("budget", [1, 1000])
@pytest.mark.parametrize(
    ("settings", "weigh"),
    [
        (["rollout.max_staleness=1"], lambda ratios: ratios.clamp(max=2)),
        (["algorithm={importance: mask, importance_min: 0.5}"], lambda r: r * ((r >= 0.5) & (r <= 2))),
        (["algorithm={importance: truncate, importance_level: sequence}"], lambda r: r.prod().clamp(max=2) + 0 * r),
    ],
)
def test_the_decoupled_gradient(settings, weigh, budget):
    model, groups = tiny_model(), stale_groups()
    plain = PlainTrainer(model, kl_coef=0.2, weigh=weigh)
    ours = Recording(model, [*settings, "algorithm.kl_coef=0.2"], budget=budget)
    plain.step([groups], 1e-3)
    metrics = ours.step([groups])
    assert relative_error(ours.gradients[0], plain.gradients[0]) < 1e-5
    assert metrics["importance/max"] > 2 and 0 < metrics["importance/out_of_bounds"] < 0.5


def test_only_samples_that_began_under_the_present_weights_count_for_the_gap():
    groups, check_group = stale_groups(), group_of([4, 5], [[6, 7]], [0.0])
    groups[0].trajectories[3].versions[5:] = [1] * 11
    assert Recording(tiny_model()).step([groups], version=1)["logprob_gap"] is None
    assert Recording(tiny_model()).step([groups], version=0, check_group=check_group)["logprob_gap"] < 1
    check_group.trajectories[0].versions = [1, 1]
    assert Recording(tiny_model()).step([groups], version=1, check_group=check_group)["logprob_gap"] > 2
