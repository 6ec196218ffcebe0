"""The algorithms' parts put together, in updates and in runs."""

import math

import numpy as np
import pytest
import torch
from parts import Recording, config_with, stale_groups
from reference import flat_weights, relative_error
from test_resume import assert_same_run, configure
from tiny import tiny_model

from rollgrove import InputError, RunError, load_config
from rollgrove.algorithms import credit
from rollgrove.config.algorithm import PRESETS, AlgorithmConfig
from rollgrove.learner.objective import policy_objective
from rollgrove.plan import Plan
from rollgrove.types import Score, Trajectory

OWN_PARTS = """
def ranks(rewards, lengths):
    return [sorted(rewards).index(reward) / length for reward, length in zip(rewards, lengths)]

def reinforce(logprobs, advantages):
    return -advantages * logprobs + logprobs.mean() ** 2

def short(rewards):
    return rewards[1:]

def summed(logprobs):
    return logprobs.sum()

def greedy(rewards, values):
    return rewards
"""


def uneven_batch():
    groups = stale_groups()
    for group in groups:
        group.greedy = Trajectory(), Score(0.4)
        for reply in group.trajectories:
            reply.finish_reason = "length" if len(reply.tokens) == 16 else "stop"
    return groups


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


MIXTURES = {
    **{name: [f"algorithm.name={name}"] for name in PRESETS},
    "reinforce_pp_baseline, token-sum": ["algorithm={advantage: reinforce_pp_baseline, aggregation: token-sum}"],
    "batch scale, entropy, masking": ["algorithm={advantage_scale: batch, entropy_coef: 0.2, mask_truncated: true}"],
    "k1 in the loss": ["algorithm={kl_coef: 0.3, kl_estimator: k1, aggregation: seq-mean-token-sum}"],
    "k2 in the loss": ["algorithm={kl_coef: 0.3, kl_estimator: k2}"],
    "weighted k3, bypass": ["algorithm={kl_coef: 0.3, kl_estimator: k3_weighted, importance: bypass}"],
    "k3 in the reward": ["algorithm={name: ppo, kl_coef: 0.3, kl_estimator: k3, lam: 0.9}"],
    "k1 in the reward": ["algorithm={name: remax, kl_coef: 0.3}"],
    "own parts": ["algorithm={advantage: 'own.py:ranks', loss: 'own.py:reinforce'}"],
}
# With an update this small, Adam can't turn rounding into different weights.
STILL = 1e-9


def disturb(trainer, seed=0):
    """Move policy and critic away from where the reference and a zero head would hide a term."""
    stream = torch.Generator().manual_seed(seed)
    shapes = {key: shape for key, shape in trainer.layout().items() if key.startswith("weight/")}
    weights = trainer.read(dict.fromkeys(shapes, torch.float32), everywhere=True)
    trainer.write({key: weights[key] + 0.02 * torch.randn(shape, generator=stream) for key, shape in shapes.items()})


def gradients(settings, budget):
    learner = Recording(tiny_model(), [*settings, "train.max_grad_norm=null"], budget=budget)
    disturb(learner.trainer)
    learner.step([uneven_batch()], STILL)
    keys = [key for key in learner.trainer.layout() if key.startswith("exp_avg/")]
    return torch.cat([each.flatten() for each in learner.trainer.read(dict.fromkeys(keys, torch.float32)).values()])


@pytest.mark.parametrize("mixture", MIXTURES)
def test_no_gradient_depends_on_the_micro_batch(mixture, project):
    (project.path / "own.py").write_text(OWN_PARTS)
    whole = gradients(MIXTURES[mixture], 10_000)
    assert all(relative_error(gradients(MIXTURES[mixture], budget), whole) < 1e-5 for budget in (1, 25))


def plain_terms(model, groups, term):
    """`term(outputs, reply)` for each trained sample, from a forward pass of its own."""
    for group in groups:
        for reply, each in zip(group.trajectories, group.credits, strict=True):
            if each.advantages is not None:
                output = model(torch.tensor([[*group.prompt.tokens, *reply.tokens]]), output_hidden_states=True)
                yield term(output, slice(len(group.prompt.tokens) - 1, -1), reply, each)


@pytest.mark.parametrize("family", ["llama-tied", "gemma2", "phi", "granite", "lfm2"])
def test_the_entropy_bonus_has_the_plain_gradient(family):
    def term(output, places, reply, each):
        distribution = torch.distributions.Categorical(logits=output.logits[0, places] / 0.7)
        return (
            -torch.tensor(each.advantages) * distribution.log_prob(torch.tensor(reply.tokens))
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
    ours.trainer.write({f"weight/critic/lm_head.{name}": weight.detach() for name, weight in head.named_parameters()})
    ours.step([groups])

    def term(output, places, _, each):
        values = head(output.hidden_states[-1][0, places])[:, 0]
        assert values.tolist() == pytest.approx(each.values.tolist(), abs=1e-4)
        return (values - torch.tensor(each.returns)) ** 2 / 2

    torch.cat(list(plain_terms(plain, groups, term))).mean().backward()
    expected = [w.grad.flatten() for w in (*plain.base_model.parameters(), *head.parameters())]
    actual = [gradient.flatten() for gradient in ours.critic_gradients[0].values()]
    assert relative_error(torch.cat(actual), torch.cat(expected)) < 1e-5


def gain(project, preset, output):
    settings = "train={steps: 20, lr: 5e-3, prompts_per_step: 4, prompts_per_update: 2}", "data.eval=test.jsonl"
    settings += "eval={temperature: 1, samples_per_prompt: 16, every: 0}", "checkpoint.every=0", f"output={output}"
    summary = project.train(f"algorithm.name={preset}", *settings, *["critic.lr=5e-3"] * (preset == "ppo")).summary
    return summary["eval_reward_after"] - summary["eval_reward_before"]


@pytest.mark.slow
@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_learns_and_unlearns_with_the_sign_flipped(project, monkeypatch, preset):
    assert gain(project, preset, "right") > 0.25
    advantages = credit._advantages
    monkeypatch.setattr(credit, "_advantages", lambda *arguments: [-each for each in advantages(*arguments)])
    assert gain(project, preset, "flipped") < -0.25


@pytest.mark.parametrize(
    "settings",
    [
        ["algorithm={name: ppo, kl_coef: 0.1, kl_target: 0.001, kl_horizon: 10}", "critic={warmup_steps: 1, lr: 0.01}"],
        ["algorithm={name: dapo}", "train.passes=2", "reward.functions=rare.py:rare"],
        ["algorithm={name: remax}", "ttrl.votes_per_prompt=6", "reward.functions=last_number"],
        ["algorithm={name: ppo, kl_coef: 0.1}", "model.lora.rank=2", "rollout.samples_per_prompt=1"],
    ],
)
def test_a_run_resumes_exactly(project, settings):
    (project.path / "rare.py").write_text("def rare(completion):\n    return completion.startswith('1')")
    configure(project, *settings)
    for steps in (1, 3, 5):
        project.train(f"train.steps={steps}")
    project.train("train.steps=5", "output=unbroken")
    assert_same_run(project, "run")
    assert project.lines("run/metrics.jsonl")[-1]["updates/applied"] > 0


def test_the_critic_warms_up_alone_and_learns_to_explain_the_returns(project, model_folder):
    settings = "algorithm={name: ppo, kl_coef: 0.1}", "critic={warmup_steps: 25, lr: 3e-3}", "train.prompts_per_step=6"
    run = project.train(
        *settings, "train.steps=25", "checkpoint.every=0", reward=lambda prompt, completion: len(prompt) > 5
    )
    assert torch.equal(project.weights("run").sort()[0], flat_weights(tiny_model()).sort()[0])
    assert all(line["updates/applied"] == 0 and line["logprob_gap"] < 1e-4 for line in run.metrics)
    assert run.metrics[0]["critic/explained_variance"] < 0.01 and run.metrics[-1]["critic/explained_variance"] > 0.3


def test_an_adaptive_coefficient_moves_toward_its_target(project):
    lines = project.train("train.steps=4", "algorithm={kl_coef: 0.1, kl_target: 1e-7, kl_horizon: 8}").metrics
    assert [line["kl_coef"] for line in lines] == pytest.approx([0.1, 0.08, 0.096, 0.1152])


def test_dynamic_sampling_can_compare_one_part_of_the_reward(project):
    def graded(completion, row):
        return {"score": len(completion), "acc": row["prompt"] == "1+2=" and len(completion) % 2}

    def drawn(output, *more):
        run = project.train("algorithm.max_resamples=2", f"output={output}", *more, reward=graded)
        return [line["resample/drawn"] for line in run.metrics]

    assert drawn("whole") == [0, 0] and min(drawn("part", "algorithm.resample_by=graded/acc")) > 0
    with pytest.raises(RunError, match="the reward gave graded/acc"):
        drawn("slip", "algorithm.resample_by=graded/ac")
    with pytest.raises(InputError, match="the rewards are graded"):
        drawn("other", "algorithm.resample_by=math/acc")


def test_bypass_takes_the_ratio_to_the_sampler():
    config = config_with(["algorithm.importance=bypass"])
    logprobs = torch.tensor([-1.0, -1.0], requires_grad=True)
    known = {"logprobs": logprobs, "old_logprobs": logprobs.detach(), "sampler_logprobs": torch.tensor([-1.1, -2.0])}
    known |= {"advantages": torch.ones(2), "weights": torch.ones(2)}
    policy_objective(config, None, 0.0, known, [2])[0].backward()
    assert logprobs.grad.tolist() == pytest.approx([-math.exp(0.1), 0])


def test_several_passes_count_as_updates(project):
    run = project.train("train={passes: 3, prompts_per_update: 1, lr: 0.01}")
    assert Plan(run.config, 6).updates_per_step == run.metrics[0]["updates/applied"] == 6
    assert run.metrics[0]["clip_fraction"] > 0 and run.metrics[0]["logprob_gap"] < 1e-5


@pytest.mark.parametrize("bound", [0, 2])
def test_dynamic_sampling_trains_when_one_group_in_ten_has_signal(project, bound):
    project.write_rows("train.jsonl", [{"prompt": f"{number}="} for number in range(40)])
    settings = "algorithm={name: dapo, max_resamples: 60}", "train.prompts_per_step=3", f"rollout.max_staleness={bound}"
    run = project.train(*settings, reward=lambda prompt, tokens: sum(tokens) * prompt.endswith("0="))
    assert all(line["resample/unfilled"] == line["samples/skipped"] == 0 < line["grad_norm"] for line in run.metrics)
    assert {line["row_index"] % 10 for line in project.samples("run")} == {0} and run.summary["prompt_visits"] == 6
    assert all(line["samples/generated"] == 4 * (3 + line["resample/drawn"]) > 12 for line in run.metrics)


def test_dynamic_sampling_gives_up_with_a_diagnosis(project, capsys):
    run = project.train("algorithm.name=dapo", reward=lambda completion: 1)
    assert [line["samples/generated"] for line in run.metrics] == [2 * 10 * 4] * 2
    assert "drew all 20 groups that algorithm.max_resamples allows, and only 0" in capsys.readouterr().err


def test_the_plan_shows_what_a_preset_resolves_to(project, capsys):
    project.train("algorithm={name: dapo, clip_high: 0.3}", "train.steps=1")
    assert "clip_high=0.3 (the preset has 0.28), dual_clip=10.0, aggregation=token-mean" in capsys.readouterr().out
    assert load_config(load_config("config.yaml"), ["algorithm.name=gspo"]).algorithm.loss == "gspo"
    assert load_config("run/config.yaml").algorithm.max_resamples == 9
    other = load_config("run/config.yaml", ["algorithm.name=ppo"]).algorithm
    assert (other.advantage, other.max_resamples, other.clip_high) == ("gae", 0, 0.3)


def test_masking_nearly_everything_gets_a_warning(project, capsys):
    project.train(
        "algorithm.mask_truncated=true", "rollout={max_new_tokens: 1, samples_per_prompt: 64}", "train.steps=3"
    )
    assert "little or nothing is trained" in capsys.readouterr().err


def test_a_failed_greedy_baseline_is_counted_and_shown(project, capsys):
    run = project.train(
        "algorithm.name=remax", reward=lambda completions: [1 / (len(completions) - 1)] * len(completions)
    )
    assert run.summary["failed_rewards"] == 4 and "ZeroDivisionError" in capsys.readouterr().err


def test_an_edited_loss_gets_a_notice_on_resume(project, capsys):
    for sign in "-+":
        (project.path / "own.py").write_text(f"def loss(logprobs, advantages):\n    return {sign}logprobs * advantages")
        project.train("algorithm.loss=own.py:loss")
    assert capsys.readouterr().out.count("code has changed") == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("algorithm.gamma=0.9", "algorithm.advantage is grpo, which never reads it"),
        ("algorithm={name: rloo, advantage_scale: none}", "advantage_scale is none, but"),
        ("algorithm={name: gspo, dual_clip: 3}", "algorithm.loss is gspo"),
        ("algorithm.kl_in=reward", "algorithm.kl_coef is 0"),
        ("algorithm={kl_coef: 1, kl_horizon: 5}", "kl_target is not set"),
        ("critic.lr=0.1", "has no critic"),
        ("algorithm.advantage=rlooo", "Did you mean rloo"),
        ("algorithm.advantage=own.py:short", "a finite number for each"),
        ("algorithm.advantage=own.py:greedy", "filled by name from rewards, lengths"),
        ("algorithm.loss=own.py:summed", "a loss for each token"),
    ],
)
def test_what_would_be_ignored_or_wrong_is_refused(project, settings, message):
    (project.path / "own.py").write_text(OWN_PARTS)
    with pytest.raises(InputError, match=message):
        project.train(settings)


def test_own_parts_are_what_trains(project):
    (project.path / "own.py").write_text(
        OWN_PARTS + "def late(rewards):\n    return [1 / (4 - len(rewards))] * len(rewards)"
    )
    (line,) = project.train(*MIXTURES["own parts"], "train.steps=1").metrics
    samples = project.samples("run")
    ranks = [
        sorted(each["reward"] for each in samples[at // 4 * 4 :][:4]).index(s["reward"]) for at, s in enumerate(samples)
    ]
    assert [s["advantage"] * len(s["tokens"]) for s in samples] == pytest.approx(ranks)
    losses = [np.mean(s["logprobs"]) ** 2 - s["advantage"] * logprob for s in samples for logprob in s["logprobs"]]
    assert line["loss"] == pytest.approx(np.mean(losses), rel=1e-4)
    with pytest.raises(RunError, match="ZeroDivisionError"):
        project.train("algorithm.advantage=own.py:late", "output=late")
