"""Connecting to Ray, in one of three ways.

A run uses the connection that the calling program already has, joins the user's cluster, or starts a private Ray: a
temporary cluster of one node that uses only the loopback interface.
"""

import contextlib
import logging
import os
import secrets
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from rollgrove.errors import InputError, RunError
from rollgrove.plan.placement import Placement
from rollgrove.utils import extras
from rollgrove.utils.supervisor import LOOPBACK_INTERFACE, ManagedProcess
from rollgrove.utils.text import error_summary

logger = logging.getLogger(__name__)

_START_TIMEOUT_SECONDS = 120
# Ray puts Unix sockets in its temporary folder, and a socket's path can have only about a hundred bytes.
_MAX_TEMP_DIR_LENGTH = 20
# Despite its name, this variable allows or forbids multi-node clusters on every system.
_MULTI_NODE_VARIABLE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
LOOPBACK_ENVIRONMENT = {
    _MULTI_NODE_VARIABLE: "0",  # otherwise Ray rewrites 127.0.0.1 to a routable address
    "RAY_USAGE_STATS_ENABLED": "0",
    "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE,
    "NCCL_SOCKET_IFNAME": LOOPBACK_INTERFACE,
}


def require_ray(placement: Placement) -> None:
    """Raise `InputError` if Ray is not installed. The message names the settings that need it."""
    extras.require("ray", placement.config.changed("train.workers", "rollout.workers", "cluster.address"))


def caller_is_connected() -> bool:
    """Return whether the calling program is already connected to Ray, without importing Ray."""
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


@contextlib.contextmanager
def join_ray(address: str | None) -> Iterator[None]:
    """Connect to the cluster at `address`, which is `host:port` or `auto`. Reuse an existing connection, if any."""
    if caller_is_connected():
        yield
        return

    assert address is not None
    host, _, port = address.rpartition(":")
    if address.startswith(("ray://", "http")) or not (address == "auto" or port.isdigit()):
        raise InputError(
            f"the Ray address is {address}, but it must be host:port or auto. Ray Client and the Jobs API are not "
            "supported, so run the command on one of the cluster's nodes."
        )

    is_local = host in ("127.0.0.1", "localhost")
    with _loopback_only() if is_local else contextlib.nullcontext():
        try:
            if address != "auto":
                # Fail quickly if nothing listens there. Ray itself would keep trying for minutes.
                socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
            _connect(address)
        except Exception as error:
            raise InputError(
                f"the Ray cluster at {address} can't be joined ({error_summary(error)}). Check cluster.address or "
                "RAY_ADDRESS, the token in RAY_AUTH_TOKEN, and that this machine is one of its nodes."
            ) from error
        try:
            yield
        finally:
            _disconnect()


@contextlib.contextmanager
def private_ray(workers: int, gpus: Sequence[str], keep_log: Callable[[Path, str], None]) -> Iterator[Path]:
    """Start a private Ray with one CPU for each worker, and connect to it. Yield a folder that all workers can see.

    That folder is deleted at the end. After a `RunError`, `keep_log(path, new_name)` is first called for each worker's
    log.
    """
    authentication = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    with _loopback_only(), _temporary_environment(authentication):
        head, address = _start_head(workers, gpus)
        scratch = head.log.parent
        try:
            _connect(address)
            yield scratch
        except RunError:
            for log in scratch.glob("session_latest/logs/worker-*.err"):
                pid = log.stem.rpartition("-")[2]
                keep_log(log, f"ray-worker-{pid}.log")
            raise
        finally:
            _disconnect()
            logger.info("stopping the private Ray")
            head.stop()


def private_home() -> tuple[Path, dict[str, str]]:
    """Create a temporary home folder for Ray. Return it, with an environment that keeps Ray in it and on loopback."""
    parent = None if len(tempfile.gettempdir()) < _MAX_TEMP_DIR_LENGTH else "/tmp"
    home = Path(tempfile.mkdtemp(prefix="rg", dir=parent))
    # Without this file, a head node asks the cloud metadata addresses for its provider, even with statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")

    env = os.environ | LOOPBACK_ENVIRONMENT
    env["HOME"] = str(home)
    env["ROLLGROVE_HOME"] = str(Path.home())  # workers switch back to the real home folder, which has the caches
    env["PYTHONPATH"] = os.pathsep.join(path for path in sys.path if path)
    env.pop("RAY_ADDRESS", None)
    return home, env


def _start_head(cpus: int, gpus: Sequence[str]) -> tuple[ManagedProcess, str]:
    """Start the head node of a private Ray, and return its process and its address."""
    home, env = private_home()
    env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    flags = [
        "--head",
        "--block",
        f"--temp-dir={home}",
        f"--num-cpus={cpus}",
        f"--num-gpus={len(gpus)}",
        "--include-dashboard=false",
        "--disable-usage-stats",
        "--node-ip-address=127.0.0.1",
        # Port 0 means any free port, so that two runs on one machine don't collide.
        "--port=0",
        "--dashboard-agent-listen-port=0",
        "--min-worker-port=0",
        "--max-worker-port=0",
    ]
    command = [sys.executable, "-u", "-m", "ray.scripts.scripts", "start", *flags]

    logger.info("starting a private Ray in %s (CPUs: %s, GPUs: %s)", home, cpus, len(gpus))
    start_time = time.monotonic()
    head = ManagedProcess(command, env, home / "start.log", scratch=home)
    try:
        address = _wait_for_address(head, home / "ray_current_cluster")
    except BaseException:
        head.stop()
        raise
    logger.info("the private Ray started at %s in %.1f s", address, time.monotonic() - start_time)
    return head, address


def _wait_for_address(head: ManagedProcess, address_file: Path) -> str:
    """Return the address that the head node writes to `address_file` once it is up."""
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while True:
        address = address_file.read_text().strip() if address_file.exists() else ""
        if address:
            return address
        if head.exit_status is not None or time.monotonic() > deadline:
            raise RunError(f"Ray did not start. The end of its log is:\n{head.log_tail()}")
        time.sleep(0.1)


def _connect(address: str) -> None:
    import ray
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    logger.info("connecting to Ray at %s", address)
    start_time = time.monotonic()
    AuthenticationTokenLoader.instance().reset_cache()  # the cache may hold the token of an earlier cluster
    with _preserving_sigterm_handler():
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    logger.info("connected to Ray in %.1f s", time.monotonic() - start_time)


def _disconnect() -> None:
    import ray

    with _preserving_sigterm_handler():
        ray.shutdown()


@contextlib.contextmanager
def _loopback_only() -> Iterator[None]:
    """Keep Ray, gloo and NCCL on the loopback interface, in this process and in the processes that it starts."""
    # Ray copies the variable into a constant when it is imported, which may already have happened. So set the constant
    # too, and afterwards give it the value that it would have had, for clusters that are joined later.
    default = str(sys.platform == "linux")
    multi_node_was_allowed = os.environ.get(_MULTI_NODE_VARIABLE, default).lower() in ("1", "true")
    with _temporary_environment(LOOPBACK_ENVIRONMENT):
        from ray._private import ray_constants

        ray_constants.ENABLE_RAY_CLUSTER = False
        try:
            yield
        finally:
            ray_constants.ENABLE_RAY_CLUSTER = multi_node_was_allowed


@contextlib.contextmanager
def _temporary_environment(variables: Mapping[str, str]) -> Iterator[None]:
    previous = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in previous.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextlib.contextmanager
def _preserving_sigterm_handler() -> Iterator[None]:
    """Restore the SIGTERM handler afterwards, because Ray replaces it."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_DFL if handler is None else handler)
