"""Reinforcement learning for language models."""

import logging
from importlib import import_module
from typing import TYPE_CHECKING, Any

from rollgrove.errors import InputError, Interrupted, RunError

if TYPE_CHECKING:
    from rollgrove.api import Evaluation, Run, evaluate, train
    from rollgrove.api.exporting import Export, export
    from rollgrove.api.planning import DoesNotFit, PlannedRun, plan_training
    from rollgrove.api.serving import serve
    from rollgrove.api.trying import Trial, try_config
    from rollgrove.config import Config, load_config
    from rollgrove.monitor.comparison import Comparison, compare

__all__ = [
    "Comparison",
    "Config",
    "DoesNotFit",
    "Evaluation",
    "Export",
    "InputError",
    "Interrupted",
    "PlannedRun",
    "Run",
    "RunError",
    "Trial",
    "compare",
    "evaluate",
    "export",
    "load_config",
    "plan_training",
    "serve",
    "train",
    "try_config",
]

# As in any library, log records go nowhere unless the calling program configures logging. See utils/logs.py.
logging.getLogger(__name__).addHandler(logging.NullHandler())

# These names are imported on first use, because `rollgrove --help` and the reward workers must start without torch.
_MODULE_OF_LAZY_NAME = {
    "Config": "config",
    "load_config": "config",
    "Run": "api",
    "train": "api",
    "Evaluation": "api",
    "evaluate": "api",
    "DoesNotFit": "api.planning",
    "PlannedRun": "api.planning",
    "plan_training": "api.planning",
    "Trial": "api.trying",
    "try_config": "api.trying",
    "serve": "api.serving",
    "Export": "api.exporting",
    "export": "api.exporting",
    "Comparison": "monitor.comparison",
    "compare": "monitor.comparison",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("rollgrove")
    if name not in _MODULE_OF_LAZY_NAME:
        raise AttributeError(f"module 'rollgrove' has no attribute {name!r}")
    return getattr(import_module(f"rollgrove.{_MODULE_OF_LAZY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
