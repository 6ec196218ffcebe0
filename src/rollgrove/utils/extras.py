"""Optional dependencies (pip extras): whether they are installed, and how to install them."""

import importlib.metadata
import importlib.util
import logging
import shlex
from collections.abc import Iterator
from contextlib import contextmanager

from packaging.requirements import Requirement

from rollgrove.errors import InputError

MODULES = {
    "fla": "fla",
    "mcp": "mcp",
    "ray": "ray",
    "reasoning-gym": "reasoning_gym",
    "qlora": "bitsandbytes",
    "tensorboard": "tensorboard",
    "wandb": "wandb",
    "mlflow": "mlflow",
    "trackio": "trackio",
}
"""The module that each extra installs."""
PACKAGES = MODULES | {"fla": "fla-core"}
"""The name under which pip knows each extra's package."""


def is_installed(extra: str) -> bool:
    # wandb writes its logs to a folder named `wandb`. Python finds that as a namespace package, which has no origin.
    spec = importlib.util.find_spec(MODULES[extra])
    return spec is not None and spec.origin is not None


def require(extra: str, feature: str) -> None:
    """Raise InputError if the extra is not installed. `feature` names what needs it, for the message."""
    if not is_installed(extra):
        raise InputError(f"{feature} needs the `{extra}` extra, which is not installed. Run: {install_command(extra)}")


def install_command(extra: str) -> str:
    """Return a pip command that installs the extra.

    It names the extra's packages, not `rollgrove[extra]`, so that it works however rollgrove itself was installed.
    """
    core = requirements("rollgrove")
    packages = [
        f"{requirement.name}{requirement.specifier}"
        for requirement in requirements("rollgrove", extra)
        if requirement not in core
    ]
    return shlex.join(["pip", "install", *(packages or [PACKAGES[extra]])])


def requirements(package: str, extra: str = "") -> list[Requirement]:
    """Return the requirements of a package on this platform, with those of `extra`. Empty if it is not installed."""
    try:
        declared = map(Requirement, importlib.metadata.requires(package) or ())
    except importlib.metadata.PackageNotFoundError:
        return []
    return [
        requirement
        for requirement in declared
        if requirement.marker is None or requirement.marker.evaluate({"extra": extra})
    ]


@contextmanager
def quiet_bitsandbytes() -> Iterator[None]:
    """Hide what bitsandbytes logs when it is imported. `peft` imports it for every adapter, even without 4 bits."""
    library_logger = logging.getLogger("bitsandbytes")
    level = library_logger.level
    library_logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        library_logger.setLevel(level)
