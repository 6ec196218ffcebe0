"""Extending an episode's token sequence, by a sampled turn or by the tokens between two turns."""

from rollgrove.types import Trajectory


def append_turn(trajectory: Trajectory, turn: Trajectory, *, is_trained: bool = True) -> None:
    """Add an assistant turn to an episode. Its text and its finish reason become the episode's."""
    episode = trajectory.episode
    assert episode is not None
    trajectory.tokens += turn.tokens
    trajectory.logprobs += turn.logprobs
    trajectory.loss_mask += turn.loss_mask if is_trained else [False] * len(turn.tokens)
    trajectory.versions += turn.versions
    trajectory.routing += turn.routing
    trajectory.text = turn.text
    trajectory.parts = turn.parts
    trajectory.finish_reason = turn.finish_reason
    if turn.parts:
        episode.turn_parts[len(episode.turns)] = turn.parts
    episode.turns.append({"role": "assistant", "content": turn.text})


def append_observation(trajectory: Trajectory, tokens: list[int]) -> None:
    """Add the tokens that follow a turn. They are masked out of the loss."""
    trajectory.tokens += tokens
    trajectory.logprobs += [0.0] * len(tokens)
    trajectory.loss_mask += [False] * len(tokens)
    trajectory.versions += trajectory.versions[-1:] * len(tokens)
