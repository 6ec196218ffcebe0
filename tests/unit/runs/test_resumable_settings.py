from rollgrove.config.keys import KEYS
from rollgrove.runs.identity import may_change


def test_settings_that_affect_training_may_not_change_on_resume():
    fixed = ("seed", "algorithm.", "model.path", "data.shuffle", "rollout.t", "train.lr", "train.prompts_")
    assert not [key for key in KEYS if key.startswith(fixed) and may_change(key)]
