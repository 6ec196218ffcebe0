"""The rules by which the best step is selected, and best.json."""

import math

import pytest
from support.components import config_with

from rollgrove import InputError
from rollgrove.config.best_metric import BestMetric
from rollgrove.runs import identity
from rollgrove.runs.best import BestStep, comparable_steps, read_best, select_best


@pytest.mark.parametrize(
    ("text", "name", "lowest"),
    [
        ("eval/reward", "eval/reward", False),
        ("loss", "loss", True),
        ("critic/loss", "critic/loss", True),
        ("eval/parts/length_loss", "eval/parts/length_loss", True),
        ("eval/parts/gloss", "eval/parts/gloss", False),
        ("eval/source/loss/reward", "eval/source/loss/reward", False),
        ("max:loss", "loss", False),
        ("min:eval/set/a:b/reward", "eval/set/a:b/reward", True),
        ("eval/set/a:b/reward", "eval/set/a:b/reward", False),
    ],
)
def test_the_highest_value_is_best_except_for_a_loss(text, name, lowest):
    rule = BestMetric.parse(text)
    assert rule == BestMetric(name, lowest) == BestMetric.parse(str(rule))


@pytest.mark.parametrize(
    ("text", "values", "step"),
    [
        ("max:kl", [1, 3, 3, 2], 2),
        ("min:kl", [1, 0, 3, 0], 2),
        ("max:kl", [math.nan, -2, None, math.inf, -1], 5),
        ("min:kl", [math.nan, -math.inf, 4], 3),
        ("max:kl", [None, math.nan], None),
    ],
)
def test_the_earliest_wins_a_tie_and_only_numbers_count(text, values, step):
    history = [{"step": number, "kl": value} for number, value in enumerate(values, 1)]
    best = select_best(comparable_steps(BestMetric.parse(text), history, None))
    assert (best and best.step) == step


def test_best_json_stands_in_for_a_lost_record_of_the_same_metric():
    history = [{"step": 3, "eval/reward": 0.5, "eval/test_id": 7}]
    stored = BestStep(1, "eval/reward", 0.9, test_id=7)
    assert select_best(comparable_steps(BestMetric.parse("eval/reward"), history, stored)) == stored
    assert select_best(comparable_steps(BestMetric.parse("min:eval/reward"), history, stored)).step == 3


@pytest.mark.parametrize(
    ("content", "message"),
    [("{", "is damaged"), ('{"format": 1, "step": "1"}', "is damaged"), ('{"format": 2}', "newer rollgrove")],
)
def test_an_unusable_best_json_is_an_input_error(tmp_path, content, message):
    (tmp_path / "best.json").write_text(content)
    with pytest.raises(InputError, match=message):
        read_best(tmp_path)


def test_the_new_keys_change_neither_the_experiment_nor_the_folder_of_a_job(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    before = config_with({})
    after = config_with({"checkpoint": {"keep_best": "eval/reward", "save_model": True}})
    assert identity.differences(identity.experiment(before), after) == []
    assert identity.default_output(before, None) == identity.default_output(after, None)
