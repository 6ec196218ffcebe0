import math

import pytest
import torch
from support.algorithms import MIXTURES, OWN_PARTS, gradients, uneven_batch
from support.components import Recording, config_with
from support.models import tiny_model
from support.reference import flat_weights, relative_error

from rollgrove.config.algorithm import AlgorithmConfig
from rollgrove.learner.objective import policy_objective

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
    "critic.lr": (1e-4, PPO),
    "critic.clip": (0.001, PPO),
    "rollout.temperature": (0.5, {}),
    "train.passes": (2, {}),
    "train.betas": ([0.5, 0.9], {}),
    "train.weight_decay": (1.0, {}),
    "train.max_grad_norm": (0.001, {}),
}


@pytest.mark.parametrize("key", CHANGES)
def test_each_setting_changes_the_update(key):
    in_runs = {
        "max_resamples",
        "resample_by",
        "kl_target",
        "kl_horizon",
    }  # they act between steps, and have tests below
    assert {f"algorithm.{name}" for name in AlgorithmConfig.model_fields.keys() - in_runs} <= CHANGES.keys()

    def movement(overrides):
        learner = Recording(model := tiny_model(), overrides)
        for groups in (uneven_batch(), uneven_batch()):
            learner.step([groups[:1], groups[1:3], groups[3:]], lr=1e-3)
        return flat_weights(model) - flat_weights(tiny_model())

    value, others = CHANGES[key]
    assert relative_error(movement(others | {key: value}), movement(others)) > 1e-3


@pytest.mark.parametrize("mixture", MIXTURES)
def test_no_gradient_depends_on_the_micro_batch(mixture, project):
    (project.path / "own.py").write_text(OWN_PARTS)
    whole = gradients(MIXTURES[mixture], 10_000)
    assert all(relative_error(gradients(MIXTURES[mixture], budget), whole) < 1e-5 for budget in (1, 25))


def plain_terms(model, groups, term):
    """`term(outputs, reply)` for each trained sample, from a forward pass of its own."""
    for group in groups:
        for completion, each in zip(group.trajectories, group.targets, strict=True):
            if each.advantages is not None:
                output = model(torch.tensor([[*group.prompt.tokens, *completion.tokens]]), output_hidden_states=True)
                yield term(output, slice(len(group.prompt.tokens) - 1, -1), completion, each)


@pytest.mark.parametrize("family", ["llama-tied", "gemma2", "phi", "granite", "lfm2"])
def test_the_entropy_bonus_has_the_plain_gradient(family):
    def term(output, places, completion, each):
        distribution = torch.distributions.Categorical(logits=output.logits[0, places] / 0.7)
        return (
            -torch.tensor(each.advantages) * distribution.log_prob(torch.tensor(completion.tokens))
            - 2 * distribution.entropy()
        )

    groups, plain = uneven_batch(), tiny_model(family)
    ours = Recording(tiny_model(family), ["algorithm.entropy_coef=2", "rollout.temperature=0.7"])
    ours.step([groups])
    torch.cat(list(plain_terms(plain, groups, term))).mean().backward()
    assert relative_error(ours.gradients[0], torch.cat([w.grad.flatten() for w in plain.parameters()])) < 1e-5


@pytest.mark.parametrize("family", ["llama-tied", "mistral", "gpt2", "lfm2"])
def test_the_critic_has_the_plain_values_and_gradient(family):
    groups, plain, head = uneven_batch(), tiny_model(family), torch.nn.Linear(32, 1)
    ours = Recording(tiny_model(family), ["algorithm.name=ppo"])
    ours.trainer.load_state(
        {f"weight/critic/lm_head.{name}": weight.detach() for name, weight in head.named_parameters()}
    )
    ours.step([groups])

    def term(output, places, _, each):
        values = head(output.hidden_states[-1][0, places])[:, 0]
        assert values.tolist() == pytest.approx(each.values.tolist(), abs=1e-4)
        return (values - torch.tensor(each.returns)) ** 2 / 2

    torch.cat(list(plain_terms(plain, groups, term))).mean().backward()
    expected = [w.grad.flatten() for w in (*plain.base_model.parameters(), *head.parameters())]
    actual = [gradient.flatten() for gradient in ours.critic_gradients[0].values()]
    assert relative_error(torch.cat(actual), torch.cat(expected)) < 1e-5


def test_bypass_takes_the_ratio_to_the_sampler():
    config = config_with(["algorithm.importance=bypass"])
    logprobs = torch.tensor([-1.0, -1.0], requires_grad=True)
    known = {"logprobs": logprobs, "old_logprobs": logprobs.detach(), "sampler_logprobs": torch.tensor([-1.1, -2.0])}
    known |= {"advantages": torch.ones(2), "weights": torch.ones(2)}
    policy_objective(config, None, 0.0, known, [2])[0].backward()
    assert logprobs.grad.tolist() == pytest.approx([-math.exp(0.1), 0])
