"""What comes with a base model or an adapter is used by a run, and is saved with its result."""

import json
import shutil
from types import SimpleNamespace

import peft
import pytest
import torch
from safetensors.torch import load_file
from support import reference
from support.chat_models import CHATML, byte_tokenizer, save_chat_model
from support.models import CHAT_TEMPLATE, EOS, TOKENS, save_tiny, tiny_model, tiny_tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

import rollgrove
from rollgrove import InputError
from rollgrove.config.model import ModelConfig
from rollgrove.model.loading.find import find_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

ONE_STEP = "train.steps=1"
NEW_TOKEN = len(TOKENS)
PROBE = torch.tensor([[4, NEW_TOKEN, 6, NEW_TOKEN + 1, 8]])
NEW_TEMPLATE = CHAT_TEMPLATE.replace("<assistant>", "<assistant><plan>")


def read_json(path):
    return json.loads(path.read_text())


def extended_tokenizer():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<plan>", "</plan>"])
    tokenizer.chat_template = NEW_TEMPLATE
    return tokenizer


def resized(folder, seed):
    model = AutoModelForCausalLM.from_pretrained(folder)
    torch.manual_seed(seed)
    model.resize_token_embeddings(len(TOKENS) + 2, mean_resizing=False)
    return model


def assert_sampled_from(project, file, model):
    for record in project.lines(file):
        expected = reference.logprobs(model, [(record["prompt_tokens"], record["tokens"])])[0]
        assert record["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_finished_run_is_exported_again_in_another_type(project):
    run = project.train(ONE_STEP, "train.lr=1e-6", "model.export_dtype=bf16")
    rounded = project.weights("run")
    assert rounded.dtype == torch.bfloat16
    assert [warning["kind"] for warning in project.lines("run/warnings.jsonl")].count("export") == 1

    rollgrove.train(run, ["model.export_dtype=fp32"])
    assert torch.equal(project.weights("run"), project.saved("run", "weight"))
    assert torch.equal(project.weights("run").bfloat16(), rounded)
    assert "export" not in [warning["kind"] for warning in project.lines("run/warnings.jsonl")]


@pytest.mark.parametrize("lora", [[], ["model.lora.rank=2"]])
def test_settings_templates_code_and_the_end_of_turn_are_saved(project, lora):
    tokenizer = byte_tokenizer(eos="<|endoftext|>")
    tokenizer.chat_template = {"default": CHATML, "brief": "{{ messages[0].content }}"}
    tokenizer.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": {"content": {}}}
    base = project.path / "base"
    save_chat_model(base, tokenizer)
    settings = {"temperature": 0.6, "top_k": 7, "max_new_tokens": 99, "own_key": [1]}
    (base / "generation_config.json").write_text(json.dumps(settings | {"eos_token_id": tokenizer.eos_token_id}))
    (base / "custom_generate").mkdir()
    (base / "custom_generate/generate.py").write_text("def generate(model): ...\n")
    model = AutoModelForCausalLM.from_pretrained(base)

    run = project.train(ONE_STEP, *lora, model=model)
    stop_ids = [tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids("<|im_end|>")]
    for folder in (run.model_path, run.adapter_path)[: 1 + len(lora)]:
        assert read_json(folder / "generation_config.json").items() >= (settings | {"eos_token_id": stop_ids}).items()
        saved = AutoTokenizer.from_pretrained(folder)
        assert (saved.chat_template, saved.response_template) == (tokenizer.chat_template, tokenizer.response_template)
        assert (folder / "custom_generate/generate.py").is_file()
    assert model.generation_config.eos_token_id == tokenizer.eos_token_id
    if lora:
        assert all("lora_" in key for key in load_file(run.adapter_path / "adapter_model.safetensors"))


def test_an_end_of_turn_that_is_no_token_is_named(project):
    base = save_chat_model(project.path / "base", byte_tokenizer(eos="<|endoftext|>", special=[]))
    run = project.train(ONE_STEP, model=base)
    (warning,) = [warning for warning in project.lines("run/warnings.jsonl") if warning["kind"] == "export"]
    assert "'<|im_end|>'" in warning["message"] and "stop_strings" in warning["message"]
    AutoModelForCausalLM.from_pretrained(run.model_path).generate(torch.tensor([[5]]), max_new_tokens=1)


@pytest.mark.parametrize(("family", "trained"), [("llama", "null"), ("llama-tied", "embed_tokens")])
def test_an_adapter_keeps_the_rows_of_added_tokens(project, family, trained):
    base = save_tiny(project.path / "base", family)
    lora = f"model.lora={{rank: 2, modules_to_save: {trained}}}"
    run = project.train(ONE_STEP, lora, model=resized(base, 1), tokenizer=extended_tokenizer())
    merged = AutoModelForCausalLM.from_pretrained(run.model_path)
    adapted = peft.PeftModel.from_pretrained(resized(base, 2), run.adapter_path)
    assert torch.allclose(adapted(PROBE).logits, merged(PROBE).logits, atol=1e-4)

    settings = {"model.path": base, "model.lora.adapter": run.adapter_path, "eval.temperature": 1, "output": "scores"}
    rollgrove.evaluate("config.yaml", settings, data="test.jsonl")
    assert project.lines("scores/samples.jsonl")[0]["prompt_tokens"][-1] == NEW_TOKEN
    assert_sampled_from(project, "scores/samples.jsonl", merged)


@pytest.mark.parametrize(
    ("family", "trained"), [("llama-tied", None), ("llama", ["embed_tokens", "lm_head"]), ("llama-tied", ["lm_head"])]
)
def test_an_adapter_that_peft_saved_with_added_tokens_is_continued(project, family, trained):
    base = save_tiny(project.path / "base", family)
    start = peft.get_peft_model(resized(base, 1), peft.LoraConfig(r=2, modules_to_save=trained)).eval()
    for weight in filter(lambda weight: weight.requires_grad, start.parameters()):
        weight.detach().add_(0.05 * torch.randn_like(weight))
    start.save_pretrained("start")
    extended_tokenizer().save_pretrained("start")
    (project.path / "start/generation_config.json").write_text(json.dumps({"eos_token_id": NEW_TOKEN + 1, "top_k": 3}))

    run = project.train(ONE_STEP, f"model.path={base}", "model.lora.adapter=start")
    assert project.samples("run")[0]["prompt_tokens"][-1] == NEW_TOKEN
    assert_sampled_from(project, "run/rollouts/step-000001.jsonl", start)
    merged = AutoModelForCausalLM.from_pretrained(run.model_path)
    adapted = peft.PeftModel.from_pretrained(resized(base, 2), run.adapter_path)
    assert torch.allclose(adapted(PROBE).logits, merged(PROBE).logits, atol=1e-4)
    assert (merged.generation_config.eos_token_id, merged.generation_config.top_k) == ([NEW_TOKEN + 1, EOS], 3)
    assert AutoTokenizer.from_pretrained(run.model_path).chat_template == NEW_TEMPLATE


def test_what_an_adapters_folder_lacks_comes_from_the_base(tmp_path, model_folder):
    def tokenizer(passed=None):
        settings = ModelConfig(path=str(model_folder), lora={"adapter": str(tmp_path)})
        return find_model(settings, None, passed).tokenizer

    peft.get_peft_model(tiny_model(), peft.LoraConfig(r=2)).save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(NEW_TEMPLATE)
    assert (len(tokenizer()), tokenizer().chat_template) == (len(TOKENS), NEW_TEMPLATE)
    extended_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    assert (len(tokenizer()), tokenizer().chat_template) == (len(TOKENS) + 2, CHAT_TEMPLATE)
    assert len(tokenizer(tiny_tokenizer())) == len(TOKENS)


def test_an_adapter_with_half_of_the_resized_embeddings_is_refused(project, model_folder):
    model = peft.get_peft_model(resized(model_folder, 1), peft.LoraConfig(r=2, modules_to_save=["lm_head"]))
    model.save_pretrained("half", save_embedding_layers=False)
    with pytest.raises(InputError, match="whose embeddings do not fit"):
        project.train("model.lora.adapter=half")


def test_modules_to_save_reach_a_samplers_own_copy_and_resume_exactly(project):
    settings = "model.lora={rank: 2, modules_to_save: [embed_tokens, lm_head]}", "algorithm.kl_coef=0.1"
    project.train(*settings, "output=unbroken")
    project.train(*settings, ONE_STEP)
    project.train(*settings)
    assert torch.equal(project.weights("run"), project.weights("unbroken"))

    evaluation = "data.eval=test.jsonl", "eval.temperature=1"
    run = project.train(*settings, *evaluation, "rollout.max_staleness=1", "output=async")
    merged = AutoModelForCausalLM.from_pretrained(run.model_path)
    assert not torch.equal(merged.lm_head.weight, tiny_model().lm_head.weight)
    assert_sampled_from(project, "async/eval/step-000002.jsonl", merged)


def test_modules_to_save_are_refused_with_vllm(project):
    with pytest.raises(InputError, match="vLLM loads only LoRA weights"):
        project.train("model.lora.modules_to_save=lm_head", "rollout.engine=vllm")


def test_the_disk_estimate_counts_the_merged_model_in_its_type(project, monkeypatch, capsys):
    parameters = tiny_model().num_parameters()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=3 * parameters))
    for export_dtype, is_short in (("fp32", True), ("bf16", False)):
        project.train(ONE_STEP, "model.lora={rank: 1, targets: q_proj}", f"model.export_dtype={export_dtype}")
        assert ("may fill up" in capsys.readouterr().out) == is_short
