"""Checking a task's agent against its model, its rewards and its data."""

from collections.abc import Sequence

from rollgrove.config import Config
from rollgrove.data.rendering import PromptRenderer
from rollgrove.episodes.agents.loading import Agent
from rollgrove.episodes.agents.runner import AgentRunner
from rollgrove.episodes.chat_format import ChatFormat
from rollgrove.episodes.endpoint.images import ImageInput
from rollgrove.episodes.setup import EpisodeSetup
from rollgrove.errors import InputError
from rollgrove.model.loading.source import ModelSource
from rollgrove.preflight.data_sources import AddNotice
from rollgrove.rewards.functions import LoadedFunction
from rollgrove.types import Prompt

# The room for an agent's instructions, tools and tool results, unless `episode.max_context_tokens` is set.
_DEFAULT_AGENT_TOKENS = 4096
_DUMMY_TOOL = {
    "type": "function",
    "function": {"name": "search", "description": "Search.", "parameters": {"type": "object", "properties": {}}},
}


def set_up_agent(
    agent: Agent,
    config: Config,
    rewards: Sequence[LoadedFunction],
    model_source: ModelSource,
    renderer: PromptRenderer,
    add_notice: AddNotice,
    image_input: ImageInput | None = None,
) -> EpisodeSetup:
    if not renderer.uses_chat_template:
        raise InputError(
            f"episode.agent is set, but {renderer.no_template_reason}, which an agent's messages need. Use a chat "
            "model."
        )
    chat_format = ChatFormat(model_source, renderer)
    chat_format.check([])
    try:
        chat_format.for_tools([_DUMMY_TOOL])
    except InputError as error:
        add_notice(f"a request of the agent that has tools will be refused: {error}")

    if any("environment" in reward.parameters.inputs for reward in rewards):
        raise InputError(
            "a reward function has a parameter environment, but an agent has no environment object. Let the agent "
            "return its reward, which a reward function gets as environment_reward."
        )
    runner = AgentRunner(
        agent,
        config.episode,
        _max_context_tokens(config, model_source.context_length),
        uses_reward=any("environment_reward" in reward.parameters.inputs for reward in rewards),
        needs_reward=[entry.function for entry in config.reward.functions] == ["environment"],
        image_input=image_input,
    )
    return EpisodeSetup(config.episode, chat_format, tools=(), environment=None, agent_runner=runner)


def unseen_prompt_notices(agent: Agent, prompt: Prompt) -> list[str]:
    """Say so if the prompt has messages that don't reach the agent."""
    if len(prompt.messages) > 1 and agent.inputs.isdisjoint({"messages", "row"}):
        return [
            f"the first prompt has {len(prompt.messages)} messages, but the parameter prompt of the agent {agent.name} "
            "gets only the last user message. For all of them, give it a parameter messages."
        ]
    return []


def agent_lengths(max_context_tokens: int, max_new_tokens: int, longest_prompt: int) -> tuple[int, int]:
    """Return the lengths of a prompt and a completion that together take as much memory as the agent's context."""
    if longest_prompt >= max_context_tokens:
        raise InputError(
            f"the longest prompt has {longest_prompt:,} tokens, but the agent's conversation may have only "
            f"{max_context_tokens:,}. Raise episode.max_context_tokens, or lower data.max_prompt_tokens."
        )
    longest_reply = min(max_new_tokens, max_context_tokens - 1)
    return max_context_tokens - longest_reply, longest_reply


def _max_context_tokens(config: Config, model_positions: int | None) -> int:
    """Return the value of `episode.max_context_tokens`, or its default."""
    limit = config.episode.max_context_tokens
    if limit is None:
        limit = config.data.max_prompt_tokens + config.rollout.max_new_tokens + _DEFAULT_AGENT_TOKENS
        return min(limit, model_positions or limit)
    if model_positions and limit > model_positions:
        raise InputError(
            f"episode.max_context_tokens is {limit:,}, but the model has only {model_positions:,} positions. Lower it, "
            "or leave it out."
        )
    return limit
