"""The gated delta rule in torch: in chunks for training and prefill, and as one step for decoding.

`DeltaInputs` states the rule. The chunked form is that of Yang et al., "Gated Delta Networks" (2024). Each token adds
outer(key, update) to the matrix S. Within a chunk, the updates solve a triangular system, so that S itself is needed
only at the chunks' borders.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rollgrove.model.recurrent.interface import DeltaInputs
from rollgrove.model.recurrent.packing import Chunks, Packing

# A smaller decay counts as 0. It is far below fp32's rounding, and would lead to denormal numbers, which slow a CPU.
_MIN_LOG_DECAY = -30.0


class _ChunkTerms(NamedTuple):
    """All that is known of the chunks without their initial matrix S. The first dimension is chunks × heads."""

    value: Tensor
    """[..., tokens, value size]"""
    reading_query: Tensor
    """[..., tokens, key size]: each query, times the decay of S up to its token."""
    reading_key: Tensor
    """[..., tokens, key size]: the same for each key."""
    writing_key: Tensor
    """[..., tokens, key size]: each key, times the decay from its token to the chunk's end."""
    solver: Tensor
    """[..., tokens, tokens]: turns the errors of S's predictions into the tokens' updates."""
    scores: Tensor
    """[..., tokens, tokens]: the weight of each update in each token's output."""
    decay: Tensor
    """[..., 1, 1]: the decay over the whole chunk."""


def chunked_scan(inputs: DeltaInputs, initial: Tensor, packing: Packing) -> tuple[Tensor, Tensor]:
    """The `DeltaScan` in torch, which computes in fp32. Each step takes the next chunk of all sequences at once."""
    chunks = packing.chunks
    heads = initial.shape[1]
    batch_sizes = [count * heads for count in chunks.counts]
    with torch.autocast(initial.device.type, enabled=False):
        terms = _chunk_terms(DeltaInputs(*(_into_chunks(tensor, chunks) for tensor in inputs)))
        state = initial.flatten(0, 1)
        finals = []
        outputs = []
        # One split for all steps. A slice in each step would cost a gradient of the whole tensor's size.
        for parts in zip(*(torch.split(term, batch_sizes) for term in terms), strict=True):
            chunk = _ChunkTerms(*parts)
            if len(chunk.value) < len(state):  # the last sequences have ended
                state, final = torch.tensor_split(state, [len(chunk.value)])
                finals.append(final.clone())
            updates = chunk.solver @ torch.baddbmm(chunk.value, chunk.reading_key, state, alpha=-1)
            outputs.append(torch.baddbmm(chunk.reading_query @ state, chunk.scores, updates))
            state = torch.baddbmm(state * chunk.decay, chunk.writing_key.mT, updates)

    by_place = torch.unflatten(torch.cat(outputs), 0, (-1, heads)).transpose(1, 2).flatten(0, 1)
    output = by_place.index_select(0, chunks.places).to(inputs.value.dtype)
    return output, torch.cat([state, *reversed(finals)]).view_as(initial)


def _into_chunks(tensor: Tensor, chunks: Chunks) -> Tensor:
    """Rearrange [tokens, heads, ...] to [chunks × heads, chunk size, ...]. A padding token of zeros changes nothing."""
    padded = torch.cat([tensor, torch.zeros_like(tensor[:1])]).index_select(0, chunks.tokens)
    return torch.unflatten(padded, 0, (-1, chunks.size)).transpose(1, 2).flatten(0, 1).float()


def _chunk_terms(inputs: DeltaInputs) -> _ChunkTerms:
    query, key, value, log_decay, beta = inputs
    identity = torch.eye(key.shape[1], device=key.device)
    # [..., i, j]: the sum over the tokens after j, up to i. A difference of two running sums would lose digits.
    pair_log_decay = log_decay[:, :, None].expand(-1, -1, len(identity)).tril(-1).cumsum(1)
    pair_decay = _decay(pair_log_decay).tril()
    decay_from_start = _decay(log_decay.cumsum(1))[:, :, None]

    # The decay only rescales the system's rows and columns, so it can be applied to the inverse.
    system = (key @ key.mT) * beta[:, :, None]
    inverse = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)
    return _ChunkTerms(
        value=value,
        reading_query=query * decay_from_start,
        reading_key=key * decay_from_start,
        writing_key=key * pair_decay[:, -1, :, None],
        solver=inverse * pair_decay * beta[:, None, :],
        scores=(query @ key.mT) * pair_decay,
        decay=decay_from_start[:, -1:],
    )


def _decay(log_decay: Tensor) -> Tensor:
    return log_decay.clamp(min=_MIN_LOG_DECAY).exp().masked_fill(log_decay < _MIN_LOG_DECAY, 0)


def delta_rule_step(inputs: DeltaInputs, state: Tensor) -> Tensor:
    """Return the outputs for one token of each sequence, and update `state` [sequences, *state_shape] in place."""
    query, key, value, log_decay, beta = (tensor.float() for tensor in inputs)
    with torch.autocast(state.device.type, enabled=False):
        state *= log_decay.exp()[:, :, None, None]
        update = beta[:, :, None, None] * (value[:, :, None] - key[:, :, None] @ state)
        state.addcmul_(key[:, :, :, None], update)
        return (query[:, :, None] @ state)[:, :, 0].to(inputs.value.dtype)
