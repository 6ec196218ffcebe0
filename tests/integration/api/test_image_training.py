"""Whole runs with images, in which the sampler, the learner and the other models must all see the same."""

import pytest
from safetensors.torch import load_file
from support.image_runs import image_settings
from support.vision_models import save_tiny_vlm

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
