"""Stop a run whose reward functions fail too often (`reward.max_failure_rate`).

The failure rate is measured over a window of samples: those of the current step or evaluation, plus those of earlier
steps if the current step is small.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from rollgrove.errors import RunError
from rollgrove.types import Group, Trajectory
from rollgrove.utils.text import excerpt

# Earlier steps are added to the window until it has this many samples.
_TARGET_WINDOW_SAMPLES = 256
# The rate is computed over at least this many samples, so that one failure in a tiny first step doesn't stop the run.
_MIN_WINDOW_SAMPLES = 32
# If every sample has failed after this many groups and samples, the run stops at once. Otherwise the user would have
# to wait for a large step's worth of timeouts.
_EARLY_STOP_GROUPS = 4
_EARLY_STOP_SAMPLES = 64


class FailureLimit:
    """The limit on failed rewards in one training step or one evaluation, which will score `samples` samples.

    `history` has the metrics records of the earlier steps. The size of the window is fixed in advance, so the order in
    which the groups finish doesn't change the number of failures that are allowed. With `task`, the limit is on
    that task's part of a step, and `samples` and `history` are the task's own.
    """

    def __init__(
        self, max_failure_rate: float, samples: int, history: Sequence[Mapping[str, Any]] = (), task: str | None = None
    ) -> None:
        self._task = task
        self._max_failure_rate = max_failure_rate
        self._window = samples
        self._num_failed = 0
        self._num_scored = 0
        self._num_groups = 0

        for record in reversed(history):
            if self._window >= _TARGET_WINDOW_SAMPLES:
                break
            self._window += record.get("samples/scored", 0)
            self._num_scored += record.get("samples/scored", 0)
            self._num_failed += record.get("reward/failed", 0)

    def check(self, group: Group) -> Group:
        """Count the group's failures, and return the group. Raise `RunError` if they exceed the limit."""
        failures = [
            (trajectory, score)
            for trajectory, score in zip(group.trajectories, group.scores, strict=True)
            if score.error is not None
        ]
        self._num_failed += len(failures)
        self._num_scored += len(group.scores)
        self._num_groups += 1

        max_failures = self._max_failure_rate * max(self._window, _MIN_WINDOW_SAMPLES)
        if failures and (self._nothing_succeeds() or self._num_failed > max_failures):
            trajectory, score = failures[-1]
            samples = f"samples of the task {self._task}" if self._task else "samples"
            source = "the agent or the reward" if trajectory.by_agent else "the reward"
            raise RunError(
                f"{source} failed on {self._num_failed} of the last {self._num_scored} {samples}, more than "
                f"reward.max_failure_rate ({self._max_failure_rate:g}) allows. "
                f"The latest failure was on {group.prompt.location}:\n"
                f"  prompt: {excerpt(group.prompt.text)}\n  completion: {excerpt(trajectory.text)}\n{score.error}"
                f"{_agent_advice(trajectory)}"
            )
        return group

    def _nothing_succeeds(self) -> bool:
        """Return whether every sample so far has failed, and there have been enough samples to give up."""
        # A rare task's window may be a single group, and one bad row must not stop the run.
        is_window_full = self._num_scored == self._window and not self._task
        can_stop_early = self._num_groups >= _EARLY_STOP_GROUPS and self._num_scored >= _EARLY_STOP_SAMPLES
        return (is_window_full or can_stop_early) and self._num_failed == self._num_scored


def _agent_advice(trajectory: Trajectory) -> str:
    """Return advice for an agent that has failed after a reply of the model, which may have been the cause."""
    if not (trajectory.by_agent and trajectory.episode and trajectory.episode.error and trajectory.tokens):
        return ""
    return "\nIf the agent raises an exception for a fault of the model, give it a reward in episode.exception_rewards."
