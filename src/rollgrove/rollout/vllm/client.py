"""The rollout worker for a vLLM server: generating completions, sleeping, and pausing for a weight sync.

A weight sync loads the weights of the learner (the training side) into the server. Their version is the number of
finished training steps.
"""

import asyncio
import contextlib
import logging
import math
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rollgrove.errors import RunError, WorkerLost
from rollgrove.model.detokenizer import Detokenizer
from rollgrove.rollout.requests import RequestState, SampleState
from rollgrove.rollout.vllm.connection import VllmConnection
from rollgrove.rollout.vllm.images import IMAGE_ROUTE, ImageRequests, as_completion_choices, describe_difference
from rollgrove.rollout.vllm.verify import CheckSequence
from rollgrove.types import GenerationRequest, Trajectory
from rollgrove.utils.images import PromptImages
from rollgrove.utils.supervisor import ManagedProcess
from rollgrove.utils.text import excerpt

logger = logging.getLogger(__name__)

_COMPLETION_DEFAULTS = {
    # Every sampling parameter is set, because a server may have taken other defaults from the model's files.
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "ignore_eos": True,  # each request lists its stop tokens
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    # Return the id and the log-prob of each sampled token, and no alternatives.
    "logprobs": 0,
    "return_token_ids": True,
    "skip_special_tokens": False,
}
# vLLM schedules lower numbers first.
_NORMAL_PRIORITY = 0
_HIGH_PRIORITY = -1
# vLLM rejects a request that has more stop strings, or an empty one.
_MAX_STOP_STRINGS = 4


class VllmServer:
    """The `RolloutWorker` for one vLLM server. Requests wait until the first weight sync has finished."""

    def __init__(
        self,
        url: str,
        detokenizer: Detokenizer,
        timeout: float,
        process: ManagedProcess | None,
        *,
        on_gpu: bool,
        sleep_mode: bool,
        image_requests: ImageRequests | None = None,
    ) -> None:
        """Create the client. With `sleep_mode`, the server shares the learner's GPU and sleeps during training."""
        self._connection = VllmConnection(url, timeout, process, self._is_generating)
        self._detokenizer = detokenizer
        self._on_gpu = on_gpu
        self._sleep_mode = sleep_mode
        self._image_requests = image_requests

        self.name = self._connection.name
        self.tokens_generated = 0
        self.model = ""
        """The name that requests ask for: the served model's, or the current LoRA adapter's."""
        self._high_priority = _NORMAL_PRIORITY  # until the server has shown that it supports priorities
        self._version = 0
        self._cache_salt = ""

        self._running_requests = 0
        self._accepting_requests = asyncio.Event()
        self._idle = asyncio.Event()
        self._idle.set()

    @property
    def lost(self) -> str | None:
        return self._connection.lost

    async def connect(self, timeout: float) -> None:
        """Wait until the server is up, and check its settings. If it is not up in time, mark it as lost."""
        logger.info("waiting up to %g s for %s", timeout, self._connection.log_name)
        start_time = time.monotonic()
        with contextlib.suppress(WorkerLost):
            self.model = await self._connection.wait_for_model(timeout)
            # An earlier run may have been killed while the server was asleep or paused.
            await self._wake_up()
            await self.post("/resume")

            await self._detect_priority_support()
            await self._check_logprobs_mode()
            await self._connection.check_token_counters()
        outcome = "is still not available" if self.lost else "is ready"
        logger.info("%s %s after %.1f s", self._connection.log_name, outcome, time.monotonic() - start_time)

    async def generate(self, request: GenerationRequest) -> list[Trajectory]:
        while not self._accepting_requests.is_set():
            await self._connection.unless_lost(self._accepting_requests.wait())

        # vLLM doesn't tell which weights sampled a token, so all tokens get the version at the request's start.
        version = self._version
        samples = RequestState(request, self._detokenizer).samples
        choices = await self._complete(self._completion_body(request), request.images)
        with self._parsing(choices):
            ordered_choices = sorted(choices, key=lambda choice: choice["index"])
            for sample, choice in zip(samples, ordered_choices, strict=True):
                self._fill_sample(sample, choice, version)

        self.tokens_generated += sum(len(sample.trajectory.tokens) for sample in samples)
        return [sample.trajectory for sample in samples]

    async def sequence_logprobs(self, sequence: CheckSequence, model: str | None = None) -> list[float]:
        """Return the log-probs of the scored tokens at temperature 1. `model` may name another adapter."""
        body = {
            "model": model or self.model,
            "prompt": list(sequence.tokens),
            "max_tokens": 1,
            "prompt_logprobs": 0,
            "priority": self._high_priority,
            "cache_salt": _new_cache_salt(),  # so that no cached KV is used
        }
        choices = await self._test_request(body, sequence.images)
        start = sequence.first_scored
        with self._parsing(choices):
            entries = zip(sequence.tokens[start:], choices[0]["prompt_logprobs"][start:], strict=True)
            return [float(entry[str(token)]["logprob"]) for token, entry in entries]

    async def release_memory(self) -> None:
        """Put a colocated server to sleep. That drops its KV cache, so wait for the running requests first."""
        if not self._sleep_mode:
            return
        logger.debug("%s will sleep after its %s running requests", self._connection.log_name, self._running_requests)
        await self._connection.unless_lost(self._idle.wait())
        self._accepting_requests.clear()
        await self.post("/sleep", params={"level": 1})

    async def pause(self) -> None:
        """Pause generation for a weight sync. Running requests are not aborted, and keep their KV."""
        self._accepting_requests.clear()
        await self._wake_up()
        await self.post("/pause", params={"mode": "keep", "clear_cache": "false"})

    async def resume(self) -> None:
        """Resume generation after a weight sync."""
        if self._image_requests:
            # A reload drops the vision tower's outputs, but vLLM's scheduler would still count on them, and crash.
            await self.post("/reset_encoder_cache")
        await self.post("/resume")

    def accept_requests(self, version: int) -> None:
        """Let the waiting requests through after a weight sync, and label their tokens with `version`."""
        self._version = version
        # A new salt keeps new requests from reusing the KV of older weights. Resetting the prefix cache would do the
        # same, but it fails while any request is running.
        self._cache_salt = _new_cache_salt()
        self._accepting_requests.set()

    async def post(self, route: str, **options: Any) -> Any:
        return await self._connection.request_with_timeout("POST", route, **options)

    async def load_from_folder(self, route: str, body: dict[str, Any], folder: Path) -> None:
        """Post a request that makes the server load weights from `folder`.

        If that fails while the server is healthy, raise `RunError`, because a replacement would fail in the same way.
        """
        try:
            await self.post(route, json=body, retry=False)
        except WorkerLost:
            raise
        except RunError as error:
            await self._connection.request_with_timeout("GET", "/health")
            raise RunError(f"{error}. The server must be able to read {folder}, at exactly that path.") from None

    async def close(self) -> None:
        await self._connection.close()

    def _is_generating(self) -> bool:
        return self._running_requests > 0 and self._accepting_requests.is_set()

    async def _wake_up(self) -> None:
        if await self._connection.request_with_timeout("GET", "/is_sleeping") == {"is_sleeping": True}:
            await self.post("/wake_up")

    async def _detect_priority_support(self) -> None:
        # A server without --scheduling-policy priority rejects this request.
        with contextlib.suppress(RunError):
            await self._test_request({"prompt": [0], "max_tokens": 1, "priority": _HIGH_PRIORITY})
            self._high_priority = _HIGH_PRIORITY

    async def _check_logprobs_mode(self) -> None:
        """Raise an error if the server returns raw log-probs, which ignore the temperature."""
        # If only one token is allowed, its processed log-prob is 0, and its raw log-prob is not.
        choices = await self._test_request({"prompt": [0], "max_tokens": 1, "allowed_token_ids": [1]})
        with self._parsing(choices):
            is_raw = choices[0]["logprobs"]["token_logprobs"][0] < -1e-3
        if is_raw:
            raise RunError(
                f"{self.name} returns raw log-probs, which ignore the temperature. Start it with --logprobs-mode "
                "processed_logprobs."
            )

    def _completion_body(self, request: GenerationRequest) -> dict[str, Any]:
        # On a CPU, a request with a seed crashes vLLM's engine when its prefill is chunked.
        seed = None
        if self._on_gpu:
            rng = np.random.default_rng((*request.seed_key, request.first_sample))
            seed = int(rng.integers(2**62))

        sampling = request.sampling
        return {
            "prompt": list(request.tokens),
            "n": request.num_samples,
            "max_tokens": sampling.max_new_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or 0,
            "seed": seed,
            "stop": self._server_stop_strings(sampling.stop),
            "stop_token_ids": sorted(self._detokenizer.stop_ids),
            "cache_salt": self._cache_salt,
            "priority": self._high_priority if request.high_priority else _NORMAL_PRIORITY,
        }

    def _server_stop_strings(self, stop: Sequence[str]) -> list[str]:
        """Return as many stop strings as vLLM accepts, with the chat template's end of turn among them.

        The server may generate past the others. `_fill_sample` cuts the completion at the first of all of them.
        """
        stop_strings = [text for text in stop if text]
        if self._detokenizer.end_of_turn_text:
            return [*stop_strings[: _MAX_STOP_STRINGS - 1], self._detokenizer.end_of_turn_text]
        return stop_strings[:_MAX_STOP_STRINGS]

    def _fill_sample(self, sample: SampleState, choice: dict[str, Any], version: int) -> None:
        """Add the tokens of one of the response's choices to `sample`.

        `SampleState` decides where the completion ends and what its text is, as it does for the built-in sampler.
        """
        sampling = sample.request_state.request.sampling
        trajectory = sample.trajectory
        # With top-p or top-k, vLLM renormalises the log-probs, so they can't be compared with the learner's.
        has_exact_logprobs = sampling.top_p == 1 and not sampling.top_k
        for token, logprob in zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True):
            if not sample.finished:
                is_known = has_exact_logprobs and logprob is not None
                sample.append(int(token), float(logprob) if is_known else math.nan, version)
        if sample.finished:
            return

        # The server has ended the completion before any of our stop conditions did.
        finish_reason = choice["finish_reason"]
        if finish_reason == "abort":
            raise self._connection.mark_lost("aborted a request")
        if finish_reason != "stop" or not trajectory.tokens:
            raise RunError(
                f"{self.name} ended a completion after {len(trajectory.tokens)} of {sampling.max_new_tokens} tokens, "
                f"with the finish reason {excerpt(finish_reason)}. Start it with --generation-config vllm."
            )
        sample.finish("stop")

    async def _test_request(self, body: dict[str, Any], images: PromptImages = ()) -> Any:
        """Send a one-token completion request that tests the server, and return the response's choices."""
        return await self._connection.with_timeout("a test request", self._complete(body, images))

    async def _complete(self, body: dict[str, Any], images: PromptImages) -> Any:
        """Send a completion request, and return the response's choices."""
        body = {"model": self.model, **_COMPLETION_DEFAULTS, **body}
        self._running_requests += 1
        self._idle.clear()
        try:
            if images:
                return await self._complete_with_images(body, images)
            response = await self._connection.request("POST", "/v1/completions", json=body)
        finally:
            self._running_requests -= 1
            if not self._running_requests:
                self._idle.set()
        with self._parsing(response):
            return response["choices"]

    async def _complete_with_images(self, body: dict[str, Any], images: PromptImages) -> Any:
        assert self._image_requests is not None
        response = await self._connection.request(
            "POST", IMAGE_ROUTE, json=await self._image_requests.body(body, images)
        )
        with self._parsing(response):
            server_tokens = response["prompt_token_ids"]
            if server_tokens != body["prompt"]:
                raise RunError(f"{self.name} {describe_difference(server_tokens, body['prompt'], images)}")
            return as_completion_choices(response)

    @contextlib.contextmanager
    def _parsing(self, response: object) -> Iterator[None]:
        """Turn the errors that an unexpected response format causes into a `RunError` that quotes the response."""
        try:
            yield
        except (LookupError, TypeError, ValueError):
            raise RunError(
                f"{self.name} sent a response that can't be read: {excerpt(response, 300)}. Is it vLLM 0.32 or newer?"
            ) from None


def _new_cache_salt() -> str:
    return os.urandom(8).hex()
