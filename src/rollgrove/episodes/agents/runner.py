"""Running the episodes of a task's agent. Each gets an API key of its own, which works until the episode ends."""

import asyncio
import contextlib
import copy
import logging
import secrets
from collections.abc import AsyncIterator, Callable
from typing import Any

from rollgrove.config.rollout import EpisodeConfig
from rollgrove.episodes.agents.calling import AgentCaller, AgentOutcome
from rollgrove.episodes.agents.ending import EndingRules
from rollgrove.episodes.agents.idle_timer import IdleTimer
from rollgrove.episodes.agents.limits import EpisodeLimits
from rollgrove.episodes.agents.loading import Agent
from rollgrove.episodes.agents.process_setup import allow_open_files, bypassing_proxy
from rollgrove.episodes.agents.prompt_parts import prompt_arguments
from rollgrove.episodes.agents.session import EPISODE_IS_OVER, EpisodeSession
from rollgrove.episodes.agents.warnings import AgentWarnings
from rollgrove.episodes.chat_format import ChatFormat
from rollgrove.episodes.endpoint.images import ImageInput
from rollgrove.episodes.endpoint.server import LOOPBACK, invalid_key, open_endpoint
from rollgrove.episodes.runner import GenerateFn
from rollgrove.types import GenerationRequest, Prompt, Trajectory

logger = logging.getLogger(__name__)

MODEL_NAME = "policy"
"""The agent's parameter `model`. Frameworks guess a provider and its limits from a name, so this one is neutral."""


class AgentRunner:
    """A task's agent, and the endpoint that it calls. `open` must be entered before an episode is run."""

    def __init__(
        self,
        agent: Agent,
        config: EpisodeConfig,
        max_context_tokens: int,
        *,
        uses_reward: bool,
        needs_reward: bool,
        image_input: ImageInput | None = None,
    ) -> None:
        """`uses_reward` says that a reward function reads the agent's own reward, and `needs_reward` that all do."""
        self.agent = agent
        self.max_context_tokens = max_context_tokens
        self._config = config
        self._uses_reward = uses_reward
        self._image_input = image_input
        self._ending = EndingRules(config.exception_rewards, config.timeout_s, needs_reward)
        self._warnings = AgentWarnings()
        self._caller = AgentCaller(agent.function, config.timeout_s, self._warnings.blocked_loop)
        self._sessions: dict[str, EpisodeSession] = {}
        self._base_url = ""

    @contextlib.asynccontextmanager
    async def open(self, warn: Callable[[str], None]) -> AsyncIterator[None]:
        self._warnings.warn = warn
        allow_open_files(self._config.concurrency)
        with bypassing_proxy():
            reads_images = self._image_input is not None
            async with open_endpoint(self._find_session, MODEL_NAME, reads_images=reads_images) as port:
                self._base_url = f"http://{LOOPBACK}:{port}/v1"
                logger.info("the agent's endpoint is %s", self._base_url)
                yield

    async def run(
        self, chat: ChatFormat, generate: GenerateFn, prompt: Prompt, request: GenerationRequest
    ) -> Trajectory:
        """Play one episode. Only a failure of the sampler is raised: the agent's own is in `episode.error`."""
        limits = EpisodeLimits(self._config, request.sampling.max_new_tokens, self.max_context_tokens)
        timer = IdleTimer(self._config.timeout_s)
        chat = chat.for_prompt(prompt)
        session = EpisodeSession(
            chat, generate, request, limits, timer, self._warnings.check_request, self._image_input
        )
        key = f"sk-{secrets.token_hex(24)}"
        self._sessions[key] = session
        try:
            outcome = await self._call_agent(self._arguments(prompt, key), session, timer)
        finally:
            del self._sessions[key]
            await session.close()
            timer.stop()

        trajectory = self._ending.finish(prompt, session.conversation, outcome, limits.reached)
        if trajectory.environment_reward is not None and not self._uses_reward:
            self._warnings.unused_reward()
        logger.debug(
            "an episode of row %s ended after %s replies in %s branches, with finish reason %s",
            prompt.row_index,
            len(session.conversation.turns),
            len(trajectory.branches),
            trajectory.finish_reason,
        )
        return trajectory

    def _find_session(self, key: str) -> EpisodeSession:
        if key not in self._sessions:
            raise invalid_key(EPISODE_IS_OVER)
        return self._sessions[key]

    def _arguments(self, prompt: Prompt, key: str) -> dict[str, Any]:
        values = {
            "base_url": self._base_url,
            "api_key": key,
            "model": MODEL_NAME,
            **prompt_arguments(prompt),
            "answer": prompt.answer,
            "row": prompt.row,
        }
        return copy.deepcopy({name: values[name] for name in self.agent.inputs} | dict(self.agent.kwargs))

    async def _call_agent(
        self, arguments: dict[str, Any], session: EpisodeSession, timer: IdleTimer
    ) -> AgentOutcome | None:
        """Return what the agent has returned or raised, or None if it has timed out."""
        call = asyncio.create_task(self._caller(arguments, on_start=timer.restart))
        endings: list[asyncio.Future[Any]] = [call, timer.expired, session.sampler_error]
        try:
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            if session.sampler_error.done():
                raise session.sampler_error.result()
            return call.result() if call.done() else None
        finally:
            call.cancel()
