"""Score a group of trajectories with all reward functions. A failed call gives no reward, never a reward of 0."""

import asyncio
import logging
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

logger = logging.getLogger(__name__)


class Scorer:
    """The caller of a run's reward functions (the reward manager in verl). `async with` starts and ends its workers."""

    def __init__(
        self, rewards: Sequence[LoadedFunction], extractor: AnswerExtractor | None, config: RewardConfig
    ) -> None:
        self.rewards = rewards
        self.extractor = extractor

        functions = list(rewards)
        if extractor:
            functions += [extractor.extract, extractor.compare]
        self._pool: WorkerPool | InlinePool
        if config.workers:
            self._pool = WorkerPool(functions, config.workers, config.timeout_s, config.max_memory_gb)
        else:
            self._pool = InlinePool(functions, config.timeout_s)
        self._concurrency_limits = {
            function: asyncio.Semaphore(function.concurrency) for function in functions if function.is_async
        }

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
        """Return the group, with the weighted sum of all rewards for each trajectory."""
        scores = await _skip_failed_episodes(trajectories, partial(self._apply_all_rewards, prompt))
        return Group(prompt, trajectories, scores)

    async def extract_answers(self, prompt: Prompt, trajectories: Sequence[Trajectory]) -> list[Score]:
        """Return a score for each trajectory, whose field `answer` is the extracted answer if there is one."""
        assert self.extractor is not None
        without_label = replace(prompt, answer=None)
        return await _skip_failed_episodes(trajectories, partial(self._apply, self.extractor.extract, without_label))

    async def compare(self, golds: list[Any], guesses: list[str]) -> list[Score]:
        """Return a score for each pair `(golds[i], guesses[i])`, with reward 1 if they are equivalent and 0 if not.

        The comparison runs like a reward function, under the timeout, since symbolic math can take any time.
        """
        assert self.extractor is not None
        if not golds:
            return []
        arguments = Arguments({"answer": golds, "completions": guesses}, group_size=len(guesses))
        return await self._call(self.extractor.compare, arguments)

    async def _apply_all_rewards(self, prompt: Prompt, trajectories: Sequence[Trajectory]) -> list[Score]:
        scores_by_reward = await gather(self._apply(reward, prompt, trajectories) for reward in self.rewards)
        return [self._weighted_sum(parts) for parts in zip(*scores_by_reward, strict=True)]

    async def _apply(self, function: LoadedFunction, prompt: Prompt, trajectories: Sequence[Trajectory]) -> list[Score]:
        """Return one function's score for each trajectory."""
        if self.extractor and function is self.extractor.extracts_for:
            extractions = await self.extract_answers(prompt, trajectories)
            return await gather(self._grade_extraction(extraction, prompt.answer) for extraction in extractions)

        calls = function.parameters.build_arguments(prompt, trajectories)
        scores_by_call = await gather(self._call(function, arguments) for arguments in calls)
        return [score for scores in scores_by_call for score in scores]

    async def _grade_extraction(self, extraction: Score, gold: Any) -> Score:
        """Compare an extracted answer with the gold answer. No answer scores 0, and a failure stays a failure."""
        if "answer" in extraction.fields:
            (score,) = await self.compare([gold], [extraction.fields["answer"]])
            return score
        if extraction.error:
            return extraction
        return Score(0.0)

    async def _call(self, function: LoadedFunction, arguments: Arguments) -> list[Score]:
        """Make one call. If it fails, every completion in it gets a score with the error."""
        if function in self._concurrency_limits:
            async with self._concurrency_limits[function]:  # the wait here doesn't count toward the timeout
                outcome = await self._pool.call(function, arguments)
        else:
            outcome = await self._pool.call(function, arguments)

        if isinstance(outcome, CallFailure):
            # The error's text is the user's and could hold a secret, so it is not logged.
            logger.debug("a call of the reward %s failed (timed out: %s)", function.name, outcome.timed_out)
            return [Score(None, error=outcome.error, timed_out=outcome.timed_out)] * (arguments.group_size or 1)
        return outcome

    def _weighted_sum(self, parts: Sequence[Score]) -> Score:
        """Combine the scores of one trajectory. A function that returned None is left out, and a failure fails all."""
        fields: dict[str, Any] = {}
        terms = []
        for function, part in zip(self.rewards, parts, strict=True):
            if part.error is not None:
                return Score(None, error=f"The reward {function.name} failed: {part.error}", timed_out=part.timed_out)
            fields[function.name] = part.reward
            for key, value in part.fields.items():
                fields[f"{function.name}/{key}"] = value
            if part.reward is not None and function.weight:
                terms.append(function.weight * part.reward)

        if not terms:
            return Score(None, fields)
        if not math.isfinite(sum(terms)):
            return Score(None, error=f"The weighted rewards {excerpt(terms)} have no finite sum.")
        return Score(sum(terms), fields)


async def _skip_failed_episodes(
    trajectories: Sequence[Trajectory], score_all: Callable[[Sequence[Trajectory]], Awaitable[list[Score]]]
) -> list[Score]:
    """Apply `score_all` to the trajectories whose environment has not failed. The others get that failure's error."""
    errors = [trajectory.episode.error if trajectory.episode else None for trajectory in trajectories]
    valid = [trajectory for trajectory, error in zip(trajectories, errors, strict=True) if not error]
    scores = []
    if valid:
        scores = await score_all(valid)
    for index, error in enumerate(errors):
        if error:
            scores.insert(index, Score(None, error=error))
    return scores
