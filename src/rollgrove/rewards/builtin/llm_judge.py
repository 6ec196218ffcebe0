"""The `judge` reward (LLM-as-a-judge), which asks a model at an OpenAI-compatible endpoint for a score."""

import asyncio
import email.utils
import json
import logging
import os
import random
import re
import ssl
import time
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import httpx

from rollgrove.rewards.builtin.conversation import conversation_to_rate
from rollgrove.rewards.builtin.judge_text import TEMPLATE, check_template, fill_template, read_score, without_thinking
from rollgrove.rewards.workers.deadline import seconds_left
from rollgrove.types import Message
from rollgrove.utils.text import excerpt

logger = logging.getLogger(__name__)

# The HTTP statuses below 500 after which a request is retried.
_RETRYABLE_STATUSES = (408, 409, 425, 429)
# The first and the longest pause of the exponential backoff, in seconds.
_FIRST_WAIT = 0.5
_LONGEST_WAIT = 8.0
_MAX_RESPONSE_BYTES = 4_000_000
# Most rate limits are per minute. A longer Retry-After is not waited for, unless the call has that much time.
_USUAL_RETRY_AFTER = 60
# A call that is still waiting gives up this many seconds before it would time out, so that its error can say why.
_TIME_TO_REPORT = 0.25


class _Pause(NamedTuple):
    """An endpoint's request to wait, from a Retry-After header."""

    until: float
    """The `time.monotonic()` before which no request may go to the endpoint."""
    reason: str


# The pause of each endpoint. It delays all calls, not only the one that received the header.
_pauses: dict[str, _Pause] = {}


class JudgeError(Exception):
    """A failure to get a score from the judge."""


class _TryAgain(JudgeError):
    """A failure that another attempt may not have."""


async def judge(
    completion: str,
    prompt: str,
    url: str,
    model: str,
    answer: Any = None,
    template: str = TEMPLATE,
    max_score: float = 10,
    api_key_env: str | None = None,
    retries: int = 4,
    request_timeout_s: float = 20,
    *,
    extra_body: dict[str, Any] | None = None,
    include_thinking: bool = False,
    history: Sequence[Message] | None = None,
    response: str | None = None,
) -> dict[str, Any]:
    """Return the judge's last "Score: N", divided by `max_score`. Raise `JudgeError` if no attempt gives a score.

    A run supplies `history`: the messages before the completion, with the earlier turns of an episode.
    """
    if answer is None and "{answer}" in template:
        raise JudgeError("the template has {answer}, but this row has none")
    history = history or [{"role": "user", "content": prompt}]
    conversation = conversation_to_rate(history, completion, response, include_thinking)
    question = fill_template(template, prompt, conversation, answer, max_score)
    body = {"model": model, "messages": [{"role": "user", "content": question}], "temperature": 0}
    body = {name: value for name, value in (body | (extra_body or {})).items() if value is not None}
    endpoint = url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
    key = os.environ[api_key_env].strip() if api_key_env else None

    last_failure = ""
    for attempt in range(retries + 1):
        if attempt:  # exponential backoff, with jitter
            backoff = min(_LONGEST_WAIT, _FIRST_WAIT * 2 ** (attempt - 1))
            await _wait(backoff * random.SystemRandom().uniform(0.5, 1), f"{endpoint} gave no score. {last_failure}")
        await _wait_for_retry_after(endpoint)
        try:
            verdict = await _ask(endpoint, body, key, request_timeout_s)
            return {"score": _score(verdict, max_score), "attempts": attempt + 1, "verdict": verdict}
        except _TryAgain as error:
            last_failure = f"The last time, {error}"
    raise JudgeError(f"{endpoint} gave no score in {retries + 1} attempts. {last_failure}")


def check_judge(
    url: str,
    template: str,
    max_score: float,
    api_key_env: str | None,
    retries: int,
    request_timeout_s: float,
    extra_body: Mapping[str, Any] | None,
) -> None:
    """Check the options of `judge` without contacting the server. Raise `ValueError` if one is wrong."""
    parts = urlsplit(url)
    if parts.username or parts.password or parts.query:
        raise ValueError("url has credentials or a query string, which would be saved with the run. Use api_key_env")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(f"url is {url}, but should be like http://localhost:8000/v1")
    if api_key_env is not None and not re.fullmatch(r"[!-~]+", os.environ.get(api_key_env, "").strip()):
        raise ValueError(
            "api_key_env does not name an environment variable that holds a key. Export the key in a variable, and "
            "set api_key_env to that variable's name"
        )
    check_template(template)
    for name in ("model", "messages"):
        if name in (extra_body or {}):
            raise ValueError(f"extra_body has {name}, which comes from the options model and template. Remove it")
    if extra_body and extra_body.get("stream"):
        raise ValueError("extra_body has stream, but the verdict is read as one response. Remove it")
    if not (max_score > 0 and request_timeout_s > 0 and retries >= 0):
        raise ValueError("max_score and request_timeout_s must be above 0, and retries at least 0")


async def _wait_for_retry_after(endpoint: str) -> None:
    """Wait until the endpoint's Retry-After time has passed. Other calls can extend that time meanwhile."""
    while endpoint in _pauses:
        pause = _pauses[endpoint]
        seconds = pause.until - time.monotonic()
        if seconds <= 0:
            return
        await _wait(seconds, f"{endpoint} asks for a pause of {seconds:,.0f} s (Retry-After): {pause.reason}")


async def _wait(seconds: float, reason: str) -> None:
    """Sleep. If the call would time out meanwhile, raise `JudgeError` with the reason for the wait."""
    time_left = seconds_left()
    available = _USUAL_RETRY_AFTER if time_left is None else time_left - _TIME_TO_REPORT
    if seconds <= available:
        await asyncio.sleep(seconds)
        return
    # If calls failed at once, a short pause would use up all samples that are queued behind them.
    if seconds <= _USUAL_RETRY_AFTER:
        await asyncio.sleep(available)
    raise JudgeError(
        f"{reason}\nThe call can't wait that long. Raise reward.timeout_s, or lower the reward's concurrency"
    )


async def _ask(endpoint: str, body: dict[str, Any], key: str | None, timeout: float) -> str:
    """Make one request, and return the judge's verdict. Raise `_TryAgain` if it is worth retrying."""
    start = time.monotonic()
    try:
        response, text = await _post(endpoint, body, key, timeout)
        _check_status(endpoint, response, text)
        return _parse_verdict(text)
    except _TryAgain as error:
        host = urlsplit(endpoint).hostname
        logger.info("a request to the judge at %s failed after %.1f s: %s", host, time.monotonic() - start, error)
        raise


async def _post(endpoint: str, body: dict[str, Any], key: str | None, timeout: float) -> tuple[httpx.Response, str]:
    """Return the response and its text. The API key is masked in the text, in case the server repeats it."""
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    content = bytearray()
    try:
        async with (
            # This covers the whole request. httpx's timeout is per read, so a slow stream of bytes would never hit it.
            asyncio.timeout(timeout),
            httpx.AsyncClient(verify=_ssl_context(), timeout=None) as client,
            client.stream("POST", endpoint, json=body, headers=headers) as response,
        ):
            async for chunk in response.aiter_bytes():
                content += chunk
                if len(content) > _MAX_RESPONSE_BYTES:
                    raise _TryAgain(f"its response was longer than {_MAX_RESPONSE_BYTES:,} bytes")
    except TimeoutError:
        raise _TryAgain(f"it did not answer within {timeout:g} s (request_timeout_s)") from None
    except httpx.RequestError as error:
        raise _TryAgain(f"the connection failed ({type(error).__name__})") from None

    text = content.decode(errors="replace")
    if key:
        text = text.replace(key, "[key]")
    return response, text


def _check_status(endpoint: str, response: httpx.Response, text: str) -> None:
    """Raise an error unless the status is 200. Record a Retry-After header in `_pauses`."""
    status = response.status_code
    if status == 200:
        return
    if status not in _RETRYABLE_STATUSES and status < 500:
        hint = ""
        if "temperature" in text:
            hint = ". To leave that field out, set the option extra_body to {temperature: null}"
        raise JudgeError(f"{endpoint} answered {status}: {excerpt(text)}{hint}")

    reason = f"it answered {status}: {excerpt(text)}"
    pause = _Pause(time.monotonic() + _retry_after_seconds(response.headers.get("Retry-After", "")), reason)
    _pauses[endpoint] = max(pause, _pauses.get(endpoint, pause))
    raise _TryAgain(reason)


def _parse_verdict(text: str) -> str:
    """Return the message in the JSON of a chat completion, without the judge's thinking."""
    try:
        choice = json.loads(text)["choices"][0]
        content = choice["message"]["content"]
        if isinstance(content, list):  # Mistral's API sends the thinking and the text as parts
            content = "".join(part["text"] for part in content if part["type"] == "text")
        verdict = content.strip()
        is_truncated = choice.get("finish_reason") == "length"
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise _TryAgain(f"its response was not a chat completion: {excerpt(text)}") from None
    if is_truncated:  # the last score in it may be one that the judge was only quoting
        raise _TryAgain("its verdict was cut off at the server's length limit")
    return without_thinking(verdict)


def _score(verdict: str, max_score: float) -> float:
    """Return the verdict's score from 0 to 1. Raise `_TryAgain` if it has none."""
    score = read_score(verdict, max_score)
    if score is not None:
        return score
    logger.debug("the judge's verdict had no score from 0 to %g", max_score)
    raise _TryAgain(f"its verdict had no score from 0 to {max_score:g}: {excerpt(verdict)}")


def _retry_after_seconds(header: str) -> float:
    """Parse a Retry-After header, which holds either seconds or a date. Return 0 for anything else."""
    if re.fullmatch(r"\d{1,9}(\.\d+)?", header.strip()):
        return float(header)
    try:
        return email.utils.parsedate_to_datetime(header).timestamp() - time.time()
    except ValueError:
        return 0


@cache
def _ssl_context() -> ssl.SSLContext:
    return httpx.create_ssl_context()
