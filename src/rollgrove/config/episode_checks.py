"""Checks that the keys of the `episode` section fit together, so that none is ignored."""

from collections.abc import Mapping, Sequence
from typing import Any

from rollgrove.config.rollout import EPISODE_SOURCES, EpisodeConfig

_AGENT_KEYS = ("max_context_tokens", "exception_rewards")
# An agent calls its own tools, and decides how much of their results the model sees.
_BUILT_IN_LOOP_KEYS = ("max_observation_tokens",)


def has_effect(key: str, episode: Mapping[str, Any]) -> bool:
    """Return whether a key has an effect in a task that has this `episode` section."""
    if not any(episode.get(source) for source in EPISODE_SOURCES):
        return False
    return key not in (_BUILT_IN_LOOP_KEYS if episode.get("agent") else _AGENT_KEYS)


def check_episode(episode: EpisodeConfig, task_episodes: Sequence[Mapping[str, Any]]) -> None:
    """Raise ValueError for a key without effect. With tasks, the top level may have limits for just some of them."""
    other_sources = [key for key in EPISODE_SOURCES if key != "agent" and getattr(episode, key)]
    if episode.agent and other_sources:
        raise ValueError(
            f"episode.agent and episode.{other_sources[0]} are both set, but an agent runs its own loop and calls its "
            "own tools. Remove one of them."
        )

    merged = [dict(episode) | dict(task_episode) for task_episode in task_episodes or [{}]]
    defaults = type(episode)()
    for key, value in episode:
        if key in EPISODE_SOURCES or value == getattr(defaults, key) or any(has_effect(key, each) for each in merged):
            continue
        if key in _AGENT_KEYS:
            raise ValueError(f"episode.{key} is set, but there is no episode.agent. Remove it.")
        if any(each["agent"] for each in merged):
            raise ValueError(
                f"episode.{key} is set, but an agent decides itself what the model sees. Remove it. "
                "episode.max_context_tokens limits an agent's conversation."
            )
        raise ValueError(
            f"episode.{key} is set, but there are no episode.tools or episode.environment, and no episode.agent. "
            "Remove it."
        )
