"""What comes before a response, for the built-in rewards. The model's thinking is left out, as in a chat app."""

from collections.abc import Sequence

from rollgrove.types import Message, Prompt, Trajectory
from rollgrove.utils.thinking import response_of, response_start


def history_of(prompt: Prompt, trajectory: Trajectory) -> list[Message]:
    """Return all that came before the trajectory's last assistant turn: the prompt, and an episode's earlier turns."""
    episode = trajectory.episode
    if episode is None:
        return list(prompt.messages)

    history = list(episode.messages_after_reset or prompt.messages)
    if episode.by_agent and not any(prompt.text.strip() in message["content"] for message in history):
        return list(prompt.messages)  # The agent has rewritten its history, and a judge must see the question.
    assistant_turns = [index for index, turn in enumerate(episode.turns) if turn["role"] == "assistant"]
    for index, turn in enumerate(episode.turns[: max(assistant_turns, default=0)]):
        parts = episode.turn_parts.get(index)
        content = parts.response if parts else turn["content"]
        if index == 0 and _ends_with_prefill(history):
            content = response_start(history.pop()["content"]) + content
        history.append(turn | {"content": content})
    return history


def prefill_of(prompt: Prompt, trajectory: Trajectory) -> str:
    """Return the text with which the prompt has begun the trajectory's response, or "" if there is none."""
    history = history_of(prompt, trajectory)
    return response_start(history[-1]["content"]) if _ends_with_prefill(history) else ""


def _ends_with_prefill(messages: Sequence[Message]) -> bool:
    return bool(messages) and messages[-1]["role"] == "assistant"


def conversation_to_rate(
    history: Sequence[Message], completion: str, response: str | None, include_thinking: bool
) -> list[Message]:
    """Return `history` and the reply that follows it. If `history` ends with a prefill, that begins the reply.

    A run supplies `response`. In a direct call without one, it is found in the completion's text.
    """
    messages = list(history)
    prefill = ""
    if _ends_with_prefill(messages):
        prefill = messages.pop()["content"]

    if include_thinking:
        reply = prefill + completion
    elif response is None:
        reply = response_of(prefill + completion)
    else:
        reply = response_start(prefill) + response
    return [*messages, {"role": "assistant", "content": reply}]
