"""Run a program on a SandboxFusion server (https://github.com/bytedance/SandboxFusion), through its `/run_code`."""

import ssl
import time
from functools import cache
from typing import Any

import httpx

from rollgrove.config.sandbox import SandboxConfig
from rollgrove.sandbox.result import Result, SandboxError
from rollgrove.utils.redaction import without_url_credentials
from rollgrove.utils.text import error_summary, excerpt

_RETRY_DELAYS_SECONDS = (0.25, 1.0)
_TEMPORARY_STATUSES = (429, 502, 503, 504)
_CONNECT_TIMEOUT_SECONDS = 5.0


def run_on_server(source: str, stdin: str, config: SandboxConfig) -> Result:
    assert config.url is not None
    request = {
        "language": "python",
        "code": source.encode(errors="replace").decode(),
        "stdin": stdin.encode(errors="replace").decode(),
        "run_timeout": config.timeout_s,
        "memory_limit_MB": config.max_memory_mb,
    }
    try:
        return _read_reply(_post(config.url, request, config.max_wall_seconds), config.max_output_bytes)
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        problem = error_summary(error)
    except (KeyError, TypeError):
        problem = "its reply is not that of SandboxFusion"
    raise SandboxError(without_url_credentials(f"the server at {config.url} can't run code: {problem}"))


def _post(url: str, request: dict[str, Any], timeout: float) -> Any:
    """Send the request, and repeat it after an error that may be temporary."""
    endpoint = httpx.URL(url)
    endpoint = endpoint.copy_with(path=endpoint.path.rstrip("/").removesuffix("/run_code") + "/run_code")
    with httpx.Client(
        verify=_ssl_context(), timeout=httpx.Timeout(timeout, connect=_CONNECT_TIMEOUT_SECONDS)
    ) as client:
        for delay in _RETRY_DELAYS_SECONDS:
            try:
                response = client.post(endpoint, json=request)
                if response.status_code not in _TEMPORARY_STATUSES:
                    return response.raise_for_status().json()
            except (httpx.NetworkError, httpx.RemoteProtocolError):
                pass
            time.sleep(delay)
        return client.post(endpoint, json=request).raise_for_status().json()


@cache
def _ssl_context() -> ssl.SSLContext:
    return httpx.create_ssl_context()  # this takes longer than most requests


def _read_reply(reply: Any, max_output: int) -> Result:
    if reply["status"] == "SandboxError":
        raise ValueError(excerpt(reply["message"]))
    run = reply["run_result"]
    stdout = run["stdout"] or ""
    stderr = run["stderr"] or ""
    if len(stdout) + len(stderr) > max_output:
        return Result(stdout[:max_output], stderr[:max_output], None, "output")
    if run["status"] == "TimeLimitExceeded":
        return Result(stdout, stderr, None, "time")
    code = int(run["return_code"])
    return Result(stdout, stderr, code if code >= 0 else 128 - code)
