from importlib import metadata

import pytest
from support.project import invoke

from rollgrove import load_config


@pytest.mark.parametrize(
    ("flags", "suggestion"),
    [(["--lr", "1e-5"], "train.lr=VALUE"), (["--num-generations=4"], "rollout.samples_per_prompt="), (["--x"], "lr=")],
)
def test_a_setting_given_as_a_flag(flags, suggestion):
    result = invoke("train", "arithmetic", *flags)
    assert result.exit_code == 2 and suggestion in result.stderr


def test_the_version():
    assert invoke("--version").stdout == f"rollgrove {metadata.version('rollgrove')}\n"


def test_a_printed_recipe_is_a_config(tmp_path):
    assert "arithmetic" in invoke("recipes").stdout
    (tmp_path / "mine.yaml").write_text(invoke("recipes", "arithmetic").stdout)
    assert load_config(tmp_path / "mine.yaml") == load_config("arithmetic")
    assert invoke("recipes", "nope").exit_code == 2
