import dataclasses

import pytest
import torch
from transformers import HfArgumentParser

from rollgrove import InputError
from rollgrove.compat.trl import GRPOConfig, table
from rollgrove.compat.trl.translate import translate
from rollgrove.plan.training_plan import Plan


def planned(rows=100, **arguments):
    """Return the plan and the notices for these GRPOConfig arguments."""
    translation = translate(GRPOConfig("out", **arguments), rows, multi_turn=False)
    required = {"model.path": "m", "data.train": "d", "data.eval": "d", "reward.functions": "math"}
    return Plan(
        translation.diagnostics.build_config(translation.settings | required), rows
    ), translation.diagnostics.notices


def test_trls_defaults():
    plan, notices = planned()
    expected = {"train.lr": 1e-6, "train.schedule": "linear", "algorithm.advantage_eps": 1e-4, "seed": 42}
    expected |= {"algorithm.aggregation": "token-mean", "rollout.max_new_tokens": 512, "algorithm.dual_clip": None}
    assert plan.config.flat().items() >= expected.items()
    assert (plan.steps, plan.prompts_per_step, notices) == (300, 1, [])


@pytest.mark.parametrize(
    ("batch", "accumulation", "steps_per_generation", "group", "iterations", "expected"),
    [
        # Expected: prompts per step, prompts per update, passes, and the total prompts with max_steps=12.
        (8, 4, None, 8, 1, (4, 4, 1, 48)),
        (8, 2, 4, 8, 2, (4, 2, 2, 12)),
        (8, 4, 2, 8, 1, (4, 4, 1, 48)),
        (8, 4, 2, 8, 2, (2, 2, 1, 24)),
        (8, 4, 2, 8, 4, (2, 2, 2, 12)),
        (2, 1, 4, 8, 1, (1, 1, 1, 3)),
        (6, 1, 2, 4, 1, (3, 2, 1, 18)),
        (1, 1, None, 4, 1, (1, 1, 1, 12)),
        (3, 3, None, 4, 2, (3, 3, 2, 18)),
    ],
)
def test_batches_are_whole_groups_and_keep_trls_prompts(
    batch, accumulation, steps_per_generation, group, iterations, expected
):
    plan, notices = planned(
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=accumulation,
        steps_per_generation=steps_per_generation,
        num_generations=group,
        num_iterations=iterations,
        max_steps=12,
    )
    assert (plan.prompts_per_step, plan.prompts_per_update, plan.config.train.passes, plan.num_prompt_draws) == expected
    assert len(notices) == bool(batch * accumulation % group) and all("\n" not in notice for notice in notices)


@pytest.mark.parametrize("kind", ["linear", "cosine", "constant", "constant_with_warmup", "cosine_with_min_lr"])
def test_the_learning_rate_is_that_of_transformers_at_every_update(kind):
    from transformers import get_scheduler

    options = {"min_lr_rate": 0.1} if kind == "cosine_with_min_lr" else None
    plan, _ = planned(
        max_steps=12,
        num_iterations=2,
        warmup_steps=0.2,
        learning_rate=1.0,
        lr_scheduler_type=kind,
        lr_scheduler_kwargs=options,
    )
    (trl_schedule,) = get_scheduler(kind, torch.optim.SGD([torch.zeros(1)], 1.0), 3, 12, options).lr_lambdas
    learning_rates = [rate for step in range(1, plan.steps + 1) for rate in plan.step_params(step, {}).learning_rates]
    assert learning_rates == pytest.approx(list(map(trl_schedule, range(12))))


def test_every_argument_is_in_one_table_or_refused():
    listed = " ".join([*table.TRANSLATED, *table.UNSUPPORTED, table.PLACEMENT, table.LOGGING, table.IGNORED]).split()
    names = {field.name for field in dataclasses.fields(GRPOConfig)}
    assert len(listed) == len(set(listed)) and set(GRPOConfig.__annotations__) - set(listed) == {"_VALID_DICT_FIELDS"}
    assert len(names & set(listed)) > 150
    with pytest.raises(InputError) as caught:
        planned(
            min_p=0.1, loss_type="vespo", neftune_noise_alpha=1.0, optim="sgd", temperature=0.0, sync_ref_model=True
        )
    assert all(
        f"{name} is" in str(caught.value)
        for name in ("min_p", "loss_type", "neftune_noise_alpha", "optim", "sync_ref_model")
    )
    assert "rollout.temperature comes from temperature" in str(caught.value)


@pytest.mark.parametrize(
    ("arguments", "expected", "ignored"),
    [
        (
            {"loss_type": "sapo", "sapo_temperature_pos": 2.0, "sapo_temperature_neg": 3.0, "epsilon": 0.1},
            {"loss": "sapo", "sapo_tau_pos": 2, "sapo_tau_neg": 3, "aggregation": "seq-mean-token-mean"},
            "epsilon",
        ),
        (
            {"multi_objective_aggregation": "normalize_then_sum", "scale_rewards": "none"},
            {"advantage": "gdpo", "advantage_scale": "group", "advantage_eps": 1e-4},
            "scale_rewards",
        ),
        (
            {"off_policy_mask_threshold": 0.5, "sapo_temperature_pos": 2.0},
            {"reject_by": "opsm", "reject_above": 0.5},
            "sapo_temperature_pos",
        ),
    ],
)
def test_the_newer_losses_and_the_arguments_that_they_leave_unread(arguments, expected, ignored):
    plan, notices = planned(**arguments)
    assert dict(plan.config.algorithm).items() >= expected.items()
    assert notices == [f"these arguments are ignored, because they have no effect in this run: {ignored}"]


def test_sapo_with_sequence_ratios_is_refused():
    with pytest.raises(InputError, match="sapo uses one ratio for each token"):
        planned(loss_type="sapo", importance_sampling_level="sequence")


def test_arguments():
    with pytest.raises(TypeError, match="Did you mean per_device_train_batch_size"):
        GRPOConfig(per_device_batch_size=1)
    argv = ["--beta", "0.1", "--bf16", "--reward_weights", "1", "2", "--chat_template_kwargs", '{"a": false}']
    (args,) = HfArgumentParser(GRPOConfig).parse_args_into_dataclasses(argv)
    assert (args.beta, args.bf16, args.reward_weights, args.chat_template_kwargs) == (0.1, True, [1, 2], {"a": False})
    assert dataclasses.replace(args, beta=0.2).beta == 0.2
    plan, notices = planned(use_vllm=True, use_cpu=True, gradient_checkpointing=True)
    config = plan.config
    assert (config.importance, config.algorithm.importance_max, config.rollout.engine) == ("mask", 3, "builtin")
    assert "in place of vLLM" in notices[0] and "gradient_checkpointing" in notices[1]


def test_two_minimum_learning_rates_are_refused_as_such():
    with pytest.raises(InputError, match="min_lr and min_lr_rate set the same minimum") as caught:
        planned(lr_scheduler_type="cosine_with_min_lr", lr_scheduler_kwargs={"min_lr": 1e-7, "min_lr_rate": 0.1})
    assert "can only set" not in str(caught.value)
