"""Decode steps as CUDA graphs: one for each padded batch size, captured when it is first needed."""

import contextlib
import gc
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rollgrove.errors import RunError

logger = logging.getLogger(__name__)

# The allowed difference between a graph and an eager step. During capture, cuBLAS may choose another algorithm, which
# rounds differently.
_TOLERANCE = 0.05


class StepOutput(NamedTuple):
    """The results of one decode step."""

    hidden: Tensor
    """[rows, hidden size]: the final hidden states."""
    tokens: Tensor
    """[rows]: the sampled tokens."""
    logprobs: Tensor
    """[rows]: their log-probs."""


class DecodeGraphs:
    """A cache of CUDA graphs that share one memory pool."""

    def __init__(self, state: Sequence[Tensor], is_trial: Tensor) -> None:
        """Create an empty cache. `state` has the buffers that a step changes, which are restored after a capture.

        The KV cache need not be among them, because writing the same KV twice is harmless. Recurrent states are too
        large to restore, so a step must not write them while the boolean `is_trial` is set, as it is during a capture.
        """
        self._state = state
        self._is_trial = is_trial
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(state[0].device)

    def run(self, key: Hashable, step: Callable[[], StepOutput], times: int) -> None:
        """Run `step` `times` times. All calls with the same `key` must pass a `step` that launches the same kernels."""
        if key not in self._graphs:
            logger.debug("capturing the CUDA graph for %s", key)
            self._is_trial.fill_(True)
            try:
                self._graphs[key] = self._capture(step)
            finally:
                self._is_trial.fill_(False)
        for _ in range(times):
            self._graphs[key].replay()

    def _capture(self, step: Callable[[], StepOutput]) -> torch.cuda.CUDAGraph:
        """Capture `step`, check one replay against the eager step, and leave the state as it was."""
        saved_state = [buffer.clone() for buffer in self._state]
        expected = step()  # this also compiles the kernels, which can't happen during a capture

        # Capture with an empty batch. If the graph has made a constant of a value that it should read from a buffer,
        # the replay on the real batch then differs from the eager step.
        for buffer in self._state:
            buffer.zero_()
        graph = torch.cuda.CUDAGraph()
        # The error mode is thread-local, since a reward function may use the GPU from another thread at the same time.
        with (
            _no_garbage_collection(),
            torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
        ):
            actual = step()

        self._restore(saved_state)
        graph.replay()
        outputs_agree = _agree(actual, expected)
        self._restore(saved_state)
        if not outputs_agree:
            raise RunError(
                "a decode step gives other results as a CUDA graph than without one. This is a bug in rollgrove or in "
                "the model's code. Please report it, and set rollout.cuda_graphs=false to continue."
            )
        return graph

    def _restore(self, values: Sequence[Tensor]) -> None:
        for buffer, value in zip(self._state, values, strict=True):
            buffer.copy_(value)


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Disable garbage collection. It could destroy an earlier run's graphs, which makes CUDA cancel a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _agree(actual: StepOutput, expected: StepOutput) -> bool:
    """Return whether a graph's replay matches the eager step in every row."""
    hidden_errors = (actual.hidden.float() - expected.hidden.float()).norm(dim=1)
    hidden_is_close = hidden_errors <= _TOLERANCE * expected.hidden.float().norm(dim=1)

    same_sample = (actual.tokens == expected.tokens) & ((actual.logprobs - expected.logprobs).abs() <= _TOLERANCE)
    # Rounding can change a sampled token, so the samples must match only in rows with identical hidden states.
    sample_is_acceptable = same_sample | (hidden_errors > 0)

    # Rows with non-finite log-probs pass here. The engine reports them, with their real cause.
    has_diverged = ~expected.logprobs.isfinite()
    return bool((has_diverged | (hidden_is_close & sample_is_acceptable)).all())
