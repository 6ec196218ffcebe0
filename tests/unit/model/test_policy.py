import pytest
import torch
from support.components import Recording, choose_policy, uneven_groups
from support.models import FALLBACK, FAST, tiny_model
from support.parity import pairs_of, policy_logprobs, score_for
from support.reference import PlainTrainer, flat_weights, relative_error
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from rollgrove import InputError
from rollgrove.model.attention import tree_attention
from rollgrove.model.cpu.policy import CpuPolicy


@pytest.mark.parametrize("family", FAST | FALLBACK)
def test_logprobs_and_the_choice_of_path(family):
    model, pairs = tiny_model(family), pairs_of(uneven_groups())
    policy, reason = choose_policy(model, torch.float32, 1000)
    if family in FAST:
        assert (type(policy), reason) == (CpuPolicy, None)
    else:
        assert reason and FALLBACK[family][2] in reason
    expected = torch.cat(score_for(family)(model, pairs, 0.7))
    assert (policy_logprobs(policy, pairs, 0.7) - expected).abs().max() < 1e-4


def test_a_leak_between_samples_is_found_however_small():
    model = tiny_model()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output + 1e-9 * output.roll(1, dims=1).tril())
    assert "leak" in choose_policy(model, torch.float32, 100)[1]


def test_an_unknown_change_to_the_logits_is_found():
    model = tiny_model()
    model.lm_head.register_forward_hook(lambda _, __, logits: logits * 1.05)
    assert "differ" in choose_policy(model, torch.float32, 100)[1]


def test_an_output_layer_with_further_parameters_is_found_also_while_they_change_nothing():
    model = tiny_model()
    model.lm_head.scale = torch.nn.Parameter(torch.ones(()))
    model.lm_head.register_forward_hook(lambda layer, _, logits: logits * layer.scale)
    assert "further parameters" in choose_policy(model, torch.float32, 100)[1]


@pytest.mark.parametrize("family", ["phimoe", "longrope"])
def test_a_limit_that_the_run_never_reaches_keeps_the_fast_path(family):
    assert choose_policy(tiny_model(family), torch.float32, 13)[1] is None


def test_a_model_that_sees_the_future_is_refused():
    config = AutoConfig.for_model(
        "bert", vocab_size=30, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, initializer_range=0.3
    )
    with pytest.raises(InputError, match="see later tokens"):
        choose_policy(AutoModelForCausalLM.from_config(config), torch.float32, 100)


def test_multimodal_gemma_trains_its_text_model_alone():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=tiny_model("gemma3").config.to_dict(),
        vision_config=vision | {"image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    model, groups = AutoModelForImageTextToText.from_config(config).eval(), uneven_groups()
    tower = flat_weights(model.model.vision_tower)
    reference, ours = PlainTrainer(model), Recording(model, {"train.weight_decay": 0.5})
    reference.step([groups], 1e-3)
    ours.step([groups])
    assert ours.fallback_reason is None
    assert relative_error(ours.gradients[0], reference.gradients[0]) < 1e-5
    assert torch.equal(tower, flat_weights(model.model.vision_tower))


def test_only_a_failure_in_the_models_own_code_chooses_the_fallback_path(monkeypatch):
    def refuse_packed_input(_module, _arguments, keywords):
        if "layout" in keywords:
            raise ValueError("no packing here")

    model = tiny_model()
    model.model.layers[0].register_forward_pre_hook(refuse_packed_input, with_kwargs=True)
    assert "no packing here" in choose_policy(model, torch.float32, 100)[1]
    monkeypatch.setattr(tree_attention, "device_tuning", {}.__getitem__)
    with pytest.raises(KeyError):
        choose_policy(tiny_model("gemma2"), torch.float32, 100)
