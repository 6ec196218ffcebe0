"""The part of the capability probe that tests images on the fallback path.

That path runs the processor once for a prompt's images, and uses the result in every sequence that has them. The test
compares this with the model's forward pass on its processor's own output.
"""

import logging
import sys
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rollgrove.errors import InputError
from rollgrove.model.capabilities import fallback_policy
from rollgrove.model.comparison import outputs_agree
from rollgrove.model.fallback_decoding import DecodeBatch
from rollgrove.model.fallback_images import model_inputs
from rollgrove.model.fallback_policy import Decoding, FallbackPolicy
from rollgrove.model.hardware import is_out_of_memory
from rollgrove.model.nested import copied_to
from rollgrove.model.vision.cache import ImageCache
from rollgrove.model.vision.encoder import ImageEncoder
from rollgrove.model.vision.probe import EXAMPLE_SIZES, noise_image, with_shallow_tower
from rollgrove.model.vision.processor import ImageProcessor
from rollgrove.utils.images import PromptImages
from rollgrove.utils.text import error_summary

logger = logging.getLogger(__name__)


@torch.no_grad()
def probe_fallback_images(stock: FallbackPolicy, decoding: Decoding, processor: ImageProcessor) -> Decoding:
    """Return `decoding` with `caches_images` set if that works. Refuse a model that can't be trained on images."""
    # The features of the shallow tower must not reach the run's own cache.
    encoder = ImageEncoder(processor, trains_tower=False, cache=ImageCache(sys.maxsize))
    policy = fallback_policy(stock.model).with_image_encoder(encoder)
    with_shallow_tower(policy.model)
    try:
        prompt, images, own_inputs = _example_prompt(processor, policy.device)
        own_logits = policy.model(**own_inputs, use_cache=False).logits[0, -1].float()
        completion = [prompt[-1], processor.placeholder_id]
        tokens = torch.tensor([prompt + completion], device=policy.device)
        logits, _ = policy.forward(tokens, len(completion) + 1, images, use_cache=False)
    except Exception as error:  # a model's code can raise anything
        if is_out_of_memory(error):
            raise
        raise _refusal(policy, f"fails on images in the middle of a sequence ({error_summary(error)})") from error
    if not (_has_same_inputs(policy, images, own_inputs) and outputs_agree(logits[0, 0], own_logits)):
        raise _refusal(policy, "needs to know where a prompt with images ends, or which text belongs to which image")

    policy = replace(policy, decoding=replace(decoding, caches_images=True))
    return policy.decoding if _decodes_correctly(policy, prompt, images, completion, logits[0]) else decoding


def _example_prompt(processor: ImageProcessor, device: torch.device) -> tuple[list[int], PromptImages, dict[str, Any]]:
    """Return a prompt with two images, and the model's inputs as the processor itself makes them for it."""
    files = [noise_image(size) for size in EXAMPLE_SIZES]
    text = f"Look at {processor.marker} or {processor.marker} and tell"
    prompt, images = processor.encode(text, files)
    inputs = processor(text, [file.open() for file in files])
    return prompt, images, {name: copied_to(value, device) for name, value in inputs.items()}


def _has_same_inputs(policy: FallbackPolicy, images: PromptImages, own_inputs: dict[str, Any]) -> bool:
    """Return whether the model gets the processor's own tensors. The logits can hide a wrong cross-attention mask."""
    with model_inputs(policy.model, policy.image_encoder, own_inputs["input_ids"], images) as inputs:
        tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
    return all(torch.equal(tensor, torch.atleast_1d(own_inputs[name])) for name, tensor in tensors.items())


def _decodes_correctly(
    policy: FallbackPolicy, prompt: list[int], images: PromptImages, completion: list[int], expected_logits: Tensor
) -> bool:
    if policy.decoding.cache_name is None:
        return False
    num_rows = 2 if policy.decoding.batches else 1
    try:
        batch = DecodeBatch(policy, [prompt] * num_rows, images)
        logits = [batch.next_logits()[-1]]
        for token in completion:
            batch.append([token] * num_rows)
            logits.append(batch.next_logits()[-1])
    except Exception as error:  # a model's code can raise anything
        if is_out_of_memory(error):
            raise
        logger.debug("the model's cache fails with images", exc_info=True)
        return False
    return outputs_agree(torch.stack(logits), expected_logits)


def _refusal(policy: FallbackPolicy, problem: str) -> InputError:
    return InputError(
        f"model.path holds a {policy.model.config.model_type} model that {problem}, so rollgrove can't train it on "
        "images. Use another model, or set data.image_column=false to train on the text alone."
    )
