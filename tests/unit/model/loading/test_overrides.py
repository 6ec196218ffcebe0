import pytest
import torch
from support.models import edit_config, save_tiny
from transformers import AutoModelForCausalLM

from rollgrove.config.model import ModelConfig
from rollgrove.model.loading.find import find_model

YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}


@pytest.mark.parametrize("older_file", [False, True])
def test_overrides_give_the_model_of_an_edited_config(tmp_path, older_file):
    folder, tokens = save_tiny(tmp_path), torch.arange(20)[None]
    if older_file:
        edit_config(folder, rope_parameters=None, rope_theta=10000.0)
    before = AutoModelForCausalLM.from_pretrained(folder)(tokens).logits
    source = find_model(ModelConfig(path=str(folder), overrides={"rope_scaling": YARN, "rope_theta": 50.0}))
    loaded = [source.load(torch.device("cpu")), source.load_mmap()]
    edit_config(folder, rope_parameters=None, rope_scaling=YARN, rope_theta=50.0)
    expected = AutoModelForCausalLM.from_pretrained(folder)(tokens).logits
    assert source.context_length == 4 * 4096 and not torch.allclose(before, expected, atol=1e-2)
    assert all(torch.allclose(model(tokens).logits, expected, atol=1e-5) for model in loaded)
