"""Decode steps as CUDA graphs: one for each padded batch size, captured when it is first needed."""

import contextlib
import gc
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rollgrove.errors import RunError

# cuBLAS may choose another algorithm under capture, which rounds differently.
_TOLERANCE = 0.05


class StepOutput(NamedTuple):
    hidden: Tensor
    """[rows, hidden size]"""
    tokens: Tensor
    logprobs: Tensor


class DecodeGraphs:
    def __init__(self, state: Sequence[Tensor]) -> None:
        """`state` has the buffers that a step changes. The KV cache is not among them: a repeated write is harmless."""
        self._state = state
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(state[0].device)

    def run(self, key: Hashable, step: Callable[[], StepOutput], times: int) -> None:
        """Make `times` steps. All calls with one `key` must pass a `step` that launches the same kernels."""
        if key not in self._graphs:
            self._graphs[key] = self._capture(step)
        for _ in range(times):
            self._graphs[key].replay()

    def _capture(self, step: Callable[[], StepOutput]) -> torch.cuda.CUDAGraph:
        """Capture `step`, check one replay against the eager step, and leave the state as it was."""
        before = [buffer.clone() for buffer in self._state]
        expected = step()  # this also compiles the kernels, which can't happen during a capture
        # The capture sees an empty batch. If the graph froze anything that it should read, the replay then differs.
        for buffer in self._state:
            buffer.zero_()
        graph = torch.cuda.CUDAGraph()
        # Thread-local, since a reward function may use the GPU from another thread meanwhile.
        with (
            _no_garbage_collection(),
            torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
        ):
            actual = step()
        self._restore(before)
        graph.replay()
        agree = _agree(actual, expected)
        self._restore(before)
        if not agree:
            raise RunError(
                "a decode step gives other results as a CUDA graph than without one. This is a bug in rollgrove or in "
                "the model's code. Please report it, and set rollout.cuda_graphs=false to go on."
            )
        return graph

    def _restore(self, values: Sequence[Tensor]) -> None:
        for buffer, value in zip(self._state, values, strict=True):
            buffer.copy_(value)


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """A collection could destroy the graphs of an earlier run, and CUDA would then cancel the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _agree(actual: StepOutput, expected: StepOutput) -> bool:
    """Rounding can change a drawn token, so the draws are compared only in rows with identical hidden states."""
    errors = (actual.hidden.float() - expected.hidden.float()).norm(dim=1)
    close = errors <= _TOLERANCE * expected.hidden.float().norm(dim=1)
    same_draw = (actual.tokens == expected.tokens) & ((actual.logprobs - expected.logprobs).abs() <= _TOLERANCE)
    has_diverged = ~expected.logprobs.isfinite()  # the engine reports that, with its real cause
    return bool((has_diverged | (close & (same_draw | (errors > 0)))).all())
