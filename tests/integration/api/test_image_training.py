"""Whole runs with images, in which the sampler, the learner and the other models must all see the same."""

import pytest
import torch
from safetensors.torch import load_file
from support.image_runs import image_settings
from support.vision_models import save_tiny_vlm, tiny_vlm

from rollgrove import InputError
from rollgrove.model.vision.encoder import ImageEncoder


def record_calls(monkeypatch, name):
    """Record the calls of a method of the run's encoder. That of the probe has no cache."""
    calls = []
    method = getattr(ImageEncoder, name)

    def recording(encoder, *arguments):
        if encoder.cache._max_bytes:
            calls.append(arguments)
        return method(encoder, *arguments)

    monkeypatch.setattr(ImageEncoder, name, recording)
    return calls


def test_a_frozen_tower_runs_once_for_sampler_actor_critic_and_reference(project, monkeypatch):
    processed = record_calls(monkeypatch, "_process")
    runs_of_tower = record_calls(monkeypatch, "_run_tower")
    settings = image_settings(project, save_tiny_vlm(project.path / "vlm", "qwen2.5-vl"))
    run = project.train(*settings, "algorithm={name: ppo, kl_coef: 0.1}", "rollout.max_staleness=1")

    assert len(processed) == len(runs_of_tower) == 3  # for two steps with the same three images
    assert run.metrics[0]["logprob_gap"] < 1e-4 and run.metrics[0]["kl"] == pytest.approx(0, abs=1e-6)


def test_a_trained_tower_reaches_the_sampler_and_survives_a_resume(project, monkeypatch):
    processed = record_calls(monkeypatch, "_process")
    folder = save_tiny_vlm(project.path / "vlm")
    settings = [*image_settings(project, folder), "model.train_vision=true", "train.lr=0.01"]
    run = project.train(*settings, "output=unbroken")
    assert len(processed) == 3 and run.metrics[1]["logprob_gap"] < 1e-4

    project.train(*settings, "train.steps=1")
    project.train(*settings)
    assert project.weights("run").equal(project.weights("unbroken"))
    before, after = (load_file(path / "model.safetensors") for path in (folder, run.path / "model"))
    name = next(name for name in before if name.endswith("patch_embedding.weight"))
    assert not before[name].equal(after[name])

    with pytest.raises(InputError, match=r"model\.train_vision was True"):  # The branch would lose the trained tower.
        project.train(*settings, "model.train_vision=false", "train.steps=3", "output=branch", branch_from="run")


def test_only_the_used_weights_of_a_tower_decay(project):
    folder = save_tiny_vlm(project.path / "vlm", "gemma3-vl")
    model = tiny_vlm("gemma3-vl")
    model.model.vision_tower.unused = torch.nn.Linear(2, 2)
    unused = model.model.vision_tower.unused.weight.detach().clone()
    model.name_or_path = str(folder)
    settings = [*image_settings(project, folder)[1:], "model.train_vision=true", "train={steps: 1, weight_decay: 500}"]
    project.train(*settings, model=model)

    assert model.model.vision_tower.unused.weight.equal(unused)
    assert model.model.vision_tower.post_layernorm.weight.max() < 0.51
    assert set(project.saved("run", "step").tolist()) == {1}
