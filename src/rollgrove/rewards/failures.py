"""Stopping a run whose rewards fail too often."""

from collections.abc import Mapping, Sequence
from typing import Any

from rollgrove.errors import RunError
from rollgrove.types import Group
from rollgrove.utils.text import excerpt

# Earlier steps count until the rate is over this many samples. It is over at least the smaller number, so that one
# failure in a tiny first step doesn't decide.
_WINDOW, _AT_LEAST = 256, 32
_HOPELESS_GROUPS, _HOPELESS_SAMPLES = 4, 64


class FailureLimit:
    """For one step or evaluation of `samples` samples. The order in which its groups end doesn't move the limit."""

    def __init__(self, rate: float, samples: int, history: Sequence[Mapping[str, Any]] = ()) -> None:
        self._rate, self._window = rate, samples
        self._failed = self._seen = self._groups = 0
        for line in reversed(history):
            if self._window >= _WINDOW:
                break
            self._window += line.get("samples/scored", 0)
            self._seen += line.get("samples/scored", 0)
            self._failed += line.get("reward/failed", 0)

    def check(self, group: Group) -> Group:
        failures = [pair for pair in zip(group.trajectories, group.scores, strict=True) if pair[1].error is not None]
        self._failed += len(failures)
        self._seen += len(group.scores)
        self._groups += 1
        # When nothing succeeds, don't sit through a large step's worth of time-outs.
        enough = self._seen == self._window or (self._groups >= _HOPELESS_GROUPS and self._seen >= _HOPELESS_SAMPLES)
        hopeless = enough and self._failed == self._seen
        if failures and (hopeless or self._failed > self._rate * max(self._window, _AT_LEAST)):
            completion, score = failures[-1]
            raise RunError(
                f"the reward failed on {self._failed} of the last {self._seen} samples, more than "
                f"reward.max_failure_rate ({self._rate:g}) allows. The latest was on row {group.prompt.row_index}:\n"
                f"  prompt: {excerpt(group.prompt.text)}\n  reply: {excerpt(completion.text)}\n{score.error}"
            )
        return group
