"""From logits to tokens."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rollgrove.errors import Diverged
from rollgrove.rollout.requests import SampleState
from rollgrove.types import SamplingParams

_BUCKET = 128
_LIKELY_NUCLEUS = 512


def sample_tokens(
    logits: Tensor, sampling: SamplingParams, rows: Sequence[int], streams: Sequence[np.random.Generator]
) -> tuple[list[int], list[float]]:
    """A token for each stream from its row of `logits`, with its log-prob before top-p and top-k. It works in place."""
    index, greedy = torch.tensor(rows, device=logits.device), sampling.temperature == 0
    tokens = logits.argmax(-1)[index] if greedy else None
    probs = torch.softmax(
        logits if sampling.temperature in (0, 1) else logits.div_(sampling.temperature), -1, out=logits
    )
    if tokens is None:
        tokens = _gumbel_max(_truncate(probs, sampling), index, streams).clamp(max=logits.shape[1] - 1)
    chosen = probs[index, tokens].log().tolist()
    if not all(map(math.isfinite, chosen)):
        raise divergence_error()
    return tokens.tolist(), chosen


def divergence_error() -> Diverged:
    return Diverged("the model's logits are no longer finite, so it has diverged. Start again with a lower train.lr.")


def _truncate(probs: Tensor, sampling: SamplingParams) -> Tensor:
    """Zero what top-k and then top-p leave out. Tokens that tie with the last one in stay in."""
    vocabulary = probs.shape[1]
    if sampling.top_k is not None:
        likeliest = probs.topk(min(sampling.top_k, vocabulary)).values
        mass = likeliest.sum(-1, keepdim=True)
    elif sampling.top_p < 1:
        likeliest, mass = probs.topk(min(_LIKELY_NUCLEUS, vocabulary)).values, probs.new_ones(())
        if (likeliest.sum(-1) < sampling.top_p).any():
            likeliest = probs.sort(descending=True).values
    else:
        return probs
    least = likeliest[:, -1:]
    if sampling.top_p < 1:
        short_of_p = (likeliest.cumsum(-1) < sampling.top_p * mass).sum(-1, keepdim=True)
        least = likeliest.gather(1, short_of_p.clamp(max=likeliest.shape[1] - 1))
    return probs.masked_fill_(probs < least, 0)


def _gumbel_max(weights: Tensor, index: Tensor, streams: Sequence[np.random.Generator]) -> Tensor:
    """Sample in proportion to `weights`: argmax(weight / Exp(1)), first among buckets of tokens, then within one.

    That takes hundreds of random numbers, not one for each word of the vocabulary. Inverting the CDF would take just
    one, but rounding that depends on the batch moves all its boundaries, and would often change the token.
    """
    rows, vocabulary = weights.shape
    if vocabulary % _BUCKET:
        weights = torch.nn.functional.pad(weights, (0, -vocabulary % _BUCKET))
    buckets = weights.view(rows, -1, _BUCKET)
    noise = np.stack([stream.standard_exponential(buckets.shape[1] + _BUCKET) for stream in streams])
    times = torch.from_numpy(noise.clip(min=1e-30).astype(np.float32)).to(weights.device)
    bucket = (buckets.sum(-1)[index] / times[:, _BUCKET:]).argmax(-1)
    inside = buckets[index, bucket]
    return bucket * _BUCKET + (inside / times[:, :_BUCKET]).argmax(-1)


def append_next_tokens(rows: Sequence[Sequence[SampleState]], logits: Tensor, version: int) -> None:
    """Give each sample its next token. Those of one row of `logits` are of one job. The logits are used up."""
    places_by_sampling: dict[SamplingParams, list[int]] = defaultdict(list)
    for place, row in enumerate(rows):
        places_by_sampling[row[0].request_state.request.sampling].append(place)
    for sampling, places in places_by_sampling.items():
        some = logits if len(places) == len(rows) else logits[places]
        samples = [(at, sample) for at, place in enumerate(places) for sample in rows[place]]
        tokens, logprobs = sample_tokens(
            some, sampling, [at for at, _ in samples], [sample.rng for _, sample in samples]
        )
        for (_, sample), token, logprob in zip(samples, tokens, logprobs, strict=True):
            sample.append(token, logprob, version)
