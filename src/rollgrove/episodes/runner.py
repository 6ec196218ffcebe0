"""An episode is a log of tokens that only grows: what the model sampled, and between its turns what it was told."""

import asyncio
import contextlib
import copy
import json
import math
import numbers
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from rollgrove.config.schema import EpisodeConfig
from rollgrove.data.cells import BadRow
from rollgrove.episodes.calling import ToolCaller
from rollgrove.episodes.chat_format import ChatFormat
from rollgrove.episodes.loading import Environment
from rollgrove.episodes.tools import Tool, ToolCall, parse_tool_calls
from rollgrove.rewards.outcomes import CallFailure
from rollgrove.types import Episode, GenerationRequest, Message, Prompt, Trajectory
from rollgrove.utils.runtime import gather
from rollgrove.utils.text import error_summary, excerpt

Generate = Callable[[GenerationRequest], Awaitable[list[Trajectory]]]

# Text can come to more tokens in its template than alone.
_TEMPLATE_SLACK = 16


class _Broken(Exception):
    """The environment has failed, so the episode says nothing about the model."""


@dataclass(frozen=True)
class EpisodeSetup:
    config: EpisodeConfig
    chat: ChatFormat
    tools: Sequence[Tool]
    environment: Environment | None

    @cached_property
    def room(self) -> asyncio.Semaphore:
        return asyncio.Semaphore(self.config.concurrency)

    @property
    def added_to_prompt(self) -> int:
        """The most tokens that an environment's `reset` can add."""
        return self.config.max_observation_tokens + _TEMPLATE_SLACK if self.environment else 0


async def run_episodes(
    generate: Generate, episodes: EpisodeSetup | None, prompt: Prompt, request: GenerationRequest
) -> list[Trajectory]:
    """Every episode goes at its own pace."""
    if episodes is None:
        return await generate(request)
    requests = (
        replace(request, num_samples=1, first_sample=0, seed_key=(*request.seed_key, n)) for n in request.sample_indices
    )
    return await gather(_EpisodeRunner(episodes, generate, prompt, each).run() for each in requests)


class _EpisodeRunner:
    def __init__(self, episodes: EpisodeSetup, generate: Generate, prompt: Prompt, request: GenerationRequest) -> None:
        self._episodes, self._generate, self._prompt, self._request = episodes, generate, prompt, request
        self._config, self._chat = episodes.config, episodes.chat
        self._episode = Episode(prompt.tokens)
        self._log = Trajectory(episode=self._episode)
        self._caller = ToolCaller(self._config.timeout_s)

    async def run(self) -> Trajectory:
        async with self._episodes.room:
            return await self._play()

    async def _play(self) -> Trajectory:
        with self._caller:
            try:
                await self._reset()
                await self._take_turns()
            except _Broken as error:
                self._log.finish_reason, self._episode.error = "error", f"The environment failed: {error}"
            finally:
                with contextlib.suppress(Exception):  # the episode itself is over, and sound or not as it was
                    if hasattr(self._episode.environment, "close"):
                        await self._caller(self._episode.environment.close)
        return self._log

    async def _reset(self) -> None:
        if (environment := self._episodes.environment) is None:
            return
        prompt = self._prompt
        offered = copy.deepcopy({"prompt": prompt.text, "answer": prompt.answer, "row": prompt.row})
        self._episode.environment = await self._ask(environment.make, **copy.deepcopy(dict(environment.kwargs)))
        opening = await self._ask(
            self._episode.environment.reset, **{name: offered[name] for name in environment.taken}
        )
        if not isinstance(opening, str | list | None):
            raise _Broken(
                f"reset returned {excerpt(opening)}. Return text to add to the prompt, messages to replace it, or None."
            )
        if opening:
            try:
                self._episode.prompt = self._chat.opening(prompt.messages, opening, self._config.max_observation_tokens)
            except BadRow as problem:
                raise _Broken(f"what reset returned {problem}") from None
            if len(self._episode.prompt) > len(prompt.tokens) + self._episodes.added_to_prompt:
                raise _Broken(
                    "reset adds more than episode.max_observation_tokens to the prompt, or adds to one that was cut. "
                    "Raise that limit, or set data.overlong=drop."
                )

    async def _take_turns(self) -> None:
        log, request, computed = self._log, self._request, 0
        budget = request.sampling.max_new_tokens
        for turn in range(self._config.max_turns):
            limit = min(budget - len(log.tokens), self._config.max_turn_tokens or budget)
            tokens, sampling = [*self._episode.prompt, *log.tokens], replace(request.sampling, max_new_tokens=limit)
            (completion,) = await self._generate(
                GenerationRequest(tokens, 1, sampling, (*request.seed_key, turn), previous_turn_tokens=computed)
            )
            self._append(completion)
            log.text, log.finish_reason = completion.text, completion.finish_reason
            self._episode.turns.append({"role": "assistant", "content": completion.text})
            if completion.finish_reason == "length":
                return
            calls, last = (
                parse_tool_calls(completion.text, [tool.name for tool in self._episodes.tools]),
                turn + 1 == self._config.max_turns,
            )
            answers = (
                [] if calls and last else await self._use_tools(calls) if calls else await self._step(completion.text)
            )
            if last and (calls or answers):
                log.finish_reason = "turns"
            if last or not answers:
                return
            told, computed = (
                self._chat.between(completion.tokens[-1], answers),
                len(tokens) + len(completion.tokens) - 1,
            )
            if len(log.tokens) + len(told) >= budget:
                log.finish_reason = "length"
                return
            self._append(
                Trajectory(told, [0.0] * len(told), [False] * len(told), [completion.versions[-1]] * len(told))
            )
            self._episode.turns += answers

    def _append(self, part: Trajectory) -> None:
        log = self._log
        log.tokens += part.tokens
        log.logprobs += part.logprobs
        log.loss_mask += part.loss_mask
        log.versions += part.versions

    async def _step(self, completion: str) -> list[Message]:
        if self._episode.environment is None:
            return []
        result = await self._ask(self._episode.environment.step, completion)
        observation, reward = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
        finite = reward is None or (isinstance(reward, numbers.Real) and math.isfinite(reward))
        if not (isinstance(observation, str | None) and finite):
            raise _Broken(
                f"step returned {excerpt(result)}. Return the next message or None to end, or a pair of that and a "
                "finite reward."
            )
        if reward is not None:
            self._episode.reward = (self._episode.reward or 0.0) + float(reward)
        return [] if observation is None else [{"role": "user", "content": self._bounded(observation)}]

    async def _ask(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return await self._caller(method, *args, **kwargs)
        except Exception as error:
            raise _Broken(CallFailure.of(error).error[-1500:]) from error

    async def _use_tools(self, calls: Sequence[ToolCall]) -> list[Message]:
        self._episode.tool_calls += len(calls)
        results = await asyncio.gather(*map(self._use_tool, calls))
        return [
            {"role": "tool", "name": call.name if self._tool(call) else "error", "content": self._bounded(result)}
            for call, result in zip(calls, results, strict=True)
        ]

    async def _use_tool(self, call: ToolCall) -> str:
        """A failure is the model's to read, and to recover from."""
        try:
            if (tool := self._tool(call)) is None:
                known = ", ".join(tool.name for tool in self._episodes.tools)
                raise ValueError(call.problem or f"there is no tool {excerpt(call.name, 60)}. The tools are {known}")
            with ToolCaller(self._config.timeout_s) as caller:
                result = await caller(tool.function, **tool.arguments(call))
            return result if isinstance(result, str) else json.dumps(result, default=str, ensure_ascii=False)
        except Exception as error:
            self._episode.tool_errors += 1
            return error_summary(error)

    def _tool(self, call: ToolCall) -> Tool | None:
        return next((tool for tool in self._episodes.tools if tool.name == call.name), None)

    def _bounded(self, text: str) -> str:
        return self._chat.bounded(text, self._config.max_observation_tokens)
