"""Sampling tokens from logits, with temperature, top-k and top-p. All engines but the CUDA engine use it."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rollgrove.errors import Diverged
from rollgrove.rollout.requests import SampleState
from rollgrove.types import SamplingParams

# `_gumbel_max` divides the vocabulary into buckets of this many tokens.
_BUCKET_SIZE = 128
# Top-p looks at this many tokens first, and sorts the whole vocabulary only if they don't reach p.
_TOP_P_CANDIDATES = 512
# The noise is a divisor, so it must not be 0.
_MIN_NOISE = 1e-30


def append_next_tokens(samples_by_row: Sequence[Sequence[SampleState]], logits: Tensor, version: int) -> None:
    """Draw the next token of each sample, and append it. `logits` is [rows, vocabulary], and may be overwritten.

    The samples in `samples_by_row[i]` belong to one request, and all draw from `logits[i]`.
    """
    # Requests that differ only in when they end, as the turns of episodes do, are drawn together.
    rows_by_distribution: dict[tuple[float, float, int | None], list[int]] = defaultdict(list)
    for row, row_samples in enumerate(samples_by_row):
        sampling = row_samples[0].request_state.request.sampling
        rows_by_distribution[sampling.temperature, sampling.top_p, sampling.top_k].append(row)

    for rows in rows_by_distribution.values():
        sampling = samples_by_row[rows[0]][0].request_state.request.sampling
        selected_logits = logits if len(rows) == len(samples_by_row) else logits[rows]
        samples = [sample for row in rows for sample in samples_by_row[row]]
        logits_rows = [index for index, row in enumerate(rows) for _ in samples_by_row[row]]
        tokens, logprobs = sample_tokens(selected_logits, sampling, logits_rows, [sample.rng for sample in samples])
        for sample, token, logprob in zip(samples, tokens, logprobs, strict=True):
            sample.append(token, logprob, version)


def sample_tokens(
    logits: Tensor, sampling: SamplingParams, rows: Sequence[int], rngs: Sequence[np.random.Generator]
) -> tuple[list[int], list[float]]:
    """Draw token i from `logits[rows[i]]` with `rngs[i]`. `logits` is [rows, vocabulary], and is overwritten.

    Returns the tokens and their log-probs, which include the temperature, but not top-k or top-p.
    """
    row_indices = torch.tensor(rows, device=logits.device)
    if sampling.temperature == 0:
        tokens = logits.argmax(-1)[row_indices]
        probs = torch.softmax(logits, -1, out=logits)
    else:
        if sampling.temperature != 1:
            logits.div_(sampling.temperature)
        probs = torch.softmax(logits, -1, out=logits)
        tokens = _gumbel_max(_apply_top_k_top_p(probs, sampling), row_indices, rngs)
        tokens = tokens.clamp(max=logits.shape[1] - 1)  # NaN logits could select the padding of the last bucket

    logprobs = probs[row_indices, tokens].log().tolist()
    if not all(map(math.isfinite, logprobs)):
        raise divergence_error()
    return tokens.tolist(), logprobs


def divergence_error() -> Diverged:
    return Diverged("the model's logits are no longer finite, so it has diverged. Start again with a lower train.lr.")


def _apply_top_k_top_p(probs: Tensor, sampling: SamplingParams) -> Tensor:
    """Zero, in place, the tokens that top-k and then top-p exclude from `probs` [rows, vocabulary].

    The result is not renormalized. A token that ties with the last included one is included too.
    """
    vocabulary = probs.shape[1]
    if sampling.top_k is not None:
        top_probs = probs.topk(min(sampling.top_k, vocabulary)).values
        total_prob = top_probs.sum(-1, keepdim=True)
    elif sampling.top_p < 1:
        top_probs = probs.topk(min(_TOP_P_CANDIDATES, vocabulary)).values
        total_prob = probs.new_ones(())
        if (top_probs.sum(-1) < sampling.top_p).any():
            top_probs = probs.sort(descending=True).values
    else:
        return probs

    threshold = top_probs[:, -1:]
    if sampling.top_p < 1:
        num_below_p = (top_probs.cumsum(-1) < sampling.top_p * total_prob).sum(-1, keepdim=True)
        threshold = top_probs.gather(1, num_below_p.clamp(max=top_probs.shape[1] - 1))
    return probs.masked_fill_(probs < threshold, 0)


def _gumbel_max(weights: Tensor, row_indices: Tensor, rngs: Sequence[np.random.Generator]) -> Tensor:
    """Return one token for each of `row_indices`, drawn in proportion to that row of `weights` [rows, vocabulary].

    This is the Gumbel-max trick, argmax(weight / Exp(1) noise), first over buckets of tokens and then within a bucket.
    That takes hundreds of random numbers, instead of one for each token of the vocabulary. Inverting the CDF would take
    just one, but rounding that depends on the batch moves all the CDF's boundaries, and would often change the token.
    """
    num_rows, vocabulary = weights.shape
    if vocabulary % _BUCKET_SIZE:
        weights = torch.nn.functional.pad(weights, (0, -vocabulary % _BUCKET_SIZE))
    buckets = weights.view(num_rows, -1, _BUCKET_SIZE)

    draws = np.stack([rng.standard_exponential(buckets.shape[1] + _BUCKET_SIZE) for rng in rngs])
    noise = torch.from_numpy(draws.clip(min=_MIN_NOISE).astype(np.float32)).to(weights.device)
    token_noise = noise[:, :_BUCKET_SIZE]
    bucket_noise = noise[:, _BUCKET_SIZE:]

    bucket = (buckets.sum(-1)[row_indices] / bucket_noise).argmax(-1)
    offset_in_bucket = (buckets[row_indices, bucket] / token_noise).argmax(-1)
    return bucket * _BUCKET_SIZE + offset_in_bucket
