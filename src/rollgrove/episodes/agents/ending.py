"""Deciding how an agent's episode has ended: scored, penalized or failed. A failed episode never gets a reward."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rollgrove.episodes.agents.calling import AgentOutcome
from rollgrove.episodes.agents.conversation import Conversation
from rollgrove.episodes.agents.exceptions import reward_for
from rollgrove.episodes.agents.limits import Limit
from rollgrove.episodes.step_results import is_finite_number
from rollgrove.rewards.outcomes import user_traceback
from rollgrove.types import Episode, Prompt, Trajectory
from rollgrove.utils.text import excerpt, tail

_MAX_TRACEBACK_CHARACTERS = 1500


@dataclass(frozen=True)
class EndingRules:
    exception_rewards: Mapping[str, float]
    timeout_s: float
    needs_reward: bool
    """Whether the agent's own reward is the only one."""

    def finish(
        self, prompt: Prompt, conversation: Conversation, outcome: AgentOutcome | None, limit: Limit | None
    ) -> Trajectory:
        """Return the episode. `outcome` is None after a timeout, and `limit` is the limit that it has reached."""
        trajectory = _trajectory_with_counts(prompt, conversation)
        episode = trajectory.episode
        assert episode is not None
        failure: str | None
        if not conversation.turns:
            failure = self._describe_failure(outcome) or (
                "it returned without a reply from the model. Pass base_url and api_key to its OpenAI client, and "
                "don't let it hide that client's errors."
            )
        elif outcome and not outcome.error:
            failure = self._take_result(outcome.result, trajectory, episode, has_reached_limit=limit is not None)
        else:
            if outcome and outcome.error:
                episode.exception_reward = reward_for(outcome.error, self.exception_rewards)
            is_models_fault = limit is not None or episode.exception_reward is not None
            failure = None if is_models_fault else self._describe_failure(outcome)

        trajectory.finish_reason = limit or trajectory.finish_reason
        if failure:
            trajectory.finish_reason = "error"
            episode.error = f"The agent failed: {failure}"
        return trajectory

    def _describe_failure(self, outcome: AgentOutcome | None) -> str | None:
        if outcome is None:
            return f"it neither called the model nor returned for {self.timeout_s:g} s (episode.timeout_s)"
        return tail(user_traceback(outcome.error), _MAX_TRACEBACK_CHARACTERS) if outcome.error else None

    def _take_result(
        self, result: Any, trajectory: Trajectory, episode: Episode, *, has_reached_limit: bool
    ) -> str | None:
        """Put what the agent has returned into the episode. Return the failure, if it is unusable."""
        if is_finite_number(result):
            episode.reward = float(result)
            return None
        if not isinstance(result, str | None):
            return f"it returned {excerpt(result)}. Return a finite reward, a final text, or None."
        if self.needs_reward and not has_reached_limit:
            return (
                f"it returned {excerpt(result, 60)}, but no reward. Return a number, or set reward.functions to score "
                "its text."
            )
        if result is not None and result != trajectory.text:
            trajectory.text = result
            if trajectory.parts:
                trajectory.parts = trajectory.parts._replace(response=result, is_unfinished=False)
        return None


def _trajectory_with_counts(prompt: Prompt, conversation: Conversation) -> Trajectory:
    if not conversation.turns:
        return Trajectory(episode=Episode(prompt.tokens, by_agent=True, images=prompt.images))
    trajectory = conversation.trajectory()
    episode = trajectory.episode
    assert episode is not None
    replies = [turn.reply for turn in conversation.turns]
    episode.num_turns = len(replies)
    episode.tool_errors = sum(reply.num_malformed_calls for reply in replies)
    episode.tool_calls = episode.tool_errors + sum(len(reply.tool_calls) for reply in replies)
    return trajectory
