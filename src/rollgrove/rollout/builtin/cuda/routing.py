"""Bringing the experts that a mixture of experts chooses from the GPU to the samples."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from rollgrove.model.experts.routing import ChosenExperts
from rollgrove.rollout.builtin.cuda.scheduler import DECODE_STEPS, Prefill
from rollgrove.rollout.routing import SampleRouting


class DecodeRouting:
    """The experts of several decode steps, in one buffer that a CUDA graph can write to."""

    def __init__(self, max_rows: int) -> None:
        self._max_rows = max_rows
        self._buffer: Tensor | None = None
        """[steps, rows, layers, experts per token]"""

    def write(self, chosen: ChosenExperts, step_number: Tensor) -> None:
        """Store one step's experts. The first call allocates: that is an eager step, which precedes any capture."""
        experts = chosen.tensor()
        if experts is None:
            return
        if self._buffer is None:
            self._buffer = experts.new_zeros(DECODE_STEPS, self._max_rows, *experts.shape[1:])
        self._buffer[:, : len(experts)].index_copy_(0, step_number, experts[None])

    def hand_out(self, routings: Sequence[SampleRouting], steps: int) -> None:
        """Give each row's sample the experts of the last `steps` steps."""
        if self._buffer is not None:
            by_row = self._buffer[:steps, : len(routings)].cpu().numpy().swapaxes(0, 1)
            for routing, experts in zip(routings, by_row, strict=True):
                routing.add_decode(experts)


def hand_out_prefill(chosen: ChosenExperts, prefills: Sequence[Prefill], routings: Mapping[int, SampleRouting]) -> None:
    """Give the samples the experts of a prefill pass. That makes the host wait, so it is done only for replay."""
    experts = chosen.numpy() if any(routing.for_replay for routing in routings.values()) else None
    if experts is None:
        return
    stop = 0
    for prefill in prefills:
        start = stop
        stop += len(prefill.tokens) - prefill.start
        routings[prefill.pages[-1]].add_prefill(prefill.start, experts[start:stop].copy())
