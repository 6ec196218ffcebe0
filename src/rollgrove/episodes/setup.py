"""What the episodes of a task share, and running the episodes of one prompt."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from rollgrove.config.rollout import EpisodeConfig
from rollgrove.episodes.chat_format import ChatFormat
from rollgrove.episodes.loading import EnvironmentSpec
from rollgrove.episodes.runner import EpisodeRunner, GenerateFn, max_reset_tokens
from rollgrove.episodes.tools import Tool, open_tools
from rollgrove.types import GenerationRequest, Prompt, Trajectory
from rollgrove.utils.runtime import gather


@dataclass(frozen=True)
class EpisodeSetup:
    """The objects that all episodes of a task share."""

    config: EpisodeConfig
    chat: ChatFormat
    tools: Sequence[Tool]
    environment: EnvironmentSpec | None

    @cached_property
    def concurrency_limit(self) -> asyncio.Semaphore:
        return asyncio.Semaphore(self.config.concurrency)

    @property
    def max_added_prompt_tokens(self) -> int:
        """The maximum number of tokens that an environment's `reset` can add to a prompt."""
        return max_reset_tokens(self.config) if self.environment else 0

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        """Start what the episodes need on the running event loop, and stop it on exit."""
        async with open_tools(self.tools):
            yield

    async def run_episode(self, generate: GenerateFn, prompt: Prompt, request: GenerationRequest) -> Trajectory:
        async with self.concurrency_limit:
            runner = EpisodeRunner(self.config, self.chat, self.tools, self.environment, generate, prompt, request)
            return await runner.run()


async def run_episodes(
    generate: GenerateFn, setup: EpisodeSetup | None, prompt: Prompt, request: GenerationRequest
) -> list[Trajectory]:
    """Return one episode for each sample of the request, or single-turn completions if `setup` is None.

    The episodes run concurrently, and none waits for another's turns.
    """
    if setup is None:
        return await generate(request)
    episode_requests = [
        replace(request, num_samples=1, first_sample=0, seed_key=(*request.seed_key, sample_index))
        for sample_index in request.sample_indices
    ]
    return await gather(setup.run_episode(generate, prompt, episode_request) for episode_request in episode_requests)
