"""Training on episodes that have several branches."""

import pytest
import torch
from support.algorithms import MIXTURES, OWN_PARTS, STILL, disturb, uneven_batch
from support.components import Recording
from support.forks import forked_groups, uneven_batch_in_branches
from support.models import FALLBACK, tiny_model
from support.reference import PlainTrainer, relative_error

from rollgrove.model.attention.prefix_tree import build_prefix_tree

SEQUENCE_WEIGHTS = "importance: truncate, importance_level: sequence"
# Our settings, and the plain trainer's.
PLAIN_CASES = {
    "grpo": ("{kl_coef: 0.2}", {"kl_coef": 0.2}),
    "gspo": (
        "{loss: gspo, aggregation: seq-mean-token-mean, clip_low: 0.02, clip_high: 0.02}",
        {"by_sequence": True, "clip": (0.02, 0.02)},
    ),
    "sequence weights": (f"{{{SEQUENCE_WEIGHTS}}}", {"weigh": lambda ratios: ratios.prod().clamp(max=2) + 0 * ratios}),
}


@pytest.mark.parametrize("case", PLAIN_CASES)
@pytest.mark.parametrize(("family", "budget"), [("llama-tied", 1000), ("llama-tied", 25), (next(iter(FALLBACK)), 1000)])
def test_forked_episodes_have_the_plain_gradient(case, family, budget):
    """The second update is off-policy, so that its ratios are not 1."""
    settings, options = PLAIN_CASES[case]
    groups = forked_groups()
    ours = Recording(tiny_model(family), [f"algorithm={settings}", "train.max_grad_norm=null"], budget=budget)
    plain = PlainTrainer(tiny_model(family), max_norm=1e9, **options)
    # The plain trainer gets the weights of our first update, since Adam turns rounding into different weights.
    weights = []
    step = ours.trainer.optimizer.step
    ours.trainer.optimizer.step = lambda lr: (step(lr), weights.append(_copy(ours.model.state_dict())))[0]
    plain.optimizer.step = lambda: plain.model.load_state_dict(weights[0])

    ours.step([groups[1:], groups], lr=3e-3)
    plain.step([groups[1:], groups], 0.0)
    for gradient, expected in zip(ours.gradients, plain.gradients, strict=True):
        assert relative_error(gradient, expected) < 1e-5


def _copy(state):
    return {name: tensor.clone() for name, tensor in state.items()}


@pytest.mark.parametrize("mixture", [*MIXTURES, "entropy"])
def test_cutting_completions_into_branches_changes_nothing(mixture, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(OWN_PARTS)
    settings = MIXTURES.get(mixture, [f"algorithm={{{SEQUENCE_WEIGHTS}, entropy_coef: 0.2}}"])
    results = []
    for groups, budget in ((uneven_batch(), 1000), (uneven_batch_in_branches(), 45)):
        learner = Recording(tiny_model(), [*settings, "train.max_grad_norm=null"], budget=budget)
        disturb(learner.trainer)
        metrics = learner.step([groups], STILL)
        gradient = torch.cat([each.flatten() for each in learner.critic_gradients[0].values()])
        advantages = [advantage for group in groups for advantage in group.advantages]
        results.append((learner.gradients[0], gradient, metrics, advantages))

    whole, forked = results
    assert relative_error(forked[0], whole[0]) < 1e-5 and relative_error(forked[1], whole[1]) < 1e-5
    assert forked[2] == pytest.approx(whole[2], rel=1e-4, abs=1e-5)
    assert forked[3] == pytest.approx(whole[3], abs=1e-5)


@pytest.mark.parametrize(("settings", "rounds"), [("{name: gspo}", 1), (f"{{{SEQUENCE_WEIGHTS}}}", 2)])
def test_branches_share_their_prefix_and_no_pass_exceeds_the_budget(settings, rounds):
    def tree_sizes(budget):
        learner = Recording(tiny_model(), [f"algorithm={settings}"], budget=budget)
        sizes = []
        forward = learner.trainer._logprobs

        def record(policy, batch, *arguments, **options):
            sizes.append(len(build_prefix_tree([sequence.inputs for sequence in batch.sequences]).tokens))
            return forward(policy, batch, *arguments, **options)

        learner.trainer._logprobs = record
        metrics = learner.step([forked_groups()[:1]])
        assert metrics["tokens/trained"] == 12 + 30 + 5
        return sizes

    # The prompt, the retried episode, the plain one and the sub-agents. A branch's last token is no input.
    assert tree_sizes(1000) == [9 + (6 + 2 + 4) + 4 + (4 * 8 + 30 - 4)] * rounds
    assert max(tree_sizes(20)) <= 20


def test_only_branches_that_began_under_the_present_weights_count_for_the_gap():
    def gap(version):
        groups = forked_groups()[:1]
        fork = groups[0].trajectories[1].episode.forks[0]
        fork.versions = [1] * len(fork.tokens)
        fork.logprobs = [-50.0] * len(fork.tokens)
        return Recording(tiny_model()).step([groups], version=version)["logprob_gap"]

    assert gap(version=0) < 1 and gap(version=1) > 40
