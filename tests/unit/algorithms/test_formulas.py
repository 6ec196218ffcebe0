"""The algorithms' parts against small cases worked out by hand."""

import asyncio
import math
from typing import get_args

import numpy as np
import pytest
import torch
from support.components import at_once, config_with, group_of

from rollgrove.algorithms.aggregation import token_weights
from rollgrove.algorithms.algorithm import load_algorithm
from rollgrove.algorithms.kl import kl_estimate
from rollgrove.algorithms.registry import registered_advantages, registered_losses
from rollgrove.algorithms.value_loss import value_loss
from rollgrove.config.algorithm import ADVANTAGE_SETTINGS, LOSS_SETTINGS, AlgorithmConfig, Estimator
from rollgrove.config.model import TeacherConfig
from rollgrove.errors import RunError
from rollgrove.orchestrator.group_trainer import GroupTrainer
from rollgrove.orchestrator.trial.signal import find_signals
from rollgrove.plan.training_plan import Plan
from rollgrove.types import Score, StepParams, Trajectory


def two_groups():
    return [group_of([1], [[2], [3, 4]], [0.0, 2.0]), group_of([1], [[2], [3], [4], [5]], [1.0, 1.0, None, 4.0])]


class LearnerWithKnownColumns:
    """Supplies columns that were worked out by hand, and keeps the samples that it is asked to train on."""

    def __init__(self, columns):
        self.columns = columns

    async def compute_columns(self, samples, names):
        assert set(names) == set(self.columns)
        for name, values in self.columns.items():
            for sample, sample_values in zip(samples, values, strict=True):
                sample.columns[name] = np.array(sample_values)

    async def train(self, updates, step_params, check_samples):
        self.samples = updates[0]
        return {}


def advantages_of(groups, columns=None, kl_coef=0.0, **settings):
    """Return the advantage of every trained token, the metrics, and the training samples."""
    learner = LearnerWithKnownColumns(columns or {})
    trainer = GroupTrainer(learner, load_algorithm(AlgorithmConfig(kl_coef=kl_coef, **settings)), at_once)
    metrics = asyncio.run(trainer.train([groups], StepParams(0, [0.0], kl_coef)))
    advantages = np.concatenate([sample.columns["advantages"] for sample in learner.samples])
    return advantages.tolist(), metrics, learner.samples


def test_the_config_lists_exactly_the_registered_parts():
    assert LOSS_SETTINGS.keys() == registered_losses().keys()
    assert ADVANTAGE_SETTINGS.keys() == registered_advantages().keys()


def white(values):
    return ((np.array(values) - np.mean(values)) / np.std(values, ddof=1)).tolist()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [-(0.5**0.5), 0.5**0.5, 0.5**0.5, -(3**-0.5), -(3**-0.5), 2 * 3**-0.5]),
        ({"advantage_scale": "none"}, [-1, 1, 1, -1, -1, 2]),
        ({"advantage_scale": "batch"}, [x / 2.3**0.5 for x in (-1, 1, 1, -1, -1, 2)]),  # variance of 0, 2, 1, 1, 4
        ({"advantage": "rloo"}, [-2, 2, 2, -1.5, -1.5, 3]),
        ({"advantage": "reinforce_pp"}, white([0, 2, 2, 1, 1, 4])),
        ({"advantage": "reinforce_pp", "gamma": 0.5}, white([0, 1, 2, 1, 1, 4])),
        ({"advantage": "reinforce_pp_baseline"}, white([-1, 1, 1, -1, -1, 2])),
    ],
)
def test_advantages_by_hand(settings, expected):
    groups = two_groups()
    assert advantages_of(groups, **settings)[0] == pytest.approx(expected, rel=1e-5)
    assert groups[1].advantages[2] is None


@pytest.mark.parametrize("settings", [{}, {"advantage_scale": "batch"}, {"advantage": "rloo"}])
def test_equal_and_lone_rewards_give_exactly_zero(settings):
    rewards = [[0.0, 1.0], [0.1] * 3, [3.0], [7.0] * 3]
    assert advantages_of([group_of([1], [[2]] * len(r), r) for r in rewards], **settings)[0][2:] == [0.0] * 7


def test_remax_by_hand_and_without_its_baseline():
    groups = two_groups()
    groups[0].greedy, groups[1].greedy = (Trajectory(), Score(0.5)), (Trajectory(), Score(None, error="failed"))
    assert advantages_of(groups, advantage="remax")[0] == [-0.5, 1.5, 1.5]


def test_gae_by_hand_skips_masked_tokens():
    group = group_of([1], [[2, 9, 9, 3, 4], [5]], [1.0, 0.0])
    group.trajectories[0].loss_mask[1:3] = [False, False]
    values = {"values": [[0.2, 0.4, 0.8], [0.3]]}
    advantages, metrics, samples = advantages_of([group], values, advantage="gae", gamma=0.9, lam=0.5)
    # δ = 0.16, 0.32, 0.2, summed backward with 0.45
    assert advantages == pytest.approx(white([0.3445, 0.41, 0.2, -0.3]), rel=1e-5)
    assert samples[0].columns["returns"].tolist() == pytest.approx([0.5445, 0.81, 1.0])
    explained = 1 - np.var([0.3445, 0.41, 0.2, -0.3]) / np.var([0.5445, 0.81, 1.0, 0.0])
    assert metrics["critic/explained_variance"] == pytest.approx(explained)


@pytest.mark.parametrize(
    ("advantage", "expected"), [("rloo", [-1.6, 1.6, 1.6]), ("reinforce_pp", white([-0.1, 1.5, 1.7]))]
)
def test_kl_in_the_reward_by_hand(advantage, expected):
    group = two_groups()[0]
    columns = {"old_logprobs": [[-4.0], [-3.0, -2.0]], "reference_logprobs": [[-5.0], [-5.0, -5.0]]}
    advantages, metrics, _ = advantages_of(
        [group], columns, 0.1, advantage=advantage, kl_in="reward", kl_estimator="k1"
    )
    assert advantages == pytest.approx(expected, rel=1e-5) and metrics["kl"] == 1.75


def loss_and_gradient(name, ratios, advantages, lengths=None, **settings):
    logprobs = (torch.tensor(ratios).log() - 3).requires_grad_()
    losses, clipped = registered_losses()[name].function(
        AlgorithmConfig(loss=name, **settings),
        logprobs,
        lengths or [len(ratios)],
        old_logprobs=torch.full_like(logprobs, -3.0),
        advantages=torch.tensor(advantages),
    )
    return losses.tolist(), torch.autograd.grad(losses.sum(), logprobs)[0].tolist(), clipped.tolist()


def test_separate_and_dual_clips_by_hand():
    losses, gradient, clipped = loss_and_gradient(
        "clipped",
        [1.5, 1.25, 0.5, 0.5, 2.0, 5.0],
        [2.0, 2.0, 2.0, -1.0, -1.0, -1.0],
        clip_low=0.1,
        clip_high=0.3,
        dual_clip=3.0,
    )
    assert losses == pytest.approx([-2.6, -2.5, -1, 0.9, 2, 3]) and gradient == pytest.approx([0, -2.5, -1, 0, 2, 0])
    assert clipped == [True, False, False, True, False, True]


def test_gspo_by_hand():
    # Geometric means of 1.1 and 2
    losses, gradient, clipped = loss_and_gradient("gspo", [2.42, 0.5, 1.0, 4.0], [1.0] * 4, lengths=[2, 2])
    assert losses == pytest.approx([-1.1, -1.1, -1.2, -1.2]) and gradient == pytest.approx([-1.1, -1.1, 0, 0])
    assert clipped == [False, False, True, True]


def test_cispo_by_hand():
    losses, gradient, clipped = loss_and_gradient(
        "cispo", [1.0, 9.0, 0.1], [2.0, 2.0, -1.0], clip_low=0.5, clip_high=4.0
    )
    assert losses == pytest.approx([6, -10 * (math.log(9) - 3), 0.5 * (math.log(0.1) - 3)])
    assert gradient == pytest.approx([-2, -10, 0.5]) and clipped == [False, True, True]


def dppo_by_hand(name, old, new, advantages, **settings):
    logprobs = torch.tensor(new).log().requires_grad_()
    losses, clipped = registered_losses()[name].function(
        AlgorithmConfig(loss=name, **settings),
        logprobs,
        [len(new)],
        old_logprobs=torch.tensor(old).log(),
        advantages=torch.tensor(advantages),
    )
    return losses.tolist(), torch.autograd.grad(losses.sum(), logprobs)[0].tolist(), clipped.tolist()


def test_dppo_by_hand():
    # A rare token grows tenfold and is kept. A likely one loses a sixth and is dropped. The way back is always open.
    case = [0.01, 0.5, 0.5, 0.9, 0.9, 0.2], [0.1, 0.75, 0.85, 0.75, 0.45, 0.8], [2.0, 1, 1, -1, 1, -1]
    losses, gradient, clipped = dppo_by_hand("dppo", *case, clip_low=0.1, clip_high=0.3)
    assert losses == pytest.approx([-20, -1.5, 0, 0, -0.5, 4]) and gradient == pytest.approx(losses)
    assert clipped == [False, False, True, True, False, False]
    _, capped, _ = dppo_by_hand("dppo", *case, clip_low=0.1, clip_high=0.3, dual_clip=3.0)
    assert capped == pytest.approx([-6, -1.5, 0, 0, -0.5, 3])


def test_dppo_with_the_kl_by_hand():
    # From 0.5, the KL to 0.8 or 0.2 is ln(1.25) = 0.223. In the other direction it would be 0.193.
    case = [0.5, 0.5, 0.5, 1.0, 1.0], [0.8, 0.2, 0.8, 1.0, 0.5], [1.0, -1, -1, 1, -1]
    _, gradient, clipped = dppo_by_hand("dppo_kl", *case, clip_low=0.23, clip_high=0.22)
    assert gradient == pytest.approx([0, 0.4, 1.6, -1, 0]) and clipped == [True, False, False, False, True]


def test_sapo_by_hand():
    # sigmoid(ln 3) is 3/4, and its slope there is 3/16.
    ratios = [1.0, 1.0, 1 + math.log(3), 1 + math.log(3) / 2]
    losses, gradient, clipped = loss_and_gradient("sapo", ratios, [2.0, -2.0, 1.0, -1.0], sapo_tau_neg=2.0)
    assert losses == pytest.approx([-4, 2, -3, 1.5]) and not any(clipped)
    assert gradient == pytest.approx([-2, 2, -0.75 * ratios[2], 0.75 * ratios[3]])


def group_with_parts(rows, lengths=(1, 1, 1), **weights):
    """Return a group with one sample for each row, which has the fields of its score."""
    group = group_of([1], [[2] * length for length in lengths], [0.0] * len(rows))
    for index, row in enumerate(rows):
        terms = {name: weight for name, weight in weights.items() if row[name] is not None}
        reward = sum(weight * row[name] for name, weight in terms.items()) if terms else None
        group.scores[index] = Score(reward, row, weights=terms)
    return group


def test_gdpo_by_hand():
    # Normalized, a is -1, 0, 1 and b is 1, -1, 0. Their weighted sums are 1, -2, 1. c has no weight.
    rows = [{"a": 0, "b": 0.3, "c": 9}, {"a": 100, "b": 0.1, "c": 0}, {"a": 200, "b": 0.2, "c": 0}]
    groups = [group_with_parts(rows, (1, 2, 1), a=1, b=2), group_with_parts([{"d": 0.1}] * 3, d=1)]
    advantages = advantages_of(groups, name="gdpo")[0]
    assert advantages[:4] == pytest.approx([x / 1.2**0.5 for x in (1, -2, -2, 1)], rel=1e-4)
    assert advantages[4:] == [0, 0, 0]
    whitened = advantages_of(groups, advantage="gdpo_whitened")[0]
    assert whitened == pytest.approx(white([1, -2, -2, 1, 0, 0, 0]), rel=1e-4)
    unscaled = advantages_of(groups, advantage="gdpo_whitened", advantage_scale="none")[0]
    assert unscaled == pytest.approx(white([-99.8, -0.2, -0.2, 100, 0, 0, 0]), rel=1e-4)


def test_gdpo_normalizes_a_reward_over_the_samples_that_have_it():
    rows = [{"a": 0, "b": None}, {"a": 1, "b": 5}, {"a": 2, "b": 7}, {"a": None, "b": None}]
    group = group_with_parts(rows, (1, 1, 1, 1), a=1, b=-(2**0.5))
    assert advantages_of([group], name="gdpo")[0] == pytest.approx([-1, 1, 0], abs=1e-5)


def test_gdpo_fields_replace_only_their_own_function():
    rows = [{"f": 9, "f/x": 0, "g": 3}, {"f": 0, "f/x": 1, "g": 1}, {"f": 0, "f/x": 2, "g": 2}]
    group = group_with_parts(rows, f=0.5, g=2)
    advantages = advantages_of([group], name="gdpo", gdpo_fields={"f/x": 2, "of_another_task/y": 1})[0]
    assert advantages == pytest.approx([x / 3**0.5 for x in (1, -2, 1)], rel=1e-4)
    with pytest.raises(RunError, match="has f/y, but the reward gave only f, f/x"):
        advantages_of([group], name="gdpo", gdpo_fields={"f/y": 1})
    del rows[0]["f/x"]  # The function has returned a plain number for this sample.
    with pytest.raises(RunError, match="has f/x, but the reward gave only f for a sample"):
        advantages_of([group], name="gdpo", gdpo_fields={"f/x": 1})
    rows[0]["f/x"] = "yes"
    with pytest.raises(RunError, match="the text 'yes'"):
        advantages_of([group], name="gdpo", gdpo_fields={"f/x": 1})


def test_a_groups_signal_under_gdpo_comes_from_its_parts():
    equal_sums = group_with_parts([{"a": 2, "b": 0}, {"a": 0, "b": 1}, {"a": 0, "b": 1}], a=1, b=2)
    constant = group_with_parts([{"a": 1}] * 3, a=1)
    for advantage, expected in ("grpo", False), ("gdpo", True), ("gdpo_whitened", True):
        algorithm = load_algorithm(AlgorithmConfig(advantage=advantage))
        assert find_signals([equal_sums, constant], algorithm) == [expected, False]


def test_the_teachers_term_is_clipped_but_its_metric_is_not():
    learner = LearnerWithKnownColumns({"old_logprobs": [[-1.0, -1, -9]], "teacher_logprobs": [[-31.0, -2, -1]]})
    algorithm = load_algorithm(AlgorithmConfig(name="distill"), TeacherConfig(path="t", weight=0.5, clip=4))
    trainer = GroupTrainer(learner, algorithm, at_once)
    metrics = asyncio.run(trainer.train([[group_of([1], [[2, 3, 4]], [None])]], StepParams(0, [0.0], 0.0)))
    assert learner.samples[0].columns["advantages"].tolist() == [-2, -0.5, 2] and metrics["teacher/kl"] == 23 / 3


def test_kl_estimators_and_the_value_loss_by_hand():
    policy, reference, two = torch.tensor([0.4, 0.1]).log(), torch.tensor([0.2, 0.2]).log(), math.log(2)
    expected = {"k1": [two, -two], "k2": [two**2 / 2] * 2, "k3": [two - 0.5, 1 - two], "abs": [two, two]}
    expected |= {"k3_capped": expected["k3"], "k3_weighted": [2 * (two - 0.5), (1 - two) / 2]}
    assert kl_estimate("k3_capped", policy - 5, reference, reference).tolist() == [10, 10]
    assert all(
        kl_estimate(k, policy, reference, reference).tolist() == pytest.approx(expected[k], rel=1e-5) for k in expected
    )
    values, old, returns = torch.tensor([0.9, -0.9, 0.2]), torch.zeros(3), torch.ones(3)
    assert value_loss(values, old, returns, 0.5).tolist() == pytest.approx([0.125, 1.805, 0.32])
    assert value_loss(values, old, returns, None)[0] == pytest.approx(0.005)


@pytest.mark.parametrize(
    ("aggregation", "expected"),
    [
        ("token-mean", 10 / 4),
        ("token-sum", 10),
        ("seq-mean-token-mean", (4 + 2) / 2),
        ("seq-mean-token-sum", 10 / 2),
        ("seq-mean-token-sum-norm", 10 / 2 / 8),
    ],
)
def test_aggregations_by_hand(aggregation, expected):
    first, second = token_weights(aggregation, [1, 3], 8)
    assert first * 4 + second * (1 + 2 + 3) == pytest.approx(expected)


def test_log_ratios_of_100_give_finite_losses_and_gradients():
    logprobs, old = torch.tensor([-100.0, 0, -100, 0], requires_grad=True), torch.tensor([0.0, -100, 0, -100])
    columns = {"old_logprobs": old, "advantages": torch.tensor([1.0, 1, -1, -1])}
    terms = []
    others = [AlgorithmConfig(loss=loss) for loss in ("gspo", "cispo", "dppo", "dppo_kl", "sapo")]
    for config in AlgorithmConfig(dual_clip=3.0), *others:
        terms.append(registered_losses()[config.loss].function(config, logprobs, [1] * 4, **columns).losses)
    for term in terms + [kl_estimate(k, logprobs, old, old) for k in get_args(Estimator)]:
        assert term.isfinite().all() and torch.autograd.grad(term.sum(), logprobs)[0].isfinite().all()


def test_an_adaptive_coefficient_by_hand():
    plan = Plan(config_with(["algorithm={kl_coef: 0.1, kl_target: 0.5, kl_horizon: 160}"]), 100)
    line = {"prompts": 2, "kl_coef": 0.2}  # 16 samples, a tenth of the horizon
    assert plan.step_params(1, {}).kl_coef == 0.1
    assert [plan.step_params(2, line | {"kl": kl}).kl_coef for kl in (9, 0.55, 0)] == pytest.approx(
        [0.204, 0.202, 0.196]
    )
