"""What `plan` checks, counts and prints for a teacher, another KL reference, and a critic from a path."""

import json
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from support.memory_plans import qwen_meta_model
from support.models import TOKENS, edit_config, save_tiny, tiny_model, tiny_tokenizer
from support.other_models import save_classifier
from support.project import invoke

TEACHER = ["teacher.path=other"]
REFERENCE = ["algorithm.kl_coef=0.1", "algorithm.kl_reference=other"]
CRITIC = ["algorithm.name=ppo", "critic.path=other"]


def plan(*settings):
    return invoke("plan", "config.yaml", *settings).output


def plan_json(*settings):
    return json.loads(invoke("plan", "config.yaml", "--json", *settings).stdout)


def test_another_vocabulary_is_refused_before_the_weights_are_read(project):
    folder = save_tiny(Path("other"))
    (folder / "model.safetensors").write_text("not weights")
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<pad>"])
    tokenizer.save_pretrained(folder)
    assert "'<pad>' has id 26 there, and no id in model.path" in plan(*TEACHER)
    assert "critic" in plan_json(*CRITIC)["other_models"]

    tiny_tokenizer().save_pretrained(folder)
    file = folder / "tokenizer.json"
    file.write_text(file.read_text().replace('"0": 4', '"0": 5').replace('"1": 5', '"1": 4'))
    for settings in (TEACHER, REFERENCE, CRITIC):
        key = settings[-1].partition("=")[0]
        assert f"{key} is {folder.resolve()}, which has another vocabulary" in plan(*settings)


def test_unusable_models_are_refused_by_their_own_key(project):
    assert "teacher.path is ./no/such/folder, which is neither" in plan("teacher.path=./no/such/folder")
    save_tiny("other", max_position_embeddings=8)
    assert "which has only 8 positions" in plan(*REFERENCE)
    save_tiny("other", vocab_size=len(TOKENS) - 1)
    assert "whose embeddings have 25 rows" in plan(*TEACHER)
    save_classifier("other", "llama", num_labels=2)
    assert "a classifier, which gives no log-probs" in plan(*TEACHER)
    assert "a classifier with 2 labels" in plan(*CRITIC)
    save_classifier("other", "llama")
    weights = {key: each.clone() for key, each in load_file("other/model.safetensors").items() if "score" not in key}
    save_file(weights, "other/model.safetensors")
    assert "no score head" in plan(*CRITIC)
    Path("other/config.json").rename("other/adapter_config.json")
    assert "a LoRA adapter and not a whole model" in plan(*TEACHER)


def test_notices_about_the_teacher(project, model_folder):
    folder = save_tiny(Path("other"), "olmo-hybrid")
    assert not [notice for notice in plan_json(*TEACHER)["notices"] if "teacher" in notice]
    (folder / "chat_template.jinja").write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    edit_config(folder, eos_token_id=3)
    text = plan(*TEACHER)
    assert "teacher.path has another chat template" in text
    assert "teacher.path ends a turn with ['<eos>', '<assistant>'], and model.path with ['<eos>']" in text
    assert "it uses the fallback path, because it has linear_attention layers" in text
    assert "the same model as model.path" in plan(f"teacher.path={model_folder}")


def test_each_model_adds_its_own_size(project):
    save_tiny("other", hidden_size=64)
    parameters = tiny_model(hidden_size=64).num_parameters()
    fixed = ["train.reuse_tokens=0", "train.micro_batch_tokens=64", "rollout.cache_tokens=64"]
    alone = plan_json(*fixed)
    assert "other_models" not in alone
    for role, settings, bytes_per_parameter in (
        ("teacher", TEACHER, 4),
        ("reference", REFERENCE, 4),
        ("critic", CRITIC, 16),
    ):
        counted = plan_json(*fixed, *settings)
        assert counted["other_models"][role]["parameters"] == parameters
        assert counted["memory_sampling"] - alone["memory_sampling"] == bytes_per_parameter * parameters
    offloaded = plan_json(*TEACHER, "train.offload=true")
    assert offloaded["memory_host"] - alone["memory_host"] == 4 * parameters


def test_a_plan_for_other_hardware_shards_the_teacher_and_times_its_pass(project):
    qwen_meta_model("0.6B").config.save_pretrained("student")
    teacher = qwen_meta_model("7B")
    teacher.config.save_pretrained("other")
    settings = ["model.path=student", "train.workers=2", "train.prompts_per_step=6", "--hardware", "2xH100"]
    alone, small, large = (plan_json(*more, *settings) for more in ([], ["teacher.path=student"], TEACHER))
    teacher_bytes = large["devices"][0]["memory_parts"]["training"]["teacher"]
    assert teacher_bytes == pytest.approx(2 * teacher.num_parameters() / 2, rel=0.08)

    seconds = [each["step_time_estimate"]["training_seconds"] for each in (alone, small, large)]
    assert seconds[1] / seconds[0] == pytest.approx(5 / 3, rel=0.02)  # an update costs three forward passes
    assert seconds[2] > 2 * seconds[1]
