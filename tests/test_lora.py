"""LoRA, against peft's own model."""

import json

import peft
import pytest
import reference
import torch
from parts import Recording, uneven_groups
from reference import PlainTrainer, flat_weights, relative_error
from safetensors.torch import load_file
from tiny import CHAT_TEMPLATE, EOS, save_tiny, tiny_model, tiny_tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

import rollgrove
from rollgrove import InputError, RunError
from rollgrove.model.quantized import QuantizedLinear
from rollgrove.rollout.replica import Replica

TOKENS = torch.tensor([[4, 5, 6, 7, 8, 9, 10]])
LORA = "model.lora.rank=4", "train.lr=0.01"


def save_trained_adapter(folder, family="llama", **options):
    model = peft.get_peft_model(tiny_model(family), peft.LoraConfig(r=3, target_modules="all-linear", **options))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                weight.normal_(std=0.05)
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("family", ["llama-tied", "gpt2", "phi", "lfm2"])
def test_the_gradient_and_the_reference_are_those_of_peft(tmp_path, family, recompute):
    plain = PlainTrainer(save_trained_adapter(tmp_path, family, use_rslora=True, lora_dropout=0.3), kl_coef=0.5)
    settings = {"model.lora.adapter": tmp_path, "algorithm.kl_coef": 0.5}
    ours = Recording(tiny_model(family), settings, recompute=recompute, budget=30)
    for step in range(2):
        plain.step([uneven_groups()], 0.0)
        metrics = ours.step([uneven_groups()], 1e-2)
        assert relative_error(ours.gradients[-1], plain.gradients[-1]) < 1e-5
        assert (metrics["kl"] == 0) == (step == 0)
        plain.model.base_model.model.load_state_dict(ours.model.state_dict())


def test_the_reference_and_the_critic_hold_no_copy_of_the_base():
    trainer = Recording(tiny_model(), ["model.lora.rank=2", "algorithm={name: ppo, kl_coef: 0.1}"]).trainer
    assert all("lora_" in name for name in trainer._reference.rows)
    for name, weight in trainer._actor.weights.items():
        shared = trainer._critic.weights[name].data_ptr() == weight.data_ptr()
        assert shared == ("lora_" not in name and "lm_head" not in name)


@pytest.mark.parametrize("family", ["llama-tied", "gpt2", "mixtral", "qwen3-moe"])
def test_the_merged_model_and_the_adapter_load_and_are_what_was_trained(project, family):
    base = save_tiny(project.path / "base", family)
    run = project.train(*LORA, f"model.path={base}", "data.eval=test.jsonl", "eval.temperature=1")
    merged = AutoModelForCausalLM.from_pretrained(run.model_path)
    adapted = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), run.adapter_path)
    assert torch.allclose(merged(TOKENS).logits, adapted(TOKENS).logits, atol=1e-4)
    assert not torch.allclose(merged(TOKENS).logits, tiny_model(family)(TOKENS).logits, atol=1e-2)
    for line in project.lines("run/eval/step-000002.jsonl"):
        expected = reference.logprobs(merged, [(line["prompt_tokens"], line["tokens"])])[0]
        assert line["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)
    assert AutoTokenizer.from_pretrained(run.model_path).chat_template == CHAT_TEMPLATE
    assert merged.generation_config.eos_token_id == EOS
    assert all("lora_" in key for key in load_file(next(run.path.glob("checkpoints/*/*.safetensors"))) if "/" in key)


@pytest.mark.parametrize("settings", [[], ["model.lora.merge=false"], ["model.lora={merge: false, quantize: true}"]])
def test_evaluating_a_run_gives_its_last_score(project, settings):
    run = project.train(*settings, *LORA, "data.eval=test.jsonl", "eval={temperature: 1, samples_per_prompt: 8}")
    assert run.model_path.exists() == (not settings) and run.adapter_path.exists()
    assert (
        rollgrove.evaluate(run).scores["reward"]
        == run.summary["eval_reward_after"]
        != run.summary["eval_reward_before"]
    )
    (run.path / "summary.json").unlink()  # as if it were unfinished
    assert rollgrove.evaluate(run).scores["reward"] == run.summary["eval_reward_after"]


@pytest.mark.slow
def test_100_syncs_leave_a_bf16_base_bit_identical(project, monkeypatch):
    replicas, commit = set(), Replica.commit
    monkeypatch.setattr(Replica, "commit", lambda self, *arguments: replicas.add(self) or commit(self, *arguments))
    given, small = tiny_model().bfloat16(), "rollout={max_staleness: 1, samples_per_prompt: 2, max_new_tokens: 2}"
    settings = *LORA, small, "model.precision=bf16", "train.steps=100", "checkpoint.every=0"
    project.train(*settings, model=given, tokenizer=tiny_tokenizer())
    (replica,) = replicas
    assert torch.equal(flat_weights(given), flat_weights(tiny_model().bfloat16()))
    frozen = {name.replace(".base_layer", ""): w for name, w in replica._weights.items() if "lora_" not in name}
    assert all(torch.equal(frozen[name].bfloat16(), weight) for name, weight in given.named_parameters())
    assert frozen["model.layers.0.mlp.up_proj.weight"].dtype == torch.bfloat16


def test_an_adapter_sync_that_does_nothing_stops_the_run(project, monkeypatch):
    load = Replica.load_now
    monkeypatch.setattr(Replica, "load_now", lambda self, bucket: self.tokens_generated or load(self, bucket))
    with pytest.raises(RunError, match=r"sync after step 1 failed.*lora_B"):
        project.train("model.lora.rank=2", "rollout.max_staleness=1", "train.lr=1e-12")


@pytest.mark.parametrize("quantize", [False, True])
def test_it_learns(project, quantize):
    evaluation = "data.eval=test.jsonl", "eval={temperature: 1, samples_per_prompt: 8}"
    run = project.train(*LORA, f"model.lora.quantize={quantize}", "train.steps=25", *evaluation)
    assert run.summary["eval_reward_before"] < 0.6 < 0.85 < run.summary["eval_reward_after"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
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
    plain = Recording(unpacked, ["model.lora.rank=2"])
    for learner in (ours, plain):
        learner.step([uneven_groups()])
    actual, expected = (learner.gradients[0][learner.gradients[0] != 0] for learner in (ours, plain))
    assert len(layers) > 7 and relative_error(actual, expected) < 1e-5


def test_the_merged_model_of_a_4_bit_run_is_what_sampled(project):
    run = project.train(*LORA, "model.lora.quantize=true", "data.eval=test.jsonl")
    line, merged = project.lines("run/eval/step-000002.jsonl")[0], AutoModelForCausalLM.from_pretrained(run.model_path)
    expected = reference.logprobs(merged, [(line["prompt_tokens"], line["tokens"])])[0]
    assert line["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_finished_run_can_be_merged_later_and_never_keeps_an_old_merge(project):
    for steps, merge in ((1, False), (1, True), (2, False)):
        assert (
            project.train(*LORA, f"train.steps={steps}", f"model.lora.merge={merge}".lower()).model_path.exists()
            == merge
        )


def test_targets_and_alpha(project):
    run = project.train("model.lora={rank: 2, alpha: 6, targets: [q_proj, 1.mlp.up_proj]}")
    assert json.loads((run.adapter_path / "adapter_config.json").read_text())["lora_alpha"] == 6
    assert len(load_file(run.adapter_path / "adapter_model.safetensors")) == 2 * 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("model.lora.targets=q_prog", "Did you mean q_proj"),
        ("model.lora.targets=lm_head", "no linear layer of the decoder"),
        ("model.lora={adapter: dora, rank: 2}", "brings its own"),
        ("model.lora.adapter=dora", "only plain LoRA"),
        ("model.lora.adapter=./", "holds no peft adapter"),
        ("model.lora.adapter=wide", "does not fit this model"),
        ("model.path=wide", "An adapter goes in model.lora.adapter"),
    ],
)
def test_what_is_refused(project, settings, message):
    save_trained_adapter(project.path / "dora", use_dora=True)
    save_trained_adapter(project.path / "wide", "qwen3")
    with pytest.raises(InputError, match=message):
        project.train(settings)
