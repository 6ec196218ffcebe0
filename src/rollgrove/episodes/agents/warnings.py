"""The warnings about what an agent does. Each is given once in a run."""

import logging
from collections.abc import Callable

from rollgrove.episodes.endpoint.requests import ChatRequest
from rollgrove.types import SamplingParams
from rollgrove.utils.text import excerpt

logger = logging.getLogger(__name__)


class AgentWarnings:
    def __init__(self) -> None:
        self.warn: Callable[[str], None] = logger.warning
        self._topics: set[str] = set()

    def check_request(self, request: ChatRequest, run_sampling: SamplingParams) -> None:
        """Warn about the settings of a request that are not followed."""
        others = [
            f"{name}={value}"
            for name, value in request.sampling.items()
            if name == "seed" or value != getattr(run_sampling, name)
        ]
        if others:
            self._warn_once(
                "sampling",
                f"the agent asks for {', '.join(others)}, but its replies are sampled with the run's settings, since "
                "training depends on them. To change those, set rollout.temperature, top_p and top_k, or the same keys "
                "of eval.",
            )
        for name in request.unsupported:
            advice = " Set data.chat_template_kwargs." if name == "chat_template_kwargs" else ""
            self._warn_once(
                f"field {name}", f"the agent's requests have {excerpt(name, 60)}, which has no effect here.{advice}"
            )

    def unused_reward(self) -> None:
        self._warn_once(
            "reward", "the reward that the agent returns is not used. To use it, add environment to reward.functions."
        )

    def blocked_loop(self) -> None:
        self._warn_once(
            "loop",
            "an async agent has blocked the event loop for longer than episode.timeout_s, which stops the other "
            "episodes that had begun. Move its blocking calls to asyncio.to_thread, or make it a sync function.",
        )

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            self.warn(message)
