"""An agent's conversation with the model, as a tree of turns that keeps the tokens exactly as they were sampled.

The client sends its whole history as text with each request. Rendering and tokenizing that again would give other
tokens than the model has sampled. So the history is matched against the earlier turns, whose tokens are reused, and
only the messages after the last matching turn are rendered. A history that matches up to an earlier turn, or not at
all, starts a new branch. That is a fork.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from rollgrove.data.images.markers import with_plain_markers
from rollgrove.episodes.agents.matching import is_echo, is_empty, is_same_message, likeness
from rollgrove.episodes.endpoint.replies import Reply
from rollgrove.episodes.sequences import append_observation, append_turn
from rollgrove.types import Episode, Message, Trajectory
from rollgrove.utils.images import PromptImages


@dataclass(eq=False)
class Turn:
    """A reply that the agent has received, with what came between it and the reply before it."""

    parent: "Turn | None"
    messages: list[Message]
    """The client's messages after the parent's reply. Without a parent, they are the opening messages."""
    input_tokens: list[int]
    """The tokens between the parent's sampled tokens and this turn's."""
    sampled: Trajectory
    reply: Reply
    stop: tuple[str, ...]
    """The stop strings of the request."""
    images: PromptImages = ()
    """All images in the sequence that ends with this turn."""
    children: list["Turn"] = field(default_factory=list)
    is_continued: bool = False
    """Whether a request has gone on from this turn. That request may still be open."""

    def forms(self) -> Iterator[tuple[list[Message], Reply]]:
        """Yield the ways in which a client may repeat this turn. It may join a prefill and its reply in one message."""
        yield self.messages, self.reply
        if self.messages and self.messages[-1]["role"] == "assistant" and "tool_calls" not in self.messages[-1]:
            *inputs, prefill = self.messages
            yield inputs, replace(self.reply, content=prefill["content"] + self.reply.content)

    def path(self) -> list["Turn"]:
        """Return the turns from the opening one to this one."""
        turns = [self]
        while turns[-1].parent:
            turns.append(turns[-1].parent)
        return turns[::-1]

    def all_tokens(self) -> list[int]:
        """Return the sequence that ends with this turn's sampled tokens."""
        tokens: list[int] = []
        for turn in self.path():
            tokens += turn.input_tokens
            tokens += turn.sampled.tokens
        return tokens


class Conversation:
    """All turns of one episode."""

    def __init__(self) -> None:
        self.turns: list[Turn] = []
        """In the order in which the agent has received them."""
        # The tools are a part of the prompt, so a request with other tools continues none of these turns.
        self._opening_turns: dict[str, list[Turn]] = {}

    def add(self, turn: Turn, tools_key: str) -> None:
        self.turns.append(turn)
        siblings = turn.parent.children if turn.parent else self._opening_turns.setdefault(tools_key, [])
        siblings.append(turn)

    def continue_from(self, messages: Sequence[Message], tools_key: str) -> tuple[Turn | None, list[Message]]:
        """Return the last turn that `messages` repeat, if there is one, and the messages that come after it."""
        parent = None
        num_repeated = 0
        best_rank = (0, 0, False)
        for turn, end, total_likeness in self._matches(messages, tools_key):
            # Of equal replies, such as those of parallel calls, one that nothing has continued yet is preferred.
            rank = (end, total_likeness, not turn.is_continued)
            if rank > best_rank:
                parent = turn
                num_repeated = end
                best_rank = rank
        if parent:
            parent.is_continued = True
        return parent, list(messages[num_repeated:])

    def _matches(self, messages: Sequence[Message], tools_key: str) -> Iterator[tuple[Turn, int, int]]:
        """Yield each turn whose path `messages` begin with, the number of those messages, and their `likeness`."""
        candidates = [(turn, 0, 0) for turn in self._opening_turns.get(tools_key, ())]
        while candidates:
            turn, start, total_likeness = candidates.pop()
            for inputs, reply in turn.forms():
                end = start + len(inputs)
                if end >= len(messages) or not all(map(is_same_message, inputs, messages[start:end])):
                    continue
                if is_echo(reply, turn.stop, messages[end]):
                    total_likeness += likeness(reply, messages[end])
                    end += 1
                elif not is_empty(reply) or messages[end]["role"] == "assistant":
                    continue
                yield turn, end, total_likeness
                candidates += [(child, end, total_likeness) for child in turn.children]
                break

    def trajectory(self) -> Trajectory:
        """Return the branch with the last reply. Its `episode.forks` are the other branches."""
        *other_ends, last_turn = [turn for turn in self.turns if not turn.children]
        trained: set[Turn] = set()
        trajectory = _branch(last_turn, trained)
        assert trajectory.episode is not None
        trajectory.episode.forks = [_branch(turn, trained) for turn in other_ends]
        return trajectory


def _branch(last_turn: Turn, trained: set[Turn]) -> Trajectory:
    """Return the sequence that ends with `last_turn`. It trains the turns that are not in `trained`, and adds them."""
    path = last_turn.path()
    episode = Episode(
        path[0].input_tokens, messages_after_reset=_as_saved(path[0]), by_agent=True, images=last_turn.images
    )
    branch = Trajectory(episode=episode)
    for turn in path:
        if turn.parent:
            append_observation(branch, turn.input_tokens)
            episode.turns += _as_saved(turn)
        append_turn(branch, turn.sampled, is_trained=turn not in trained)
    trained.update(path)
    return branch


def _as_saved(turn: Turn) -> list[Message]:
    """Return the messages before a turn with `<image>` for each image, as a row's messages have it."""
    if not turn.images:
        return turn.messages
    return [message | {"content": with_plain_markers(message["content"])} for message in turn.messages]
