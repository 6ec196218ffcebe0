import asyncio

import pytest
import torch
from safetensors.torch import load_file
from support.components import at_once, learner_of, model_at
from support.models import save_tiny, tiny_model
from transformers import AutoModelForCausalLM

from rollgrove.checkpoint import model_files
from rollgrove.model.loading.meta_model import to_meta_model


@pytest.mark.parametrize("untie", [False, True])
@pytest.mark.parametrize("family", ["llama-tied", "mixtral", "gpt2"])
def test_a_model_written_in_shards_is_what_transformers_writes(tmp_path, monkeypatch, family, untie):
    monkeypatch.setattr(model_files, "SHARD_BYTES", 30_000)
    model = model_at(save_tiny(tmp_path / "start", family)).load_mmap()
    folder = tmp_path / "shards"
    folder.mkdir()
    meta_model = to_meta_model(model, rebuild=True)
    learner = learner_of(tiny_model(family))[0]
    asyncio.run(
        model_files.write_model(folder, meta_model, learner.gather_weights, at_once, torch.float32, untie=untie)
    )
    names = {name for path in folder.glob("*.safetensors") for name in load_file(path)}
    assert names == set(load_file(tmp_path / "start/model.safetensors")) | ({"lm_head.weight"} if untie else set())
    loaded = AutoModelForCausalLM.from_pretrained(folder)
    tokens = torch.tensor([[4, 5, 6]])
    assert len(list(folder.glob("*.safetensors"))) > 1
    assert loaded.config.tie_word_embeddings == (family != "mixtral" and not untie)
    assert torch.allclose(loaded(tokens).logits, tiny_model(family)(tokens).logits, atol=1e-5)
