"""The layers that an adapter covers, as `peft` itself finds them from the adapter's config."""

import copy

import peft
import pytest
from support.expert_models import tiny_moe
from support.models import tiny_model
from support.vision_models import tiny_vlm
from torch import nn

from rollgrove import InputError
from rollgrove.config.model import LoraConfig
from rollgrove.model.lora import check_vllm_can_load, find_adapter

pytestmark = pytest.mark.filterwarnings("ignore:The PEFT config's `base_model_name_or_path`")


def adapted_by_peft(model, train_vision=False, **settings):
    """Return the names of the layers and of the fused weights that `peft` adapts."""
    config = find_adapter(LoraConfig(**settings), model, "", train_vision).config
    adapted = peft.get_peft_model(copy.deepcopy(model), copy.deepcopy(config)).base_model
    return {*adapted.targeted_module_names, *adapted.targeted_parameter_names}


def linear_names(model):
    return {name for name, module in model.named_modules() if type(module) is nn.Linear} - {"lm_head"}


@pytest.mark.parametrize("model_type", ["qwen2_moe", "glm4_moe"])
def test_the_experts_are_adapted_only_if_they_are_named(model_type):
    model = tiny_moe(model_type)
    experts = {name for name, weight in model.named_parameters() if weight.dim() == 3}
    assert adapted_by_peft(model) == linear_names(model)
    assert adapted_by_peft(model, targets=["all-linear", "experts"]) == linear_names(model) | experts
    assert adapted_by_peft(model, targets=["experts.down_proj"]) == {name for name in experts if "down" in name}
    assert adapted_by_peft(model, targets=["down_proj"]) == {name for name in linear_names(model) if "down" in name}


def test_the_default_leaves_out_the_layer_of_mamba_that_peft_refuses():
    model = tiny_model("mamba")
    assert adapted_by_peft(model) == {name for name in linear_names(model) if "out_proj" not in name}


@pytest.mark.parametrize("family", ["smolvlm", "qwen2.5-vl", "gemma4-vl"])
def test_a_tower_is_adapted_only_under_train_vision(family):
    model = tiny_vlm(family)
    decoder = {name for name in linear_names(model) if ".text_model." in name or ".language_model." in name}
    queries = {name for name in decoder if name.endswith("q_proj")}
    tower = {name for name in linear_names(model) - decoder if "audio" not in name}
    assert tower and adapted_by_peft(model) == decoder
    assert adapted_by_peft(model, targets=["q_proj"]) == queries
    assert adapted_by_peft(model, train_vision=True, targets=["q_proj"]) == queries | tower


@pytest.mark.parametrize(
    ("train_vision", "message"), [(True, "set model.train_vision=true"), (False, "no weights for")]
)
def test_an_existing_adapter_must_agree_with_train_vision(tmp_path, train_vision, message):
    model = tiny_vlm()
    adapter = find_adapter(LoraConfig(), model, "", train_vision)
    adapter.save(tmp_path, adapter.initial_weights(0))
    assert find_adapter(LoraConfig(adapter=str(tmp_path)), model, "", train_vision).shapes == adapter.shapes
    with pytest.raises(InputError, match=message):
        find_adapter(LoraConfig(adapter=str(tmp_path)), model, "", not train_vision)


def test_what_cannot_be_done_with_experts_is_said():
    model = tiny_moe("qwen3_moe")
    with pytest.raises(InputError, match=r"Write `experts` to adapt those.* are experts\.down_proj, experts\.gate_up"):
        find_adapter(LoraConfig(targets=["up_proj"]), model, "")
    with pytest.raises(InputError, match="the adapter covers the fused experts"):
        check_vllm_can_load(find_adapter(LoraConfig(targets=["experts"]), model, "").config)
    with pytest.raises(InputError, match="has no fused experts"):
        find_adapter(LoraConfig(quantize=True, quantize_experts=True), tiny_model(), "")
    (notice,) = find_adapter(LoraConfig(quantize=True), model, "").notices
    assert "quantize_experts=true" in notice
