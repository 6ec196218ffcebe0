"""Reward models as people save them: with several classes, as an adapter, or with code of their own."""

import json

import peft
import pytest
import torch
from support.models import tiny_model, tiny_tokenizer
from support.rewards import score_trajectories
from transformers import AutoModelForSequenceClassification

from rollgrove import InputError
from rollgrove.compat.trl.rewards import as_reward_function
from rollgrove.types import Episode, Trajectory
from rollgrove.utils.thinking import CompletionParts

CHAT = "<user>1+1=<eos><user>2<eos>"


def score(folder, trajectory=None, **options):
    kwargs = {"model": str(folder), **options}
    (result,) = score_trajectories("reward_model", [trajectory or Trajectory(text="2")], kwargs=kwargs, workers=0)
    assert result.error is None
    return result.reward


def logits(model, text=CHAT, tokenizer=None):
    return model.eval()(torch.tensor([(tokenizer or tiny_tokenizer()).encode(text)])).logits[0].detach()


def save(model, folder):
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return model


def classifier(**config):
    return AutoModelForSequenceClassification.from_config(tiny_model(**config).config)


def test_the_reward_is_the_probability_of_the_label(tmp_path):
    model = save(classifier(id2label={0: "bad", 1: "fair", 2: "good"}), tmp_path)
    expected = logits(model).softmax(0).tolist()
    assert [score(tmp_path, label=label) for label in (0, "fair", "good")] == pytest.approx(expected, abs=1e-6)
    for label in (None, "great", 3):
        with pytest.raises(InputError, match=r"\['bad', 'fair', 'good'\]"):
            score(tmp_path, label=label)


def test_classes_that_are_not_exclusive_and_a_label_for_one_output(tmp_path):
    model = save(classifier(num_labels=2, problem_type="multi_label_classification"), tmp_path / "two")
    assert score(tmp_path / "two", label=1) == pytest.approx(logits(model)[1].sigmoid().item(), abs=1e-6)
    save(classifier(num_labels=1), tmp_path / "one")
    with pytest.raises(InputError, match="has one output"):
        score(tmp_path / "one", label=0)


def test_an_episode_is_scored_whole_and_without_thinking(tmp_path):
    model = save(classifier(num_labels=1), tmp_path)
    turns = [
        {"role": role, "content": text} for role, text in [("assistant", "ab3"), ("user", "?"), ("assistant", "c2")]
    ]
    episode = Episode([1], turns, turn_parts={0: CompletionParts("ab", "3")})
    trajectory = Trajectory(text="c2", parts=CompletionParts("c", "2"), episode=episode)
    start = "<user>1+1=<eos><user>3<eos><user>?<eos><user>"
    assert score(tmp_path, trajectory) == pytest.approx(logits(model, f"{start}2<eos>").item(), abs=1e-5)
    with_thinking = score(tmp_path, trajectory, include_thinking=True)
    assert with_thinking == pytest.approx(logits(model, f"{start}c2<eos>").item(), abs=1e-5)


def lora_classifier(base_folder, num_tokens=None):
    base = AutoModelForSequenceClassification.from_pretrained(base_folder, num_labels=1)
    if num_tokens:
        base.resize_token_embeddings(num_tokens, mean_resizing=False)
    return peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False))


def test_an_adapter_scores_as_a_folder_and_as_an_object(tmp_path):
    save(tiny_model(), tmp_path / "base")
    model = lora_classifier(tmp_path / "base")
    model.save_pretrained(tmp_path / "adapter")
    assert score(tmp_path / "adapter") == pytest.approx(logits(model).item(), abs=1e-5)
    for reward in (str(tmp_path / "adapter"), model):
        function = as_reward_function(reward, None, {}, False)
        assert function(prompts=["1+1="], completions=["2"]) == pytest.approx(logits(model, "1+1=2").tolist(), abs=1e-5)


def test_an_adapter_brings_its_own_tokens_and_template(tmp_path):
    save(tiny_model(), tmp_path / "base")
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<rate>"])
    tokenizer.chat_template += "<rate>"
    model = lora_classifier(tmp_path / "base", num_tokens=len(tokenizer) + 3)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path / "adapter")
    assert score(tmp_path / "adapter") == pytest.approx(logits(model, f"{CHAT}<rate>", tokenizer).item(), abs=1e-5)


def test_an_adapter_without_a_head_and_a_model_without_a_tokenizer_are_refused(tmp_path):
    base = save(tiny_model(), tmp_path / "base").from_pretrained(tmp_path / "base")
    peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM")).save_pretrained(tmp_path / "policy")
    with pytest.raises(InputError, match="no classification head"):
        score(tmp_path / "policy")
    classifier(num_labels=1).save_pretrained(tmp_path / "bare")
    with pytest.raises(InputError, match=r"(?i)tokenizer"):
        score(tmp_path / "bare")


OWN_CODE = """
from transformers import LlamaForSequenceClassification

class Shifted(LlamaForSequenceClassification):
    def forward(self, **inputs):
        output = super().forward(**inputs)
        output.logits = output.logits + 100
        return output
"""


def test_a_model_s_own_code_is_used_once_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = tmp_path / "model"
    model = save(classifier(num_labels=1), folder)
    (folder / "shifted.py").write_text(OWN_CODE)
    config = json.loads((folder / "config.json").read_text())
    config |= {"architectures": ["Shifted"], "auto_map": {"AutoModelForSequenceClassification": "shifted.Shifted"}}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="if you trust it set trust_remote_code"):
        score(folder)
    assert score(folder, trust_remote_code=True) == pytest.approx(logits(model).item() + 100, abs=1e-4)
