"""Reinforcement learning for language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rollgrove.errors import InputError, Interrupted, RunError

if TYPE_CHECKING:
    from rollgrove.api import Evaluation, Run, evaluate, train
    from rollgrove.config import Config, load_config

__all__ = ["Config", "Evaluation", "InputError", "Interrupted", "Run", "RunError", "evaluate", "load_config", "train"]

# Resolved on first use: `rollgrove --help` and the reward workers must start without torch.
_HOMES = {
    "Config": "config",
    "load_config": "config",
    "Run": "api",
    "train": "api",
    "Evaluation": "api",
    "evaluate": "api",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("rollgrove")
    if name not in _HOMES:
        raise AttributeError(f"module 'rollgrove' has no attribute {name!r}")
    return getattr(import_module(f"rollgrove.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
