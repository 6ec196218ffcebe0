"""Bidirectional attention within an image, as Gemma has it: each token of an image sees all the others."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rollgrove.model.attention.interface import AttentionLayout, AttentionOptions, masked_attention
from rollgrove.model.attention.prefix_tree import Indices
from rollgrove.model.upload import upload
from rollgrove.model.vision.encoder import DecoderInterface


class ImageBlock(NamedTuple):
    """Consecutive placeholder tokens, which see each other."""

    keys: Indices
    """The indices in the packed row of all tokens of the sequence, up to the block's last."""
    length: int


class BidirectionalLayout:
    """A wrapper of a causal `AttentionLayout`, which computes the outputs of the images' tokens again.

    Keys and values don't depend on this layer's mask, so the causal layout still fills its KV cache rightly.
    """

    def __init__(
        self, causal: AttentionLayout, blocks: Sequence[ImageBlock], interface: DecoderInterface, device: torch.device
    ) -> None:
        self.recurrence = causal.recurrence
        self._causal = causal
        self._interface = interface
        self._query_counts = [block.length for block in blocks]
        self._key_counts = [len(block.keys) for block in blocks]
        self._query_indices = upload(np.concatenate([block.keys[-block.length :] for block in blocks]), device)
        self._key_indices = upload(np.concatenate([block.keys for block in blocks]), device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        output = self._causal.attend(query, key, value, options)
        interface = self._interface
        if not (
            interface.bidirectional_in_sliding_layers if options.window else interface.bidirectional_in_full_layers
        ):
            return output
        # The scores are computed again in the backward pass, since keeping them would take more than all else.
        of_images = checkpoint(
            self._attend_blocks, query, key, value, options, use_reentrant=False, preserve_rng_state=False
        )
        return output.index_copy(0, self._query_indices, of_images.to(output.dtype))

    def _attend_blocks(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        queries = torch.split(query.index_select(0, self._query_indices), self._query_counts)
        keys = torch.split(key.index_select(0, self._key_indices), self._key_counts)
        values = torch.split(value.index_select(0, self._key_indices), self._key_counts)
        outputs = []
        for block_query, block_key, block_value in zip(queries, keys, values, strict=True):
            positions = torch.arange(len(block_key), device=key.device)
            distance = positions[-len(block_query) :, None] - positions
            is_masked = distance >= (options.window or len(block_key))
            outputs.append(masked_attention(block_query, block_key, block_value, is_masked, options))
        return torch.cat(outputs)
