"""One vLLM server."""

import asyncio
import contextlib
import math
import os
import re
from collections.abc import Awaitable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import httpx
import numpy as np

from rollgrove.errors import RunError, WorkerLost
from rollgrove.rollout.requests import Detokenizer, RequestState, SampleState
from rollgrove.types import GenerationRequest, Trajectory
from rollgrove.utils.heartbeat import HeartbeatMonitor
from rollgrove.utils.supervisor import ManagedProcess
from rollgrove.utils.text import error_summary, excerpt

T = TypeVar("T")

_RETRY_SECONDS = (0.1, 1.0, 4.0)
_PROGRESS = re.compile(r"(?m)^vllm:(?:generation|prompt)_tokens_total\b.* ([\d.e+]+)$")
# A server may have taken other defaults from the model's files.
_NEUTRAL = {"min_p": 0.0, "repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}


def client_options(url: str) -> dict[str, Any]:
    key = os.environ.get("VLLM_API_KEY")
    return {
        "base_url": url.rstrip("/").removesuffix("/v1"),
        "headers": {"Authorization": f"Bearer {key}"} if key else {},
        "trust_env": False,  # a proxy for the internet would not reach it
    }


class VllmServer:
    def __init__(
        self,
        url: str,
        detokenizer: Detokenizer,
        timeout: float,
        process: ManagedProcess | None,
        *,
        on_gpu: bool,
        sleeps: bool,
    ) -> None:
        self._on_gpu = on_gpu  # on a CPU, a request with a seed crashes the engine once its prefill is chunked
        self.name = f"the vLLM server at {url}"
        self.tokens_generated = 0
        self._detokenizer, self._timeout, self._process, self._sleeps = detokenizer, timeout, process, sleeps
        limits = httpx.Limits(max_connections=None, keepalive_expiry=2)
        self._http = httpx.AsyncClient(**client_options(url), timeout=None, limits=limits)  # the watch keeps the time
        self._heartbeat_monitor = HeartbeatMonitor(self.name, self._heartbeat, timeout)
        self.model, self._priority, self._version, self._salt = "", 0, 0, ""
        self._running = 0
        self._open, self._idle = asyncio.Event(), asyncio.Event()
        self._idle.set()

    @property
    def lost(self) -> str | None:
        return self._heartbeat_monitor.lost

    async def connect(self, seconds: float) -> None:
        """Wait for it to come up. If it doesn't, it is lost."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not self.model and not (self._process and self._process.exit_status is not None):
                    with contextlib.suppress(httpx.HTTPError, ValueError, LookupError, TypeError):
                        self.model = (await self._http.get("/v1/models")).json()["data"][0]["id"]
                    await asyncio.sleep(0 if self.model else 0.5)
        if not self.model:
            self._gone(f"did not come up within {seconds:g} s")
            return
        self._heartbeat_monitor.start()
        with contextlib.suppress(WorkerLost):
            await self.wake()  # an earlier run may have been killed while it was asleep or paused
            await self.post("/resume")
            with contextlib.suppress(RunError):  # not every server takes priorities
                await self._within_time("a probe", self._complete({"prompt": [0], "max_tokens": 1, "priority": -1}))
                self._priority = -1
            await self._within_time("a probe", self._check_logprobs_mode())
            if not _PROGRESS.search(str(await self._within_time("/metrics", self._ask("GET", "/metrics")))):
                raise RunError(f"{self.name} counts no tokens, so a hang could not be seen. Drop --disable-log-stats.")

    async def generate(self, request: GenerationRequest) -> list[Trajectory]:
        while not self._open.is_set():
            await self._heartbeat_monitor.guard(self._open.wait())
        sampling, version, request_state = request.sampling, self._version, RequestState(request, self._detokenizer)
        choices = await self._complete(
            {
                "prompt": list(request.tokens),
                "n": request.num_samples,
                "max_tokens": sampling.max_new_tokens,
                "temperature": sampling.temperature,
                "top_p": sampling.top_p,
                "top_k": sampling.top_k or 0,
                "seed": int(np.random.default_rng((*request.seed_key, request.first_sample)).integers(2**62))
                if self._on_gpu
                else None,
                "stop": list(sampling.stop),
                "stop_token_ids": sorted(self._detokenizer.stop_ids),
                "cache_salt": self._salt,
                "priority": self._priority if request.high_priority else 0,
            }
        )
        with self._reading(choices):
            for sample, choice in zip(
                request_state.samples, sorted(choices, key=lambda choice: choice["index"]), strict=True
            ):
                self._replay(sample, choice, version)
        self.tokens_generated += sum(len(sample.trajectory.tokens) for sample in request_state.samples)
        return [sample.trajectory for sample in request_state.samples]

    async def sequence_logprobs(self, tokens: Sequence[int]) -> list[float]:
        """The log-probs of all but the first token, at temperature 1."""
        body = {"prompt": list(tokens), "max_tokens": 1, "prompt_logprobs": 0, "priority": self._priority}
        choices = await self._within_time("a probe", self._complete(body | {"cache_salt": os.urandom(8).hex()}))
        with self._reading(choices):
            places = zip(tokens[1:], choices[0]["prompt_logprobs"][1:], strict=True)
            return [float(place[str(token)]["logprob"]) for token, place in places]

    async def release_memory(self) -> None:
        if self._sleeps:  # which drops the KV cache, so running samples must finish first
            await self._heartbeat_monitor.guard(self._idle.wait())
            self._open.clear()
            await self.post("/sleep", params={"level": 1})

    async def wake(self) -> None:
        if await self._within_time("/is_sleeping", self._ask("GET", "/is_sleeping")) == {"is_sleeping": True}:
            await self.post("/wake_up")

    async def pause(self) -> None:
        """Running samples stand still, and keep their KV."""
        self._open.clear()
        await self.wake()
        await self.post("/pause", params={"mode": "keep", "clear_cache": "false"})

    def go_live(self, version: int) -> None:
        # The salt keeps new requests off all earlier KV. Resetting the prefix cache fails while any sample runs.
        self._version, self._salt = version, os.urandom(8).hex()
        self._open.set()

    async def post(self, route: str, **options: Any) -> Any:
        return await self._within_time(route, self._ask("POST", route, **options))

    async def load(self, route: str, body: dict[str, Any], folder: Path) -> None:
        """Have it read `folder`. If it can't and is still alive, a new server would do no better."""
        try:
            await self.post(route, json=body, retries=False)
        except WorkerLost:
            raise
        except RunError as error:
            await self._within_time("/health", self._ask("GET", "/health"))
            raise RunError(f"{error}. It must be able to read {folder}, under that very path.") from None

    async def _within_time(self, what: str, work: Awaitable[T]) -> T:
        """The watch sees only sampling, so all else has a deadline."""
        try:
            async with asyncio.timeout(self._timeout):
                return await work
        except TimeoutError:
            raise self._gone(f"is frozen: no answer to {what} for {self._timeout:g} s (cluster.timeout_s)") from None

    async def close(self) -> None:
        self._heartbeat_monitor.mark_lost("was closed")
        await self._http.aclose()
        if self._process is not None:
            await asyncio.to_thread(self._process.stop)

    def _replay(self, sample: SampleState, choice: dict[str, Any], version: int) -> None:
        """Our own rules end the reply and make its text, so that both engines mean the same."""
        sampling, trajectory = sample.request_state.request.sampling, sample.trajectory
        exact = sampling.top_p == 1 and not sampling.top_k  # or vLLM has renormalised them
        for token, logprob in zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True):
            if not sample.finished:
                sample.append(int(token), float(logprob) if exact else math.nan, version)
        if sample.finished:
            return
        if choice["finish_reason"] == "abort":
            raise self._gone("aborted a request")
        if choice["finish_reason"] != "stop" or not trajectory.tokens:
            raise RunError(
                f"{self.name} ended a reply after {len(trajectory.tokens)} of {sampling.max_new_tokens} tokens, for "
                f"the reason {excerpt(choice['finish_reason'])}. Start it with --generation-config vllm."
            )
        trajectory.text, trajectory.finish_reason = self._detokenizer.text(trajectory.tokens), "stop"

    async def _check_logprobs_mode(self) -> None:
        """Of one permitted token, the processed log-prob is 0."""
        choices = await self._complete({"prompt": [0], "max_tokens": 1, "allowed_token_ids": [1]})
        with self._reading(choices):
            raw = choices[0]["logprobs"]["token_logprobs"][0] < -1e-3
        if raw:
            raise RunError(
                f"{self.name} gives log-probs from before the temperature. Start it with --logprobs-mode "
                "processed_logprobs."
            )

    async def _complete(self, body: dict[str, Any]) -> Any:
        usual = {"model": self.model, "temperature": 1.0, "top_p": 1.0, "top_k": 0, "ignore_eos": True, **_NEUTRAL}
        wanted = {"logprobs": 0, "return_token_ids": True, "skip_special_tokens": False}
        self._running += 1
        self._idle.clear()
        try:
            answer = await self._ask("POST", "/v1/completions", json=usual | wanted | body)
        finally:
            self._running -= 1
            if not self._running:
                self._idle.set()
        with self._reading(answer):
            return answer["choices"]

    async def _ask(self, method: str, route: str, retries: bool = True, **options: Any) -> Any:
        for wait in (*_RETRY_SECONDS, None):
            if self.lost:
                raise WorkerLost(self.lost)
            try:
                response = await self._heartbeat_monitor.guard(self._http.request(method, route, **options))
            except httpx.TransportError as error:
                problem = f"can't be reached ({error_summary(error)})"
            else:
                if response.is_success:
                    with contextlib.suppress(ValueError):
                        return response.json()
                    return response.text
                problem = f"answered {route} with status {response.status_code}: {excerpt(response.text, 400)}"
                if not retries or (response.status_code < 500 and response.status_code != 429):
                    raise RunError(f"{self.name} {problem}")
            if wait is not None:
                await self._heartbeat_monitor.guard(asyncio.sleep(wait))
        raise self._gone(problem)

    async def _heartbeat(self) -> float | None:
        """Its HTTP side goes on answering while its engine hangs, so this reads the tokens that it has made."""
        while not (self._process and self._process.exit_status is not None):
            with contextlib.suppress(httpx.TransportError):
                counters = _PROGRESS.findall((await self._http.get("/metrics")).text)
                return sum(map(float, counters)) if counters and self._running and self._open.is_set() else None
            await asyncio.sleep(0.5)
        raise self._gone("exited")

    def _gone(self, how: str) -> WorkerLost:
        if self._process is not None:
            how = how if self._process.exit_status is None else f"exited with status {self._process.exit_status}"
            errors = re.findall(r"\b\w*(?:Error|Exception|error): .*", self._process.log_tail(200))
            how += f" ({errors[0]}; " if errors else " ("
            how += f"its log is {self._process.log})"
        return self._heartbeat_monitor.mark_lost(how)

    @contextlib.contextmanager
    def _reading(self, answer: object) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError):
            raise RunError(
                f"{self.name} gave an answer that can't be read: {excerpt(answer, 300)}. Is it vLLM 0.32 or newer?"
            ) from None
