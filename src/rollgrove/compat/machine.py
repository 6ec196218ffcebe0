"""Checking whether this machine has the GPUs, vLLM and the trackers that a verl script or a TRL program asks for."""

import importlib.util
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, get_args

from rollgrove.config.outputs import TrackerName
from rollgrove.utils import extras


def count_gpus() -> int:
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":  # all GPUs are hidden, so the slow import can be avoided
        return 0
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def why_vllm_is_unusable(settings: Mapping[str, Any], num_gpus: int, overridden_keys: Collection[str]) -> str | None:
    """Return why rollgrove's built-in inference engine must be used instead of vLLM, or None if vLLM can be used.

    `settings` are the translated settings by dotted key. `overridden_keys` are the rollgrove keys that the user sets.
    """
    if not num_gpus:
        return "there is no GPU"
    if "vllm.python" not in overridden_keys and importlib.util.find_spec("vllm") is None:
        return "vLLM is not installed"
    truncates_distribution = settings["rollout.top_k"] or settings["rollout.top_p"] < 1
    if truncates_distribution and settings["algorithm.importance"] != "none":
        return "with top-p or top-k, vLLM does not return the log-probs that importance sampling needs"
    if truncates_distribution and "algorithm.reject_by" in settings:
        return "with top-p or top-k, vLLM does not return the log-probs that sequence rejection needs"
    return None


def usable_trackers(names: Iterable[str], add_notice: Callable[[str], None]) -> list[str]:
    """Return the trackers that are supported and installed. For each other one, pass a message to `add_notice`."""
    supported = get_args(TrackerName)
    usable = []
    for name in dict.fromkeys(names):
        if name not in supported:
            add_notice(f"nothing is sent to {name}. The supported trackers are {', '.join(supported)}.")
        elif not extras.is_installed(name):
            command = extras.install_command(name)
            add_notice(f"nothing is sent to {name}, which is not installed. To install it: {command}")
        else:
            usable.append(name)
    return usable
