"""Tools for checking, at load, that rollgrove's optimized forward pass matches the `transformers` forward pass."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from rollgrove.model.attention.prefix_tree import PrefixTree, build_prefix_tree

# The largest difference that passes, relative to the standard deviation of the outputs. Rounding in fp32 stays about a
# hundred times below this.
_TOLERANCE = 2e-3
# Some models ban tokens by giving them a logit of minus infinity, or the lowest float.
BANNED_LOGIT = -1e9
_MIN_LENGTH = 4
_MAX_LENGTH = 12


def example_tree(model: PreTrainedModel, longest_sequence: int = _MAX_LENGTH) -> PrefixTree:
    """Return three random sequences as a prefix tree: one packed row in which a shared prefix appears once.

    The first two sequences share their first half.
    """
    length = max(_MIN_LENGTH, min(_MAX_LENGTH, longest_sequence))
    # A wrapper may read a placeholder as another token. Gemma 4's reads it as padding.
    placeholders = [getattr(model.config, f"{kind}_token_id", None) for kind in ("image", "video", "audio")]
    vocabulary = np.arange(model.config.get_text_config().vocab_size)
    text_tokens = np.setdiff1d(vocabulary, [token for token in placeholders if token is not None])
    tokens = np.random.default_rng(0).choice(text_tokens, size=(3, length))
    tokens[1, : length // 2] = tokens[0, : length // 2]
    return build_prefix_tree(list(tokens))


def outputs_agree(actual: Tensor, expected: Tensor) -> bool:
    difference = actual.clamp(min=BANNED_LOGIT) - expected.clamp(min=BANNED_LOGIT)
    return bool(difference.abs().max() <= _TOLERANCE * expected[expected > BANNED_LOGIT].std())


@contextmanager
def without_tf32() -> Iterator[None]:
    """Turn TF32 off, since its rounding would look like a wrong result."""
    matmul = torch.backends.cuda.matmul
    previous = matmul.fp32_precision
    matmul.fp32_precision = "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = previous
