"""Scoring a group with all reward functions. A failure is never a zero."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

from rollgrove.config.schema import RewardConfig
from rollgrove.rewards.functions import AnswerExtractor, LoadedFunction
from rollgrove.rewards.outcomes import Arguments, CallFailure
from rollgrove.rewards.workers.inline_pool import InlinePool
from rollgrove.rewards.workers.process_pool import WorkerPool
from rollgrove.types import Group, Prompt, Score, Trajectory
from rollgrove.utils.runtime import gather
from rollgrove.utils.text import excerpt


class Scorer:
    def __init__(
        self, rewards: Sequence[LoadedFunction], extractor: AnswerExtractor | None, config: RewardConfig
    ) -> None:
        self.rewards, self.extractor = rewards, extractor
        functions = [*rewards, *((extractor.read, extractor.compare) if extractor else ())]
        self._pool = (
            WorkerPool(functions, config.workers, config.timeout_s)
            if config.workers
            else InlinePool(functions, config.timeout_s)
        )
        self._turns = {function: asyncio.Semaphore(function.concurrency) for function in functions if function.is_async}

    async def __aenter__(self) -> Self:
        try:
            await self._pool.start()
        except BaseException:
            self._pool.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._pool.close()

    async def score(self, prompt: Prompt, trajectories: list[Trajectory]) -> Group:

        async def combined(completions: Sequence[Trajectory]) -> list[Score]:
            columns = await gather(self._apply(reward, prompt, completions) for reward in self.rewards)
            return [self._combine(parts) for parts in zip(*columns, strict=True)]

        return Group(prompt, trajectories, await _unless_failed(trajectories, combined))

    async def read(self, prompt: Prompt, trajectories: Sequence[Trajectory]) -> list[Score]:
        """Each reply's answer, as the field `answer`."""
        assert self.extractor is not None
        return await _unless_failed(
            trajectories, partial(self._apply, self.extractor.read, replace(prompt, answer=None))
        )

    async def compare(self, golds: list[Any], guesses: list[str]) -> list[Score]:
        """Pair by pair, a reward of 1 where they are the same. In a worker, since that can take any time."""
        assert self.extractor is not None
        pairs = Arguments({"answer": golds, "completions": guesses}, len(guesses))
        return await self._call(self.extractor.compare, pairs) if golds else []

    async def _apply(self, function: LoadedFunction, prompt: Prompt, trajectories: Sequence[Trajectory]) -> list[Score]:
        """One function's result for each trajectory."""
        if self.extractor and function is self.extractor.reads_for:
            return await gather(
                self._grade(reading, prompt.answer) for reading in await self.read(prompt, trajectories)
            )
        calls = function.parameters.calls(prompt, trajectories)
        return [score for some in await gather(self._call(function, each) for each in calls) for score in some]

    async def _grade(self, reading: Score, gold: Any) -> Score:
        if "answer" not in reading.fields:
            return reading if reading.error else Score(0.0)
        return (await self.compare([gold], [reading.fields["answer"]]))[0]

    async def _call(self, function: LoadedFunction, arguments: Arguments) -> list[Score]:
        if function in self._turns:
            async with self._turns[function]:  # waiting for a turn doesn't count toward the time-out
                outcome = await self._pool.call(function, arguments)
        else:
            outcome = await self._pool.call(function, arguments)
        if isinstance(outcome, CallFailure):
            return [Score(None, error=outcome.error, timed_out=outcome.timed_out)] * (arguments.completions or 1)
        return outcome

    def _combine(self, parts: Sequence[Score]) -> Score:
        """The weighted sum of the functions that could judge."""
        fields: dict[str, Any] = {}
        terms = []
        for function, part in zip(self.rewards, parts, strict=True):
            if part.error is not None:
                return Score(None, error=f"The reward {function.name} failed: {part.error}", timed_out=part.timed_out)
            fields |= {function.name: part.reward} | {f"{function.name}/{k}": v for k, v in part.fields.items()}
            if part.reward is not None and function.weight:
                terms.append(function.weight * part.reward)
        if not math.isfinite(sum(terms)):
            return Score(None, error=f"The weighted rewards {excerpt(terms)} have no finite sum.")
        return Score(sum(terms) if terms else None, fields)


async def _unless_failed(
    trajectories: Sequence[Trajectory], score: Callable[[Sequence[Trajectory]], Awaitable[list[Score]]]
) -> list[Score]:
    """An episode whose environment has failed is shown to no function."""
    errors = [completion.episode.error if completion.episode else None for completion in trajectories]
    sound = [completion for completion, error in zip(trajectories, errors, strict=True) if not error]
    scores = iter(await score(sound) if sound else ())
    return [Score(None, error=error) if error else next(scores) for error in errors]
