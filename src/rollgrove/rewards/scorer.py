"""Scoring a group with all reward functions. A failure is never a zero."""

import asyncio
import math
from collections import deque
from collections.abc import Sequence
from typing import Any, Self

from rollgrove.config.schema import RewardConfig
from rollgrove.errors import RunError
from rollgrove.rewards.functions import RewardFunction
from rollgrove.rewards.inline import InlinePool
from rollgrove.rewards.outcomes import Failure
from rollgrove.rewards.pool import WorkerPool
from rollgrove.runtime import gather
from rollgrove.text import excerpt
from rollgrove.types import Prompt, Score, Trajectory

# The failure rate is judged on the latest samples, once there are enough for one failure not to decide.
_WINDOW, _ENOUGH = 256, 32


class Scorer:
    def __init__(self, functions: Sequence[RewardFunction], config: RewardConfig) -> None:
        self._functions = functions
        self._max_failure_rate = config.max_failure_rate
        self._pool = (
            WorkerPool(functions, config.workers, config.timeout_s)
            if config.workers
            else InlinePool(functions, config.timeout_s)
        )
        self._turns = {i: asyncio.Semaphore(f.concurrency) for i, f in enumerate(functions) if f.is_async}
        self._failed: deque[bool] = deque(maxlen=_WINDOW)
        self._last_failure = ""

    async def __aenter__(self) -> Self:
        try:
            await self._pool.start()
        except BaseException:
            self._pool.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._pool.close()

    async def score(self, prompt: Prompt, trajectories: Sequence[Trajectory]) -> list[Score]:
        columns = await gather(self._column(index, prompt, trajectories) for index in range(len(self._functions)))
        scores = [self._combine(parts) for parts in zip(*columns, strict=True)]
        for trajectory, score in zip(trajectories, scores, strict=True):
            self._failed.append(score.error is not None)
            if score.error is not None:
                self._last_failure = (
                    f"row {prompt.row_index}\n  prompt: {excerpt(prompt.text)}\n  reply: {excerpt(trajectory.text)}\n"
                    f"{score.error}"
                )
        self._check_failures(_ENOUGH)
        return scores

    def check_any_succeeded(self) -> None:
        """For a run too short to reach the usual threshold."""
        if self._failed and all(self._failed):
            self._check_failures(0)

    async def _column(self, index: int, prompt: Prompt, trajectories: Sequence[Trajectory]) -> list[Score]:
        calls = self._functions[index].calls(prompt, trajectories)
        return [score for some in await gather(self._call(index, arguments) for arguments in calls) for score in some]

    async def _call(self, index: int, arguments: dict[str, Any]) -> list[Score]:
        if index in self._turns:
            async with self._turns[index]:  # waiting for a turn doesn't count toward the time-out
                outcome = await self._pool.call(index, arguments)
        else:
            outcome = await self._pool.call(index, arguments)
        if isinstance(outcome, Failure):
            size = len(arguments["completions"]) if "completions" in arguments else 1
            return [Score(None, error=outcome.error, timed_out=outcome.timed_out)] * size
        return outcome

    def _combine(self, parts: Sequence[Score]) -> Score:
        """The weighted sum of the functions that could judge."""
        fields: dict[str, Any] = {}
        terms = []
        for function, part in zip(self._functions, parts, strict=True):
            if part.error is not None:
                return Score(None, error=f"The reward {function.name} failed: {part.error}", timed_out=part.timed_out)
            fields |= {function.name: part.reward} | {f"{function.name}/{k}": v for k, v in part.fields.items()}
            if part.reward is not None and function.entry.weight:
                terms.append(function.entry.weight * part.reward)
        if not math.isfinite(sum(terms)):
            return Score(None, error=f"The weighted rewards {excerpt(terms)} have no finite sum.")
        return Score(sum(terms) if terms else None, fields)

    def _check_failures(self, enough: int) -> None:
        failures = sum(self._failed)
        if failures > self._max_failure_rate * max(len(self._failed), enough):
            raise RunError(
                f"the reward failed on {failures} of the last {len(self._failed)} samples, more than "
                f"reward.max_failure_rate ({self._max_failure_rate:g}) allows. The latest was on {self._last_failure}"
            )
