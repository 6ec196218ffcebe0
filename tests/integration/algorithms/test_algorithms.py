"""The algorithms' parts put together, in updates and in runs."""

import numpy as np
import pytest
import torch
from support.algorithms import MIXTURES, OWN_PARTS, RL_PRESETS
from support.models import tiny_model
from support.project import assert_same_run, configure
from support.reference import flat_weights

from rollgrove import InputError, RunError
from rollgrove.learner.driver import LearnerDriver
from rollgrove.plan.training_plan import Plan


def gain(project, preset, output):
    settings = "train={steps: 20, lr: 5e-3, prompts_per_step: 4, prompts_per_update: 2}", "data.eval=test.jsonl"
    settings += "eval={temperature: 1, samples_per_prompt: 16, every: 0}", "checkpoint.every=0", f"output={output}"
    summary = project.train(f"algorithm.name={preset}", *settings, *["critic.lr=5e-3"] * (preset == "ppo")).summary
    return summary["eval_reward_after"] - summary["eval_reward_before"]


@pytest.mark.slow
@pytest.mark.parametrize("preset", RL_PRESETS)
def test_every_preset_learns_and_unlearns_with_the_sign_flipped(project, monkeypatch, preset):
    assert gain(project, preset, "right") > 0.25
    train = LearnerDriver.train

    def train_with_flipped_advantages(self, updates, *arguments):
        for update in updates:
            for sample in update:
                sample.columns["advantages"] = -sample.columns["advantages"]
        return train(self, updates, *arguments)

    monkeypatch.setattr(LearnerDriver, "train", train_with_flipped_advantages)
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
