import re

import pytest

from rollgrove import InputError, load_config

MIX = {
    "model": {"path": "model"},
    "data": {"max_prompt_tokens": 50},
    "reward": {"functions": ["math"]},
    "tasks": [
        {"name": "maths", "data": {"train": "a.jsonl"}},
        {"name": "game", "data": {"train": "b.jsonl", "max_prompt_tokens": 1024}, "rollout": {"max_new_tokens": 900}},
    ],
}
SFT = {"model": {"path": "model"}, "data": {"train": "a.jsonl"}, "algorithm": {"name": "sft"}}


def test_a_task_follows_the_top_level_in_the_keys_that_it_leaves_out_also_after_saving():
    config = load_config(load_config(MIX).for_saving(), ["data.max_prompt_tokens=70", "tasks.maths.data.eval=007"])
    maths, game = config.task_configs()
    assert (maths.data.max_prompt_tokens, game.data.max_prompt_tokens) == (70, 1024)
    assert (maths.rollout.max_new_tokens, game.rollout.max_new_tokens, config.max_new_tokens) == (512, 900, 900)
    assert (maths.data.eval, game.data.eval) == (("007",), None)
    assert load_config(config, ["tasks.maths=null", "data=null"]).task_names == ["game"]


def test_a_task_with_an_environment_has_its_reward_by_default():
    overrides = ["reward=null", "tasks.maths.reward.functions=math", "tasks.game.episode.environment=RunningTotal"]
    assert load_config(MIX, overrides).for_task("game").reward.functions[0].function == "environment"


def test_a_tasks_paths_are_relative_to_the_config_file(tmp_path):
    (tmp_path / "a.jsonl").touch()
    (tmp_path / "mix.yaml").write_text(str(MIX))
    assert load_config(tmp_path / "mix.yaml").for_task("maths").data.train == (str(tmp_path / "a.jsonl"),)


@pytest.mark.parametrize(
    ("config", "override", "message"),
    [
        (MIX, "tasks.game.weight=0", "the task game has weight 0, so none of its prompts would be drawn"),
        (MIX, "tasks.game.name=maths", "2 tasks are named maths"),
        (MIX, "tasks.game.name=a/b", "Use only letters, digits, - and _"),
        (MIX, "tasks.gmae.weight=2", "no task named gmae. Its tasks are maths, game."),
        (MIX, "tasks.game.data.train=[]", "in the task game, data.train is missing"),
        (MIX, "tasks.game.data.trian=x", "in the task game, data.trian is not a setting"),
        (MIX, "tasks.game.rollout.temperature=0.5", "rollout.temperature, which can't differ between tasks"),
        (MIX, "data.eval=x", "Move it there, as in tasks.maths.data.eval"),
        (MIX, "tasks.maths.data.max_prompt_tokens=9", "data.max_prompt_tokens is set, but has no effect"),
        (MIX, "reward=null", "in the task maths, reward.functions is missing"),
        (MIX, "data.min_reward=1", "only algorithm.name=sft reads it"),
        (MIX, "algorithm.name=distill", "teacher.path is not set"),
        (SFT, "algorithm.kl_coef=0.1", "algorithm.kl_coef: no effect with algorithm.name=sft"),
        (SFT, "rollout.samples_per_prompt=4", "rollout.samples_per_prompt: no effect with algorithm.name=sft"),
        (SFT, "curriculum={}", "curriculum: no effect with algorithm.name=sft"),
        (SFT, "teacher.path=big", "teacher: no effect with algorithm.name=sft"),
        (SFT, "rollout.max_new_tokens=9", "because nothing is sampled"),
        (SFT, "reward.functions=math", "rewards only score the evaluations, and there is no data.eval"),
    ],
)
def test_a_setting_that_cannot_work_is_named(config, override, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_config(config, [override])
