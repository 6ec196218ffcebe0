import functools
import math

import pytest
import torch
from support.algorithms import MIXTURES, OWN_PARTS, disturb, gradients, uneven_batch
from support.components import Recording, config_with
from support.models import tiny_model
from support.reference import flat_weights, relative_error

from rollgrove.algorithms.algorithm import load_algorithm
from rollgrove.algorithms.registry import PolicyLoss, TokenLosses, registered_losses
from rollgrove.config.algorithm import LOSS_SETTINGS, AlgorithmConfig
from rollgrove.learner.objective import PolicyObjective

KL = {"algorithm.kl_coef": 0.5}
PPO = {"algorithm.name": "ppo", "critic.lr": 1e-2}
WEIGHED = {"algorithm.importance": "truncate"}
# For each key: a value, and the other settings under which it is read.
CHANGES = {
    "algorithm.name": ("dr_grpo", {}),
    "algorithm.advantage": ("rloo", {}),
    "algorithm.advantage_scale": ("batch", {}),
    "algorithm.advantage_eps": (0.5, {}),
    "algorithm.gamma": (0.8, PPO),
    "algorithm.lam": (0.5, PPO),
    "algorithm.loss": ("cispo", {}),
    "algorithm.clip_low": (0.01, {}),
    "algorithm.clip_high": (0.01, {}),
    "algorithm.dual_clip": (1.01, {}),
    "algorithm.aggregation": ("seq-mean-token-mean", {}),
    "algorithm.entropy_coef": (0.5, {}),
    "algorithm.mask_truncated": (True, {}),
    "algorithm.kl_coef": (0.5, {}),
    "algorithm.kl_estimator": ("k1", KL),
    "algorithm.kl_in": ("reward", KL),
    "algorithm.importance": ("mask", WEIGHED),
    "algorithm.importance_level": ("sequence", WEIGHED),
    "algorithm.importance_min": (0.9, WEIGHED),
    "algorithm.importance_max": (1.1, WEIGHED),
    "algorithm.sapo_tau_pos": (9.0, {"algorithm.name": "sapo"}),
    "algorithm.sapo_tau_neg": (9.0, {"algorithm.name": "sapo"}),
    "algorithm.reject_above": (0.1, {}),
    "algorithm.reject_below": (-0.1, {}),
    "algorithm.reject_by": ("opsm", {"algorithm.reject_above": 0.1}),
    "critic.lr": (1e-4, PPO),
    "critic.clip": (0.001, PPO),
    "rollout.temperature": (0.5, {}),
    "train.passes": (2, {}),
    "train.betas": ([0.5, 0.9], {}),
    "train.weight_decay": (1.0, {}),
    "train.max_grad_norm": (0.001, {}),
}


def movement(overrides):
    """Return how far two steps with these settings move each weight."""
    model = tiny_model()
    start = flat_weights(model)
    learner = Recording(model, overrides)
    for groups in (uneven_batch(), uneven_batch()):
        learner.step([groups[:1], groups[1:3], groups[3:]], lr=1e-3)
    return flat_weights(model) - start


@functools.cache
def unchanged_movement(settings):
    """The movement that a changed setting is compared with. Many settings share one."""
    return movement(dict(settings))


@pytest.mark.parametrize("key", CHANGES)
def test_each_setting_changes_the_update(key):
    in_runs = {
        "max_resamples",
        "resample_by",
        "kl_target",
        "kl_horizon",
    }  # they act between steps, and have tests below
    in_runs |= {"gdpo_fields", "kl_reference"}  # they need a reward function or a second model
    assert {f"algorithm.{name}" for name in AlgorithmConfig.model_fields.keys() - in_runs} <= CHANGES.keys()

    value, others = CHANGES[key]
    assert relative_error(movement(others | {key: value}), unchanged_movement(tuple(others.items()))) > 1e-3


@pytest.mark.parametrize("mixture", MIXTURES)
def test_no_gradient_depends_on_the_micro_batch(mixture, project):
    (project.path / "own.py").write_text(OWN_PARTS)
    whole = gradients(MIXTURES[mixture], 10_000)
    assert all(relative_error(gradients(MIXTURES[mixture], budget), whole) < 1e-5 for budget in (1, 25))


def plain_terms(model, samples, term):
    """Yield `term(model output, predicting positions, target tokens, columns)`, with one forward pass per sample."""
    for sample in samples:
        tokens = torch.from_numpy(sample.tokens)
        targets = torch.from_numpy(sample.loss_mask).nonzero()[:, 0]
        yield term(model(tokens[None], output_hidden_states=True), targets - 1, tokens[targets], sample.columns)


@pytest.mark.parametrize("family", ["llama-tied", "gemma2", "phi", "granite", "olmo-hybrid"])
def test_the_entropy_bonus_has_the_plain_gradient(family):
    def term(output, places, targets, columns):
        distribution = torch.distributions.Categorical(logits=output.logits[0, places] / 0.7)
        return -torch.tensor(columns["advantages"]) * distribution.log_prob(targets) - 2 * distribution.entropy()

    groups, plain = uneven_batch(), tiny_model(family)
    ours = Recording(tiny_model(family), ["algorithm.entropy_coef=2", "rollout.temperature=0.7"])
    ours.step([groups])
    assert len(ours.samples) == 15
    torch.cat(list(plain_terms(plain, ours.samples, term))).mean().backward()
    assert relative_error(ours.gradients[0], torch.cat([w.grad.flatten() for w in plain.parameters()])) < 1e-5


@pytest.mark.parametrize("family", ["llama-tied", "mistral", "gpt2", "olmo-hybrid"])
def test_the_critic_has_the_plain_values_and_gradient(family):
    groups, plain, head = uneven_batch(), tiny_model(family), torch.nn.Linear(32, 1)
    ours = Recording(tiny_model(family), ["algorithm.name=ppo"])
    ours.trainer.load_state(
        {f"weight/critic/lm_head.{name}": weight.detach() for name, weight in head.named_parameters()}
    )
    ours.step([groups])

    def term(output, places, _, columns):
        values = head(output.hidden_states[-1][0, places])[:, 0]
        assert values.tolist() == pytest.approx(columns["values"].tolist(), abs=1e-4)
        return (values - torch.tensor(columns["returns"])) ** 2 / 2

    assert len(ours.samples) == 15
    torch.cat(list(plain_terms(plain, ours.samples, term))).mean().backward()
    expected = [w.grad.flatten() for w in (*plain.base_model.parameters(), *head.parameters())]
    actual = [gradient.flatten() for gradient in ours.critic_gradients[0].values()]
    assert relative_error(torch.cat(actual), torch.cat(expected)) < 1e-5


def test_a_registered_loss_gets_the_columns_that_it_declares(monkeypatch):
    """The learner builds a reference model and computes entropies for it, though no setting asks for them."""

    def loss(config, logprobs, lengths, reference_logprobs, sampler_logprobs, entropy):
        losses = (logprobs - reference_logprobs) ** 2 - sampler_logprobs * logprobs - entropy
        return TokenLosses(losses, torch.zeros_like(losses))

    columns = ("reference_logprobs", "sampler_logprobs", "entropy")
    monkeypatch.setitem(registered_losses(), "mine", PolicyLoss(loss, columns))
    monkeypatch.setitem(LOSS_SETTINGS, "mine", ())
    ours = Recording(tiny_model(), ["algorithm.loss=mine"])
    disturb(ours.trainer)
    plain = tiny_model()
    plain.load_state_dict(ours.model.state_dict())
    ours.step([uneven_batch()])

    def logprobs_and_entropy(output, places, targets, _):
        distribution = torch.distributions.Categorical(logits=output.logits[0, places])
        return torch.stack([distribution.log_prob(targets), distribution.entropy()])

    logprobs, entropy = torch.cat(list(plain_terms(plain, ours.samples, logprobs_and_entropy)), 1)
    reference_logprobs, _ = torch.cat(list(plain_terms(tiny_model(), ours.samples, logprobs_and_entropy)), 1)
    sampler_logprobs = torch.cat([torch.tensor(sample.columns["sampler_logprobs"]) for sample in ours.samples])
    loss(None, logprobs, None, reference_logprobs, sampler_logprobs, entropy).losses.mean().backward()
    assert relative_error(ours.gradients[0], torch.cat([w.grad.flatten() for w in plain.parameters()])) < 1e-5


def test_bypass_takes_the_ratio_to_the_sampler():
    config = config_with(["algorithm.importance=bypass"])
    logprobs = torch.tensor([-1.0, -1.0], requires_grad=True)
    columns = {
        "sampler_logprobs": torch.tensor([-1.1, -2.0]),
        "advantages": torch.ones(2),
        "loss_weights": torch.ones(2),
    }
    loss, _ = PolicyObjective(load_algorithm(config.algorithm), config.importance, 0.0)(logprobs, columns, [2])
    loss.backward()
    assert logprobs.grad.tolist() == pytest.approx([-math.exp(0.1), 0])
