"""The model that is saved can take the place of the published one: same class, weight names and other files."""

import asyncio
import json
import re
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.models import edit_config, save_tiny
from support.vision_models import noise_image, save_tiny_vlm
from transformers import (
    AutoConfig,
    AutoImageProcessor,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    Idefics3Processor,
)

import rollgrove
from rollgrove.checkpoint.export import Exporter
from rollgrove.compat.trl import GRPOConfig, GRPOTrainer
from rollgrove.config.model import ModelConfig
from rollgrove.model.hardware import find_hardware
from rollgrove.model.loading.find import find_model
from rollgrove.model.loading.initial_model import load_initial_model
from rollgrove.model.loading.stored_layout import read_stored_layout
from rollgrove.model.lora import find_adapter
from rollgrove.rollout.vllm.transport import FileTransport

pytestmark = pytest.mark.slow

ROWS = [{"prompt": "1+1="}] * 2
SETTINGS = {"rollout.samples_per_prompt": 4, "rollout.max_new_tokens": 3, "reward.workers": 0, "model.device": "cpu"}
SETTINGS |= {"train.steps": 1, "train.prompts_per_step": 2, "train.lr": 1e-2, "train.warmup_steps": 0}
INPUT_IDS = torch.tensor([[20, 21, 19]])


@pytest.fixture(autouse=True)
def _work_in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def reward(completion):
    return float(sum(map(ord, completion)) % 7)


def train(model, settings=None, **objects):
    return rollgrove.train(None, SETTINGS | (settings or {}), model=model, data=ROWS, reward=reward, **objects)


def trl_trainer(model, **options):
    arguments = {"max_steps": 1, "num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 3}
    args = GRPOConfig("out", **arguments, use_cpu=True, bf16=False, report_to="none")
    return GRPOTrainer(model, lambda completions, **_: list(map(reward, completions)), args, ROWS, **options)


def weights(folder):
    files = Path(folder).glob("model*.safetensors")
    return {key: weight.clone() for file in files for key, weight in load_file(file).items()}


def replace_weights(folder, tensors):
    save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})


def read_config(folder):
    return json.loads(Path(folder, "config.json").read_text())


@torch.no_grad()
def logits(model):
    return model(input_ids=INPUT_IDS).logits


def publish(family):
    """Save a wrapper with what published ones have: an MTP layer, older key names, and a processor's template."""
    folder = save_tiny_vlm(Path("base"), family)
    tensors = weights(folder)
    if family == "qwen3.5-vl":
        tensors["mtp.fc.weight"] = torch.randn(4, 4, dtype=torch.bfloat16)
    else:
        tensors = {re.sub(r"^vision_tower\.", "vision_tower.vision_model.", key): each for key, each in tensors.items()}
    replace_weights(folder, tensors)
    template = folder / "chat_template.jinja"
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template.read_text()}))
    template.unlink()
    return str(folder)


def assert_replaces_base(folder):
    before = weights("base")
    after = weights(folder)
    assert after.keys() == before.keys()
    assert all("language_model" in key or "lm_head" in key for key in before if not before[key].equal(after[key]))
    assert read_config(folder)["architectures"] == read_config("base")["architectures"]
    for name in ("preprocessor_config.json", "processor_config.json", "chat_template.json"):
        assert Path(folder, name).read_bytes() == Path("base", name).read_bytes()


@pytest.mark.parametrize(("family", "lora"), [("qwen3.5-vl", None), ("gemma3-vl", {"rank": 2})])
def test_the_final_model_and_an_export_replace_the_published_one(family, lora):
    run = train(publish(family), {"model.lora": lora})
    exported = rollgrove.export(run, "exported", max_shard_size="50KB")

    trained = logits(AutoModelForImageTextToText.from_pretrained(run.model_path))
    assert not torch.allclose(trained, logits(AutoModelForImageTextToText.from_pretrained("base")), atol=1e-3)
    for folder in (run.model_path, exported.path):
        assert_replaces_base(folder)
        # Programs that were written for the first release load the model in this way.
        torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained(folder)), trained)


def test_the_example_in_an_adapters_card_gives_the_trained_model():
    run = train(publish("qwen3.5-vl"), {"model.lora.rank": 2})
    card = (rollgrove.export(run, "adapter", merged=False).path / "README.md").read_text()
    names = {}
    exec(re.search(r"```python\n(.*?)```", card, re.S)[1].replace("path/to/this/folder", "adapter"), names)

    assert_replaces_base(run.model_path)
    merged = logits(AutoModelForImageTextToText.from_pretrained(run.model_path))
    by_peft = peft.AutoPeftModelForCausalLM.from_pretrained("adapter")  # this resizes the embeddings to the tokenizer
    torch.testing.assert_close(logits(names["model"]), merged, rtol=0, atol=1e-4)
    torch.testing.assert_close(logits(by_peft)[..., : merged.shape[-1]], merged, rtol=0, atol=1e-4)
    assert "pipeline_tag: image-text-to-text" in card


def test_the_files_for_vllm_have_the_published_names_and_a_head_of_their_own():
    settings = ModelConfig(path=publish("gemma3-vl"), lora={"rank": 2}, device="cpu")
    source = find_model(settings)
    adapter = find_adapter(settings.lora, source.meta_model, source.path)
    initial_model = load_initial_model(source, adapter, find_hardware(settings), 16, 0, in_process=True)
    exporter = Exporter(initial_model, None, asyncio.to_thread)
    asyncio.run(FileTransport(Path("scratch"), exporter, torch.float32).write(Path("start")))

    assert weights("start").keys() == {*weights("base"), "lm_head.weight"}
    expected = logits(AutoModelForImageTextToText.from_pretrained("base"))
    torch.testing.assert_close(logits(AutoModelForImageTextToText.from_pretrained("start")), expected)


def test_unused_weights_are_left_out_if_an_override_changes_the_depth():
    overrides = {"text_config": {"num_hidden_layers": 1, "layer_types": ["linear_attention"]}}
    source = find_model(ModelConfig(path=publish("qwen3.5-vl"), overrides=overrides))
    assert not read_stored_layout(source.meta_model, "base").unused_weights


def test_a_processor_object_is_saved_and_gives_its_template_to_the_tokenizer():
    folder = save_tiny_vlm(Path("base"))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    template = tokenizer.chat_template
    tokenizer.chat_template = None
    processor = Idefics3Processor(AutoImageProcessor.from_pretrained(folder), tokenizer, 7, chat_template=template)
    trainer = trl_trainer("base", processing_class=processor)
    trainer.save_model("saved")

    assert AutoTokenizer.from_pretrained("saved").chat_template == template
    assert json.loads(Path("saved/processor_config.json").read_text())["image_seq_len"] == 7


def test_the_processor_of_an_adapter_is_used_as_well_as_saved():
    base = str(save_tiny_vlm(Path("base")))
    model = AutoModelForImageTextToText.from_pretrained(base)
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["down_proj"])).save_pretrained("adapter")
    image_settings = json.loads(Path("base/preprocessor_config.json").read_text()) | {"do_image_splitting": False}
    Path("adapter/preprocessor_config.json").write_text(json.dumps(image_settings))
    Path("adapter/processor_config.json").write_bytes(Path("base/processor_config.json").read_bytes())

    settings = ModelConfig(path=base, lora={"adapter": "adapter"})
    source = find_model(settings).with_image_processor(settings)
    _, (image,) = source.image_processor.encode("<image>?", [noise_image(0)])
    assert len(image.positions) == 4  # one tile
    assert json.loads(source.processor_files["preprocessor_config.json"]) == image_settings


def test_a_trl_script_saves_the_published_model_even_over_its_own_files():
    trl_trainer(publish("qwen3.5-vl")).save_model("saved")
    trl_trainer("saved").save_model("saved")
    assert_replaces_base("saved")


@pytest.mark.parametrize("targets", [["q_proj"], "all-linear"])
def test_a_peft_config_leaves_the_tower_alone(targets):
    trainer = trl_trainer(publish("gemma3-vl"), peft_config=peft.LoraConfig(target_modules=targets))
    with pytest.warns(UserWarning, match="They get no adapter"):
        trained = [name for name, weight in trainer.model.named_parameters() if weight.requires_grad]
    assert trained
    assert all("language_model" in name for name in trained)


def test_a_peft_config_may_name_the_layers_of_the_text_only_class():
    config = peft.LoraConfig(target_modules=r"model\.layers\.1\..*q_proj", rank_pattern={"model.layers.1.*": 3})
    model = trl_trainer(publish("qwen3.5-vl"), peft_config=config).model.get_base_model()
    assert model.model.language_model.layers[1].self_attn.q_proj.r == {"default": 3}


def test_a_text_only_object_is_trained_as_it_is(capsys):
    model = AutoModelForCausalLM.from_pretrained(save_tiny_vlm(Path("base"), "qwen3.5-vl"))
    run = train(model)
    assert "was published as Qwen3_5ForConditionalGeneration" in " ".join("".join(capsys.readouterr()).split())
    for folder in (run.model_path, rollgrove.export(run, "exported").path):
        torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained(folder)), logits(model))
        assert not (folder / "preprocessor_config.json").exists()


def test_files_without_the_tower_load_as_the_text_only_class():
    folder = publish("qwen3.5-vl")
    replace_weights(folder, {key: weight for key, weight in weights(folder).items() if "visual" not in key})
    assert type(find_model(ModelConfig(path=folder)).load_mmap()).__name__ == "Qwen3_5ForCausalLM"


def test_loading_keeps_a_complex_buffer_such_as_the_rope_of_llama_4s_tower():
    model = AutoModelForCausalLM.from_pretrained(save_tiny(Path("base"), dtype=torch.bfloat16))
    model.register_buffer("rotation", torch.tensor([1j]), persistent=False)
    loaded = find_model(ModelConfig(path="base"), model).load(torch.device("cpu"))
    assert loaded.dtype == torch.float32 and loaded.rotation.item() == 1j


def test_the_teacher_the_reference_and_the_critic_may_be_wrappers():
    base = str(save_tiny_vlm(Path("base"), "qwen3-vl"))
    other = str(save_tiny_vlm(Path("other"), "smolvlm"))
    settings = {"algorithm.name": "ppo", "algorithm.kl_coef": 0.1, "algorithm.kl_reference": base}
    metrics = train(base, settings | {"teacher.path": other, "critic.path": other}).metrics[-1]
    assert metrics["kl"] == pytest.approx(0, abs=1e-5)
    assert metrics["teacher/kl"] > 0.01


def test_the_chat_template_comes_from_the_processor_unless_the_user_has_another():
    settings = ModelConfig(path=publish("gemma3-vl"))
    assert "<boi>" in find_model(settings).tokenizer.chat_template

    tokenizer = AutoTokenizer.from_pretrained("base", chat_template="{{ messages[0].content }}")
    source = find_model(settings, tokenizer=tokenizer)
    source.export_auxiliary_files(source.meta_model, Path("saved"))
    assert Path("saved/chat_template.jinja").read_text() == tokenizer.chat_template
    assert not Path("saved/chat_template.json").exists()  # a processor would prefer that file

    Path("base/chat_template.json").write_text("{")
    with pytest.raises(rollgrove.InputError, match=r"chat_template\.json of base can't be read"):
        find_model(settings)


@pytest.mark.parametrize(
    ("model_type", "problem"),
    [("blip-2", "always needs pixel_values"), ("bart", "encoder-decoder"), ("qwen2_5_omni", "thinker")],
)
def test_a_model_that_cannot_be_trained_is_refused(model_type, problem):
    AutoConfig.for_model(model_type).save_pretrained("base")
    with pytest.raises(rollgrove.InputError, match=problem):
        find_model(ModelConfig(path="base"), needs_weights=False)


def quantize_fp8(folder):
    """Store the MLP weights in fp8, with a scale for each block of 16 by 16. Return the values that they stand for."""
    tensors = weights(folder)
    values = dict(tensors)
    for key in [key for key in tensors if re.search(r"language_model.*mlp.*weight", key)]:
        scales = 0.5 + torch.rand([size // 16 for size in tensors[key].shape])
        tensors[key] = tensors[key].to(torch.float8_e4m3fn)
        tensors[f"{key}_scale_inv"] = scales
        values[key] = tensors[key].float() * torch.kron(scales, torch.ones(16, 16))
    replace_weights(folder, tensors)
    edit_config(Path(folder), quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    return values


def quantize_mxfp4(folder):
    """Store random experts as pairs of 4-bit floats, with an exponent for each 32. Return the values of all weights."""
    tensors = weights(folder)
    values = dict(tensors)
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for key in [key for key in tensors if re.search(r"experts\.\w+_proj$", key)]:
        experts, inputs, outputs = tensors.pop(key).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        tensors[f"{key}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        tensors[f"{key}_scales"] = torch.full(codes.shape[:-1], 127 - 5, dtype=torch.uint8)
        values[key] = (torch.cat([magnitudes, -magnitudes])[codes] / 2**5).flatten(2).mT
    replace_weights(folder, tensors)
    edit_config(Path(folder), quantization_config={"quant_method": "mxfp4"})
    return values


@pytest.mark.parametrize("method", ["fp8", "mxfp4"])
def test_quantized_weights_are_dequantized(method, capsys):
    if method == "fp8":
        expected = quantize_fp8(save_tiny_vlm(Path("base"), "qwen3-vl"))
    else:
        save_tiny(Path("base"), "gpt-oss", intermediate_size=32)
        expected = quantize_mxfp4("base")
    run = train("base", {"model.lora": {"rank": 2, "targets": ["q_proj"]}})

    assert f"quantized with {method}. They are dequantized" in " ".join("".join(capsys.readouterr()).split())
    for folder in (run.model_path, rollgrove.export(run, "exported").path):
        assert "quantization_config" not in read_config(folder)
        saved = weights(folder)
        assert saved.keys() == expected.keys()
        for key in [key for key in saved if "q_proj" not in key]:
            torch.testing.assert_close(saved[key], expected[key])
    loaded = find_model(ModelConfig(path="base")).load(torch.device("cpu"))
    assert all(weight.requires_grad and weight.dtype == torch.float32 for weight in loaded.parameters())


def test_weights_that_cannot_be_dequantized_are_refused():
    save_tiny(Path("base"))
    edit_config(Path("base"), quantization_config={"quant_method": "gptq", "bits": 4})
    with pytest.raises(rollgrove.InputError, match="quantized with gptq, which transformers can't dequantize"):
        find_model(ModelConfig(path="base"))
