"""Whether this machine has what a script or a program asks for."""

import importlib.util
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, get_args

from rollgrove.config.schema import TrackerName
from rollgrove.utils import extras


def count_gpus() -> int:
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def vllm_obstacle(settings: Mapping[str, Any], gpus: int, chosen: Collection[str]) -> str | None:
    """Why the built-in sampler has to stand in. `chosen` are those of our keys that the user sets."""
    if not gpus:
        return "there is no GPU"
    if "vllm.python" not in chosen and importlib.util.find_spec("vllm") is None:
        return "vLLM is not installed"
    if (settings["rollout.top_k"] or settings["rollout.top_p"] < 1) and settings["algorithm.importance"] != "none":
        return "under top-p or top-k, vLLM lacks the log-probs that the correction for lag needs"
    return None


def usable_trackers(names: Iterable[str], notice: Callable[[str], None]) -> list[str]:
    """Another trainer's program runs even where its trackers can't."""
    usable = []
    for name in dict.fromkeys(names):
        if name not in get_args(TrackerName):
            notice(f"nothing is sent to {name}. The trackers are {', '.join(get_args(TrackerName))}.")
        elif not extras.is_installed(name):
            notice(f"nothing is sent to {name}, which is not installed. To have it: {extras.install_command(name)}")
        else:
            usable.append(name)
    return usable
