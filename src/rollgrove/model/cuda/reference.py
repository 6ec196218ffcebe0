"""The plain torch version of every Triton kernel.

These define what the kernels compute. They run in a kernel's place when Triton is missing, or when the kernel fails
its self-test (`kernel_check.py`). They therefore limit their memory use, and never make the CPU wait for the GPU.

A row is one token of the batch. In decoding and sampling, that is one for each sequence.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from rollgrove.model.attention.interface import AttentionOptions
from rollgrove.model.cuda.inputs import (
    PAGE_TOKENS,
    VOCABULARY_BLOCK,
    ZERO_STATE_SLOT,
    Activation,
    LogitTransform,
    PagedLayerKV,
    SamplingBatch,
    StateRows,
)

# These two do make the CPU wait, so a mixture of experts can't use CUDA graphs with them.
from rollgrove.model.experts.products import add_grouped_gradient as add_grouped_gradient
from rollgrove.model.experts.products import grouped_matmul as grouped_matmul
from rollgrove.model.recurrent import convolution, delta_rule
from rollgrove.model.recurrent.interface import DeltaInputs

# These two bound the memory: the most KV tokens that are gathered, and logits that are sorted, at one time.
_GATHERED_TOKENS = 2**15
_SORTED_LOGITS = 2**23
_UINT32 = 2**32 - 1


def rms_norm(inputs: Tensor, weight: Tensor, eps: float, offset: float, dtype: torch.dtype) -> Tensor:
    """Normalize the last dimension, scale it by `offset + weight`, and return it in `dtype`."""
    inputs = inputs.float()
    normalized = inputs * torch.rsqrt(inputs.square().mean(-1, keepdim=True) + eps)
    return (normalized * (offset + weight.float())).to(dtype)


def rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Apply RoPE to `query` and `key`, both [tokens, heads, head size].

    `cos` and `sin` are [tokens, pairs]. Dimension `i` is paired with `i + pairs`, and any further ones are unchanged.
    """
    pairs = cos.shape[1]
    cos = cos[:, None]
    sin = sin[:, None]

    def rotate(states: Tensor) -> Tensor:
        first, second, rest = states.float().split([pairs, pairs, states.shape[2] - 2 * pairs], -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).to(states.dtype)

    return rotate(query), rotate(key)


def gated_activation(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    """Return `activation(gate) * up`, which is SwiGLU or GeGLU."""
    if activation == "silu":
        return nn.functional.silu(gate) * up
    return nn.functional.gelu(gate, approximate="tanh") * up


def token_logprobs(logits: Tensor, targets: Tensor, transform: LogitTransform) -> Tensor:
    """Return [3, rows]: each target's log-prob, the entropy, and the log-sum-exp. `logits` is [rows, vocabulary]."""
    scores = _capped(logits, transform) / transform.temperature
    lse = scores.logsumexp(-1)
    logprobs = scores.sub_(lse[:, None])
    entropy = -logprobs.exp().mul_(logprobs).sum(-1)
    return torch.stack([logprobs.gather(1, targets[:, None])[:, 0], entropy, lse])


def logits_gradient(
    logits: Tensor, targets: Tensor, transform: LogitTransform, statistics: Tensor, grad: Tensor, dtype: torch.dtype
) -> Tensor:
    """Return the gradient of the logits, [rows, vocabulary] in `dtype`: the backward pass of `token_logprobs`.

    `statistics` is the result of `token_logprobs`.
    `grad` is [2, rows]: the gradients of the log-probs and of the entropies.
    """
    _, entropy, lse = statistics[..., None]
    grad_logprob, grad_entropy = grad[..., None]
    capped = _capped(logits, transform)
    logprobs = (capped / transform.temperature).sub_(lse)
    result: Tensor = (logprobs + entropy).mul_(-grad_entropy).sub_(grad_logprob).mul_(logprobs.exp_())
    result.scatter_add_(1, targets[:, None], grad_logprob)
    if transform.softcap is not None:
        result *= 1 - (capped / transform.softcap) ** 2
    return result.mul_(transform.scale / transform.temperature).to(dtype)


def _capped(logits: Tensor, transform: LogitTransform) -> Tensor:
    if transform.scale != 1:
        logits = logits * transform.scale
    if transform.softcap is None:
        return logits
    return torch.tanh(logits / transform.softcap) * transform.softcap


def write_kv(cache: PagedLayerKV, slots: Tensor, key: Tensor, value: Tensor) -> None:
    """Store `key` and `value`, both [tokens, key heads, size], at the int64 `slots` (token indices in the cache)."""
    cache.keys.index_copy_(0, slots, key)
    cache.values.index_copy_(0, slots, value)


def paged_attention(
    query: Tensor, cache: PagedLayerKV, page_table: Tensor, lengths: Tensor, options: AttentionOptions
) -> Tensor:
    """Attend from each row's one new token to the row's first `lengths[row]` cached tokens.

    `query` is [rows, heads, head size]. `page_table` is [rows, pages] int32.
    A row of length 0 is padding, and gets zeros.
    """
    width = page_table.shape[1] * PAGE_TOKENS
    positions = torch.arange(width, device=query.device)
    outputs = []
    chunk = max(1, _GATHERED_TOKENS // width)
    for queries, pages, length in zip(query.split(chunk), page_table.split(chunk), lengths.split(chunk), strict=True):
        slots = pages[:, positions // PAGE_TOKENS].long() * PAGE_TOKENS + positions % PAGE_TOKENS
        distance = length[:, None] - 1 - positions
        masked = (distance < 0) | (distance >= (options.window or width))
        # Slots that were never written can hold NaN, which a weight of 0 would not remove.
        values = cache.values[slots].masked_fill_(masked[:, :, None, None], 0)
        with torch.autocast(query.device.type, enabled=False):
            grouped = torch.unflatten(queries, 1, (cache.keys.shape[1], -1)).float()
            scores = options.cap(torch.einsum("rhgd,rkhd->hgrk", grouped, cache.keys[slots].float()) * options.scale)
            weights = options.softmax(scores.masked_fill_(masked, -1e30).flatten(0, 1)).view_as(scores)
            outputs.append(torch.einsum("hgrk,rkhd->rhgd", weights.to(values.dtype), values).flatten(1, 2))
    return torch.cat(outputs)


def truncation_thresholds(logits: Tensor, batch: SamplingBatch) -> Tensor:
    """Return each row's smallest logit that top-k and then top-p keep. Tokens that tie with it are kept too."""
    vocabulary = logits.shape[1]
    chunk = max(1, _SORTED_LOGITS // vocabulary)
    thresholds = []
    for start in range(0, len(logits), chunk):
        temperature, top_p, top_k = (column[start : start + chunk, None] for column in batch[:3])
        ordered = logits[start : start + chunk].sort(descending=True).values
        last_of_k = ordered.gather(1, torch.where(top_k > 0, top_k.clamp(max=vocabulary), vocabulary) - 1)
        weights = ((ordered - ordered[:, :1]) / _divisor(temperature)).exp_().masked_fill_(ordered < last_of_k, 0)
        totals = weights.cumsum(-1)
        short_of_p = (totals < top_p * totals[:, -1:]).sum(-1, keepdim=True)
        last_of_p = ordered.gather(1, short_of_p.clamp(max=vocabulary - 1))
        thresholds.append(torch.where(top_p < 1, torch.maximum(last_of_p, last_of_k), last_of_k)[:, 0])
    return torch.cat(thresholds)


def sample_tokens(logits: Tensor, batch: SamplingBatch, thresholds: Tensor | None) -> tuple[Tensor, Tensor]:
    """Draw a token for each row of fp32 `logits`, among those whose logit is not below the row's threshold.

    Returns the tokens, and their log-probs over the whole vocabulary at the row's temperature.

    This is the Gumbel-max trick in two levels: first a block of 1,024 tokens, and then a token inside it. For a
    vocabulary of 150,000, a row thus needs about 1,200 random numbers. They depend only on the row's seed and counter,
    and therefore not on the rest of the batch.
    """
    rows, vocabulary = logits.shape
    scores = logits / _divisor(batch.temperature)[:, None]
    kept = scores if thresholds is None else scores.masked_fill(logits < thresholds[:, None], -torch.inf)
    padded = nn.functional.pad(kept, (0, -vocabulary % VOCABULARY_BLOCK), value=-torch.inf)
    blocks = padded.view(rows, -1, VOCABULARY_BLOCK)
    greedy = (batch.temperature == 0)[:, None]
    block_noise = _gumbel_noise(batch, blocks.shape[1], level=0)
    block = torch.where(greedy, blocks.amax(-1), blocks.logsumexp(-1) + block_noise).argmax(-1)
    inside = blocks[torch.arange(rows, device=logits.device), block]
    token_noise = _gumbel_noise(batch, min(VOCABULARY_BLOCK, vocabulary), level=1)
    inside = inside[:, : token_noise.shape[1]]
    offset = torch.where(greedy, inside, inside + token_noise).argmax(-1)
    tokens = (block * VOCABULARY_BLOCK + offset).clamp(max=vocabulary - 1)
    return tokens, scores.gather(1, tokens[:, None])[:, 0] - scores.logsumexp(-1)


def _divisor(temperature: Tensor) -> Tensor:
    """Return the temperature to divide by. A greedy row (temperature 0) reports its log-prob at temperature 1."""
    return torch.where(temperature > 0, temperature, 1.0)


def _gumbel_noise(batch: SamplingBatch, size: int, level: int) -> Tensor:
    """Return Gumbel noise, [rows, size]. Small uniform numbers give the largest noise, as floats are finest near 0."""
    index = torch.arange(size, device=batch.seeds.device).expand(len(batch.seeds), -1)
    counters = batch.counters[:, None].expand_as(index)
    bits = philox(batch.seeds[:, None], (index, counters, torch.full_like(index, level), torch.zeros_like(index)))
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))


def philox(seeds: Tensor, counter: tuple[Tensor, Tensor, Tensor, Tensor]) -> Tensor:
    """Return the first 32-bit word of Philox4x32-10 (Salmon et al., 2011). Each word is held in an int64."""
    word0, word1, word2, word3 = counter
    key0 = seeds & _UINT32
    key1 = (seeds >> 32) & _UINT32
    for _ in range(10):
        # The products can wrap around in int64, which leaves their 64 bits right.
        product0 = word0 * 0xD2511F53
        product2 = word2 * 0xCD9E8D57
        word0 = ((product2 >> 32) & _UINT32) ^ word1 ^ key0
        word1 = product2 & _UINT32
        word2 = ((product0 >> 32) & _UINT32) ^ word3 ^ key1
        word3 = product0 & _UINT32
        key0 = (key0 + 0x9E3779B9) & _UINT32
        key1 = (key1 + 0xBB67AE85) & _UINT32
    return word0


def convolve_step(inputs: Tensor, weight: Tensor, rows: StateRows) -> Tensor:
    """Return the causal convolution for one token of each row, and advance the rows' states.

    `inputs` and the result are [rows, channels], and `weight` is [channels, taps].
    """
    channels, taps = weight.shape
    with _gathered_states(rows, (taps - 1, channels)) as state:
        return convolution.convolve_step(inputs, weight, state)


def delta_rule_step(inputs: DeltaInputs, rows: StateRows) -> Tensor:
    """Return the gated delta rule's outputs for one token of each row, and advance the rows' states."""
    with _gathered_states(rows, inputs.state_shape) as state:
        return delta_rule.delta_rule_step(inputs, state)


@contextmanager
def _gathered_states(rows: StateRows, shape: tuple[int, ...]) -> Iterator[Tensor]:
    """Yield a copy [rows, *shape] of an operation's part of the states, and then write it to the rows' targets."""
    part = rows.states[:, rows.offset : rows.offset + math.prod(shape)]
    state = part.index_select(0, rows.sources)
    yield torch.unflatten(state, 1, shape)
    part.index_copy_(0, rows.targets, state.masked_fill_(rows.targets[:, None] == ZERO_STATE_SLOT, 0))
