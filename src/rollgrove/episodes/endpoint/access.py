"""Who may use `rollgrove serve`: the address that it listens on, its API key, and the refusal of web pages."""

import errno
import hmac
import ipaddress
import os
import re
import socket

from rollgrove.episodes.endpoint.errors import ApiError
from rollgrove.errors import InputError

LOOPBACK = "127.0.0.1"
KEY_VARIABLE = "ROLLGROVE_API_KEY"
_MAX_PORT = 65535
_HOST_HEADER = re.compile(r"(?:\[(?P<ipv6>[^]]+)\]|(?P<name>[^:]+))(?::[0-9]+)?")


def is_loopback(host: str) -> bool:
    """Return whether only this machine can reach `host`. No name is looked up, since its address may change."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def find_api_key(api_key: str | None, host: str) -> str | None:
    """Return `api_key`, or else the environment's key, if any. Raise `InputError` if `host` needs one and has none."""
    if api_key is None:
        api_key = os.environ.get(KEY_VARIABLE) or None
    if api_key is None and not is_loopback(host):
        raise InputError(
            f"--host is {host!r}, which other machines may reach, so the server needs an API key. Set the environment "
            f"variable {KEY_VARIABLE}, or pass --api-key."
        )
    if api_key is not None and not re.fullmatch("[!-~]+", api_key):
        raise InputError("the API key can't be sent in a header. Use one or more ASCII characters, without spaces.")
    return api_key


def is_same_key(given: str, expected: str) -> bool:
    """Compare in constant time, so that the time of an answer tells nothing about the key."""
    return given.isascii() and hmac.compare_digest(given, expected)


def listen(host: str, port: int) -> socket.socket:
    """Return a listening socket. Port 0 is any free port."""
    if not 0 <= port <= _MAX_PORT:
        raise InputError(f"--port is {port}. Use a number up to {_MAX_PORT}, or 0 for any free port.")
    address = LOOPBACK if host.lower() == "localhost" else host
    try:
        return socket.create_server((address, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:  # TypeError is for a name that can't be encoded
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise InputError(
                f"port {port} of {host} is in use. Choose another one with --port, or any free one with --port 0."
            ) from None
        raise InputError(f"can't listen on port {port} of {host}: {error}. Change --host or --port.") from None


def base_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"


def refuse_web_page(host_header: str, origin_header: str | None) -> None:
    """Raise `ApiError` if a request may come from a page in the user's browser, which can reach loopback too.

    A browser sends `Origin` with each POST. A page whose own name resolves to loopback (DNS rebinding) shows in `Host`.
    """
    host = _HOST_HEADER.fullmatch(host_header)
    if origin_header is not None or host is None or not is_loopback(host["ipv6"] or host["name"]):
        raise ApiError(
            "This server has no API key, so it refuses requests that have an Origin header, or a Host that is not "
            f"loopback. To allow them, start it with {KEY_VARIABLE} or --api-key.",
            status=403,
            code="forbidden_origin",
        )
