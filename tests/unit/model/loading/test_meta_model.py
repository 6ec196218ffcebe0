import torch
from support.components import model_at
from support.models import save_tiny, tiny_model

from rollgrove.model.loading.meta_model import to_meta_model, with_one_layer_of_weights


def test_a_meta_model_has_no_weights_and_the_buffers_of_an_fp32_load(tmp_path):
    source = model_at(save_tiny(tmp_path, "gemma3", torch.bfloat16))
    saved, in_fp32 = source.load_mmap(), source.load(torch.device("cpu"))
    meta_model = to_meta_model(saved, rebuild=True)
    assert {weight.dtype for weight in saved.parameters()} == {torch.bfloat16}
    assert all(weight.is_meta and weight.dtype == torch.float32 for weight in meta_model.parameters())
    assert all(torch.equal(buffer, in_fp32.get_buffer(name)) for name, buffer in meta_model.named_buffers())
    probe_model = with_one_layer_of_weights(meta_model, saved).model
    assert probe_model.layers[0].mlp.up_proj.weight.data_ptr() == probe_model.layers[1].mlp.up_proj.weight.data_ptr()


def test_files_more_precise_than_their_config_are_not_rounded(tmp_path):
    config = save_tiny(tmp_path) / "config.json"
    config.write_text(config.read_text().replace("float32", "bfloat16"))
    assert torch.equal(model_at(tmp_path).load_mmap().lm_head.weight, tiny_model().lm_head.weight)
