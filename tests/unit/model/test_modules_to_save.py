"""Adapters that also train whole modules, against peft's own model."""

import asyncio
import logging

import peft
import pytest
import torch
from support.components import Recording, config_with, uneven_groups
from support.lora import save_trained_adapter
from support.memory_plans import planned
from support.models import tiny_model
from support.reference import PlainTrainer, relative_error
from transformers import AutoModelForCausalLM

from rollgrove import InputError
from rollgrove.model.cpu import linear
from rollgrove.model.hardware import Hardware
from rollgrove.model.lora import find_adapter
from rollgrove.model.quantized import QuantizedLinear
from rollgrove.preflight.memory_estimate import estimate_memory

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TOKENS = torch.tensor([[4, 5, 6, 7, 8, 9, 10]])
BOTH = ["embed_tokens", "lm_head"]
CASES = {
    "untied": ("llama", {"modules_to_save": [*BOTH, "norm", "down_proj"]}),
    "tied, only the embeddings": ("gemma3", {"modules_to_save": ["embed_tokens"]}),
    "tied, only the head": ("llama-tied", {"modules_to_save": ["lm_head"]}),
    "kept tied": ("llama-tied", {"modules_to_save": BOTH, "ensure_weight_tying": True}),
    "fallback path": ("olmo-hybrid", {"modules_to_save": BOTH}),
}


def trained_weights(model):
    """Return the trained weights of our model or of peft's, under our names."""
    weights = {
        name.removeprefix("base_model.model.").replace(".modules_to_save.default", ""): weight
        for name, weight in model.named_parameters()
        if weight.requires_grad
    }
    return dict(sorted(weights.items()))


def trained_gradient(model, flat_gradient):
    parts = flat_gradient.split([weight.numel() for weight in model.parameters()])
    by_id = {id(weight): part for weight, part in zip(model.parameters(), parts, strict=True)}
    return torch.cat([by_id[id(weight)] for weight in trained_weights(model).values()])


@pytest.mark.parametrize("case", CASES)
def test_the_gradient_the_reference_and_the_exports_are_those_of_peft(tmp_path, monkeypatch, case):
    monkeypatch.setattr(linear, "MIN_WEIGHTS", 1)
    family, options = CASES[case]
    plain = PlainTrainer(save_trained_adapter(tmp_path, family, **options), kl_coef=0.5, max_norm=1e9)
    base = tiny_model(family)
    ours = Recording(base, {"model.lora.adapter": tmp_path, "algorithm.kl_coef": 0.5}, budget=30)
    assert trained_weights(ours.model).keys() == trained_weights(plain.model).keys()
    for step in range(2):
        plain.step([uneven_groups()[:2]], 0.0)
        metrics = ours.step([uneven_groups()[:2]], 1e-2)
        expected = trained_gradient(plain.model, plain.gradients[-1])
        assert relative_error(trained_gradient(ours.model, ours.gradients[-1]), expected) < 1e-5
        assert (metrics["kl"] == 0) == (step == 0)
        for name, weight in trained_weights(plain.model).items():
            weight.detach().copy_(ours.model.get_parameter(name).detach())

    for name in ("adapter", "model"):
        (tmp_path / name).mkdir()
        asyncio.run(ours.learner.export(name, tmp_path / name))
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "model", attn_implementation="eager")
    for loaded in (merged, peft.PeftModel.from_pretrained(tiny_model(family), tmp_path / "adapter")):
        assert torch.allclose(loaded(TOKENS).logits, plain.model(TOKENS).logits, atol=1e-4)
    assert merged.config.tie_word_embeddings == (case == "kept tied")
    assert torch.equal(base(TOKENS).logits, tiny_model(family)(TOKENS).logits)


@pytest.mark.gpu
def test_the_gpu_kernels_give_the_gradient_of_the_cpu(quick_kernels):
    settings = ["model.lora={rank: 2, modules_to_save: [embed_tokens, lm_head, norm]}", "algorithm.kl_coef=0.5"]
    on_cpu = Recording(tiny_model("llama-tied"), settings)
    on_gpu = Recording(tiny_model("llama-tied").cuda(), settings, dtype=torch.bfloat16)
    assert on_gpu.trainer.policy.features.fused_modules
    for step in range(2):
        on_cpu.step([uneven_groups()[:2]], 1e-2)
        metrics = on_gpu.step([uneven_groups()[:2]], 1e-2)
        assert relative_error(on_gpu.gradients[-1].cpu(), on_cpu.gradients[-1]) < 0.05
        assert (metrics["kl"] == 0) == (step == 0)
        on_cpu.trainer.load_state(
            on_gpu.trainer.gather_state(dict.fromkeys(on_gpu.trainer.state_shapes(), torch.float32))
        )


def test_a_trained_layer_is_not_quantized_and_the_critic_has_its_own_copy():
    settings = ["model.lora={rank: 2, quantize: true, modules_to_save: [embed_tokens, o_proj]}", "algorithm.name=ppo"]
    ours = Recording(tiny_model(), settings)
    attention = ours.model.model.layers[0].self_attn
    assert isinstance(attention.q_proj.base_layer, QuantizedLinear)
    assert torch.equal(attention.o_proj.weight, tiny_model().model.layers[0].self_attn.o_proj.weight)
    name = "model.embed_tokens.weight"
    assert ours.trainer._critic.trained_weights[name].data_ptr() != ours.model.get_parameter(name).data_ptr()


@pytest.mark.parametrize(
    ("names", "message"),
    [("embed_token", "Did you mean embed_tokens"), ("act_fn", "act_fn"), ("layers", "does not fit")],
)
def test_a_name_that_would_train_nothing_is_refused(names, message):
    with pytest.raises(InputError, match=message):
        find_adapter(config_with([f"model.lora.modules_to_save={names}"]).model.lora, tiny_model(), "")


def test_an_adapters_dropout_untying_and_unknown_modules_get_notices(tmp_path):
    save_trained_adapter(tmp_path, "llama-tied", lora_dropout=0.05, modules_to_save=["lm_head", "score"])
    adapter = find_adapter(config_with({"model.lora.adapter": tmp_path}).model.lora, tiny_model("llama-tied"), "")
    for notice, words in zip(adapter.notices, ("lora_dropout is 0.05", "has score", "unties"), strict=True):
        assert words in notice


def test_the_memory_estimate_counts_the_copies_and_their_temporary_gradients():
    with torch.device("meta"):
        model = tiny_model(vocab_size=1_000_000)
    _, plain, _, _ = planned(model, 16, 80, ["model.lora.rank=2"])
    _, adapter, memory, _ = planned(model, 16, 80, ["model.lora={rank: 2, modules_to_save: embed_tokens}"])
    table = model.get_input_embeddings().weight.numel()
    assert adapter.parameters == plain.parameters + table
    assert adapter.trains_embeddings and not plain.trains_embeddings

    run = memory.compute.run
    hardware = Hardware(run.device, "bf16", 0, "")
    without, with_gradients = (
        estimate_memory(
            model.config, run.parameters, run.workload, hardware, adapter=table, adapter_trains_embeddings=trains
        ).compute.training_pass(16, False)
        for trains in (False, True)
    )
    assert with_gradients - without >= 4 * table


def test_bitsandbytes_is_silent_only_while_peft_adds_the_adapter(monkeypatch, caplog):
    library_logger = logging.getLogger("bitsandbytes.backends.cpu.ops")
    monkeypatch.setattr(logging.getLogger("bitsandbytes"), "handlers", [caplog.handler])
    inject = peft.inject_adapter_in_model

    def noisy_inject(*arguments, **options):
        library_logger.warning("no kernel")
        return inject(*arguments, **options)

    monkeypatch.setattr(peft, "inject_adapter_in_model", noisy_inject)
    find_adapter(config_with(["model.lora.rank=2"]).model.lora, tiny_model(), "")
    assert not caplog.records
    library_logger.warning("later")
    assert "later" in caplog.text
