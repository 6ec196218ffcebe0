"""Preparing this process for many agents that connect to the endpoint."""

import contextlib
import os
import resource
import urllib.request
from collections.abc import Iterator

from rollgrove.episodes.endpoint.server import LOOPBACK

# An episode has a socket at each end of a connection, a few connections, and whatever its tools open.
_FILES_PER_EPISODE = 16


def allow_open_files(num_episodes: int) -> None:
    """Raise the limit on open files as far as it is needed and allowed. The usual 1,024 is too low for 512 agents."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = 1024 + _FILES_PER_EPISODE * num_episodes
    if hard_limit != resource.RLIM_INFINITY:
        needed = min(needed, hard_limit)
    if 0 <= soft_limit < needed:
        with contextlib.suppress(ValueError, OSError):  # macOS has a further limit, which it doesn't report
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard_limit))


@contextlib.contextmanager
def bypassing_proxy() -> Iterator[None]:
    """Keep HTTP clients from sending their requests for the endpoint, with their keys, to the machine's proxy."""
    proxies = urllib.request.getproxies_environment()
    if not ({"http", "all"} & proxies.keys()) or proxies.get("no") == "*":
        yield
        return
    earlier = os.environ.get("no_proxy")
    os.environ["no_proxy"] = ",".join(filter(None, [proxies.get("no"), LOOPBACK]))
    try:
        yield
    finally:
        del os.environ["no_proxy"]
        if earlier is not None:
            os.environ["no_proxy"] = earlier
