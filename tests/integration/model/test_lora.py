"""LoRA, against peft's own model."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file
from support import reference
from support.image_data import BLUE, IMAGE, RED, text, user
from support.lora import save_trained_adapter
from support.models import CHAT_TEMPLATE, EOS, save_tiny, tiny_model, tiny_tokenizer
from support.reference import flat_weights
from support.vision_models import save_tiny_vlm
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

import rollgrove
from rollgrove import InputError, RunError
from rollgrove.rollout.builtin.replica import SamplerReplica

TOKENS = torch.tensor([[4, 5, 6, 7, 8, 9, 10]])
LORA = "model.lora.rank=4", "train.lr=0.01"


@pytest.mark.parametrize("family", ["llama-tied", "gpt2", "mixtral", "qwen3-moe"])
def test_the_merged_model_and_the_adapter_load_and_are_what_was_trained(project, family):
    base = save_tiny(project.path / "base", family)
    run = project.train(*LORA, f"model.path={base}", "data.eval=test.jsonl", "eval.temperature=1")
    merged = AutoModelForCausalLM.from_pretrained(run.model_path)
    adapted = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), run.adapter_path)
    assert torch.allclose(merged(TOKENS).logits, adapted(TOKENS).logits, atol=1e-4)
    assert not torch.allclose(merged(TOKENS).logits, tiny_model(family)(TOKENS).logits, atol=1e-2)
    for record in project.lines("run/eval/step-000002.jsonl"):
        expected = reference.logprobs(merged, [(record["prompt_tokens"], record["tokens"])])[0]
        assert record["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)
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
    replicas, commit = set(), SamplerReplica.commit_weights
    monkeypatch.setattr(
        SamplerReplica, "commit_weights", lambda self, *arguments: replicas.add(self) or commit(self, *arguments)
    )
    user_model, small = tiny_model().bfloat16(), "rollout={max_staleness: 1, samples_per_prompt: 2, max_new_tokens: 2}"
    settings = *LORA, small, "model.precision=bf16", "train.steps=100", "checkpoint.every=0"
    project.train(*settings, model=user_model, tokenizer=tiny_tokenizer())
    (replica,) = replicas
    assert torch.equal(flat_weights(user_model), flat_weights(tiny_model().bfloat16()))
    frozen = {name.replace(".base_layer", ""): w for name, w in replica._weights.items() if "lora_" not in name}
    assert all(torch.equal(frozen[name].bfloat16(), weight) for name, weight in user_model.named_parameters())
    assert frozen["model.layers.0.mlp.up_proj.weight"].dtype == torch.bfloat16


def test_an_adapter_sync_that_does_nothing_stops_the_run(project, monkeypatch):
    load = SamplerReplica._copy_weights
    monkeypatch.setattr(
        SamplerReplica, "_copy_weights", lambda self, bucket: self.tokens_generated or load(self, bucket)
    )
    with pytest.raises(RunError, match=r"sync after step 1 failed.*lora_B"):
        project.train("model.lora.rank=2", "rollout.max_staleness=1", "train.lr=1e-12")


@pytest.mark.parametrize("quantize", [False, True])
def test_it_learns(project, quantize):
    evaluation = "data.eval=test.jsonl", "eval={temperature: 1, samples_per_prompt: 8}"
    run = project.train(*LORA, f"model.lora.quantize={quantize}", "train.steps=25", *evaluation)
    assert run.summary["eval_reward_before"] < 0.6 < 0.85 < run.summary["eval_reward_after"]


def test_the_merged_model_of_a_4_bit_run_is_what_sampled(project):
    run = project.train(*LORA, "model.lora.quantize=true", "data.eval=test.jsonl")
    record, merged = (
        project.lines("run/eval/step-000002.jsonl")[0],
        AutoModelForCausalLM.from_pretrained(run.model_path),
    )
    expected = reference.logprobs(merged, [(record["prompt_tokens"], record["tokens"])])[0]
    assert record["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)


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
        ("model.lora.targets=lm_head", "not a linear layer of the decoder"),
        ("model.lora={adapter: dora, rank: 2}", "already defines it"),
        ("model.lora.adapter=dora", "only plain LoRA"),
        ("model.lora.adapter=./", "holds no peft adapter"),
        ("model.lora.adapter=wide", "does not fit this model"),
        ("model.path=wide", "An adapter goes in model.lora.adapter"),
    ],
)
def test_invalid_settings_are_refused(project, settings, message):
    save_trained_adapter(project.path / "dora", use_dora=True)
    save_trained_adapter(project.path / "wide", "qwen3")
    with pytest.raises(InputError, match=message):
        project.train(settings)


def test_train_vision_adapts_the_tower_too(project):
    base = save_tiny_vlm(project.path / "base")
    rows = [{"prompt": [user(IMAGE, text("1+1="))], "image": image} for image in (RED, BLUE)]
    settings = f"model.path={base}", "model.train_vision=true", "train.steps=1"
    run = project.train(*LORA, *settings, data=rows, reward=lambda completion: len(set(completion)))
    adapted = peft.PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(base), run.adapter_path)
    trained = {name for name, weight in adapted.named_parameters() if "lora_B" in name and weight.any()}
    assert all(any(part in name for name in trained) for part in ("vision_model", "connector", "text_model"))
    expected = flat_weights(adapted.merge_and_unload())
    assert torch.allclose(
        flat_weights(AutoModelForImageTextToText.from_pretrained(run.model_path)), expected, atol=1e-6
    )
