"""Grouped experts, against the stock loop over the experts and against `peft`."""

import peft
import pytest
import torch
from support.components import Recording, uneven_groups
from support.expert_models import MOE, tiny_moe
from support.reference import PlainTrainer, relative_error

from rollgrove import InputError
from rollgrove.model import quantized
from rollgrove.model.experts.check import check_grouped_experts
from rollgrove.model.experts.linear import GroupedLinear
from rollgrove.model.experts.stock import expert_weights, fused_experts
from rollgrove.model.lora import merge_lora
from rollgrove.model.qlora import quantized_weight
from rollgrove.model.views import model_view

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TOKENS = torch.tensor([[4, 5, 6, 7, 8, 9, 10]])


@pytest.mark.parametrize("model_type", MOE)
def test_the_gradient_is_that_of_the_stock_experts(model_type):
    model = tiny_moe(model_type)
    plain = PlainTrainer(model)
    ours = Recording(model, budget=60)
    plain.step([uneven_groups()[:2]], 0.0)
    ours.step([uneven_groups()[:2]])
    assert any(isinstance(module, GroupedLinear) for module in ours.trainer.policy.model.modules())
    assert relative_error(ours.gradients[0], plain.gradients[0]) < 1e-5


def test_experts_compute_in_the_precision_of_autocast():
    view = model_view(tiny_moe("qwen3_moe"), "eager")
    dtypes = []
    for module in view.modules():
        if isinstance(module, GroupedLinear):
            module.register_forward_hook(lambda _module, _inputs, output: dtypes.append(output.dtype))
    with torch.autocast("cpu", torch.bfloat16):
        view(TOKENS)
    assert dtypes == [torch.bfloat16] * 4


def test_frozen_experts_are_held_in_the_precision_of_the_run():
    model = Recording(tiny_moe("gpt_oss"), ["model.lora.rank=2"], dtype=torch.bfloat16).model
    assert [weight.dtype for weight in expert_weights(model).values()] == [torch.bfloat16] * 4


def test_experts_that_differ_from_their_own_code_are_refused():
    model = tiny_moe("qwen3_moe")
    for experts in fused_experts(model).values():
        experts._apply_gate = lambda gate_up: gate_up.chunk(2, -1)[0]
    with pytest.raises(InputError, match=r"experts \(Qwen3MoeExperts\) give other results"):
        check_grouped_experts(model)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("model_type", "targets"),
    [
        ("qwen3_moe", {"target_modules": "all-linear"}),  # peft takes this to mean the experts and the router too
        ("gpt_oss", {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    ],
)
def test_lora_on_experts_has_the_gradient_of_peft(tmp_path, model_type, targets, device):
    adapted = peft.get_peft_model(tiny_moe(model_type), peft.LoraConfig(r=3, init_lora_weights=False, **targets))
    adapted.save_pretrained(tmp_path)
    plain = PlainTrainer(adapted.to(device).eval())
    ours = Recording(tiny_moe(model_type).to(device), {"model.lora.adapter": tmp_path}, recompute=True)
    plain.step([uneven_groups()[:1]], 0.0)
    ours.step([uneven_groups()[:1]])
    assert relative_error(ours.gradients[0], plain.gradients[0]) < 1e-5

    lora_weights = {name: weight.cpu() for name, weight in adapted.get_base_model().named_parameters()}
    merged = adapted.merge_and_unload()
    for name, weight in tiny_moe(model_type).named_parameters():
        assert torch.allclose(
            merge_lora(ours.model, name, weight, lora_weights), merged.get_parameter(name).cpu(), atol=1e-6
        )


@pytest.mark.parametrize("device", DEVICES)
def test_4_bit_experts_train_as_their_unpacked_weights_would(device):
    lora = ["model.lora={rank: 2, targets: [q_proj, experts]}"]
    in_4_bits = ["model.lora.quantize=true", "model.lora.quantize_experts=true"]
    ours = Recording(tiny_moe("gpt_oss").to(device), lora + in_4_bits)
    assert not expert_weights(ours.model)
    unpacked = tiny_moe("gpt_oss").to(device)
    for name, weight in unpacked.named_parameters():
        holder = quantized_weight(ours.model, name)
        if holder is not None:
            assert relative_error(holder.rounded_weight(), weight.detach()) < 0.15
            weight.detach().copy_(holder.rounded_weight())

    reference = Recording(unpacked, lora)
    for learner in (ours, reference):
        learner.step([uneven_groups()[:1]])
    actual, expected = (learner.gradients[0][learner.gradients[0] != 0] for learner in (ours, reference))
    assert relative_error(actual, expected) < 1e-5


def test_a_weight_that_is_quantized_in_pieces_has_the_same_values(monkeypatch):
    weight = torch.randn(3, 10, 12)
    whole = quantized.QuantizedWeight(weight, weight.device).rounded_weight()
    monkeypatch.setattr(quantized, "_WEIGHTS_PER_CALL", 128)
    assert torch.equal(quantized.QuantizedWeight(weight, weight.device).rounded_weight(), whole)


@pytest.mark.gpu
def test_the_bf16_copies_of_the_experts_follow_an_update_in_place(quick_kernels):
    ours = Recording(tiny_moe("qwen3_moe").cuda(), dtype=torch.bfloat16)
    layers = [
        module for module in ours.trainer.policy.for_sampling().model.modules() if isinstance(module, GroupedLinear)
    ]
    before = [(layer.weight_copy.data_ptr(), layer.weight_copy.clone()) for layer in layers]
    ours.step([uneven_groups()[:1]], lr=1e-2)
    assert len(layers) == 4
    for layer, (address, values) in zip(layers, before, strict=True):
        assert layer.weight_copy.data_ptr() == address and not torch.equal(layer.weight_copy, values)
        assert torch.equal(layer.weight_copy, layer.weight.bfloat16())


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 5e-3)])
@pytest.mark.parametrize("sizes", [[0, 3, 0, 0, 1], [130, 0, 7, 128, 0]])
def test_the_kernels_multiply_each_row_with_its_experts_matrix(sizes, dtype, tolerance):
    from rollgrove.model.cuda.kernels.grouped_matmul import add_grouped_gradient, grouped_matmul

    experts = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    ends = torch.tensor(sizes).cumsum(0).int().cuda()
    inputs = torch.randn(len(experts), 70).to(dtype)
    grad = torch.randn(len(experts), 135).to(dtype)
    matrices = torch.randn(len(sizes), 70, 135).mT
    expected = torch.einsum("roi,ri->ro", matrices.to(dtype).float()[experts], inputs.float())
    assert relative_error(grouped_matmul(inputs.cuda(), matrices.cuda(), ends).float().cpu(), expected) < tolerance

    total = matrices.cuda()
    add_grouped_gradient(total, grad.cuda(), inputs.cuda(), ends)
    expected = matrices.index_add(0, experts, grad.float()[:, :, None] * inputs.float()[:, None])
    assert relative_error(total.cpu(), expected) < 1e-5
