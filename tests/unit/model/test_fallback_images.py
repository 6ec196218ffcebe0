"""Images on the fallback path, against the model's forward pass on its processor's own output."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support.components import hardware_of, skip_check
from support.reference import flat_gradient, relative_error
from support.vision_models import example_prompts, plain_logprobs, save_tiny_vlm, tiny_vlm, vlm_source

from rollgrove import InputError
from rollgrove.model.detokenizer import Detokenizer
from rollgrove.model.fallback_decoding import DecodeBatch
from rollgrove.model.loading import capability_probe
from rollgrove.model.policy import TargetSequence
from rollgrove.model.vision.tower import vision_weights
from rollgrove.plan.budgets import MemoryBudgets, Workload
from rollgrove.rollout.builtin.fallback_engine import FallbackEngine
from rollgrove.rollout.requests import RequestState
from rollgrove.types import GenerationRequest, SamplingParams

COMPLETION = [40, 41, 42]


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(capability_probe, "config_fallback_reason", lambda *_: "the test says so")

    def load(family, model=None, **settings):
        source = vlm_source(save_tiny_vlm(tmp_path, family), **settings)
        model = model or tiny_vlm(family)
        hardware = hardware_of(model, torch.float32)
        capabilities = capability_probe.probe_capabilities(
            model, hardware, 1000, skip_check, source.new_image_encoder()
        )
        return model, source.image_processor, capabilities.policy(model, torch.float32)

    return load


def sequence_of(processor, prompt, completion=COMPLETION):
    tokens, images = processor.encode(*prompt)
    return TargetSequence(np.array(tokens + completion), len(tokens) + np.arange(len(completion)), images)


def sample(policy, processor, prompts):
    """Return two trajectories for each prompt. They end at different times, like the requests."""
    detokenizer = Detokenizer(processor._processor.tokenizer, frozenset([processor.placeholder_id, *range(0, 256, 3)]))
    states = []
    for seed, prompt in enumerate(prompts):
        tokens, images = processor.encode(*prompt)
        states.append(
            RequestState(GenerationRequest(tokens, 2, SamplingParams(4), (seed,), images=images), detokenizer)
        )
    engine = FallbackEngine(policy, MemoryBudgets(1000, 10_000, False), Workload(300, 4, 2, 5), None)
    arrivals = states
    while any(state.unfinished for state in states):
        engine.step(arrivals, 0)
        arrivals = []
    return [[each.trajectory for each in state.samples] for state in states]


@pytest.mark.parametrize("family", ["smolvlm", "qwen2.5-vl", "gemma3-vl"])
def test_the_learner_and_the_sampler_agree_with_plain_transformers(load, family):
    model, processor, policy = load(family, train_vision=True)
    prompts = example_prompts(processor)
    expected = torch.cat([plain_logprobs(model, processor, *prompt, COMPLETION) for prompt in prompts])
    expected.sum().backward()
    expected_gradient = flat_gradient(model)
    model.zero_grad()
    logprobs = policy.logprobs([sequence_of(processor, prompt) for prompt in prompts], 1.0)
    logprobs.sum().backward()
    assert (logprobs - expected).abs().max() < 1e-4
    assert relative_error(flat_gradient(model), expected_gradient) < 1e-5

    assert policy.decoding.caches_images
    for prompt, group in zip(prompts, sample(policy, processor, prompts), strict=True):
        for trajectory in group:
            # A placeholder ends a sample here, and plain transformers can't read it.
            tokens = [token for token in trajectory.tokens if token != processor.placeholder_id]
            expected = plain_logprobs(model, processor, *prompt, [*tokens, 40])[:-1]
            assert trajectory.logprobs[: len(tokens)] == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("caches_images", [True, False])
def test_a_sampled_placeholder_is_an_ordinary_token(load, caches_images):
    model = tiny_vlm("qwen2.5-vl")
    twin = 77
    with torch.no_grad():
        embeddings = model.get_input_embeddings().weight
        embeddings[twin] = embeddings[model.config.image_token_id]
    _, processor, policy = load("qwen2.5-vl", model)
    prompt = example_prompts(processor)[0]
    expected = plain_logprobs(model, processor, *prompt, [twin, 41])[1].item()

    sequence = sequence_of(processor, prompt, [processor.placeholder_id, 41])
    assert policy.logprobs([sequence], 1.0)[1].item() == pytest.approx(expected, abs=1e-4)
    policy = replace(policy, decoding=replace(policy.decoding, caches_images=caches_images))
    batch = DecodeBatch(policy, [sequence.tokens[:-2].tolist()], sequence.images)
    batch.next_logits()
    batch.append([processor.placeholder_id])
    assert batch.next_logits().log_softmax(-1)[0, 41].item() == pytest.approx(expected, abs=1e-4)


def test_a_frozen_tower_runs_once_for_the_sampler_and_the_learner_and_gets_no_gradient(load):
    model, processor, policy = load("smolvlm")
    runs = []
    policy.model.model.vision_model.register_forward_hook(lambda *_: runs.append(1))
    first, second, *_ = example_prompts(processor)
    sample(policy, processor, [first])
    logprobs = policy.logprobs([sequence_of(processor, prompt) for prompt in (first, second, first, second)], 1.0)
    logprobs.sum().backward()

    expected = torch.cat([plain_logprobs(model, processor, *prompt, COMPLETION) for prompt in (first, second)])
    assert len(runs) == 2 and (logprobs - expected.repeat(2)).abs().max() < 1e-4
    assert all(weight.grad is None and weight.requires_grad for weight in vision_weights(model).values())


def test_values_come_from_the_hidden_states_with_the_image(load):
    model, processor, policy = load("qwen2.5-vl")
    text, files = example_prompts(processor)[3]
    first_logit = model(**processor(text, [file.open() for file in files])).logits[0, -1, 0]
    assert policy.values([sequence_of(processor, (text, files))])[0].item() == pytest.approx(
        first_logit.item(), abs=1e-4
    )


def test_an_image_after_the_last_target_is_left_out(load):
    _, processor, policy = load("smolvlm")
    sequence = sequence_of(processor, example_prompts(processor)[3])
    between_images = sequence.images[1].spans[0].start - 2
    early = policy.logprobs([sequence._replace(target_positions=np.array([between_images]))], 1.0)
    both = policy.logprobs(
        [sequence._replace(target_positions=np.array([between_images, len(sequence.tokens) - 1]))], 1.0
    )
    assert early.item() == pytest.approx(both[0].item(), abs=1e-4)


def test_a_model_whose_prompt_sees_its_completion_when_it_has_images_is_refused(load):
    def look_ahead(_module, _arguments, keywords, output):
        if keywords.get("pixel_values") is not None:
            output.last_hidden_state = output.last_hidden_state + output.last_hidden_state[:, -1:]

    model = tiny_vlm("smolvlm")
    model.model.register_forward_hook(look_ahead, with_kwargs=True)
    with pytest.raises(InputError, match="needs to know where a prompt with images ends"):
        load("smolvlm", model)
