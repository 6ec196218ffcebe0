"""Images on the fast path, against the model's own forward pass."""

import pickle

import numpy as np
import pytest
import torch
from support.components import hardware_of, skip_check
from support.reference import relative_error
from support.vision_models import (
    IDS,
    VISION,
    example_prompts,
    noise_image,
    plain_logprobs,
    save_tiny_vlm,
    tiny_vlm,
    vision_tokenizer,
    vlm_source,
)

from rollgrove import InputError
from rollgrove.model.detokenizer import Detokenizer
from rollgrove.model.loading.capability_probe import probe_capabilities
from rollgrove.model.policy import TargetSequence
from rollgrove.model.vision.tower import vision_weights
from rollgrove.plan.budgets import MemoryBudgets, Workload
from rollgrove.rollout.builtin.engines import SamplerContext
from rollgrove.rollout.builtin.sampler import BuiltinSampler
from rollgrove.types import GenerationRequest, SamplingParams
from rollgrove.utils.runtime import Runtime, gather

COMPLETIONS = ([40, 41, 42, 43], [40, 41, 50], [60])


def load(folder, family, model=None, **settings):
    source = vlm_source(save_tiny_vlm(folder, family), **settings)
    model = model or tiny_vlm(family)
    hardware = hardware_of(model, torch.float32)
    capabilities = probe_capabilities(model, hardware, 1000, skip_check, source.new_image_encoder())
    return model, source.image_processor, capabilities


def sequences_of(processor, prompts, completions=COMPLETIONS):
    sequences = []
    for text, files in prompts:
        tokens, images = processor.encode(text, files)
        for completion in completions:
            positions = np.arange(len(tokens), len(tokens) + len(completion))
            sequences.append(TargetSequence(np.array(tokens + completion), positions, images))
    return sequences


def gradient_of(model, logprobs):
    weights = list(model.parameters())
    loss = logprobs @ torch.linspace(-1, 2, len(logprobs), device=logprobs.device)
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, weights, materialize_grads=True)])


@pytest.mark.parametrize("family", VISION)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_prompt_gets_its_own_images_logprobs_and_gradient(tmp_path, family, device, quick_kernels):
    model, processor, capabilities = load(tmp_path, family, tiny_vlm(family).to(device), train_vision=True)
    assert capabilities.fallback_reason is None
    prompts = example_prompts(processor)
    expected = torch.cat(
        [plain_logprobs(model, processor, *prompt, each) for prompt in prompts for each in COMPLETIONS]
    )
    logprobs = capabilities.policy(model, torch.float32).for_training().logprobs(sequences_of(processor, prompts), 1.0)

    of_first_image, of_second_image = expected[:16].split(8)
    assert (of_first_image - of_second_image).abs().max() > 1e-2
    assert (logprobs - expected).abs().max() < 1e-4
    assert relative_error(gradient_of(model, logprobs), gradient_of(model, expected)) < 1e-5


@pytest.mark.parametrize("family", ["qwen3-vl", "qwen3.5-vl", "gemma4-vl"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_samples_and_later_turns_get_their_own_images_logprobs(tmp_path, family, device, quick_kernels):
    """A text before the image puts it across a page of the GPU's KV cache, and across two prefill passes."""
    model, processor, capabilities = load(tmp_path, family, tiny_vlm(family).to(device))
    prompts = [("x" * 59 + text, files) for text, files in example_prompts(processor)]
    stop_ids = frozenset(IDS.values())  # Plain transformers fails on a sampled placeholder.
    budgets, workload = MemoryBudgets(62, 20_000, False), Workload(400, 3, 2, len(prompts), multi_turn=True)
    context = SamplerContext(Detokenizer(vision_tokenizer(""), stop_ids), budgets, workload)
    runtime = Runtime()
    sampler = BuiltinSampler(capabilities.policy(model, torch.float32), context, runtime.compute)

    async def largest_error(text, files, num_samples, previous_turn_tokens):
        tokens, images = processor.encode(text, files)
        request = GenerationRequest(
            tokens, num_samples, SamplingParams(3), (1,), previous_turn_tokens=previous_turn_tokens, images=images
        )
        errors = [0.0]
        for sample in await sampler.generate(request):
            completion = [token for token in sample.tokens if token not in stop_ids]
            if completion:
                expected = plain_logprobs(model, processor, text, files, completion).tolist()
                errors += [abs(one - other) for one, other in zip(sample.logprobs, expected, strict=False)]
        return max(errors)

    async def scenario():
        errors = await gather(largest_error(text, files, 2, None) for text, files in prompts)
        errors += await gather(largest_error(text, files, 1, 0) for text, files in prompts)
        later_turns = [(f"{text}b{processor.marker}?", [*files, noise_image(9)]) for text, files in prompts[:2]]
        later_turns += [(f"{text}b?", files) for text, files in prompts[:2]]
        return errors + await gather(largest_error(text, files, 1, 60) for text, files in later_turns)

    assert 0 < max(runtime.run(scenario())) < 1e-4


@pytest.mark.parametrize(("cache_gb", "runs_of_tower"), [(1, 3), (0, 6)])
def test_a_frozen_tower_runs_once_for_an_image_while_the_cache_has_room(tmp_path, cache_gb, runs_of_tower):
    model, processor, capabilities = load(tmp_path, "smolvlm", image_cache_gb=cache_gb)
    policy = capabilities.policy(model, torch.float32)
    runs = []
    policy.model.model.vision_model.register_forward_hook(lambda *_: runs.append(1))
    sequences = sequences_of(processor, example_prompts(processor))

    first_visit = policy.logprobs(sequences, 1.0)
    assert policy.logprobs(sequences, 1.0).equal(first_visit)
    assert len(runs) == runs_of_tower
    first_visit.sum().backward()
    assert all(weight.grad is None for weight in vision_weights(model).values())


def test_the_cache_drops_the_oldest_image_and_stays_within_its_size(tmp_path):
    model, _, capabilities = load(tmp_path, "gemma3-vl", image_cache_gb=1100e-9)  # an image has 512 bytes
    encoder = capabilities.image_encoder
    files = [noise_image(seed) for seed in range(3)]
    for index in (0, 1, 0, 2):
        encoder.features(model, files[index])
    assert [encoder.cache.get(file.digest) is not None for file in files] == [True, False, True]
    assert encoder.cache.num_bytes == 1024

    in_worker = pickle.loads(pickle.dumps(encoder))
    assert in_worker.cache.num_bytes == 0
    assert in_worker.features(model, files[0]).embeddings.equal(encoder.features(model, files[0]).embeddings)


def test_a_wrapper_that_changes_its_text_embeddings_takes_the_fallback_path(tmp_path):
    model = tiny_vlm("smolvlm")
    merge = model.model.inputs_merger
    model.model.inputs_merger = lambda **inputs: merge(**inputs) * 1.1
    assert "inputs_embeds" in load(tmp_path, "smolvlm", model)[2].fallback_reason


@pytest.mark.parametrize(
    ("family", "settings", "placeholders"),
    [
        ("smolvlm", {}, 20),
        ("smolvlm", {"do_image_splitting": False}, 4),
        ("qwen3-vl", {}, 6),
        ("qwen3-vl", {"max_pixels": 200}, 2),
    ],
)
def test_processor_kwargs_decide_the_number_of_tokens(tmp_path, family, settings, placeholders):
    processor = vlm_source(save_tiny_vlm(tmp_path, family), processor_kwargs=settings).image_processor
    for text in (f"a{processor.marker}b", f"{processor.marker}\n"):  # The second uses the remembered expansion.
        tokens, (image,) = processor.encode(text, [noise_image(0)])
        assert tokens == processor(text, [noise_image(0).open()])["input_ids"][0].tolist()
        assert len(image.positions) == tokens.count(processor.placeholder_id) == placeholders


def test_only_a_whole_prompt_must_end_with_text(tmp_path):
    """LLaVA's marker is only placeholders, as is Qwen's image token without its frame."""
    processor = vlm_source(save_tiny_vlm(tmp_path, "qwen3-vl")).image_processor
    tokens, image = processor.encode_alone(noise_image(0), "<|image_pad|>")
    assert tokens == [processor.placeholder_id] * 6 and image.spans == (range(6),)
    with pytest.raises(ValueError, match="ends with an image"):
        processor.encode("a<|image_pad|>", [noise_image(0)])


def test_an_unknown_processor_setting_is_refused(tmp_path):
    with pytest.raises(InputError, match="Did you mean do_image_splitting"):
        vlm_source(save_tiny_vlm(tmp_path), processor_kwargs={"do_image_spliting": False})
