"""The optional packages."""

import importlib.metadata
import importlib.util
import shlex

from packaging.requirements import Requirement

from rollgrove.errors import InputError

MODULES = {
    "ray": "ray",
    "qlora": "bitsandbytes",
    "tensorboard": "tensorboard",
    "wandb": "wandb",
    "mlflow": "mlflow",
    "trackio": "trackio",
}
"""What each extra makes importable."""


def is_installed(extra: str) -> bool:
    # wandb leaves a folder of its name behind, which Python would take for a package without code.
    spec = importlib.util.find_spec(MODULES[extra])
    return spec is not None and spec.origin is not None


def require(extra: str, feature: str) -> None:
    if not is_installed(extra):
        raise InputError(f"{feature} needs the `{extra}` extra, which is not installed. Run: {install_command(extra)}")


def install_command(extra: str) -> str:
    """It names the packages themselves, which works wherever rollgrove came from."""
    core = requirements("rollgrove")
    wanted = [f"{each.name}{each.specifier}" for each in requirements("rollgrove", extra) if each not in core]
    return shlex.join(["pip", "install", *(wanted or [MODULES[extra]])])


def requirements(package: str, extra: str = "") -> list[Requirement]:
    try:
        declared = map(Requirement, importlib.metadata.requires(package) or ())
    except importlib.metadata.PackageNotFoundError:
        return []
    return [each for each in declared if each.marker is None or each.marker.evaluate({"extra": extra})]
