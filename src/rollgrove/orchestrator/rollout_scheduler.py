"""Rollout scheduling: generating and scoring the groups of the current step and, in an async run, of later steps.

The `Plan` computes every count of a run (steps, prompts per step, ...) from the config and the dataset's size. It also
lists each step's prompt draws. A prompt draw is one use of one prompt in training, and gives one group of samples.
"""

import asyncio
import logging
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from rollgrove.episodes.setup import EpisodeSetup, run_episodes
from rollgrove.orchestrator.by_task import records_of_task
from rollgrove.orchestrator.curriculum import Curriculum
from rollgrove.plan.training_plan import Plan, PromptDraw
from rollgrove.rewards.failures import FailureLimit
from rollgrove.rewards.scorer import Scorer
from rollgrove.rewards.ttrl import TtrlScorer
from rollgrove.types import GenerationRequest, Group, JsonRecord, Metrics, Prompt, RolloutBatch, Sampler, Trajectory
from rollgrove.utils.runtime import gather

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass
class RolloutScheduler:
    """The producer of each step's batch. Every group is an asyncio task that generates and then scores its samples.

    `history`, in the methods below, has the metrics records of the earlier steps. `FailureLimit` adds their recent
    reward failures to this step's, and stops the run if the rate is above `reward.max_failure_rate`.
    """

    plan: Plan
    prompts: Sequence[Prompt]
    sampler: Sampler
    episodes: Mapping[str | None, EpisodeSetup]
    """The tools or the environment of each task. A task without an entry has single completions."""
    scorers: Mapping[str | None, Scorer]
    ttrl_scorers: Mapping[str | None, TtrlScorer]
    """Empty, except under TTRL."""
    curriculum: Curriculum | None = None

    _pending_batches: dict[int, asyncio.Task[RolloutBatch]] = field(default_factory=dict)
    """The batches that have been started and not yet returned, by step."""
    _results: dict[int, list[tuple[PromptDraw, Group]]] = field(default_factory=dict)
    """For the curriculum: all groups of the steps that have been collected and not yet trained."""
    _running_tasks: set[asyncio.Task[Any]] = field(default_factory=set)
    _num_open_requests: int = 0
    _past_idle_seconds: float = 0.0
    _idle_since: float = field(default_factory=time.perf_counter)

    async def next_batch(self, step: int, history: Sequence[JsonRecord]) -> RolloutBatch:
        """Wait for the scored groups of `step`. The sampler must already have the weights of the step before.

        This first starts the rollouts of every step up to `step + rollout.max_staleness`. Rollouts start nowhere else,
        which is enough to keep every trained token within the staleness bound.
        """
        # The log-prob check compares the sampler's log-probs with the learner's, to detect a wrong sampler or weight
        # sync. If the step's own tokens may be stale or lack log-probs, a few extra tokens are sampled for it.
        first_prompt = self.prompts[self._prompt_draws(step)[0].prompt_index]
        check_request = self.plan.logprob_check_request(step, first_prompt)
        check_task = None
        if check_request:
            check_task = self._start_task(self._generate_unscored_group(first_prompt, check_request))

        for future_step in self.plan.steps_in_flight(step):
            if future_step not in self._pending_batches:
                group_tasks = self._start_groups(self._prompt_draws(future_step), history)
                logger.debug("step %d: started %d groups", future_step, len(group_tasks))
                batch_task = self._start_task(self._collect_batch(future_step, group_tasks, history))
                self._pending_batches[future_step] = batch_task

        batch = await self._pending_batches[step]
        del self._pending_batches[step]
        if check_task:
            batch = replace(batch, logprob_check_group=await check_task)
        return batch

    def finish_step(self, step: int) -> Metrics:
        """Give the curriculum the results of a step, and return its metrics.

        Call this once the step is trained. Until then, an error may still save the checkpoint of the step before.
        """
        return self.curriculum.finish_step(step, self._results.pop(step)) if self.curriculum else {}

    async def unfiltered_groups(self, step: int) -> list[Group]:
        """Return the groups that `step` draws first, without dynamic sampling and without the limit on failures."""
        return await gather(
            self._generate_and_score(draw, lambda group: group) for draw in self.plan.prompt_draws(step)
        )

    @property
    def idle_seconds(self) -> float:
        """The total number of seconds so far in which the sampler had no request."""
        if self._num_open_requests:
            return self._past_idle_seconds
        return self._past_idle_seconds + (time.perf_counter() - self._idle_since)

    def state(self, step: int) -> dict[str, Any]:
        """Return the state to store in the checkpoint of `step`."""
        later_steps = [pending_step for pending_step in self._pending_batches if pending_step > step]
        pending_draws = [draw.number for later_step in later_steps for draw in self.plan.prompt_draws(later_step)]
        # "Visit" is the checkpoint format's word for a prompt draw. The list has the numbers of the draws whose
        # rollouts have started but are not yet trained. A resumed run samples them again.
        state: dict[str, Any] = {"pending_visits": pending_draws}
        for ttrl_scorer in self.ttrl_scorers.values():
            state.update(ttrl_scorer.state())
        if self.curriculum:
            state.update(self.curriculum.state())
        return state

    def restore(self, state: Mapping[str, Any]) -> None:
        """Restore TTRL's part of a checkpoint's state. A curriculum has read its own part when it was built."""
        for ttrl_scorer in self.ttrl_scorers.values():
            ttrl_scorer.restore(state)

    async def generate_episodes(self, prompt: Prompt, request: GenerationRequest) -> list[Trajectory]:
        """Return the request's trajectories: multi-turn episodes if the task has them, or else single completions."""
        return await run_episodes(self._generate, self.episodes.get(prompt.task), prompt, request)

    async def cancel_pending(self) -> None:
        """Cancel all rollouts that are in progress, and wait until they have ended."""
        tasks = list(self._running_tasks)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, *self._pending_batches.values(), return_exceptions=True)

    def _prompt_draws(self, step: int) -> list[PromptDraw]:
        return (self.curriculum or self.plan).prompt_draws(step)

    def _start_task(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(coroutine)
        self._running_tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def _on_task_done(self, task: asyncio.Task[Any]) -> None:
        self._running_tasks.discard(task)
        if not task.cancelled():
            # Only a step's first failure is raised. Reading the exception keeps asyncio from printing all the others.
            task.exception()

    def _start_groups(self, draws: Sequence[PromptDraw], history: Sequence[JsonRecord]) -> list[asyncio.Task[Group]]:
        check_failures = self._failure_check(draws, history)
        tasks = []
        for draw in draws:
            tasks.append(self._start_task(self._generate_and_score(draw, check_failures)))
        return tasks

    def _failure_check(self, draws: Sequence[PromptDraw], history: Sequence[JsonRecord]) -> Callable[[Group], Group]:
        """Limit the failed rewards of all draws, and those of each task, so that the other tasks can't hide them."""
        max_rate = self.plan.config.reward.max_failure_rate
        overall_limit = FailureLimit(max_rate, self.plan.num_trained_samples(draws), history)
        task_limits = {}
        for task in filter(None, {draw.task for draw in draws}):
            num_samples = self.plan.num_trained_samples([draw for draw in draws if draw.task == task])
            task_limits[task] = FailureLimit(max_rate, num_samples, records_of_task(history, task), task)

        def check(group: Group) -> Group:
            if group.prompt.task:
                task_limits[group.prompt.task].check(group)
            return overall_limit.check(group)

        return check

    async def _collect_batch(
        self, step: int, group_tasks: list[asyncio.Task[Group]], history: Sequence[JsonRecord]
    ) -> RolloutBatch:
        """Wait for a step's groups. With dynamic sampling (DAPO), replace those whose rewards are all equal.

        Replacements are sampled in whole rounds, so that timing never decides which groups are trained.
        """
        resample_by = self.plan.config.algorithm.resample_by
        all_draws = list(self._prompt_draws(step))
        all_groups = await asyncio.gather(*group_tasks)
        while True:
            drawn = Counter(group.prompt.task for group in all_groups)
            with_signal = Counter(group.prompt.task for group in all_groups if group.rewards_differ(resample_by))
            draws = self.plan.resample_draws(step, drawn, with_signal)
            if not draws:
                break
            logger.info(
                "step %d: %d of %d groups have rewards that differ, so dynamic sampling draws %d more",
                step,
                with_signal.total(),
                len(all_groups),
                len(draws),
            )
            if self.curriculum:
                draws = self.curriculum.choose_resamples(step, draws, all_draws)
            all_draws += draws
            all_groups += await asyncio.gather(*self._start_groups(draws, history))

        if self.curriculum:
            self._results[step] = list(zip(all_draws, all_groups, strict=True))
        return _replace_groups(all_groups, len(group_tasks), resample_by)

    async def _generate_and_score(self, draw: PromptDraw, check_failures: Callable[[Group], Group]) -> Group:
        """Return one scored group. It is scored as soon as it is generated, while other groups are still generating."""
        prompt = self.prompts[draw.prompt_index]
        request = self.plan.generation_request(draw, prompt)
        greedy_request = self.plan.greedy_baseline_request(request)  # None unless the algorithm is ReMax
        greedy_task = None
        if greedy_request:
            greedy_task = self._start_task(self.generate_episodes(prompt, greedy_request))

        async def generate_more_votes(num_votes_cast: int, lead: int) -> list[Trajectory]:
            """Return more samples for TTRL's majority vote, or none if it is decided. Each sample casts one vote.

            `lead` is the number of further votes for another answer that the majority answer can survive.
            """
            num_samples = self.plan.next_vote_round_size(num_votes_cast, lead)
            if not num_samples:
                return []
            round_request = replace(request, num_samples=num_samples, first_sample=num_votes_cast)
            return await self.generate_episodes(prompt, round_request)

        scorer = self.scorers[prompt.task]
        if self.ttrl_scorers:
            draw_number = None if draw.resample else draw.number
            group = await self.ttrl_scorers[prompt.task].score(prompt, generate_more_votes, draw_number)
        else:
            group = await scorer.score(prompt, await self.generate_episodes(prompt, request))

        if greedy_task:
            greedy_trajectories = await greedy_task
            # If TTRL's vote had no winner, there is no pseudo-label to score the greedy completion against.
            if not group.vote or group.vote.answer is not None:
                greedy_group = check_failures(await scorer.score(group.prompt, greedy_trajectories))
                group.greedy = (greedy_group.trajectories[0], greedy_group.scores[0])
        logger.debug("the group for row %d is generated and scored", prompt.row_index)
        return check_failures(group)

    async def _generate_unscored_group(self, prompt: Prompt, request: GenerationRequest) -> Group:
        return Group(prompt, await self._generate(request), scores=[])

    async def _generate(self, request: GenerationRequest) -> list[Trajectory]:
        """Call the sampler, and keep track of its idle time."""
        self._past_idle_seconds = self.idle_seconds
        self._num_open_requests += 1
        try:
            return await self.sampler.generate(request)
        finally:
            self._num_open_requests -= 1
            self._idle_since = time.perf_counter()


def _replace_groups(all_groups: list[Group], batch_size: int, resample_by: str | None) -> RolloutBatch:
    """Return the first `batch_size` groups, where each with equal rewards gives way to a later group of its task."""
    replacements: defaultdict[str | None, deque[Group]] = defaultdict(deque)
    for group in all_groups[batch_size:]:
        if group.rewards_differ(resample_by):
            replacements[group.prompt.task].append(group)

    batch_groups = all_groups[:batch_size]
    for index, group in enumerate(batch_groups):
        if replacements[group.prompt.task] and not group.rewards_differ(resample_by):
            batch_groups[index] = replacements[group.prompt.task].popleft()

    kept_ids = {id(group) for group in batch_groups}
    return RolloutBatch(batch_groups, replaced=[group for group in all_groups if id(group) not in kept_ids])
