import json
import math
import random
from collections import Counter
from fractions import Fraction

import pytest
from support.components import config_with

from rollgrove.plan.epochs import BranchPoint
from rollgrove.plan.notices import plan_notices
from rollgrove.plan.shares import Shares
from rollgrove.plan.task_mix import continue_mix
from rollgrove.plan.training_plan import Plan
from rollgrove.runs.parent import Parent, read_parent


def mix_plan(weights, sizes, *overrides, start=None):
    tasks = [{"name": name, "weight": weight, "data": {"train": "a.jsonl"}} for name, weight in weights.items()]
    config = config_with(["data=null", f"tasks={json.dumps(tasks)}", *overrides])
    return Plan(config, sum(sizes), start or BranchPoint(), sizes)


def draws_of(plan, first_step=1):
    return [draw for step in range(first_step, plan.steps + 1) for draw in plan.prompt_draws(step)]


def is_within_quota(counts, weights):
    fractions = [Fraction(str(weight)) for weight in weights]
    quotas = [sum(counts) * fraction / sum(fractions) for fraction in fractions]
    return all(math.floor(quota) <= count <= math.ceil(quota) for count, quota in zip(counts, quotas, strict=True))


def test_jumping_to_a_draw_gives_the_counts_of_going_through_all_and_they_are_within_one_of_the_shares():
    rng = random.Random(0)
    for _ in range(25):
        weights = [rng.choice([rng.randint(1, 9), 0.1 + rng.random(), 0.5]) for _ in range(rng.randint(1, 7))]
        counts = [0] * len(weights)
        for number, task in enumerate(Shares(weights).tasks_of(0, 300), start=1):
            counts[task] += 1
            assert is_within_quota(counts, weights)
            if number % 7 == 0:
                assert Shares(weights).counts_after(number) == counts


def test_shares_do_not_drift_in_a_long_run():
    weights = [0.123456789, 1 / 3, 0.01, 2.5]
    counts = Shares(weights).counts_after(10**12)
    assert sum(counts) == 10**12 and is_within_quota(counts, weights)
    assert Shares([0.7, 0.3]).counts_after(10**18) == [7 * 10**17, 3 * 10**17]


@pytest.mark.parametrize("drop_last", ["false", "true"])
def test_seven_tenths_and_three_tenths_are_exact(drop_last):
    overrides = ["train={steps: 10, prompts_per_step: 3}", f"data.drop_last={drop_last}"]
    sizes = (5, 2) if drop_last == "true" else (40, 50)
    plan = mix_plan({"maths": 0.7, "code": 0.3}, sizes, *overrides)
    assert Counter(draw.task for draw in draws_of(plan)) == plan.draws_by_task() == {"maths": 21, "code": 9}


def test_each_task_makes_its_own_passes_and_an_epoch_has_as_many_draws_as_all_have_rows():
    plan = mix_plan({"large": 1, "small": 1}, (20, 3), "train={epochs: 2, prompts_per_step: 8, prompts_per_update: 2}")
    draws = draws_of(plan)
    assert [draw.number for draw in draws] == list(range(46))
    large, small = ([draw.prompt_index for draw in draws if draw.task == name] for name in ("large", "small"))
    assert sorted(large[:20]) == list(range(20)) != large[:20]
    passes = [tuple(small[start : start + 3]) for start in range(0, 21, 3)]
    assert {tuple(sorted(each)) for each in passes} == {(20, 21, 22)} and len(set(passes)) > 1
    for update in plan.split_into_updates(plan.prompt_draws(1)):
        assert {draw.task for draw in update} == {"large", "small"}

    in_order = mix_plan({"large": 1, "small": 1}, (20, 3), "data.shuffle=false")
    assert [draw.prompt_index for draw in in_order.prompt_draws(1)] == [0, 20, 1, 21, 2, 22, 3, 20]


def test_dynamic_sampling_draws_only_from_the_task_that_lacks_groups_and_within_its_limit():
    plan = mix_plan({"a": 3, "b": 1}, (30, 10), "algorithm.max_resamples=2")
    drawn = Counter(a=6, b=2)
    resamples = []
    while draws := plan.resample_draws(1, drawn, Counter(a=6)):
        drawn.update(draw.task for draw in draws)
        resamples += draws
    assert [(draw.task, draw.resample) for draw in resamples] == [("b", 1), ("b", 2), ("b", 3), ("b", 4)]
    assert all(30 <= draw.prompt_index < 40 for draw in resamples)


def test_a_task_without_a_draw_gets_a_notice():
    (notice,) = plan_notices(mix_plan({"a": 1, "rare": 0.001}, (30, 10)))
    assert notice.startswith("the task rare is never trained on")


def branch_of(parent, step, weights):
    """Return the plan of a branch after `step`, whose start has been through run.json."""
    epoch, position = divmod(parent.prompt_draws(step + 1)[0].number, parent.prompts)
    num_draws = sum(len(parent.prompt_draws(each)) for each in range(parent.start.step + 1, step + 1))
    overrides = ["train={steps: 30, prompts_per_step: 4}"]
    config = mix_plan(weights, parent.task_sizes, *overrides).config
    parent_weights = {task.name: task.weight for task in parent.config.tasks}
    start = continue_mix(BranchPoint(step, epoch, position), config, parent.start, parent_weights, num_draws)
    stored = json.loads(json.dumps({"parent": Parent("parent", start).as_json()}))
    return mix_plan(weights, parent.task_sizes, *overrides, start=read_parent(stored).branch_point)


def test_a_branch_and_its_branch_draw_what_the_parent_would_have():
    parent = mix_plan({"a": 0.7, "b": 0.2, "c": 0.1}, (9, 5, 3), "train={steps: 30, prompts_per_step: 4}")
    branch = branch_of(parent, 7, {"a": 7, "b": 2, "c": 1})
    assert draws_of(branch, 8) == draws_of(parent, 8)
    assert branch.draws_by_task() == Counter(draw.task for draw in draws_of(parent, 8))
    assert draws_of(branch_of(branch, 13, {"a": 0.7, "b": 0.2, "c": 0.1}), 14) == draws_of(parent, 14)


def test_new_weights_count_from_the_branch_and_each_task_goes_on_with_its_next_row():
    parent = mix_plan({"a": 0.9, "b": 0.1}, (100, 100), "train={steps: 30, prompts_per_step: 4}")
    branch = branch_of(parent, 7, {"a": 1, "b": 1})
    assert branch.draws_by_task() == {"a": 46, "b": 46}
    rows = [draw.prompt_index for draw in draws_of(parent)[:28] + draws_of(branch, 8)]
    assert len(set(rows)) == 120
