"""The part of the capability probe that finds out how a model on the fallback path can decode a batch.

Models differ in what their own cache can do, and in whether they ignore padding. Each method decodes a few tokens, and
is used only if every sequence gets the logits that it gets alone, without a cache.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from transformers import Cache

from rollgrove.model.attention.prefix_tree import Indices
from rollgrove.model.capabilities import fallback_policy
from rollgrove.model.comparison import outputs_agree
from rollgrove.model.fallback_decoding import DecodeBatch
from rollgrove.model.fallback_policy import Decoding, FallbackPolicy
from rollgrove.model.hardware import is_out_of_memory
from rollgrove.model.nested import tensors_in
from rollgrove.model.sizes import layer_settings

logger = logging.getLogger(__name__)

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
# Other layers, such as chunked or compressed attention, work on blocks of tokens. Padding may move the blocks' borders,
# which a short test would not show.
_PADDABLE_LAYERS = frozenset(
    ("full_attention", "sliding_attention", "linear_attention", "hybrid", "hybrid_sliding", "conv", "mlp", "moe")
)
_NUM_STEPS = 3


@torch.no_grad()
def probe_decoding(
    stock: FallbackPolicy, sequences: Sequence[Indices], expected_logits: Sequence[Tensor], longest_sequence: int
) -> Decoding:
    """Return the fastest correct way to decode.

    `sequences` are three of equal length, and the first two share their first half. `expected_logits` has the logits
    [length, vocabulary] of each.
    """
    trial = _Trial(stock, sequences, expected_logits)
    decoding = _find_cache(trial, longest_sequence)
    if decoding.batches and _may_pad(stock):
        candidates = [replace(decoding, padding="masked"), replace(decoding, padding="masked in prefill")]
        decoding = next(filter(trial.passes, candidates), decoding)
    logger.info("the fallback path samples with %s", decoding)
    return decoding


@dataclass(frozen=True)
class _Trial:
    stock: FallbackPolicy
    sequences: Sequence[Indices]
    expected_logits: Sequence[Tensor]

    def passes(self, decoding: Decoding) -> bool:
        try:
            return self._decodes_correctly(decoding)
        except Exception as error:  # a model's code can raise anything
            if is_out_of_memory(error):
                raise
            logger.debug("%s fails", decoding, exc_info=True)
            return False

    def _decodes_correctly(self, decoding: Decoding) -> bool:
        # Each entry is a sequence's index, and the length of its prompt. Two of the prompts are equal.
        length = len(self.sequences[0])
        live = [(0, length // 2), (2, length // 2), (1, length // 2)]
        if decoding.padding:
            live += [(2, length - _NUM_STEPS + 1), (0, 1)]
        if not decoding.batches:
            live = live[:1]

        prompts = [self.sequences[index][:start].tolist() for index, start in live]
        batch = DecodeBatch(replace(self.stock, decoding=decoding), prompts)
        for step in range(_NUM_STEPS):
            expected = torch.stack([self.expected_logits[index][start + step - 1] for index, start in live])
            if not outputs_agree(batch.next_logits(), expected):
                return False
            if step < _NUM_STEPS - 1:
                batch.append([int(self.sequences[index][start + step]) for index, start in live])
            if step == 1 and len(live) > 1:
                batch.keep(range(1, len(live)))
                live = live[1:]
        return True


def _find_cache(trial: _Trial, longest_sequence: int) -> Decoding:
    """Return the best use of the model's cache for sequences of equal length."""
    candidates = [Decoding(batches=True)]
    cached = _offered_cache(trial)
    if cached and not _only_cache_has_window(trial, longest_sequence):
        candidates = [replace(cached, batches=True, selects_rows=True), replace(cached, batches=True), *candidates]
        candidates.append(cached)
    return next(filter(trial.passes, candidates), Decoding())


def _offered_cache(trial: _Trial) -> Decoding | None:
    """Return the name and the size of the cache that the model returns, or None if it returns none."""
    token = torch.tensor(trial.sequences[0][None, :1], device=trial.stock.device)
    try:
        _, output = trial.stock.forward(token, 1, use_cache=True)
        name = next(name for name in _CACHE_NAMES if name in output)
    except Exception:  # a model's code can raise anything
        return None
    cache = output[name]
    contents = [vars(layer) for layer in getattr(cache, "layers", ())] if isinstance(cache, Cache) else cache
    return Decoding(name, state_bytes=sum(tensor.nbytes for tensor in tensors_in(contents)))


def _only_cache_has_window(trial: _Trial, longest_sequence: int) -> bool:
    """Return whether the cache would forget tokens that a pass over the whole sequence still sees, as in Moshi."""
    window = min(layer_settings(trial.stock.model.config, "sliding_window"), default=None)
    if not window or window >= longest_sequence:
        return False
    # The real window is longer than the test's sequences.
    narrow = fallback_policy(trial.stock.model)
    narrow.model.config.get_text_config().sliding_window = 2
    tokens = torch.tensor(trial.sequences[0][None], device=narrow.device)
    try:
        logits, output = narrow.forward(tokens, tokens.shape[1], use_cache=True)
    except Exception:  # a model's code can raise anything
        return False
    cache_slides = any(isinstance(part, Cache) and any(part.is_sliding) for part in output.values())
    return cache_slides and outputs_agree(logits[0], trial.expected_logits[0])


def _may_pad(stock: FallbackPolicy) -> bool:
    """Return whether the config allows padding. A test on a short input would miss these cases."""
    config = stock.model.config.get_text_config()
    # LongRoPE chooses its frequencies for the whole batch, by the longest sequence.
    if stock.rope_switch or layer_settings(config, "attention_chunk_size"):
        return False
    return _PADDABLE_LAYERS.issuperset(getattr(config, "layer_types", None) or ())
