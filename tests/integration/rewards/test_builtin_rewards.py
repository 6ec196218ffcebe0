import math as maths

import pytest
import torch
from support.models import tiny_model, tiny_tokenizer
from transformers import AutoModelForSequenceClassification

from rollgrove import InputError
from rollgrove.rewards import reward_model


def test_built_ins_combine_and_are_logged_apart(project):
    entries = [
        "last_number",
        {"function": "regex", "kwargs": {"pattern": "[0-9]"}, "weight": 0.5, "name": "format"},
        {"function": "overlong", "kwargs": {"buffer": 2}, "weight": 2},
    ]
    record = project.train(reward=entries).metrics[0]
    parts = [record[f"reward/parts/{name}"] for name in ("last_number", "format", "overlong")]
    assert record["reward/mean"] == pytest.approx(parts[0] + 0.5 * parts[1] + 2 * parts[2])
    lengths = [len(sample["tokens"]) for sample in project.lines("run/rollouts/step-000001.jsonl")]
    assert parts[2] == pytest.approx(-sum(max(0, length - 4) / 2 for length in lengths) / 8) and parts[2] < 0


def save_classifier(folder, labels=1, chat=True):
    config = tiny_model(num_labels=labels, max_position_embeddings=64).config
    model = AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(folder)
    tiny_tokenizer(chat).save_pretrained(folder)
    return model


@pytest.mark.slow
def test_a_reward_model_scores_the_whole_conversation(project):
    model, tokenizer = save_classifier("classifier"), tiny_tokenizer()
    entry = {"function": "reward_model", "kwargs": {"model": "classifier"}}
    project.train("reward={workers: 2, timeout_s: 3}", "data.system_prompt=abc", reward=entry)
    for sample in project.lines("run/rollouts/step-000001.jsonl"):
        ids = tokenizer.encode(f"<user>abc<eos><user>{sample['prompt']}<eos><user>{sample['text']}<eos>")
        assert sample["reward"] == pytest.approx(model(torch.tensor([ids])).logits.item(), abs=1e-5)


def test_a_reward_model_without_a_chat_template_and_its_limits(tmp_path):
    save_classifier(tmp_path, chat=False)
    question = [{"role": "user", "content": "1+1="}]
    scores = [reward_model(completion, question, str(tmp_path)) for completion in ("2", "3")]
    assert scores[0] != scores[1] and all(map(maths.isfinite, scores))
    with pytest.raises(ValueError, match="not truncated"):
        reward_model("2" * 100, question, str(tmp_path))


def test_what_is_no_reward_model_is_refused(project):
    save_classifier("two", labels=2)
    with pytest.raises(InputError, match="has 2 outputs"):
        project.train(reward={"function": "reward_model", "kwargs": {"model": "two"}})
    tiny_model(num_labels=1).save_pretrained("headless")
    with pytest.raises(InputError, match="would be random"):
        project.train(reward={"function": "reward_model", "kwargs": {"model": "headless"}})
