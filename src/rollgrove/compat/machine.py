"""Whether this machine has what a script or a program asks for."""

import importlib.util
from collections.abc import Collection, Mapping
from typing import Any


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
