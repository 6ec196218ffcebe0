"""The teacher, the KL reference and the critic from a path, against plain transformers."""

import asyncio

import numpy as np
import pytest
import torch
from support import reference
from support.components import group_of, train_on_groups, uneven_groups
from support.models import TOKENS, save_tiny, tiny_model, tiny_tokenizer
from support.other_models import learner_with_others, save_classifier
from support.parity import pairs_of
from support.reference import PlainTrainer, relative_error
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

from rollgrove.learner.frozen import MISSING_TOKEN_LOGPROB
from rollgrove.orchestrator.group_trainer import train_samples_of
from rollgrove.types import StepParams


def column(learner, name, groups):
    samples = [sample for group in groups for sample in train_samples_of(group)]
    asyncio.run(learner.compute_columns(samples, {name}))
    return torch.from_numpy(np.concatenate([sample.columns[name] for sample in samples])).float()


@torch.no_grad()
def plain_logprobs(model, groups, temperature=1.0):
    return torch.cat(reference.logprobs(model, pairs_of(groups), temperature))


@torch.no_grad()
def plain_values(classifier, groups):
    values = []
    for prompt, completion in pairs_of(groups):
        hidden = classifier.base_model(torch.tensor([[*prompt, *completion]])).last_hidden_state[0]
        values.append(classifier.score(hidden)[len(prompt) - 1 : -1, 0])
    return torch.cat(values)


@pytest.mark.parametrize(
    ("student", "teacher", "settings"),
    [
        ("llama", "gemma2", []),
        ("llama", "olmo-hybrid", ["model.lora.rank=2"]),
        ("olmo-hybrid", "qwen3-moe", []),
        ("llama", "gpt2", ["model.lora={rank: 2, quantize: true}"]),
    ],
)
def test_the_teachers_logprobs_are_those_of_transformers(tmp_path, student, teacher, settings):
    folder = save_tiny(tmp_path / "teacher", teacher, seed=1, hidden_size=48)
    settings = [*settings, f"teacher.path={folder}", "rollout.temperature=0.7"]
    learner, _ = learner_with_others(save_tiny(tmp_path / "student", student), settings, offload=True)
    expected = plain_logprobs(tiny_model(teacher, seed=1, hidden_size=48), uneven_groups(), 0.7)
    assert (column(learner, "teacher_logprobs", uneven_groups()) - expected).abs().max() < 1e-4


@pytest.mark.parametrize("family", ["llama-tied", "phi", "olmo-hybrid"])
def test_padding_rows_of_the_teacher_change_nothing(tmp_path, model_folder, family):
    padded = tiny_model(family, seed=1)
    padded.resize_token_embeddings(len(TOKENS) + 7, mean_resizing=False)
    padded.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    learner, _ = learner_with_others(model_folder, [f"teacher.path={tmp_path}"])
    expected = plain_logprobs(tiny_model(family, seed=1), uneven_groups())
    assert (column(learner, "teacher_logprobs", uneven_groups()) - expected).abs().max() < 1e-4


def test_an_id_beyond_the_other_models_rows_is_discouraged(tmp_path, model_folder):
    settings = [f"teacher.path={model_folder}", f"critic.path={model_folder}", "algorithm.name=ppo"]
    learner, _ = learner_with_others(save_tiny(tmp_path, vocab_size=len(TOKENS) + 3), settings)
    groups = [group_of([4, 5], [[6, len(TOKENS) + 1, 7]], [1.0])]
    expected = plain_logprobs(tiny_model(), [group_of([4, 5], [[6, 0, 7]], [1.0])])
    expected[1] = MISSING_TOKEN_LOGPROB
    assert (column(learner, "teacher_logprobs", groups) - expected).abs().max() < 1e-4
    assert 0 < train_on_groups(learner, [groups], StepParams(0, [1e-3], 0.0))["critic/grad_norm"] < np.inf


def test_the_gradient_with_another_kl_reference_is_the_plain_one(tmp_path, model_folder):
    folder = save_tiny(tmp_path, "qwen2", seed=1)
    settings = ["algorithm.kl_coef=0.3", f"algorithm.kl_reference={folder}", "train.betas=[0, 0.9]"]
    learner, worker = learner_with_others(model_folder, settings)
    plain = PlainTrainer(tiny_model(), kl_coef=0.3)
    plain.start = tiny_model("qwen2", seed=1)
    plain.step([uneven_groups()], 0.0)
    train_on_groups(learner, [uneven_groups()], StepParams(0, [1e-3], 0.3))
    moments = [tensor.flatten() for key, tensor in worker.optimizer.state() if key.startswith("exp_avg/")]
    assert relative_error(torch.cat(moments), plain.gradients[0]) < 1e-5


def test_under_lora_the_kl_reference_is_not_the_base_model(tmp_path, model_folder):
    folder = save_tiny(tmp_path, seed=1)
    settings = ["model.lora.rank=2", "algorithm.kl_coef=0.3", f"algorithm.kl_reference={folder}"]
    learner, _ = learner_with_others(model_folder, settings)
    expected = plain_logprobs(tiny_model(seed=1), uneven_groups())
    assert (column(learner, "reference_logprobs", uneven_groups()) - expected).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("family", "kind", "settings"),
    [
        ("phi", AutoModelForSequenceClassification, []),
        ("qwen2", AutoModelForTokenClassification, ["model.lora.rank=2"]),
    ],
)
def test_a_critic_starts_with_the_scores_of_its_reward_model(tmp_path, model_folder, family, kind, settings):
    expected = plain_values(save_classifier(tmp_path, family, kind), uneven_groups())
    learner, worker = learner_with_others(model_folder, [*settings, "algorithm.name=ppo", f"critic.path={tmp_path}"])
    assert (column(learner, "values", uneven_groups()) - expected).abs().max() < 1e-4
    assert any("lora_" in name for name in worker._critic.trained_weights) == bool(settings)
    train_on_groups(learner, [uneven_groups()], StepParams(0, [1e-3], 0.0))
    assert (column(learner, "values", uneven_groups()) - expected).abs().max() > 1e-4


def test_a_critic_from_the_policys_own_folder_is_the_default_critic(model_folder):
    def values_after_two_steps(*settings):
        learner, _ = learner_with_others(model_folder, ["algorithm.name=ppo", "critic.lr=1e-2", *settings])
        for _ in range(2):
            train_on_groups(learner, [uneven_groups()], StepParams(0, [1e-3], 0.0))
        return column(learner, "values", uneven_groups())

    assert relative_error(values_after_two_steps(f"critic.path={model_folder}"), values_after_two_steps()) < 1e-5


@pytest.mark.gpu
def test_on_a_gpu_the_teacher_is_in_bf16_and_offloaded(tmp_path, model_folder, quick_kernels):
    expected_values = plain_values(save_classifier(tmp_path / "rm", hidden_size=32), uneven_groups())
    teacher = save_tiny(tmp_path / "teacher", "qwen3", seed=1, tie_word_embeddings=True)
    settings = [f"teacher.path={teacher}", "algorithm.name=ppo", f"critic.path={tmp_path / 'rm'}"]
    learner, worker = learner_with_others(model_folder, settings, "cuda:0", "bf16", offload=True)
    expected = plain_logprobs(tiny_model("qwen3", seed=1, tie_word_embeddings=True), uneven_groups())
    assert relative_error(column(learner, "values", uneven_groups()), expected_values) < 0.03
    train_on_groups(learner, [uneven_groups()[:2]], StepParams(0, [1e-3], 0.0))
    assert relative_error(column(learner, "teacher_logprobs", uneven_groups()), expected) < 0.01

    weights = dict(worker._frozen["teacher"]._policy.model.named_parameters())
    assert {weight.dtype for name, weight in weights.items() if weight.dim() == 2 and "embed" not in name} == {
        torch.bfloat16
    }
    assert all(weight.is_cuda and not weight.untyped_storage().nbytes() for weight in weights.values())
