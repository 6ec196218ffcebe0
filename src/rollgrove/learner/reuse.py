"""Taking a step's first forward passes from the sampler's tape, and still checking the sampler."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from rollgrove.learner.batches import MicroBatch
from rollgrove.model.forest import build_forest
from rollgrove.model.tape import Tape

# A witness is computed from this far before its reply, which is all of a short prompt.
_WITNESS_PROMPT_TOKENS = 64


class Reuse:
    """The tape agrees with the sampler whatever is wrong, so one sample, the witness, is computed anew."""

    def __init__(self, tape: Tape | None) -> None:
        self._tape = tape
        self._witnesses: dict[MicroBatch, int | None] = {}

    def begin(self) -> None:
        self._witnesses = {}

    def end(self) -> None:
        if self._tape is not None:
            self._tape.clear()

    @contextmanager
    def playing(self, batch: MicroBatch) -> Iterator[None]:
        if not self._tape:
            yield
            return
        forest, fresh = build_forest([sequence.inputs for sequence in batch.sequences]), np.zeros(0, np.int64)
        witness = self._witnesses[batch] = None if self._witnesses else int(np.argmax(batch.lengths))
        if witness is not None:
            fresh = forest.paths[witness][max(0, batch.sequences[witness].places[0] - _WITNESS_PROMPT_TOKENS) :]
        with self._tape.playing(forest, fresh):
            yield

    def comparable(self, batch: MicroBatch) -> Tensor:
        """The tokens whose two log-probs are of the same weights, and of two computations."""
        if batch not in self._witnesses:
            return torch.tensor(batch.fresh)
        return torch.tensor(
            batch.fresh & (np.repeat(range(len(batch.lengths)), batch.lengths) == self._witnesses[batch])
        )
