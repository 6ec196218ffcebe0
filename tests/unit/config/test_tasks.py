import re

import pytest

from rollgrove import InputError, load_config
from rollgrove.config.load import load_for_evaluation
from rollgrove.config.messages import key_for
from rollgrove.config.yaml_text import escape_notices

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


def test_an_override_may_replace_the_last_use_of_a_top_level_value():
    saved = load_config(MIX).for_saving()
    assert load_config(saved, ["tasks.maths=null"]).task_names == ["game"]
    assert load_config(saved, ["tasks.maths.data.max_prompt_tokens=9"]).for_task("maths").data.max_prompt_tokens == 9
    with pytest.raises(InputError, match=r"data\.max_prompt_tokens is set, but has no effect"):
        load_config(saved, ["tasks.maths=null", "data.max_prompt_tokens=9"])


def test_a_name_may_be_a_number_and_a_section_may_be_empty():
    config = load_config(MIX, ["tasks=[{name: 2024, data: {train: a}, reward: }]", "tasks.2024.weight=2"])
    assert [(task.name, task.weight, task.reward) for task in config.tasks] == [("2024", 2, {})]


def test_a_task_without_episodes_does_not_get_the_limits_of_the_top_level():
    config = load_config(MIX, ["episode={tools: calculator, max_turns: 3}", "tasks.maths.episode.tools=[]"])
    maths, game = config.task_configs()
    assert (maths.episode.active, game.episode.active, game.episode.max_turns) == (False, True, 3)


def test_the_top_level_may_have_the_limits_for_the_tasks_with_episodes():
    config = load_config(MIX, ["episode.max_turns=3", "tasks.game.episode.tools=calculator"])
    assert config.for_task("game").episode.max_turns == 3


def test_under_sft_one_task_with_rewards_is_enough_for_the_sampling_settings():
    sft = ["algorithm.name=sft", "reward=null", "eval.temperature=1", "rollout.stop=END"]
    rewards = ["tasks.game.reward.functions=math", "tasks.game.data.eval=c.jsonl"]
    assert load_config(MIX, sft, rewards).for_task("game").rollout.stop == ("END",)
    with pytest.raises(InputError, match=r"^in the task maths, rollout\.max_new_tokens: no effect"):
        load_config(MIX, sft, rewards, "tasks.maths.rollout.max_new_tokens=5")


def test_an_evaluation_needs_only_one_dataset_of_a_task():
    config, _, notices = load_for_evaluation(MIX, ["tasks.game.data.train=c.jsonl"])
    assert [task.data.eval for task in config.task_configs()] == [("a.jsonl",), ("c.jsonl",)]
    assert notices == ["there is no data.eval, so data.train is scored."]

    only_eval = MIX | {"tasks": [MIX["tasks"][0], {"name": "game", "data": {"eval": "c.jsonl"}}]}
    config, _, notices = load_for_evaluation(only_eval)
    assert ([task.data.eval for task in config.task_configs()], notices) == ([None, ("c.jsonl",)], [])
    for override, advice in (
        ("tasks.game.weight=2", "Remove it"),
        ("tasks.game.data.train=d", "Use tasks.game.data.eval"),
    ):
        with pytest.raises(InputError, match=f"has no effect on an evaluation. {advice}"):
            load_for_evaluation(only_eval, override)


def test_latex_that_yaml_has_garbled_is_noticed_in_a_task():
    config = load_config(MIX, ['tasks.maths.data.system_prompt="Use \\boxed{}"'])
    (notice,) = escape_notices(config.flat())
    assert notice.startswith("tasks.maths.data.system_prompt has")


def test_a_tasks_keys_are_not_suggested_without_its_name():
    assert (key_for("data"), key_for("reward")) == (None, None)


def test_a_python_object_in_a_task_is_refused():
    with pytest.raises(InputError, match=r"^tasks\.game\.reward\.functions has .* can't hold Python objects"):
        load_config(MIX, {"tasks.game.reward.functions": [len]})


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
        (MIX, "episode.max_turns=3", "episode.max_turns is set, but there are no episode.tools"),
        (MIX, "tasks.game.episode.max_turns=3", "in the task game, episode.max_turns is set, but there are no"),
        (MIX, "data.eval=x", "Move it there, as in tasks.maths.data.eval"),
        (MIX, "tasks={maths: {data: {train: a}}}", "but it should be a list, in which each task has a name"),
        (MIX, "tasks.game.weight=70%", "tasks.game.weight is '70%', but it should be a valid number"),
        (MIX, "tasks.game.reward=[math]", "Did you mean tasks.game.reward.functions?"),
        (MIX, "tasks.game.rollout.max_tokens=3", "in the task game, rollout.max_tokens is not a setting"),
        (MIX, "tasks.game.reward.functions={function: f, kwargs: {key: <secret>}}", "give tasks.game.reward.functions"),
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
