"""Inputs that the Triton kernels and their plain torch versions have in common. A row is one sequence of a batch."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

PAGE_TOKENS = 64
"""Tokens in one page of the KV cache."""

VOCABULARY_BLOCK = 1024
"""Sampling first draws a block of this many tokens, then a token inside it. Changing it changes what a seed draws."""

ZERO_STATE_SLOT = 0
"""The slot of a hybrid model's recurrent states that is all zeros, and is never written."""

Activation = Literal["silu", "gelu_tanh"]


def pages_for(tokens: int) -> int:
    """Return the number of KV cache pages that hold `tokens` tokens, rounded up."""
    return -(-tokens // PAGE_TOKENS)


def padded_rows(rows: int) -> int:
    """Return the batch size of the CUDA graph that runs `rows` rows.

    Sizes are multiples of 8, with at most eight sizes from one power of two to the next, so few graphs are captured.
    """
    unit = max(8, 1 << max(0, rows.bit_length() - 4))
    return -(-rows // unit) * unit


class PagedLayerKV(NamedTuple):
    """The paged KV cache of one layer. The token at offset `i` of page `p` has slot `p * PAGE_TOKENS + i`."""

    keys: Tensor
    """[slots, key heads, head size]"""
    values: Tensor
    """[slots, key heads, value size]"""
    addresses: Tensor
    """[2] int64: where `keys` and `values` are in device memory.

    The kernels read their pointers from here. A CUDA graph therefore stays valid when the cache is freed for the
    learner, and is later allocated at another address.
    """


class StateRows(NamedTuple):
    """Where one recurrent operation of a decode step finds the state of each row, and where it writes the next."""

    states: Tensor
    """[slots, state size], in fp32"""
    address: Tensor
    """[1] int64: where `states` is in device memory. It serves the same purpose as `PagedLayerKV.addresses`."""
    offset: int
    """Where this operation's part starts in each state."""
    sources: Tensor
    """[rows] int64: the slots to read."""
    targets: Tensor
    """[rows] int64: the slots to write. Each is the row's source, or `ZERO_STATE_SLOT` to write nothing."""


class SamplingBatch(NamedTuple):
    """The sampling settings and random state of each row. Every tensor is [rows]."""

    temperature: Tensor
    """fp32. 0 is greedy."""
    top_p: Tensor
    """fp32. 1 keeps all tokens."""
    top_k: Tensor
    """int64. 0 keeps all tokens."""
    seeds: Tensor
    """int64, one for each sample."""
    counters: Tensor
    """int64: how many tokens the sample has generated so far."""


@dataclass(frozen=True)
class LogitTransform:
    """The steps between the LM head's output and the softmax: scale, then soft cap, then temperature."""

    scale: float
    softcap: float | None
    temperature: float
