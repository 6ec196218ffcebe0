"""The HTTP connection to one vLLM server: retries, timeouts, and detecting that the server has died or hangs."""

import asyncio
import contextlib
import logging
import os
import re
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import httpx

from rollgrove.errors import RunError, WorkerLost
from rollgrove.utils.heartbeat import HeartbeatMonitor
from rollgrove.utils.redaction import without_secrets
from rollgrove.utils.supervisor import ManagedProcess
from rollgrove.utils.text import error_summary, excerpt

logger = logging.getLogger(__name__)

T = TypeVar("T")

_RETRY_DELAYS_SECONDS = (0.1, 1.0, 4.0)
_POLL_SECONDS = 0.5
# The values of the Prometheus counters for generated and prefilled tokens.
_TOKEN_COUNTERS = re.compile(r"(?m)^vllm:(?:generation|prompt)_tokens_total\b.* ([\d.e+]+)$")
_ERROR_IN_LOG = re.compile(r"\b\w*(?:Error|Exception|error): .*")


def client_options(url: str) -> dict[str, Any]:
    """Return the keyword arguments of an httpx client for the server at `url`."""
    api_key = os.environ.get("VLLM_API_KEY")
    return {
        "base_url": url.rstrip("/").removesuffix("/v1"),
        "headers": {"Authorization": f"Bearer {api_key}"} if api_key else {},
        "trust_env": False,  # ignore HTTP_PROXY, since a proxy for the internet could not reach the server
    }


class VllmConnection:
    """An HTTP client for one server. Once the server is lost, all requests raise `WorkerLost`."""

    def __init__(
        self, url: str, timeout: float, process: ManagedProcess | None, is_generating: Callable[[], bool]
    ) -> None:
        """Create the client.

        `process` is None for a server that the user has started. `is_generating` tells whether the server has work,
        in which case its token counters must keep growing.
        """
        self.name = f"the vLLM server at {url}"
        self.log_name = f"the vLLM server at {without_secrets(url)}"
        self._timeout = timeout
        self._process = process
        self._is_generating = is_generating
        # There is no HTTP timeout, since generating can take any time. The heartbeat monitor detects a hang.
        limits = httpx.Limits(max_connections=None, keepalive_expiry=2)
        self._http = httpx.AsyncClient(**client_options(url), timeout=None, limits=limits)
        self._heartbeat_monitor = HeartbeatMonitor(self.name, self._heartbeat, timeout)

    @property
    def lost(self) -> str | None:
        return self._heartbeat_monitor.lost

    async def wait_for_model(self, timeout: float) -> str:
        """Wait until the server is up, start the heartbeats, and return the name of the model that it serves."""
        model = ""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not model and not self._has_exited():
                    with contextlib.suppress(httpx.HTTPError, ValueError, LookupError, TypeError):
                        response = await self._http.get("/v1/models")
                        model = response.json()["data"][0]["id"]
                    await asyncio.sleep(0 if model else _POLL_SECONDS)
        if not model:
            raise self.mark_lost(f"did not come up within {timeout:g} s")
        self._heartbeat_monitor.start()
        return model

    async def request(self, method: str, route: str, *, retry: bool = True, **options: Any) -> Any:
        """Send a request, and return the response's JSON, or its text if it is not JSON.

        Connection errors are retried. So are the statuses 429 and 5xx, unless `retry` is false. If all attempts fail,
        the server is lost. Any other error status raises `RunError`.
        """
        for attempt, delay in enumerate((*_RETRY_DELAYS_SECONDS, None), start=1):
            if self.lost:
                raise WorkerLost(self.lost)
            try:
                response = await self.unless_lost(self._http.request(method, route, **options))
            except httpx.TransportError as error:
                problem = f"can't be reached ({error_summary(error)})"
                cause = type(error).__name__
            else:
                if response.is_success:
                    return _json_or_text(response)
                problem = f"answered {route} with status {response.status_code}: {excerpt(response.text, 400)}"
                cause = f"status {response.status_code}"
                if not retry or not _is_temporary(response.status_code):
                    raise RunError(f"{self.name} {problem}")

            if delay is not None:
                logger.info(
                    "%s on %s failed (%s, attempt %s), retrying in %g s", route, self.log_name, cause, attempt, delay
                )
                await self.unless_lost(asyncio.sleep(delay))
        raise self.mark_lost(problem)

    async def request_with_timeout(self, method: str, route: str, **options: Any) -> Any:
        return await self.with_timeout(route, self.request(method, route, **options))

    async def with_timeout(self, description: str, work: Awaitable[T]) -> T:
        """Await `work` for at most `cluster.timeout_s`. Heartbeats cover only generation, so all else needs this."""
        try:
            async with asyncio.timeout(self._timeout):
                return await work
        except TimeoutError:
            reason = f"is frozen: no response to {description} for {self._timeout:g} s (cluster.timeout_s)"
            raise self.mark_lost(reason) from None

    async def unless_lost(self, work: Awaitable[T]) -> T:
        """Await `work`, but raise `WorkerLost` if the server is lost first."""
        return await self._heartbeat_monitor.guard(work)

    async def check_token_counters(self) -> None:
        """Raise an error if the server doesn't report the counters that the heartbeats read."""
        metrics = await self.request_with_timeout("GET", "/metrics")
        if not _TOKEN_COUNTERS.search(str(metrics)):
            raise RunError(
                f"{self.name} reports no token counters in /metrics, so a hang could not be detected. Start it "
                "without --disable-log-stats."
            )

    def mark_lost(self, reason: str) -> WorkerLost:
        """Mark the server as lost, and return the error to raise. Add its exit status and log, if we launched it."""
        if self._process is not None:
            if self._has_exited():
                reason = f"exited with status {self._process.exit_status}"
            details = f"its log is {self._process.log}"
            errors = _ERROR_IN_LOG.findall(self._process.log_tail(200))
            if errors:
                details = f"{errors[0]}; {details}"
            reason = f"{reason} ({details})"
        return self._heartbeat_monitor.mark_lost(reason)

    async def close(self) -> None:
        """Close the connection, and stop the server if we launched it."""
        self._heartbeat_monitor.mark_lost("was closed")
        await self._http.aclose()
        if self._process is not None:
            await asyncio.to_thread(self._process.stop)

    def _has_exited(self) -> bool:
        return self._process is not None and self._process.exit_status is not None

    async def _heartbeat(self) -> float | None:
        """Return the number of tokens that the server has processed, or None while it has no work.

        A response alone would prove nothing, because vLLM's HTTP server keeps responding while its engine hangs.
        """
        while not self._has_exited():
            with contextlib.suppress(httpx.TransportError):
                response = await self._http.get("/metrics")
                counters = _TOKEN_COUNTERS.findall(response.text)
                if counters and self._is_generating():
                    return sum(map(float, counters))
                return None
            await asyncio.sleep(_POLL_SECONDS)
        raise self.mark_lost("exited")


def _is_temporary(status: int) -> bool:
    return status >= httpx.codes.INTERNAL_SERVER_ERROR or status == httpx.codes.TOO_MANY_REQUESTS


def _json_or_text(response: httpx.Response) -> Any:
    try:
        return response.json()
    except ValueError:
        return response.text
