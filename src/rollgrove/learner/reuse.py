"""Taking a step's first forward passes from the sampler's tape, and still checking the sampler."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from rollgrove.learner.batching import MicroBatch
from rollgrove.model.attention.prefix_tree import build_prefix_tree
from rollgrove.model.cpu.activation_cache import ActivationCache

# The witness is computed from this far before its reply, which is all of a short prompt.
_WITNESS_PROMPT_TOKENS = 64
_ENDING_TOKENS = 4


class Reuse:
    """The tape agrees with the sampler whatever the sampler got wrong.

    So some tokens are computed anew: one whole sample, the witness, and the ending of one sample of every prompt.
    """

    def __init__(self, activation_cache: ActivationCache | None) -> None:
        self._activation_cache = activation_cache
        self._anew: dict[MicroBatch, NDArray[np.bool_]] = {}
        self._prompts: set[bytes] = set()

    def begin(self) -> None:
        self._anew, self._prompts = {}, set()

    def end(self) -> None:
        if self._activation_cache is not None:
            self._activation_cache.clear()

    @contextmanager
    def playing(self, batch: MicroBatch) -> Iterator[None]:
        if not self._activation_cache:
            yield
            return
        tree = build_prefix_tree([sequence.inputs for sequence in batch.sequences])
        # For the witness and for the endings: the places in the forest.
        anew = np.zeros((2, len(tree.tokens)), np.bool_)
        for at in np.argsort(batch.lengths)[::-1]:
            (tokens, places), path = batch.sequences[at], tree.paths[at]
            if not self._prompts:
                anew[0, path[max(0, places[0] - _WITNESS_PROMPT_TOKENS) :]] = True
            if (prompt := tokens[: places[0]].tobytes()) not in self._prompts:
                self._prompts.add(prompt)
                anew[1, path[-_ENDING_TOKENS:]] = True
        predicting = [path[each.target_positions - 1] for path, each in zip(tree.paths, batch.sequences, strict=True)]
        self._anew[batch] = anew[:, np.concatenate(predicting)]
        with self._activation_cache.playing(tree, np.flatnonzero(anew.any(0))):
            yield

    def compared(self, batch: MicroBatch) -> NDArray[np.bool_]:
        """Three sets of tokens, each with a mean gap of its own: all fresh ones, the witness's, and the endings."""
        anew = self._anew.get(batch, np.zeros((2, len(batch.on_policy)), np.bool_))
        return np.vstack([batch.on_policy, anew & batch.on_policy])
