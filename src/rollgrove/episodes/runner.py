"""Run one multi-turn episode: sample an assistant turn, pass it to the tools or the environment, and repeat.

An episode's token sequence is append-only. It holds the tokens that the model sampled, and between them the
observations (tool results or environment messages), which are masked out of the loss.
"""

import copy
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any

from rollgrove.config.rollout import EpisodeConfig
from rollgrove.data.cells import BadRow
from rollgrove.episodes.calling import EpisodeTools, ToolCaller
from rollgrove.episodes.chat_format import ChatFormat
from rollgrove.episodes.loading import EnvironmentSpec
from rollgrove.episodes.sequences import append_observation, append_turn
from rollgrove.episodes.step_results import read_step_result
from rollgrove.episodes.tools import ConnectionLost, ServerFailure, Tool, ToolCall, error_text
from rollgrove.rewards.outcomes import CallFailure
from rollgrove.types import Episode, GenerationRequest, Message, Prompt, Trajectory
from rollgrove.utils.text import error_summary, excerpt, tail

logger = logging.getLogger(__name__)

GenerateFn = Callable[[GenerationRequest], Awaitable[list[Trajectory]]]

SERVER_FAILURE_PREFIX = "A tool's server failed: "

# A text can have more tokens inside the chat template than on its own.
_TEMPLATE_SLACK_TOKENS = 16
_MAX_TRACEBACK_CHARACTERS = 1500
# The part of a seed key that marks an episode's second attempt. No turn has this number.
_SECOND_ATTEMPT = 2**31


class _EnvironmentFailure(Exception):
    """A failure of the environment. The episode then says nothing about the model, and is not scored."""


def max_reset_tokens(config: EpisodeConfig) -> int:
    """Return the maximum number of tokens that an environment's `reset` can add to a prompt."""
    return config.max_observation_tokens + _TEMPLATE_SLACK_TOKENS


class EpisodeRunner:
    """The state of one episode while it runs."""

    def __init__(
        self,
        config: EpisodeConfig,
        chat_format: ChatFormat,
        tools: Sequence[Tool],
        environment: EnvironmentSpec | None,
        generate: GenerateFn,
        prompt: Prompt,
        request: GenerationRequest,
    ) -> None:
        self._config = config
        self._chat_format = chat_format.for_prompt(prompt)
        self._tool_list = tools
        self._environment_spec = environment
        self._generate = generate
        self._prompt = prompt
        self._request = request
        self._begin()

    def _begin(self) -> None:
        self._tools = EpisodeTools(self._config, self._tool_list, self._prompt.row)
        self._episode = Episode(self._prompt.tokens, images=self._prompt.images)
        self._trajectory = Trajectory(episode=self._episode)
        self._environment_caller = ToolCaller(self._config.timeout_s)

    async def run(self) -> Trajectory:
        """Run the episode. If it loses a tool's server, run it once more.

        One crash of a server reaches all running episodes, which would be enough to stop the run. The second attempt
        has another random stream, since the first may have written the call that made the server crash.
        """
        failure = await self._attempt()
        if isinstance(failure, ConnectionLost):
            logger.info("an episode of row %s starts again, since %s", self._prompt.row_index, failure)
            self._request = replace(self._request, seed_key=(*self._request.seed_key, _SECOND_ATTEMPT))
            self._begin()
            await self._attempt()
        logger.debug(
            "an episode of row %s ended after %s messages, with finish reason %s",
            self._prompt.row_index,
            len(self._episode.turns),
            self._trajectory.finish_reason,
        )
        return self._trajectory

    async def _attempt(self) -> Exception | None:
        """Fill the trajectory. Return the failure that has ended the episode, if any."""
        with self._environment_caller:
            try:
                await self._reset_environment()
                await self._run_turns()
            except (_EnvironmentFailure, ServerFailure) as failure:
                prefix = SERVER_FAILURE_PREFIX if isinstance(failure, ServerFailure) else "The environment failed: "
                self._trajectory.finish_reason = "error"
                self._episode.error = f"{prefix}{failure}"
                return failure
            finally:
                await self._close_environment()
        return None

    async def _reset_environment(self) -> None:
        """Create the environment if the run has one, call its `reset`, and apply the result to the prompt."""
        spec = self._environment_spec
        if spec is None:
            return
        prompt = self._prompt
        inputs = copy.deepcopy({"prompt": prompt.text, "answer": prompt.answer, "row": prompt.row})
        environment = await self._call_environment(spec.environment_class, **copy.deepcopy(dict(spec.kwargs)))
        self._episode.environment = environment
        result = await self._call_environment(environment.reset, **{name: inputs[name] for name in spec.reset_inputs})
        if not isinstance(result, str | list | None):
            raise _EnvironmentFailure(
                f"reset returned {excerpt(result)}. Return text to add to the prompt, messages to replace it, or None."
            )
        if not result:
            return

        max_tokens = self._config.max_observation_tokens
        if isinstance(result, str):
            self._count_truncation(result)
        try:
            opening = self._chat_format.prompt_after_reset(prompt.messages, result, max_tokens)
        except BadRow as error:
            raise _EnvironmentFailure(f"the prompt that reset returned {error}") from None
        messages, self._episode.prompt, self._episode.images = opening
        self._episode.messages_after_reset = [dict(message) for message in messages]  # the environment may reuse them
        if len(self._episode.prompt) > len(prompt.tokens) + max_reset_tokens(self._config):
            raise _EnvironmentFailure(
                f"reset adds more than episode.max_observation_tokens ({max_tokens}) to the prompt, or adds to a "
                "prompt that was truncated. Raise that limit, or set data.overlong=drop."
            )

    async def _close_environment(self) -> None:
        if not hasattr(self._episode.environment, "close"):
            return
        try:
            await self._environment_caller(self._episode.environment.close)
        except Exception as error:  # the episode is over, and an error here doesn't change its result
            logger.info("the environment's close method failed: %s", error_summary(error))

    async def _run_turns(self) -> None:
        """Alternate assistant turns and observations, until there is no observation or a limit is reached."""
        trajectory = self._trajectory
        num_cached_tokens = 0
        for turn in range(self._config.max_turns):
            context = [*self._episode.prompt, *trajectory.tokens]
            completion = await self._sample_turn(context, turn, num_cached_tokens)
            if completion.finish_reason == "length":
                return

            is_last_turn = turn + 1 == self._config.max_turns
            tool_calls = self._chat_format.tool_calls(context, completion)
            if tool_calls and is_last_turn:  # the model could not see the results, so the tools are not called
                trajectory.finish_reason = "turns"
                return
            if tool_calls:
                observations = await self._call_tools(tool_calls)
            else:
                observations = await self._step_environment(completion)
            if not observations:
                return
            if is_last_turn:
                trajectory.finish_reason = "turns"
                return

            # The last sampled token has not been through the model, so it is not in the KV cache.
            num_cached_tokens = len(self._episode.prompt) + len(trajectory.tokens) - 1
            tokens = self._chat_format.tokens_between_turns(completion.tokens, observations)
            if len(trajectory.tokens) + len(tokens) >= self._request.sampling.max_new_tokens:
                trajectory.finish_reason = "length"
                return
            append_observation(trajectory, tokens)
            self._episode.turns += observations

    async def _sample_turn(self, context: list[int], turn: int, num_cached_tokens: int) -> Trajectory:
        """Sample one assistant turn, append it to the episode, and return it."""
        trajectory = self._trajectory
        episode_limit = self._request.sampling.max_new_tokens
        turn_limit = min(episode_limit - len(trajectory.tokens), self._config.max_turn_tokens or episode_limit)
        request = GenerationRequest(
            tokens=context,
            num_samples=1,
            sampling=replace(self._request.sampling, max_new_tokens=turn_limit),
            seed_key=(*self._request.seed_key, turn),
            previous_turn_tokens=num_cached_tokens,
            images=self._episode.images,
        )
        (completion,) = await self._generate(request)
        append_turn(trajectory, completion)
        return completion

    async def _step_environment(self, completion: Trajectory) -> list[Message]:
        """Pass an assistant turn to the environment. Return its next messages, or none to end the episode."""
        spec = self._environment_spec
        if spec is None:
            return []
        parts = {"reasoning": completion.reasoning, "response": completion.response}
        inputs = {name: parts[name] for name in spec.step_inputs}
        result = await self._call_environment(self._episode.environment.step, completion.text, **inputs)
        try:
            messages, reward = read_step_result(result)
        except ValueError as error:
            raise _EnvironmentFailure(str(error)) from None
        if reward is not None:
            self._episode.reward = (self._episode.reward or 0.0) + reward
        messages = [{key: self._sanitize_value(key, text) for key, text in message.items()} for message in messages]
        self._check_can_render(completion, messages)
        return messages

    def _sanitize_value(self, key: str, text: str) -> str:
        return text if key == "role" else self._sanitize(text)

    def _check_can_render(self, completion: Trajectory, messages: list[Message]) -> None:
        """Fail if the chat template refuses an environment's messages, or leaves one out, as many do for some roles."""
        if [message["role"] for message in messages] in ([], ["user"]):  # this was checked before the run
            return
        roles = ", ".join(message["role"] for message in messages)
        try:
            tokens = self._chat_format.tokens_between_turns(completion.tokens, messages)
            for index, message in enumerate(messages):
                changed = [*messages[:index], message | {"content": f"0{message['content']}"}, *messages[index + 1 :]]
                if self._chat_format.tokens_between_turns(completion.tokens, changed) == tokens:
                    raise BadRow(f"loses message {index + 1} when it is rendered")
        except BadRow as error:
            raise _EnvironmentFailure(
                f"step returned messages with the roles {roles}, but such a conversation {str(error).rstrip('.')}. "
                "Return one user message."
            ) from None

    async def _call_environment(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return await self._environment_caller(method, *args, **kwargs)
        except Exception as error:
            raise _EnvironmentFailure(
                tail(CallFailure.from_exception(error).error, _MAX_TRACEBACK_CHARACTERS)
            ) from error

    async def _call_tools(self, calls: Sequence[ToolCall]) -> list[Message]:
        """Make the tool calls of one turn, and return a tool message for each.

        They run in order, since a call may read what the one before it has written.
        """
        self._episode.tool_calls += len(calls)
        messages = []
        for call in calls:
            result = await self._call_tool(call)
            name = call.name if call.name in self._tools.by_name else "error"
            messages.append({"role": "tool", "name": name, "content": self._sanitize(result)})
        return messages

    async def _call_tool(self, call: ToolCall) -> str:
        """Return the tool's result as text. If the call fails, return the error, so that the model can recover."""
        try:
            return await self._tools.call(call)
        except ServerFailure:
            raise
        except Exception as error:
            self._episode.tool_errors += 1
            return error_text(error)

    def _sanitize(self, text: str) -> str:
        sanitized = self._chat_format.sanitize(text, self._config.max_observation_tokens)
        if sanitized != text:
            self._count_truncation(text)
        return sanitized

    def _count_truncation(self, observation: str) -> None:
        if not self._chat_format.fits(observation, self._config.max_observation_tokens):
            self._episode.truncated_observations += 1
