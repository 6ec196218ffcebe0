"""Images on the fallback path: the model's own forward pass gets its processor's outputs, and places them itself."""

import inspect
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rollgrove.model.nested import copied_to, tensors_in
from rollgrove.model.vision.cache import ImageCache
from rollgrove.model.vision.encoder import ImageEncoder
from rollgrove.model.vision.tower import weights_outside_decoder
from rollgrove.utils.images import PromptImages

_TOWER_METHOD = "get_image_features"


@contextmanager
def model_inputs(
    model: PreTrainedModel, encoder: ImageEncoder | None, tokens: Tensor, images: PromptImages
) -> Iterator[dict[str, Any]]:
    """Yield the arguments for one forward pass over `tokens` [batch, length], in which every row has these images."""
    if encoder is None:
        assert not images
        yield {"input_ids": tokens}
        return

    is_image = torch.zeros_like(tokens, dtype=torch.bool)
    inputs = {}
    with ExitStack() as stack:
        if images:
            is_image[:, torch.from_numpy(np.concatenate([image.positions for image in images]))] = True
            inputs = _processor_outputs(encoder, images, is_image)
        if images and not encoder.trains_tower:
            key = (_TOWER_METHOD, len(tokens), *(image.file.digest for image in images))
            stack.enter_context(_frozen_tower(model))
            stack.enter_context(_cached_tower(model, encoder.cache, key))
        is_sampled_placeholder = (tokens == encoder.processor.placeholder_id) & ~is_image
        inputs["input_ids"] = stack.enter_context(_as_ordinary_tokens(model, tokens, is_sampled_placeholder))
        yield inputs


def _processor_outputs(encoder: ImageEncoder, images: PromptImages, is_image: Tensor) -> dict[str, Any]:
    """Return the processor's outputs besides the tokens, for a batch with placeholders at `is_image` [batch, length].

    The processor ran on a text of its own, so that one result serves all sequences with these images. An output with a
    value for each token, such as `token_type_ids`, is laid out again for this batch.
    """
    example = encoder.processed([image.file for image in images])
    example_tokens = example["input_ids"]
    example_is_image = example_tokens[0] == encoder.processor.placeholder_id
    # The example ends with a text token.
    source = torch.full(is_image.shape[1:], example_tokens.shape[1] - 1)
    source[is_image[0].cpu()] = example_is_image.nonzero()[:, 0]

    outputs: dict[str, Any] = {}
    for name, value in example.items():
        if name in ("input_ids", "attention_mask", "labels"):
            continue
        if isinstance(value, Tensor):
            has_token_axis = value.shape[:2] == example_tokens.shape and not value.is_floating_point()
            one_row = value[:, source] if has_token_axis else value
            outputs[name] = torch.cat([torch.atleast_1d(one_row).to(is_image.device)] * len(is_image))
        else:
            outputs[name] = copied_to(value, is_image.device) * len(is_image) if isinstance(value, list) else value
    return outputs


@contextmanager
def _as_ordinary_tokens(model: PreTrainedModel, tokens: Tensor, is_hidden: Tensor) -> Iterator[Tensor]:
    """Yield the tokens with another id at `is_hidden`. Only the embedding layer sees the true ids.

    A model can sample its placeholder token. Its forward pass would then look for an image that is not there.
    """

    def restore(_module: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor] | None:
        is_text = bool(arguments) and arguments[0].shape == tokens.shape
        return (torch.where(is_hidden, tokens, arguments[0]),) if is_text else None

    with model.get_input_embeddings().register_forward_pre_hook(restore):
        yield tokens.masked_fill(is_hidden, 0)


@contextmanager
def _frozen_tower(model: PreTrainedModel) -> Iterator[None]:
    """Keep the tower out of the autograd graph. Under FSDP2, a rank without images would not sum its gradients."""
    weights = [weight for weight in weights_outside_decoder(model).values() if weight.requires_grad]
    for weight in weights:
        weight.requires_grad_(False)
    try:
        yield
    finally:
        for weight in weights:
            weight.requires_grad_(True)


@contextmanager
def _cached_tower(model: PreTrainedModel, cache: ImageCache, key: Hashable) -> Iterator[None]:
    """Make the model take its tower's output from the cache. `model` is a view, so the user's object is unchanged."""
    owner = model.base_model if hasattr(model.base_model, _TOWER_METHOD) else model
    run_tower: Callable[..., Any] | None = getattr(owner, _TOWER_METHOD, None)
    if run_tower is None or {"input_ids", "inputs_embeds"} & inspect.signature(run_tower).parameters.keys():
        yield  # the output depends on the text, or there is no method that gives it
        return

    def run_tower_once(*arguments: Any, **keywords: Any) -> Any:
        on_host = cache.get(key)
        if on_host is not None:
            return copied_to(on_host, model.device)
        # Some towers turn an image into tokens, and look those up in the decoder's embeddings, which are trained.
        lookups = []
        with model.get_input_embeddings().register_forward_hook(lambda *_: lookups.append(True)):
            output = run_tower(*arguments, **keywords)
        if not lookups:
            cache.put(key, copied_to(output, torch.device("cpu")), tensors_in(output))
        return output

    setattr(owner, _TOWER_METHOD, run_tower_once)
    try:
        yield
    finally:
        delattr(owner, _TOWER_METHOD)
