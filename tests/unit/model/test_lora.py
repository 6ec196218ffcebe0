import pytest
import torch
from support.components import Recording, uneven_groups
from support.lora import save_trained_adapter
from support.models import tiny_model
from support.reference import PlainTrainer, relative_error

from rollgrove.model.quantized import QuantizedLinear


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("family", ["llama-tied", "gpt2", "phi", "lfm2", "qwen3.5"])
@pytest.mark.slow
def test_the_gradient_and_the_reference_are_those_of_peft(tmp_path, family, recompute):
    reference = PlainTrainer(save_trained_adapter(tmp_path, family, use_rslora=True, lora_dropout=0.3), kl_coef=0.5)
    settings = {"model.lora.adapter": tmp_path, "algorithm.kl_coef": 0.5}
    ours = Recording(tiny_model(family), settings, recompute=recompute, budget=30)
    for step in range(2):
        reference.step([uneven_groups()], 0.0)
        metrics = ours.step([uneven_groups()], 1e-2)
        assert relative_error(ours.gradients[-1], reference.gradients[-1]) < 1e-5
        assert (metrics["kl"] == 0) == (step == 0)
        reference.model.base_model.model.load_state_dict(ours.model.state_dict())


def test_the_reference_and_the_critic_hold_no_copy_of_the_base():
    trainer = Recording(tiny_model(), ["model.lora.rank=2", "algorithm={name: ppo, kl_coef: 0.1}"]).trainer
    assert all("lora_" in name for name in trainer._frozen["reference"].local_shards)
    for name, weight in trainer._actor.weights.items():
        shared = trainer._critic.weights[name].data_ptr() == weight.data_ptr()
        assert shared == ("lora_" not in name and "lm_head" not in name)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["llama", "gpt2", "mamba"])
def test_a_4_bit_base_trains_as_its_unpacked_weights_would(family, device):
    ours = Recording(tiny_model(family).to(device), ["model.lora={rank: 2, quantize: true}"])
    unpacked = tiny_model(family).to(device)
    layers = {name: layer for name, layer in ours.model.named_modules() if isinstance(layer, QuantizedLinear)}
    for name, layer in layers.items():
        weight, values = (
            unpacked.get_submodule(name.removesuffix(".base_layer")).weight,
            layer.dequantized(torch.float32),
        )
        values = values.T if layer.transposed else values
        assert 0.01 < relative_error(values, weight.detach()) < 0.15 and layer.packed.nbytes == weight.numel() // 2
        weight.detach().copy_(values)
    reference = Recording(unpacked, ["model.lora.rank=2"])
    for learner in (ours, reference):
        learner.step([uneven_groups()])
    actual, expected = (learner.gradients[0][learner.gradients[0] != 0] for learner in (ours, reference))
    assert len(layers) > 7 and relative_error(actual, expected) < 1e-5
