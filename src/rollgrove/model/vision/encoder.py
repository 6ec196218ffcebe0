"""Turning an image into the decoder's input, once for all samples and steps that have the image."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import BatchFeature, PreTrainedModel

from rollgrove.model.vision.cache import ImageCache
from rollgrove.model.vision.processor import ImageProcessor
from rollgrove.model.vision.tower import decoder_arguments
from rollgrove.utils.images import ImageFile, PromptImages


class ImageFeatures(NamedTuple):
    """What the decoder gets for one image."""

    embeddings: Tensor
    """[placeholders, hidden size]: these replace the embeddings of the placeholder tokens."""
    deepstack: Tensor | None
    """[layers, placeholders, hidden size]: what Qwen3-VL adds to the outputs of the decoder's first layers."""
    rope_offsets: Tensor | None
    """[3, tokens from the first placeholder to the last]: each token's M-RoPE positions, minus its plain position."""


@dataclass(frozen=True)
class DecoderInterface:
    """How a family's decoder takes images, besides their embeddings. The probe finds this out."""

    has_mrope: bool = False
    """Whether tokens have three RoPE positions (time, height and width), as in Qwen-VL."""
    has_deepstack: bool = False
    has_per_layer_inputs: bool = False
    """Whether each layer gets a further embedding of the token ids, as in Gemma 4."""
    bidirectional_in_full_layers: bool = False
    """Whether the tokens of an image also see its later tokens, in the layers with full attention."""
    bidirectional_in_sliding_layers: bool = False

    @property
    def is_bidirectional(self) -> bool:
        return self.bidirectional_in_full_layers or self.bidirectional_in_sliding_layers


@dataclass(frozen=True)
class ImageEncoder:
    """The processor and the cache of one model. In a process, its sampler, learner and reference share this object."""

    processor: ImageProcessor
    trains_tower: bool
    cache: ImageCache
    interface: DecoderInterface = DecoderInterface()
    _shift_by_size: dict[tuple[int, int], int] = field(default_factory=dict, compare=False)

    def processed(self, files: Sequence[ImageFile]) -> BatchFeature:
        """Return the processor's output for these images in `processor.example_text`, from the cache if it is there."""
        key = ("pixels", *(file.digest for file in files))
        inputs: BatchFeature | None = self.cache.get(key)
        if inputs is None:
            with torch.inference_mode(False):  # the learner may need these tensors in a backward pass
                inputs = self._process(files)
            self.cache.put(key, inputs, inputs.values())
        return inputs

    def features(self, model: PreTrainedModel, file: ImageFile) -> ImageFeatures:
        """Return an image's features. Those of a frozen tower are in host memory, and are kept for later calls."""
        if self.trains_tower:
            return self._run_tower(model, file, self.processed([file]))

        features: ImageFeatures | None = self.cache.get(file.digest)
        if features is None:
            with torch.no_grad():
                on_device = self._run_tower(model, file, self._process([file]))
            deepstack = None if on_device.deepstack is None else on_device.deepstack.cpu()
            features = on_device._replace(embeddings=on_device.embeddings.cpu(), deepstack=deepstack)
            self.cache.put(file.digest, features, features)
        return features

    def position_shift(self, model: PreTrainedModel, images: PromptImages) -> int:
        """Return the RoPE position of a token after these images, minus its plain position.

        Under M-RoPE an image takes only as many positions as its longer side has tokens, so this is negative.
        """
        if not self.interface.has_mrope:
            return 0
        for image in images:
            if image.file.size not in self._shift_by_size:
                self.features(model, image.file)
        return sum(self._shift_by_size[image.file.size] for image in images)

    def _process(self, files: Sequence[ImageFile]) -> BatchFeature:
        return self.processor(self.processor.example_text(len(files)), [file.open() for file in files])

    def _run_tower(self, model: PreTrainedModel, file: ImageFile, inputs: BatchFeature) -> ImageFeatures:
        arguments: dict[str, Any] = decoder_arguments(model, inputs)
        placeholders = np.flatnonzero(inputs["input_ids"][0].numpy() == self.processor.placeholder_id)
        embeddings = arguments["inputs_embeds"][0, torch.from_numpy(placeholders)]
        deepstack = torch.stack(list(arguments["deepstack_visual_embeds"])) if self.interface.has_deepstack else None

        rope_offsets = None
        if self.interface.has_mrope:
            positions = arguments["position_ids"][-3:, 0].cpu()
            offsets = positions - torch.arange(positions.shape[1])
            rope_offsets = offsets[:, placeholders[0] : placeholders[-1] + 1]
            self._shift_by_size[file.size] = int(offsets[0, -1])
        return ImageFeatures(embeddings, deepstack, rope_offsets)
