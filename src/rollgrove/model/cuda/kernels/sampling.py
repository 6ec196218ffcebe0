"""Drawing tokens on the GPU, with temperature, top-k and top-p, and without sorting the vocabulary.

A row is the logits of one sequence, and a block is `VOCABULARY_BLOCK` consecutive tokens of the vocabulary.
"""

import triton
import triton.language as tl
from torch import Tensor

from rollgrove.model.cuda.inputs import VOCABULARY_BLOCK, SamplingBatch

_SEARCH_TILE = 512
# One program searches a whole row, so it loads this many tiles at once. Otherwise it would mostly wait for memory.
_TILES_AT_ONCE = 8


@triton.jit
def _float_in_order(rank: tl.tensor) -> tl.tensor:
    """Map int32 to fp32 so that a larger integer gives a larger float. The extreme integers give NaN."""
    return (rank ^ ((rank >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def _search_threshold(
    logits: tl.tensor,
    required: tl.tensor,
    largest: tl.tensor,
    divisor: tl.tensor,
    BY_PROBABILITY: tl.constexpr,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    """Find the largest threshold whose tokens reach `required`, in number or in unnormalized probability.

    It is a radix search: each of the 8 passes over the row tries 16 candidates, and fixes 4 bits of the float.
    """
    digit = tl.arange(0, 16)
    found = tl.full([], -(2**31), tl.int32)
    for search_pass in range(8):
        step = 1 << (28 - 4 * search_pass)
        # In int64, since 15 steps of the first pass are more than an int32 holds.
        candidates = _float_in_order((found + digit.to(tl.int64) * step).to(tl.int32))[:, None]
        reached = tl.zeros([16, TILE], tl.float32)
        for start in range(0, VOCABULARY, STRIDE):
            for offset in tl.static_range(0, STRIDE, TILE):
                token = start + offset + tl.arange(0, TILE)
                x = tl.load(logits + token, token < VOCABULARY, -float("inf"))
                weight = tl.exp((x - largest) / divisor) if BY_PROBABILITY else tl.where(token < VOCABULARY, 1.0, 0.0)
                reached += tl.where(x[None, :] >= candidates, weight[None, :], 0.0)
        best = tl.max(tl.where(tl.sum(reached, 1) >= required, digit, 0), 0)
        found = (found + best.to(tl.int64) * step).to(tl.int32)
    threshold = _float_in_order(found)
    return tl.where(threshold == threshold, threshold, -float("inf"))  # NaN when not even all tokens reach it


@triton.jit
def _thresholds(
    logits: tl.tensor,
    temperatures: tl.tensor,
    top_ps: tl.tensor,
    top_ks: tl.tensor,
    thresholds: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    logits += row.to(tl.int64) * VOCABULARY
    top_k = tl.load(top_ks + row)
    top_p = tl.load(top_ps + row)
    threshold = tl.full([], -float("inf"), tl.float32)
    if top_k > 0:
        threshold = _search_threshold(logits, top_k.to(tl.float32), 0.0, 1.0, False, VOCABULARY, TILE, STRIDE)
    if top_p < 1:
        temperature = tl.load(temperatures + row)
        divisor = tl.where(temperature > 0, temperature, 1.0)
        maxima = tl.full([STRIDE], -float("inf"), tl.float32)
        for start in range(0, VOCABULARY, STRIDE):
            token = start + tl.arange(0, STRIDE)
            maxima = tl.maximum(maxima, tl.load(logits + token, token < VOCABULARY, -float("inf")))
        largest = tl.max(maxima, 0)
        totals = tl.zeros([STRIDE], tl.float32)
        for start in range(0, VOCABULARY, STRIDE):
            token = start + tl.arange(0, STRIDE)
            x = tl.load(logits + token, token < VOCABULARY, -float("inf"))
            totals += tl.where(x >= threshold, tl.exp((x - largest) / divisor), 0.0)
        required = top_p * tl.sum(totals, 0)
        nucleus = _search_threshold(logits, required, largest, divisor, True, VOCABULARY, TILE, STRIDE)
        threshold = tl.maximum(threshold, nucleus)
    tl.store(thresholds + row, threshold)


@triton.jit
def _load_block(
    logits: tl.tensor,
    thresholds: tl.tensor,
    temperature: tl.tensor,
    row: tl.tensor,
    block: tl.tensor,
    TRUNCATES: tl.constexpr,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return a block's logits at the temperature: all of them, and those that the threshold keeps."""
    token = block * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(logits + row.to(tl.int64) * VOCABULARY + token, token < VOCABULARY, -float("inf"))
    scores = x / tl.where(temperature > 0, temperature, 1.0)
    kept = scores
    if TRUNCATES:
        kept = tl.where(x < tl.load(thresholds + row), -float("inf"), scores)
    return scores, kept


@triton.jit
def _logsumexp(scores: tl.tensor) -> tl.tensor:
    largest = tl.maximum(tl.max(scores, 0), -1e30)  # finite, so that all -inf gives -inf and not NaN
    return largest + tl.log(tl.sum(tl.exp(scores - largest), 0))


@triton.jit
def _gumbel_noise(seed: tl.tensor, counter: tl.tensor, LEVEL: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    zeros = tl.zeros([SIZE], tl.uint32)
    bits, _, _, _ = tl.philox(seed, tl.arange(0, SIZE).to(tl.uint32), zeros + counter, zeros + LEVEL, zeros)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1.0 - 2.0**-24)
    # -log(1 - u). For a small u, which is the kind that wins, 1 - u would round it away, so this uses the series.
    series = uniform * (1.0 + uniform * (0.5 + uniform / 3.0))
    return -tl.log(tl.where(uniform < 0.01, series, -tl.log(1.0 - uniform)))


@triton.jit
def _summarize_block(
    logits: tl.tensor,
    thresholds: tl.tensor,
    temperatures: tl.tensor,
    block_lse: tl.tensor,
    block_scores: tl.tensor,
    TRUNCATES: tl.constexpr,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    block = tl.program_id(0)
    row = tl.program_id(1)
    temperature = tl.load(temperatures + row)
    scores, kept = _load_block(logits, thresholds, temperature, row, block, TRUNCATES, VOCABULARY, BLOCK)
    lse = _logsumexp(scores)
    kept_lse = _logsumexp(kept) if TRUNCATES else lse
    index = row * tl.num_programs(0) + block
    tl.store(block_lse + index, lse)
    tl.store(block_scores + index, tl.where(temperature > 0, kept_lse, tl.max(kept, 0)))


@triton.jit
def _draw(
    logits: tl.tensor,
    thresholds: tl.tensor,
    temperatures: tl.tensor,
    seeds: tl.tensor,
    counters: tl.tensor,
    block_lse: tl.tensor,
    block_scores: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    TRUNCATES: tl.constexpr,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    TILE_BLOCKS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    temperature = tl.load(temperatures + row)
    seed = tl.load(seeds + row)
    counter = tl.load(counters + row).to(tl.uint32)
    blocks = tl.arange(0, TILE_BLOCKS)
    block = tl.full([], 0, tl.int32)
    if BLOCKS > 1:
        candidates = tl.load(block_scores + row * BLOCKS + blocks, blocks < BLOCKS, -float("inf"))
        candidates += tl.where(temperature > 0, _gumbel_noise(seed, counter, 0, TILE_BLOCKS), 0.0)
        block = tl.minimum(tl.argmax(candidates, 0), BLOCKS - 1)
    scores, kept = _load_block(logits, thresholds, temperature, row, block, TRUNCATES, VOCABULARY, BLOCK)
    offset = tl.argmax(kept + tl.where(temperature > 0, _gumbel_noise(seed, counter, 1, BLOCK), 0.0), 0)
    lse = _logsumexp(tl.load(block_lse + row * BLOCKS + blocks, blocks < BLOCKS, -float("inf")))
    # Logits that are NaN must still give a valid token, which the next step looks up. The log-prob reports the fault.
    tl.store(tokens + row, tl.minimum(block * BLOCK + offset, VOCABULARY - 1))
    tl.store(logprobs + row, tl.sum(tl.where(tl.arange(0, BLOCK) == offset, scores, 0.0), 0) - lse)


def truncation_thresholds(logits: Tensor, batch: SamplingBatch) -> Tensor:
    rows, vocabulary = logits.shape
    thresholds = logits.new_empty(rows)
    stride = min(_TILES_AT_ONCE * _SEARCH_TILE, triton.next_power_of_2(vocabulary))
    tile = min(_SEARCH_TILE, stride)
    settings = batch.temperature, batch.top_p, batch.top_k
    _thresholds[(rows,)](logits.contiguous(), *settings, thresholds, vocabulary, tile, stride, num_warps=8)
    return thresholds


def sample_tokens(logits: Tensor, batch: SamplingBatch, thresholds: Tensor | None) -> tuple[Tensor, Tensor]:
    rows, vocabulary = logits.shape
    blocks = triton.cdiv(vocabulary, VOCABULARY_BLOCK)
    summaries = logits.new_empty(rows, blocks), logits.new_empty(rows, blocks)
    drawn = batch.seeds.new_empty(rows), logits.new_empty(rows)
    inputs = logits.contiguous(), thresholds, batch.temperature
    constants = thresholds is not None, vocabulary, VOCABULARY_BLOCK
    _summarize_block[(blocks, rows)](*inputs, *summaries, *constants)
    tile_blocks = triton.next_power_of_2(blocks)
    _draw[(rows,)](*inputs, batch.seeds, batch.counters, *summaries, *drawn, *constants, blocks, tile_blocks)
    return drawn
