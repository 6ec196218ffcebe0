import json
from collections import Counter
from pathlib import Path

import pytest
from support.components import config_with

from rollgrove import InputError
from rollgrove.orchestrator.curriculum import Curriculum
from rollgrove.orchestrator.pass_rates import PassRateJudge
from rollgrove.plan.notices import plan_notices
from rollgrove.plan.prompt_pool import PromptPool
from rollgrove.plan.training_plan import Plan
from rollgrove.rewards.functions import load_rewards
from rollgrove.runs.checkpoints import Checkpoint
from rollgrove.types import Group, Prompt, Score, Trajectory

TWO_TASKS = ["data=null", "tasks=[{name: a, weight: 3, data: {train: a.jsonl}}, {name: b, data: {train: b.jsonl}}]"]


def quality(completion):
    return 0.0


def rewards_of(*functions):
    config = config_with({"reward": {"functions": list(functions)}})
    return load_rewards(config, {"given:quality": quality}, ())


EXACT = rewards_of("exact")


def group_of(scores):
    return Group(Prompt(0, [1], "?", "1", {}), [Trajectory(text="1") for _ in scores], list(scores))


def graded(values, name="exact"):
    return group_of([Score(None, error="failed") if value is None else Score(value, {name: value}) for value in values])


def plan_of(sizes, *overrides):
    overrides = ["curriculum={min_pass_rate: 0.1}", "train={steps: 1000, prompts_per_step: 4}", *overrides]
    config = config_with(overrides + TWO_TASKS if len(sizes) > 1 else overrides)
    return Plan(config, sum(sizes), task_sizes=sizes if config.tasks else ())


def begin(plan, checkpoint=None):
    return Curriculum(plan, dict.fromkeys(plan.rows_by_task, EXACT), checkpoint)


def train(curriculum, steps, num_passing):
    """Return each step's draws, and the last metrics. `num_passing(step, prompt_index)` of four samples pass."""
    draws_by_step = []
    for step in steps:
        draws = curriculum.prompt_draws(step)
        groups = [graded([float(i < num_passing(step, draw.prompt_index)) for i in range(4)]) for draw in draws]
        metrics = curriculum.finish_step(step, list(zip(draws, groups, strict=True)))
        draws_by_step.append(draws)
    return draws_by_step, metrics


def times_drawn(draws_by_step):
    return Counter(draw.prompt_index for draws in draws_by_step for draw in draws)


def mostly_solved(step, index):
    return {0: 2, 1: 0}.get(index % 5, 4)


def changing(step, index):
    return [4, 4, 0, 2, 4, 3, 4][(index + step // 9) % 7]


def test_prompts_out_of_range_are_drawn_a_tenth_as_often_and_none_is_lost():
    plan = plan_of((40,))
    draws, metrics = train(begin(plan), range(1, 151), mostly_solved)
    assert draws[:10] == [plan.prompt_draws(step) for step in range(1, 11)]
    counts = times_drawn(draws[10:])  # 50 passes, each with the 8 prompts in range and a tenth of the other 32
    assert counts == {index: 5 if index % 5 else 50 for index in range(40)}
    pool = [metrics[f"curriculum/{name}"] for name in ("unseen", "too_hard", "in_range", "solved", "pass_rate")]
    assert pool == [0, 8, 8, 24, 0.7]
    assert metrics["curriculum/revisits"] == sum(draw.prompt_index % 5 > 0 for draw in draws[-1])


def test_a_prompt_that_the_model_has_forgotten_comes_back_into_range():
    curriculum = begin(plan_of((20,)))
    assert train(curriculum, range(1, 6), lambda step, index: 4)[1]["curriculum/solved"] == 20
    draws, metrics = train(curriculum, range(6, 60), lambda step, index: 2 if index == 7 else 4)
    counts = times_drawn(draws[10:])
    assert metrics["curriculum/in_range"] == 1 and counts.pop(7) >= 8 * max(counts.values())


@pytest.mark.parametrize(("size", "num_passing"), [(1, 4), (3, 0), (12, 4)])
def test_steps_stay_full_and_even_when_no_prompt_is_in_range(size, num_passing):
    draws, _ = train(begin(plan_of((size,))), range(1, 61), lambda step, index: num_passing)
    counts = times_drawn(draws)
    assert {len(each) for each in draws} == {min(4, size)}
    assert len(counts) == size and len(set(counts.values())) == 1


def test_each_task_has_its_own_pool_and_keeps_its_share_and_its_seeds():
    plan = plan_of((20, 10))
    draws, metrics = train(begin(plan), range(1, 41), lambda step, index: 4 if index < 19 else 2)
    for step, step_draws in enumerate(draws, start=1):
        assert [(d.number, d.task) for d in step_draws] == [(d.number, d.task) for d in plan.prompt_draws(step)]
        assert all(draw.prompt_index in plan.rows_by_task[draw.task] for draw in step_draws)
    assert [metrics[f"{prefix}curriculum/in_range"] for prefix in ("", "tasks/a/", "tasks/b/")] == [11, 1, 10]


@pytest.mark.parametrize("staleness", [0, 2])
def test_a_result_first_changes_the_step_after_the_steps_in_flight(staleness):
    plan = plan_of((4,), f"rollout.max_staleness={staleness}", "data.shuffle=false")
    draws, _ = train(begin(plan), range(1, 9), lambda step, index: 4 if index else 2)
    changed = [step for step in range(1, 9) if draws[step - 1] != plan.prompt_draws(step)]
    assert changed[0] == 1 + 1 + staleness


def resampled(curriculum, plan, step):
    """Return all prompts that dynamic sampling adds to a step in which no group has rewards that differ."""
    draws = list(curriculum.prompt_draws(step))
    while more := plan.resample_draws(step, Counter(draw.task for draw in draws), Counter()):
        draws += curriculum.choose_resamples(step, more, draws)
    return [draw for draw in draws if draw.resample]


def checkpoint_of(curriculum, step):
    return Checkpoint(Path("checkpoint"), step, {}, json.loads(json.dumps(curriculum.state())))


@pytest.mark.parametrize("sizes", [(14,), (9, 5)])
@pytest.mark.parametrize("staleness", [0, 3])
def test_a_curriculum_that_is_restored_after_every_step_draws_the_same(sizes, staleness):
    plan = plan_of(sizes, f"rollout.max_staleness={staleness}", "algorithm.max_resamples=2")
    unbroken = begin(plan)
    resumed = begin(plan)
    for step in range(1, 30):
        assert resampled(resumed, plan, step) == resampled(unbroken, plan, step)
        assert train(resumed, [step], changing) == train(unbroken, [step], changing)
        resumed = begin(plan, checkpoint_of(resumed, step))


def test_dynamic_sampling_prefers_prompts_in_range_and_does_not_depend_on_when_it_draws():
    plan = plan_of((20, 20), "rollout.max_staleness=2", "algorithm.max_resamples=50")
    curriculum = begin(plan)
    train(curriculum, range(1, 31), mostly_solved)
    early = resampled(curriculum, plan, 33)
    assert all(draw.prompt_index in plan.rows_by_task[draw.task] for draw in early)
    assert 0.6 < sum(draw.prompt_index % 5 == 0 for draw in early) / len(early) < 0.8  # 4 / (4 + 16 / 10)
    train(curriculum, [31, 32], lambda step, index: 4)
    assert resampled(curriculum, plan, 33) == early


def test_a_state_of_a_later_format_is_refused():
    with pytest.raises(InputError, match=r"has format 2.*Upgrade"):
        begin(plan_of((4,)), Checkpoint(Path("checkpoint"), 1, {}, {"curriculum": {"format": 2}}))


def test_a_million_pass_rates_take_little_room():
    config = plan_of((4,), "data.shuffle=false").config
    pool = PromptPool(config, None, range(10**6))
    for index in range(0, 10**6, 10):
        pool.record(index, index * index % 9 / 8)
    state = json.dumps(pool.state([], []))
    restored = PromptPool(config, None, range(10**6))
    restored.restore(json.loads(state))
    assert len(state) < 200_000 and restored.counts() == pool.counts() and pool.counts()["unseen"] == 900_000


def test_the_running_rate_moves_halfway_and_a_rate_at_a_limit_is_in_range():
    pool = PromptPool(plan_of((4,)).config, None, range(1))
    rates = []
    for latest in (0.9, 0.5, 1.0, 1.0):
        pool.record(0, latest)
        rates.append((pool.sum_of_pass_rates(), pool.is_out_of_range(0)))
    assert rates == [(0.9, False), (0.7, False), (0.85, False), (0.925, True)]


def test_the_grader_decides_what_passes_and_not_the_total_reward():
    scores = [Score(right + 0.9, {"exact": right, "quality": 0.9}) for right in (1.0, 0.0, 0.0, 0.0)]
    assert PassRateJudge(rewards_of("exact", "given:quality")).judge([group_of(scores)]) == [(0.25, False)]


def test_a_failed_reward_is_not_a_zero():
    assert PassRateJudge(EXACT).judge([graded([1.0, None]), graded([None, None])]) == [(1.0, False), (None, False)]
    curriculum = begin(plan_of((4,)))
    metrics = curriculum.finish_step(1, [(draw, graded([None, None])) for draw in curriculum.prompt_draws(1)])
    assert (metrics["curriculum/unseen"], metrics["curriculum/pass_rate"]) == (4, None)


def test_other_rewards_count_on_the_scale_of_all_rewards_so_far():
    judge = PassRateJudge(rewards_of("given:quality"))
    assert judge.judge([graded([0.25, 0.5, None], "quality")]) == [(0.375, True)]
    assert judge.judge([graded([8.0, 8.0], "quality"), graded([-2.0, 3.0], "quality")]) == [(1.0, True), (0.25, True)]
    assert judge.judge([graded([3.0, 3.0], "quality")]) == [(0.5, True)]


def test_settings_that_leave_the_curriculum_nothing_to_do():
    with pytest.raises(InputError, match="leaves no range"):
        config_with(["curriculum={min_pass_rate: 0.95}"])
    (notice,) = plan_notices(Plan(config_with(["curriculum={}"]), 40))
    assert notice.startswith("curriculum: no prompt is skipped in the first pass")
    assert plan_notices(Plan(config_with(["curriculum={}", "train.epochs=2"]), 40)) == []
