"""The groups of the coming steps, from their requests to their advantages."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rollgrove.algorithms.advantages import grpo
from rollgrove.plan import Plan, Visit
from rollgrove.rewards.failures import FailureLimit
from rollgrove.rewards.scorer import Scorer
from rollgrove.rewards.ttrl import Voter
from rollgrove.types import Group, Prompt, Request, Sampler, Trajectory


@dataclass
class Pipeline:
    plan: Plan
    prompts: Sequence[Prompt]
    sampler: Sampler
    scorer: Scorer
    voter: Voter | None

    _pending: dict[int, list[asyncio.Task[Group]]] = field(default_factory=dict)
    _probe: asyncio.Task[Group] | None = None
    _sampling: int = 0
    _idle: float = 0.0
    _idle_since: float = field(default_factory=time.perf_counter)

    async def batch(self, step: int, history: Sequence[Mapping[str, Any]]) -> tuple[list[Group], Group | None]:
        """A step's groups, and its probe. The weights of the step before must be live.

        It starts all that may start under those weights. That alone bounds the age of every token.
        """
        prompt = self.prompts[self.plan.visits(step)[0].prompt]
        request = self.plan.probe(step, prompt)
        self._probe = asyncio.create_task(self._sample_only(prompt, request)) if request else None
        for coming in self.plan.sampled_during(step):
            if coming not in self._pending:
                visits = self.plan.visits(coming)
                limit = FailureLimit(self.plan.config.reward.max_failure_rate, self.plan.trained(visits), history)
                self._pending[coming] = [asyncio.create_task(self._roll_out(visit, limit)) for visit in visits]
        groups = await asyncio.gather(*self._pending[step])
        del self._pending[step]
        return groups, await self._probe if self._probe else None

    @property
    def idle_seconds(self) -> float:
        """A running total of the time in which the samplers had nothing to do."""
        return self._idle + (0 if self._sampling else time.perf_counter() - self._idle_since)

    def state(self, step: int) -> dict[str, Any]:
        """For the checkpoint of `step`. The pending visits are those under way, which a resumed run samples again."""
        pending = [visit.number for later in self._pending if later > step for visit in self.plan.visits(later)]
        return {"pending_visits": pending, **(self.voter.state() if self.voter else {})}

    async def drop(self) -> None:
        tasks = [task for some in self._pending.values() for task in some] + ([self._probe] if self._probe else [])
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _roll_out(self, visit: Visit, limit: FailureLimit) -> Group:
        """Each group is scored as soon as it is complete, while others still generate."""
        prompt = self.prompts[visit.prompt]
        replies = await self._generate(self.plan.request(visit, prompt))
        scoring = self.voter.score(prompt, replies, visit.number) if self.voter else self.scorer.score(prompt, replies)
        group = limit.check(await scoring)
        group.advantages = grpo(group.rewards)
        return group

    async def _sample_only(self, prompt: Prompt, request: Request) -> Group:
        return Group(prompt, await self._generate(request), [])

    async def _generate(self, request: Request) -> list[Trajectory]:
        self._idle, self._sampling = self.idle_seconds, self._sampling + 1
        try:
            return await self.sampler.generate(request)
        finally:
            self._sampling, self._idle_since = self._sampling - 1, time.perf_counter()
