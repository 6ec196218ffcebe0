"""Retrying in smaller micro-batches after the GPU has run out of memory. The gradient stays the same."""

import logging
from collections.abc import Callable
from typing import TypeVar

import torch

from rollgrove.learner.batching import MicroBatch
from rollgrove.model.attention.prefix_tree import build_prefix_tree
from rollgrove.model.hardware import is_out_of_memory

logger = logging.getLogger(__name__)

T = TypeVar("T")


class OutOfMemoryRetry:
    """Repeats work that ran out of memory. A lowered micro-batch size stays in force for the rest of the run."""

    def __init__(self, on_retry: Callable[[str], None] | None, enable_checkpointing: Callable[[], bool]) -> None:
        """`on_retry` gets a message for each retry. If it is None nothing is retried: an FSDP rank can't retry alone.

        `enable_checkpointing` is the last resort, for a single sample. It returns whether that changed anything.
        """
        self._on_retry = on_retry
        self._enable_checkpointing = enable_checkpointing
        self._max_tokens: int | None = None
        self._current: MicroBatch | None = None

    def map_pieces(self, work: Callable[[MicroBatch, slice], T], batch: MicroBatch) -> list[T]:
        """Call `work` for each piece (smaller micro-batch) of `batch`. Usually there is one piece.

        `work` also gets the slice of the batch's per-token arrays that belongs to the piece.
        """
        pieces = [(batch, slice(None))] if self._max_tokens is None else batch.split(self._max_tokens)
        results = []
        for piece, token_slice in pieces:
            self._current = piece
            results.append(work(piece, token_slice))
        self._current = None
        return results

    def run(self, attempt: Callable[[], T]) -> T:
        """Call `attempt` until its calls of `map_pieces` fit in memory. It must start from scratch each time."""
        while True:
            try:
                return attempt()
            except RuntimeError as error:
                if self._on_retry is None or not is_out_of_memory(error):
                    raise
                notice = self._use_less_memory()
                if notice is None:
                    raise
            # Outside the handler, whose traceback would keep the failed pass's activations alive.
            torch.cuda.empty_cache()
            logger.info("retrying a micro-batch that ran out of GPU memory. %s", notice)
            self._on_retry(f"the GPU ran out of memory in a micro-batch. {notice}")

    def _use_less_memory(self) -> str | None:
        """Lower the memory of the next attempt, and return a message that says how. Return None if nothing helps."""
        failed = self._current
        self._current = None
        if failed is None:
            return None
        tokens = len(build_prefix_tree([sequence.inputs for sequence in failed.sequences]).tokens)
        if tokens > max(len(sequence.inputs) for sequence in failed.sequences):
            self._max_tokens = tokens // 2
            return (
                "Training continues with smaller ones, with the same gradient. To avoid the retry, set "
                f"train.micro_batch_tokens to {self._max_tokens:,} or less."
            )
        if self._enable_checkpointing():
            return (
                "It has a single sequence, so training continues with activation checkpointing, and the same gradient. "
                "To avoid the retry, set train.activation_checkpointing=true."
            )
        return None
