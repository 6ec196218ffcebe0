"""The decoder's arguments for a packed row of tokens that has images, such as a prefix tree or a batch of prefills."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from rollgrove.errors import RunError
from rollgrove.model.attention.interface import AttentionLayout
from rollgrove.model.attention.prefix_tree import Indices
from rollgrove.model.upload import upload
from rollgrove.model.vision.bidirectional import BidirectionalLayout, ImageBlock
from rollgrove.model.vision.encoder import ImageEncoder, ImageFeatures
from rollgrove.model.vision.tower import text_backbone
from rollgrove.utils.images import PromptImage, PromptImages


class RowImages(NamedTuple):
    """The images of one sequence, and the place of its tokens in a packed row."""

    images: PromptImages
    indices: Indices
    """The indices in the row of consecutive tokens of the sequence. Its other tokens are computed in other passes."""


def images_end_to_end(images: Sequence[PromptImages], lengths: Sequence[int]) -> list[RowImages]:
    """Return the places of sequences whose tokens lie one after another in a row."""
    stops = np.cumsum(lengths)
    sequences = zip(images, lengths, stops, strict=True)
    return [RowImages(each, np.arange(stop - length, stop)) for each, length, stop in sequences if each]


class PackedRow:
    """A row's tokens and positions, each [tokens], with the features of its images in their places."""

    def __init__(
        self,
        model: PreTrainedModel,
        encoder: ImageEncoder,
        tokens: Indices,
        positions: Indices,
        sequences: Sequence[RowImages],
    ) -> None:
        """An image's tokens are its key in `tokens`: see `with_image_keys`."""
        self._model = model
        self._encoder = encoder
        self._tokens = tokens
        self._positions = positions
        self._rope_offsets = np.zeros((3, len(tokens)), np.int64)
        self._features: dict[str, ImageFeatures] = {}
        self._first_rows: dict[str, int] = {}
        """Where each image's features start in the concatenation of `_features`."""
        self._feature_rows = np.full(len(tokens), -1)
        """For each token of an image, its row in the concatenation of `_features`."""
        self._blocks: dict[int, ImageBlock] = {}
        for sequence in sequences:
            self._add_sequence(sequence)

    def decoder_arguments(self, layout: AttentionLayout) -> dict[str, Any]:
        model = self._model
        interface = self._encoder.interface
        backbone: Any = text_backbone(model)
        is_image = self._feature_rows >= 0
        pad_id = getattr(model.config.get_text_config(), "pad_token_id", None) if interface.has_per_layer_inputs else 0
        input_ids = upload(np.where(is_image, pad_id or 0, self._tokens), model.device)[None]
        embeddings = model.get_input_embeddings()(input_ids)

        positions = (self._positions + self._rope_offsets)[:, None] if interface.has_mrope else self._positions[None]
        arguments = {"inputs_embeds": embeddings, "position_ids": upload(positions, model.device), "layout": layout}
        if interface.has_per_layer_inputs:
            arguments["per_layer_inputs"] = backbone.get_per_layer_inputs(input_ids, None)
        if not self._features:
            return arguments

        image_indices = upload(np.flatnonzero(is_image), model.device)
        of_images = self._in_row_order([features.embeddings for features in self._features.values()])
        arguments["inputs_embeds"] = embeddings.index_copy(1, image_indices, of_images[None].to(embeddings.dtype))
        if interface.has_deepstack:
            deepstacks = [features.deepstack for features in self._features.values() if features.deepstack is not None]
            arguments["deepstack_visual_embeds"] = list(self._in_row_order(deepstacks))
            arguments["visual_pos_masks"] = upload(is_image, model.device)[None]
        if self._blocks:
            arguments["layout"] = BidirectionalLayout(layout, list(self._blocks.values()), interface, model.device)
        return arguments

    def _in_row_order(self, by_image: list[Tensor]) -> Tensor:
        """Turn a tensor [..., placeholders, hidden size] for each image into one for the row's image tokens."""
        device = self._model.device
        rows = upload(self._feature_rows[self._feature_rows >= 0], device)
        return torch.cat(by_image, -2).to(device).index_select(-2, rows)

    def _add_sequence(self, sequence: RowImages) -> None:
        if not len(sequence.indices):
            return
        positions = self._positions[sequence.indices]
        offsets = np.zeros((3, len(positions)), np.int64)
        for image in sequence.images:
            start = image.spans[0].start
            stop = image.spans[-1].stop
            is_inside = (start <= positions) & (positions < stop)
            if is_inside.any():
                features = self._add_image(image, sequence.indices, int(positions[0]))
                if features.rope_offsets is not None:
                    offsets[:, is_inside] += features.rope_offsets.numpy()[:, positions[is_inside] - start]
            if positions[-1] >= stop:
                offsets[:, positions >= stop] += self._encoder.position_shift(self._model, (image,))
        self._rope_offsets[:, sequence.indices] = offsets

    def _add_image(self, image: PromptImage, indices: Indices, first_position: int) -> ImageFeatures:
        """Place an image of the sequence whose tokens from `first_position` on are at `indices`."""
        digest = image.file.digest
        if digest not in self._features:
            self._first_rows[digest] = sum(len(earlier.embeddings) for earlier in self._features.values())
            self._features[digest] = self._encoder.features(self._model, image.file)
        features = self._features[digest]
        places = image.positions - first_position
        if len(places) != len(features.embeddings):
            raise RunError(
                f"an image has {len(places):,} tokens in its prompt, but the vision tower gives "
                f"{len(features.embeddings):,} for it alone. Check model.processor_kwargs."
            )

        is_in_row = (places >= 0) & (places < len(indices))
        self._feature_rows[indices[places[is_in_row]]] = self._first_rows[digest] + np.flatnonzero(is_in_row)

        if self._encoder.interface.is_bidirectional:
            assert first_position == 0 and is_in_row.all(), "a pass must have the whole sequence up to an image's end"
            for span in image.spans:  # Sequences that share the image add the same block.
                self._blocks[int(indices[span.start])] = ImageBlock(indices[: span.stop], len(span))
        return features
