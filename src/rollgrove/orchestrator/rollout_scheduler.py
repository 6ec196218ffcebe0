"""The groups of the coming steps, from their requests to their rewards."""

import asyncio
import time
from collections.abc import Coroutine, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from rollgrove.episodes.runner import EpisodeSetup, run_episodes
from rollgrove.plan.training_plan import Plan, PromptDraw
from rollgrove.rewards.failures import FailureLimit
from rollgrove.rewards.scorer import Scorer
from rollgrove.rewards.ttrl import TtrlScorer
from rollgrove.types import GenerationRequest, Group, Prompt, RolloutBatch, Sampler, Trajectory

T = TypeVar("T")


@dataclass
class RolloutScheduler:
    plan: Plan
    prompts: Sequence[Prompt]
    sampler: Sampler
    episodes: EpisodeSetup | None
    scorer: Scorer
    ttrl_scorer: TtrlScorer | None

    _pending: dict[int, asyncio.Task[RolloutBatch]] = field(default_factory=dict)
    _tasks: set[asyncio.Task[Any]] = field(default_factory=set)
    _sampling: int = 0
    _idle: float = 0.0
    _idle_since: float = field(default_factory=time.perf_counter)

    async def next_batch(self, step: int, history: Sequence[Mapping[str, Any]]) -> RolloutBatch:
        """The weights of the step before must be live.

        It starts all that may start under those weights. That alone bounds the age of every token.
        """
        prompt = self.prompts[self.plan.prompt_draws(step)[0].prompt_index]
        request = self.plan.logprob_check_request(step, prompt)
        probe = self._start(self._sample_only(prompt, request)) if request else None
        for coming in self.plan.sampled_during(step):
            if coming not in self._pending:
                planned = self._start_groups(self.plan.prompt_draws(coming), history)
                self._pending[coming] = self._start(self._complete(coming, planned, history))
        batch = await self._pending[step]
        del self._pending[step]
        return replace(batch, logprob_check_group=await probe if probe else None)

    @property
    def idle_seconds(self) -> float:
        """A running total of the time in which the samplers had nothing to do."""
        return self._idle + (0 if self._sampling else time.perf_counter() - self._idle_since)

    def state(self, step: int) -> dict[str, Any]:
        """For the checkpoint of `step`. The pending visits are those under way, which a resumed run samples again."""
        pending = [draw.number for later in self._pending if later > step for draw in self.plan.prompt_draws(later)]
        return {"pending_visits": pending, **(self.ttrl_scorer.state() if self.ttrl_scorer else {})}

    async def generate_episodes(self, prompt: Prompt, request: GenerationRequest) -> list[Trajectory]:
        return await run_episodes(self._generate, self.episodes, prompt, request)

    async def cancel_pending(self) -> None:
        for task in (tasks := list(self._tasks)):
            task.cancel()
        await asyncio.gather(*tasks, *self._pending.values(), return_exceptions=True)

    def _start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: task.cancelled() or task.exception())  # the step's first failure is enough
        return task

    def _start_groups(
        self, draws: Sequence[PromptDraw], history: Sequence[Mapping[str, Any]]
    ) -> list[asyncio.Task[Group]]:
        limit = FailureLimit(self.plan.config.reward.max_failure_rate, self.plan.num_trained_samples(draws), history)
        return [self._start(self._roll_out(draw, limit)) for draw in draws]

    async def _complete(
        self, step: int, planned: list[asyncio.Task[Group]], history: Sequence[Mapping[str, Any]]
    ) -> RolloutBatch:
        """Dynamic sampling goes in whole rounds, so that timing never decides which groups are trained."""
        drawn, part = await asyncio.gather(*planned), self.plan.config.algorithm.resample_by
        while resamples := self.plan.resample_draws(step, len(drawn), sum(group.has_signal(part) for group in drawn)):
            drawn += await asyncio.gather(*self._start_groups(resamples, history))
        found = (group for group in drawn[len(planned) :] if group.has_signal(part))
        groups = [group if group.has_signal(part) else next(found, group) for group in drawn[: len(planned)]]
        kept = set(map(id, groups))
        return RolloutBatch(groups, [group for group in drawn if id(group) not in kept])

    async def _roll_out(self, draw: PromptDraw, limit: FailureLimit) -> Group:
        """Each group is scored as soon as it is complete, while others still generate."""
        prompt = self.prompts[draw.prompt_index]
        request = self.plan.generation_request(draw, prompt)
        baseline = self.plan.greedy_baseline_request(request)
        greedy = self._start(self.generate_episodes(prompt, baseline)) if baseline else None

        async def more_votes(cast: int, lead: int) -> list[Trajectory]:
            wanted = self.plan.next_votes(cast, lead)
            return (
                await self.generate_episodes(prompt, replace(request, num_samples=wanted, first_sample=cast))
                if wanted
                else []
            )

        if self.ttrl_scorer:
            group = await self.ttrl_scorer.score(prompt, more_votes, None if draw.resample else draw.number)
        else:
            group = await self.scorer.score(prompt, await self.generate_episodes(prompt, request))
        if greedy and (not group.vote or group.vote.answer is not None):
            scored = limit.check(await self.scorer.score(group.prompt, await greedy))
            group.greedy = scored.trajectories[0], scored.scores[0]
        elif greedy:
            await greedy
        return limit.check(group)

    async def _sample_only(self, prompt: Prompt, request: GenerationRequest) -> Group:
        return Group(prompt, await self._generate(request), [])

    async def _generate(self, request: GenerationRequest) -> list[Trajectory]:
        self._idle, self._sampling = self.idle_seconds, self._sampling + 1
        try:
            return await self.sampler.generate(request)
        finally:
            self._sampling, self._idle_since = self._sampling - 1, time.perf_counter()
