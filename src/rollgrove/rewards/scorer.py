"""Score a group of trajectories with all reward functions. A failed call gives no reward, never a reward of 0."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

from rollgrove.config.reward import RewardConfig
from rollgrove.rewards.answer_pairing import PairingCheck, answer_parameter
from rollgrove.rewards.dispatch import Dispatcher
from rollgrove.rewards.functions import AnswerExtractor, LoadedFunction
from rollgrove.rewards.outcomes import Arguments, CallFailure, Outcome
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
        self._pool = Dispatcher(functions, config)
        self._pairing_checks = {}
        for reward in rewards:
            name = answer_parameter(reward)
            if name:
                call = partial(self._call_within_limit, reward)
                self._pairing_checks[reward] = PairingCheck(reward, name, call, self._pool)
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
        if not self.rewards:  # Distillation needs none.
            return [Score(None)] * len(trajectories)
        scores_by_reward = await gather(self._apply(reward, prompt, trajectories) for reward in self.rewards)
        return [self._weighted_sum(parts) for parts in zip(*scores_by_reward, strict=True)]

    async def _apply(self, function: LoadedFunction, prompt: Prompt, trajectories: Sequence[Trajectory]) -> list[Score]:
        """Return one function's score for each trajectory."""
        if self.extractor and function is self.extractor.extracts_for:
            extractions = await self.extract_answers(prompt, trajectories)
            return await gather(self._grade_extraction(extraction, prompt.answer) for extraction in extractions)

        if function in self._pairing_checks:
            outcome = await self._pairing_checks[function].call(prompt, trajectories)
            return _scores(function, outcome, len(trajectories))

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
        outcome = await self._call_within_limit(function, arguments)
        return _scores(function, outcome, arguments.group_size or 1)

    async def _call_within_limit(self, function: LoadedFunction, arguments: Arguments) -> Outcome:
        if function not in self._concurrency_limits:
            return await self._pool.call(function, arguments)
        async with self._concurrency_limits[function]:  # the wait here doesn't count toward the timeout
            return await self._pool.call(function, arguments)

    def _weighted_sum(self, parts: Sequence[Score]) -> Score:
        """Combine the scores of one trajectory. A function that returned None is left out, and a failure fails all."""
        fields: dict[str, Any] = {}
        terms = []
        weights = {}
        for function, part in zip(self.rewards, parts, strict=True):
            if part.error is not None:
                return Score(None, error=f"The reward {function.name} failed: {part.error}", timed_out=part.timed_out)
            fields[function.name] = part.reward
            for key, value in part.fields.items():
                fields[f"{function.name}/{key}"] = value
            if part.reward is not None and function.weight:
                terms.append(function.weight * part.reward)
                weights[function.name] = function.weight

        if not terms:
            return Score(None, fields)
        if not math.isfinite(sum(terms)):
            return Score(None, error=f"The weighted rewards {excerpt(terms)} have no finite sum.")
        return Score(sum(terms), fields, weights=weights)


def _scores(function: LoadedFunction, outcome: Outcome, num_completions: int) -> list[Score]:
    """Return the scores of one call. If it has failed, every completion in it gets a score with the error."""
    if not isinstance(outcome, CallFailure):
        return outcome.scores
    # The error's text is the user's and could hold a secret, so it is not logged.
    logger.debug("a call of the reward %s failed (timed out: %s)", function.name, outcome.timed_out)
    return [Score(None, error=outcome.error, timed_out=outcome.timed_out)] * num_completions


def score_of_ending(trajectory: Trajectory) -> Score | None:
    """Return the score of an episode that has failed, or has ended with one of `episode.exception_rewards`."""
    episode = trajectory.episode
    if episode and episode.error:
        return Score(None, error=episode.error)
    if episode and episode.exception_reward is not None:
        return Score(episode.exception_reward, is_penalty=True)
    return None


async def _skip_failed_episodes(
    trajectories: Sequence[Trajectory], score_all: Callable[[Sequence[Trajectory]], Awaitable[list[Score]]]
) -> list[Score]:
    """Apply `score_all` to the trajectories that have no `score_of_ending`. The others get that score."""
    endings = [score_of_ending(trajectory) for trajectory in trajectories]
    valid = [trajectory for trajectory, ending in zip(trajectories, endings, strict=True) if ending is None]
    scores = []
    if valid:
        scores = await score_all(valid)
    for index, ending in enumerate(endings):
        if ending:
            scores.insert(index, ending)
    return scores
