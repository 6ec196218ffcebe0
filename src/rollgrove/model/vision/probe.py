"""A test of whether the fast path can take a model's images.

The fast path runs the tower on each image alone, and places the results in a packed row. The test does that for a
prompt with two images, and compares the decoder's arguments with those that the model's own forward pass makes.
"""

import io
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from rollgrove.errors import InputError, RunError
from rollgrove.model.attention.prefix_tree import build_prefix_tree
from rollgrove.model.attention.tree_attention import TreeLayout
from rollgrove.model.comparison import outputs_agree, without_tf32
from rollgrove.model.hardware import is_out_of_memory
from rollgrove.model.views import model_view
from rollgrove.model.vision.cache import ImageCache
from rollgrove.model.vision.encoder import DecoderInterface, ImageEncoder
from rollgrove.model.vision.packed_row import PackedRow, RowImages
from rollgrove.model.vision.processor import ImageProcessor
from rollgrove.model.vision.tower import decoder_arguments, text_backbone
from rollgrove.utils.images import ImageFile, PromptImages, with_image_keys
from rollgrove.utils.text import error_summary

# One is wide and one is tall, so that a mix-up of the axes shows. Processors that make tiles make few of these.
EXAMPLE_SIZES = ((224, 56), (84, 196))
# Arguments that the decoder would compute by itself, or that `_find_bidirectional_layers` checks.
_NOT_COMPARED = ("attention_mask", "cache_position")


@without_tf32()
@torch.no_grad()
def probe_images(model: PreTrainedModel, processor: ImageProcessor) -> DecoderInterface | str:
    """Return how the decoder takes images, or the reason why they need the fallback path. `model` is in fp32."""
    view = with_shallow_tower(model_view(model, "eager"))
    files = [noise_image(size) for size in EXAMPLE_SIZES]
    text = processor.example_text(len(files))
    try:
        tokens, images = processor.encode(text, files)
        expected = decoder_arguments(view, processor(text, [file.open() for file in files]))
    except Exception as error:  # a model's code can raise anything
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"model.path holds a {model.config.model_type} model that fails on its own processor's output for two "
            f"images ({error_summary(error)}). Check that model.processor_kwargs fit the model."
        ) from error
    if expected.get("inputs_embeds") is None:
        return "it doesn't give images to its decoder as embeddings"

    interface = _find_bidirectional_layers(expected.get("attention_mask"), images, view)
    if interface is None:
        return "it has an attention mask of its own for images"
    interface = replace(
        interface,
        has_mrope=expected.get("position_ids") is not None and expected["position_ids"].dim() == 3,
        has_deepstack=bool(expected.get("deepstack_visual_embeds")),
        has_per_layer_inputs=expected.get("per_layer_inputs") is not None,
    )

    tree = build_prefix_tree([with_image_keys(tokens, images)])
    encoder = ImageEncoder(processor, trains_tower=False, cache=ImageCache(0), interface=interface)
    try:
        row = PackedRow(view, encoder, tree.tokens, tree.positions, [RowImages(images, tree.paths[0])])
    except RunError:
        return "an image's tokens depend on the other images of its prompt"
    different = _first_difference(row.decoder_arguments(TreeLayout(tree, view.device)), expected)
    return f"its decoder takes images in a way of its own ({different})" if different else interface


def _first_difference(ours: Mapping[str, Any], expected: Mapping[str, Any]) -> str | None:
    """Return the name of a tensor that the model gives its decoder, and that we don't give in the same way."""
    for name, value in expected.items():
        tensors = _as_tensors(value)
        if not tensors or name in _NOT_COMPARED or (name == "visual_pos_masks" and name not in ours):
            continue
        our_tensors = _as_tensors(ours.get(name))
        if [tensor.shape for tensor in our_tensors] != [tensor.shape for tensor in tensors]:
            return name
        for our_tensor, tensor in zip(our_tensors, tensors, strict=True):
            if not (outputs_agree(our_tensor, tensor) if tensor.is_floating_point() else our_tensor.equal(tensor)):
                return name
    return None


def _as_tensors(value: object) -> list[Tensor]:
    values = value if isinstance(value, list | tuple) else [value]
    return [each for each in values if isinstance(each, Tensor)]


def _find_bidirectional_layers(masks: Any, images: PromptImages, model: PreTrainedModel) -> DecoderInterface | None:
    """Read from the masks for eager attention in which layers an image sees itself. None means another kind of mask."""
    by_layer_type = masks if isinstance(masks, Mapping) else {"full_attention": masks, "sliding_attention": masks}
    bidirectional = set()
    for layer_type, mask in by_layer_type.items():
        if mask is None or mask.dim() < 4:  # the decoder makes its usual mask
            continue
        visible = (mask[0, 0] == 0).cpu().numpy()
        distance = np.arange(len(visible))[:, None] - np.arange(len(visible))
        in_same_block = np.zeros_like(visible)
        for span in (span for image in images for span in image.spans):
            in_same_block[span.start : span.stop, span.start : span.stop] = True
        is_sliding = layer_type == "sliding_attention" and isinstance(masks, Mapping)
        in_window = distance < (model.config.get_text_config().sliding_window if is_sliding else len(visible))

        if np.array_equal(visible, in_window & (distance >= 0)):
            continue
        if not np.array_equal(visible, in_window & ((distance >= 0) | in_same_block)):
            return None
        bidirectional.add(layer_type)
    return DecoderInterface(
        bidirectional_in_full_layers="full_attention" in bidirectional,
        bidirectional_in_sliding_layers="sliding_attention" in bidirectional,
    )


def with_shallow_tower(view: PreTrainedModel) -> PreTrainedModel:
    """Make each tower layer that is like the one before it repeat that one's output.

    The test is about the places of the features and not their values, and a whole tower can take minutes on a CPU.
    """
    decoder = set(text_backbone(view).modules())
    for layers in view.modules():
        if not isinstance(layers, nn.ModuleList) or layers in decoder:
            continue
        for previous, layer in pairwise(layers):
            if isinstance(layer, GradientCheckpointingLayer) and _shapes(layer) == _shapes(previous):
                _repeat_output(previous, layer)
    return view


def _shapes(layer: nn.Module) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in layer.named_parameters()}


def _repeat_output(previous: nn.Module, layer: nn.Module) -> None:
    outputs: list[Any] = []
    previous.register_forward_hook(lambda _module, _inputs, output: outputs.append(output))
    layer.forward = lambda *_, **__: outputs.pop()


def noise_image(size: tuple[int, int]) -> ImageFile:
    pixels = np.random.default_rng(size).integers(256, size=(size[1], size[0], 3), dtype=np.uint8)
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, "PNG")
    return ImageFile.from_bytes(encoded.getvalue())
