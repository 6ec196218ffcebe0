"""Models whose config is overridden, or that bring their own code."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support.models import edit_config, save_tiny

from rollgrove import InputError

OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_overrides_are_checked_and_saved(project):
    with pytest.raises(InputError, match="Did you mean max_position_embeddings"):
        project.train("model.overrides={max_position_embedding: 99}")
    run = project.train("model.overrides={max_position_embeddings: 99}")
    assert json.loads((run.model_path / "config.json").read_text())["max_position_embeddings"] == 99


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_a_models_own_code_runs_only_when_trusted(project, warm_start, workers):
    modules_cache = Path(os.environ["HF_MODULES_CACHE"])
    shutil.rmtree(modules_cache / "transformers_modules", ignore_errors=True)
    folder = save_tiny(project.path / "own")
    (folder / "own.py").write_text(OWN_CODE)
    edit_config(
        folder, model_type="own", auto_map={"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    )
    command = "train", "config.yaml", "model.path=own", f"train.workers={workers}"
    if workers == 1:
        refused = project.command(*command)
        assert refused.returncode == 2 and "set model.trust_remote_code" in refused.stderr
        assert not list(modules_cache.rglob("own.py"))
    trained = project.command(*command, "model.trust_remote_code=true")
    assert trained.returncode == 0, trained.stderr
    assert list(modules_cache.rglob("own.py"))
    assert (project.path / "run/model/own.py").read_text() == OWN_CODE
    assert "auto_map" in json.loads((project.path / "run/model/config.json").read_text())
