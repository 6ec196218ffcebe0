import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.components import config_with

from rollgrove.plan.epochs import BranchPoint
from rollgrove.plan.notices import plan_notices
from rollgrove.plan.training_plan import Plan


def plan_of(prompts, **train):
    return Plan(config_with({f"train.{key}": value for key, value in train.items()}), prompts)


@given(st.integers(1, 60), st.integers(1, 70), st.integers(1, 70), st.integers(1, 4))
def test_any_positive_sizes_draw_each_row_once_per_epoch(prompts, per_step, per_update, epochs):
    plan = plan_of(prompts, prompts_per_step=per_step, prompts_per_update=per_update, epochs=epochs)
    steps = [plan.prompt_draws(step) for step in range(1, plan.steps + 1)]
    draws = [draw for step in steps for draw in step]
    assert [draw.number for draw in draws] == list(range(epochs * prompts)) == list(range(plan.num_prompt_draws))
    for start in range(0, len(draws), prompts):
        assert sorted(draw.prompt_index for draw in draws[start : start + prompts]) == list(range(prompts))
    for step in steps:
        assert len(step) == min(per_step, prompts) or (step and (step[-1].number + 1) % prompts == 0)
        assert [draw for update in plan.split_into_updates(step) for draw in update] == step
        assert all(len(update) == per_update for update in plan.split_into_updates(step)[:-1])
    assert len(plan.split_into_updates(steps[0])) == plan.updates_per_step


@given(st.integers(1, 60), st.integers(1, 70), st.integers(1, 40))
def test_the_length_of_a_run_does_not_change_its_steps(prompts, per_step, steps):
    short, long = (plan_of(prompts, prompts_per_step=per_step, **end) for end in ({"steps": steps}, {"epochs": 50}))
    assert all(short.prompt_draws(step) == long.prompt_draws(step) for step in range(1, steps + 1))
    assert short.num_prompt_draws == sum(len(short.prompt_draws(step)) for step in range(1, steps + 1))


@given(st.integers(1, 30), st.integers(1, 35), st.integers(0, 29), st.integers(0, 2), st.booleans())
def test_a_branch_draws_the_rest_of_its_epoch_and_then_whole_ones(prompts, per_step, position, epoch, drop_last):
    position %= prompts
    config = config_with({"train.prompts_per_step": per_step, "train.epochs": 4, "data.drop_last": drop_last})
    plan = Plan(config, prompts, BranchPoint(step=7, epoch=epoch, position=position))

    size = min(per_step, prompts)
    expected = []
    for number in range(epoch, 4):
        remaining = range(number * prompts + (position if number == epoch else 0), (number + 1) * prompts)
        batches = [list(remaining[start : start + size]) for start in range(0, len(remaining), size)]
        expected += [batch for batch in batches if len(batch) == size or not drop_last]
    assert [[draw.number for draw in plan.prompt_draws(step)] for step in range(8, plan.steps + 1)] == expected
    assert plan.num_prompt_draws == sum(map(len, expected))


def test_counts():
    config = config_with(["train.prompts_per_step=32", "train.prompts_per_update=5", "train.epochs=10"])
    assert Plan(config, 500).counts() == {
        "prompts": 500,
        "steps": 160,
        "prompt_visits": 5000,
        "prompts_per_step": 32,
        "prompts_per_update": 5,
        "generated_per_step": 256,
        "trained_per_step": 256,
        "updates_per_step": 7,
        "stop_reason": "train.epochs=10",
    }


def test_the_order_follows_seed_and_epoch():
    def order(step, *overrides):
        return [draw.prompt_index for draw in Plan(config_with(overrides), 8).prompt_draws(step)]

    assert order(1) == order(1) != order(2)
    assert order(1) != order(1, "seed=1")
    assert order(2, "data.shuffle=false") == list(range(8))


@pytest.mark.parametrize(
    ("schedule", "learning_rates"),
    [
        ("constant", [0, 0.5, 1, 1, 1, 1]),
        ("linear", [0, 0.5, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0, 0.5, 1, (2 + 2**0.5) / 4, 0.5, (2 - 2**0.5) / 4]),
    ],
)
def test_schedules(schedule, learning_rates):
    plan = plan_of(10, steps=6, warmup_steps=2, lr=1.0, schedule=schedule)
    assert [plan.lr(step) for step in range(1, 7)] == pytest.approx(learning_rates)


def test_a_schedule_by_update_with_a_warmup_ratio_and_a_minimum():
    train = {"prompts_per_step": 2, "prompts_per_update": 1, "schedule_by": "update", "schedule": "linear"}
    plan = plan_of(10, steps=3, warmup_steps=0.49, lr=1.0, min_lr_ratio=0.2, **train)
    assert [rate for step in (1, 2, 3) for rate in plan.step_params(step, {}).learning_rates] == pytest.approx(
        [0, 0.5, 1, 0.8, 0.6, 0.4]
    )


def test_dropping_the_last_step_of_an_epoch():
    plan = Plan(config_with(["data.drop_last=true", "train={epochs: 3, prompts_per_step: 4}"]), 10)
    draws = [draw for step in range(1, plan.steps + 1) for draw in plan.prompt_draws(step)]
    assert (plan.steps, plan.num_prompt_draws, len({draw.number for draw in draws})) == (6, 24, 24)
    assert len({draw.prompt_index for draw in draws}) > 8
    assert Plan(plan.config, 3).num_prompt_draws == 9


def test_when_it_evaluates_and_saves():
    overrides = ["train.steps=7", "data.eval=held.jsonl", "eval.every=3", "checkpoint={every: 4, minutes: 2}"]
    plan = Plan(config_with(overrides), 10)
    assert [step for step in range(8) if plan.should_evaluate(step)] == [0, 3, 6, 7]
    assert [step for step in range(1, 8) if plan.should_save(step, 119)] == [4, 7]
    assert plan.should_save(1, 120)


@pytest.mark.parametrize(
    "override",
    [
        "train.prompts_per_step=11",
        "train.prompts_per_update=9",
        "train.warmup_steps=3",
        "algorithm.clip_low=0.1",
        "eval.every=2",
    ],
)
def test_a_setting_without_effect_gets_a_notice(override):
    assert plan_notices(Plan(config_with(), 10)) == []
    (notice,) = plan_notices(Plan(config_with([override]), 10))
    assert override.partition("=")[0] in notice
