"""A connection to Ray: the caller's own, the user's cluster, or a private one that stays on loopback."""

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

_START_SECONDS = 120
_CLUSTERS_ALLOWED = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
LOOPBACK = {
    _CLUSTERS_ALLOWED: "0",  # on any system: otherwise Ray rewrites 127.0.0.1 to a routable address
    "RAY_USAGE_STATS_ENABLED": "0",
    "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE,
    "NCCL_SOCKET_IFNAME": LOOPBACK_INTERFACE,
}


def require_ray(placement: Placement) -> None:
    extras.require("ray", placement.config.changed("train.workers", "rollout.workers", "cluster.address"))


def caller_is_connected() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


@contextlib.contextmanager
def join_ray(address: str | None) -> Iterator[None]:
    if caller_is_connected():
        yield
        return
    assert address is not None
    host, _, port = address.rpartition(":")
    if address.startswith(("ray://", "http")) or not (address == "auto" or port.isdigit()):
        raise InputError(f"the Ray address is {address}. Run on one of the cluster's nodes, with host:port or auto.")
    with _on_loopback() if host in ("127.0.0.1", "localhost") else contextlib.nullcontext():
        try:
            if address != "auto":  # Ray itself would try for minutes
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
    """Yields a scratch folder. After a failure, `keep_log` gets each worker's own output, and a name for it."""
    with _on_loopback(), _environment({"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}):
        process, address = _start_head(workers, gpus)
        try:
            _connect(address)
            yield process.log.parent
        except RunError:
            for log in process.log.parent.glob("session_latest/logs/worker-*.err"):
                keep_log(log, f"ray-worker-{log.stem.rpartition('-')[2]}.log")
            raise
        finally:
            _disconnect()
            process.stop()


def private_home() -> tuple[Path, dict[str, str]]:
    """A scratch folder, and the environment in which Ray keeps to it and to loopback."""
    # Ray's sockets go in here, and their paths may have only about a hundred bytes.
    home = Path(tempfile.mkdtemp(prefix="rg", dir=None if len(tempfile.gettempdir()) < 20 else "/tmp"))
    # A head without this file asks the cloud metadata addresses who its provider is, even with statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    ours = {"ROLLGROVE_HOME": str(Path.home()), "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    env = os.environ | LOOPBACK | ours | {"HOME": str(home)}
    env.pop("RAY_ADDRESS", None)
    return home, env


def _start_head(cpus: int, gpus: Sequence[str]) -> tuple[ManagedProcess, str]:
    home, env = private_home()
    command = [sys.executable, "-u", "-m", "ray.scripts.scripts", "start", "--head", "--block", f"--temp-dir={home}"]
    command += [f"--num-cpus={cpus}", f"--num-gpus={len(gpus)}", "--include-dashboard=false", "--disable-usage-stats"]
    command += ["--node-ip-address=127.0.0.1", "--port=0", "--dashboard-agent-listen-port=0"]
    command += ["--min-worker-port=0", "--max-worker-port=0"]  # any free ones, so that two runs don't collide
    process = ManagedProcess(command, env | {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}, home / "start.log", scratch=home)
    written, deadline = home / "ray_current_cluster", time.monotonic() + _START_SECONDS
    try:
        while not (address := written.read_text().strip() if written.exists() else ""):
            if process.exit_status is not None or time.monotonic() > deadline:
                raise RunError(f"Ray did not start. It said:\n{process.log_tail()}")
            time.sleep(0.1)
    except BaseException:
        process.stop()
        raise
    return process, address


def _connect(address: str) -> None:
    import ray
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    AuthenticationTokenLoader.instance().reset_cache()  # it may hold the token of an earlier cluster
    with _keeping_sigterm():
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)


def _disconnect() -> None:
    import ray

    with _keeping_sigterm():
        ray.shutdown()


@contextlib.contextmanager
def _on_loopback() -> Iterator[None]:
    """Ray reads the variable at its import, which may be past, and keeps it for clusters that are joined later."""
    allowed = os.environ.get(_CLUSTERS_ALLOWED, str(sys.platform == "linux")).lower() in ("1", "true")
    with _environment(LOOPBACK):
        from ray._private import ray_constants

        ray_constants.ENABLE_RAY_CLUSTER = False
        try:
            yield
        finally:
            ray_constants.ENABLE_RAY_CLUSTER = allowed


@contextlib.contextmanager
def _environment(changes: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})


@contextlib.contextmanager
def _keeping_sigterm() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_DFL if handler is None else handler)
