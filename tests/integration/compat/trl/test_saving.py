"""The type and the contents of what a TRL program saves."""

import json
from pathlib import Path

import peft
import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file
from support.chat_models import HELLO, byte_tokenizer, save_chat_model
from support.models import save_tiny
from support.reference import flat_weights
from transformers import AutoModelForCausalLM

from rollgrove import InputError
from rollgrove.compat.trl import GRPOConfig, GRPOTrainer, translate

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TOKENS = torch.tensor([[4, 5, 6, 7]])
SMALL = {"num_generations": 4, "max_completion_length": 6, "max_steps": 2, "learning_rate": 1e-2, "use_cpu": True}


def digits(completions, **kwargs):
    return [sum(map(str.isdigit, str(completion))) for completion in completions]


def trainer_of(model, output="out", prompt="1+1=", peft_config=None, **arguments):
    args = GRPOConfig(output, **SMALL | {"bf16": False} | arguments)
    return GRPOTrainer(model, digits, args, Dataset.from_list([{"prompt": prompt}] * 4), peft_config=peft_config)


def saved_dtypes(folder):
    return {weight.dtype for weight in load_file(next(Path(folder).glob("*.safetensors"))).values()}


@pytest.fixture
def base(project):
    return str(save_tiny(project.path / "base", "llama-tied", torch.bfloat16))


@pytest.mark.parametrize(
    ("arguments", "dtype"),
    [
        ({}, torch.float32),
        ({"model_init_kwargs": {"dtype": "auto"}}, torch.bfloat16),
        ({"model_init_kwargs": {"dtype": torch.float16}}, torch.float16),
        ({"model_init_kwargs": {"torch_dtype": "bfloat16"}}, torch.bfloat16),
        ({"model_init_kwargs": {"dtype": "bfloat16"}, "rollgrove": {"model.export_dtype": "fp32"}}, torch.float32),
    ],
)
def test_a_model_given_by_name_is_saved_in_the_type_that_was_asked_for(base, arguments, dtype):
    trainer_of(base, **arguments).save_model("saved")
    assert saved_dtypes("saved") == {dtype}
    assert AutoModelForCausalLM.from_pretrained("saved").dtype == dtype


def test_a_bf16_object_is_saved_in_bf16_and_its_checkpoints_resume_exactly(base):
    unbroken = trainer_of(AutoModelForCausalLM.from_pretrained(base), save_steps=1)
    unbroken.train()
    unbroken.save_model("saved")
    for folder in ("saved", "out/checkpoint-1", unbroken.run.model_path):
        assert saved_dtypes(folder) == {torch.bfloat16}

    for number, model in enumerate((base, "out/checkpoint-1")):  # some scripts name the checkpoint as the model, too
        resumed = trainer_of(model, f"resumed-{number}")
        resumed.train(resume_from_checkpoint="out/checkpoint-1")
        assert torch.equal(flat_weights(resumed.model), flat_weights(unbroken.model))


@pytest.mark.parametrize("prompt", [HELLO, "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"])
def test_the_saved_model_stops_at_the_end_of_a_turn(project, prompt):
    tokenizer = byte_tokenizer(eos="<|endoftext|>")
    trainer = trainer_of(save_chat_model(project.path / "chat", tokenizer), prompt=prompt)
    trainer.model.generation_config.temperature = 0.5
    trainer.save_model("saved")
    saved = json.loads(Path("saved/generation_config.json").read_text())
    assert saved["eos_token_id"] == tokenizer.convert_tokens_to_ids(["<|endoftext|>", "<|im_end|>"])
    assert saved["temperature"] == 0.5


@pytest.mark.parametrize("keep_tied", [False, True])
def test_modules_to_save_and_dropout_train_on_a_bf16_base(base, capsys, keep_tied):
    def trainer(output):
        options = {"modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": keep_tied}
        return trainer_of(base, output, peft_config=peft.LoraConfig(lora_dropout=0.05, **options), save_steps=1, beta=1)

    unbroken = trainer("out")
    before = unbroken.model.eval()(TOKENS).logits
    unbroken.train()
    assert "lora_dropout is 0.05" in capsys.readouterr().out
    assert not torch.allclose(unbroken.model(TOKENS).logits, before, atol=0.05)
    with unbroken.model.disable_adapter():
        assert torch.equal(unbroken.model(TOKENS).logits, before)

    resumed = trainer("resumed")
    resumed.train(resume_from_checkpoint="out/checkpoint-1")
    resumed.save_model("saved")
    saved = load_file("saved/adapter_model.safetensors")
    exact = load_file(unbroken.run.adapter_path / "adapter_model.safetensors")
    assert saved.keys() == exact.keys() and all(torch.equal(saved[key], exact[key]) for key in exact)


def test_modules_to_save_use_the_built_in_sampler_unless_vllm_is_forced(base, monkeypatch, capsys):
    monkeypatch.setattr(translate, "why_vllm_is_unusable", lambda *_: None)
    lora = peft.LoraConfig(modules_to_save=["lm_head"])
    with pytest.raises(InputError, match="vLLM loads only LoRA weights"):
        trainer_of(base, peft_config=lora, rollgrove={"rollout.engine": "vllm"})
    trainer_of(base, peft_config=lora, use_vllm=True, max_steps=1).train()
    assert "because vLLM can't load modules_to_save" in capsys.readouterr().out
