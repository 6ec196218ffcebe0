"""Models whose config is overridden, or that bring their own code."""

import json

import pytest
import torch
from tiny import save_tiny
from transformers import AutoModelForCausalLM

from rollgrove import InputError
from rollgrove.config.schema import ModelConfig
from rollgrove.model.source import find_model

OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}


def edit_config(folder, **entries):
    config = json.loads((folder / "config.json").read_text()) | entries
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not None}))


@pytest.mark.parametrize("older_file", [False, True])
def test_overrides_give_the_model_of_an_edited_config(tmp_path, older_file):
    folder, tokens = save_tiny(tmp_path), torch.arange(20)[None]
    if older_file:
        edit_config(folder, rope_parameters=None, rope_theta=10000.0)
    before = AutoModelForCausalLM.from_pretrained(folder)(tokens).logits
    source = find_model(ModelConfig(path=str(folder), overrides={"rope_scaling": YARN, "rope_theta": 50.0}))
    loaded = [source.load(torch.device("cpu")), source.mapped()]
    edit_config(folder, rope_parameters=None, rope_scaling=YARN, rope_theta=50.0)
    expected = AutoModelForCausalLM.from_pretrained(folder)(tokens).logits
    assert source.context == 4 * 4096 and not torch.allclose(before, expected, atol=1e-2)
    assert all(torch.allclose(model(tokens).logits, expected, atol=1e-5) for model in loaded)


def test_overrides_are_checked_and_saved(project):
    with pytest.raises(InputError, match="Did you mean max_position_embeddings"):
        project.train("model.overrides={max_position_embedding: 99}")
    run = project.train("model.overrides={max_position_embeddings: 99}")
    assert json.loads((run.model_path / "config.json").read_text())["max_position_embeddings"] == 99


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_a_models_own_code_runs_only_when_trusted(project, monkeypatch, workers):
    monkeypatch.setenv("HF_MODULES_CACHE", str(project.path / "modules"))
    folder = save_tiny(project.path / "own")
    (folder / "own.py").write_text(OWN_CODE)
    edit_config(
        folder, model_type="own", auto_map={"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    )
    command = "train", "config.yaml", "model.path=own", f"train.workers={workers}"
    if workers == 1:
        refused = project.command(*command)
        assert refused.returncode == 2 and "set model.trust_remote_code" in refused.stderr
        assert not list(project.path.glob("modules/**/own.py"))
    trained = project.command(*command, "model.trust_remote_code=true")
    assert trained.returncode == 0, trained.stderr
    assert (project.path / "run/model/own.py").read_text() == OWN_CODE
    assert "auto_map" in json.loads((project.path / "run/model/config.json").read_text())
