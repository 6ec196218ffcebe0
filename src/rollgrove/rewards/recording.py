"""The scorer of `rollgrove try`. It scores as in training, and keeps each function's results and times."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from rollgrove.config.reward import RewardConfig
from rollgrove.rewards.functions import AnswerExtractor, LoadedFunction
from rollgrove.rewards.outcomes import Arguments, CallFailure, Outcome
from rollgrove.rewards.scorer import Scorer
from rollgrove.types import Group, Prompt, Score, Trajectory

NOT_CALLED = "it was not called, because earlier calls had timed out"
_MAX_TIMEOUTS = 3


@dataclass
class RecordedSample:
    """A trajectory that the scorer has seen. Under TTRL, that includes the ones which only vote."""

    prompt: Prompt
    trajectory: Trajectory
    parts: dict[LoadedFunction, Score] = field(default_factory=dict)
    """The score of each function. The total score lacks them if one of the functions has failed."""


@dataclass
class RecordedCall:
    completions: int
    seconds: float | None = None
    """The time inside the function, without the wait for a free worker. It is None until the call has ended."""
    timed_out: bool = False


class RecordingScorer(Scorer):
    """A `Scorer` that records its calls, and gives up on a function that keeps timing out."""

    def __init__(
        self, rewards: Sequence[LoadedFunction], extractor: AnswerExtractor | None, config: RewardConfig
    ) -> None:
        super().__init__(rewards, extractor, config)
        self.samples: dict[int, RecordedSample] = {}
        """The samples, by the `id` of their trajectory."""
        self.calls: dict[LoadedFunction, list[RecordedCall]] = defaultdict(list)
        """The calls of each function, in the order in which they started."""
        self._workers = config.workers
        self._slots: dict[LoadedFunction, asyncio.Semaphore] = {}

    def calls_at_once(self, function: LoadedFunction) -> int:
        """Return the number of calls of the function that can run at the same time."""
        if function.is_async:
            return function.concurrency
        return 1 if function.builtin_info.warm_up else max(1, self._workers)

    async def score(self, prompt: Prompt, trajectories: list[Trajectory]) -> Group:
        self._add_samples(prompt, trajectories)
        return await super().score(prompt, trajectories)

    async def extract_answers(self, prompt: Prompt, trajectories: Sequence[Trajectory]) -> list[Score]:
        self._add_samples(prompt, trajectories)
        return await super().extract_answers(prompt, trajectories)

    def _add_samples(self, prompt: Prompt, trajectories: Sequence[Trajectory]) -> None:
        for trajectory in trajectories:
            self.samples.setdefault(id(trajectory), RecordedSample(prompt, trajectory))

    async def _apply(self, function: LoadedFunction, prompt: Prompt, trajectories: Sequence[Trajectory]) -> list[Score]:
        scores = await super()._apply(function, prompt, trajectories)
        for trajectory, score in zip(trajectories, scores, strict=True):
            self.samples[id(trajectory)].parts[function] = score
        return scores

    async def _call_within_limit(self, function: LoadedFunction, arguments: Arguments) -> Outcome:
        # Calls wait here and not in the pool, so that they can still be left out when their turn comes.
        async with self._slots.setdefault(function, asyncio.Semaphore(self.calls_at_once(function))):
            if self._keeps_timing_out(function):
                return CallFailure(NOT_CALLED)
            call = RecordedCall(arguments.group_size or 1)
            self.calls[function].append(call)
            outcome = await super()._call_within_limit(function, arguments)
            call.seconds = outcome.seconds
            call.timed_out = isinstance(outcome, CallFailure) and outcome.timed_out
            return outcome

    def _keeps_timing_out(self, function: LoadedFunction) -> bool:
        """Return whether to give up. A function that hangs would otherwise cost one timeout for each sample."""
        ended = [call for call in self.calls[function] if call.seconds is not None]
        num_timeouts = sum(call.timed_out for call in ended)
        return num_timeouts >= _MAX_TIMEOUTS or 0 < num_timeouts == len(ended)
