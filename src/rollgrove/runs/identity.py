"""Which settings make a run the experiment that it is, and so may not change on resume."""

import hashlib
import json
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollgrove.config import Config
from rollgrove.config.keys import FUNCTION_KEYS
from rollgrove.config.schema import DataConfig, ModelConfig
from rollgrove.redaction import without_secrets
from rollgrove.text import excerpt

_RUN_LENGTH = ("train.epochs", "train.steps")
_PLACEMENT = (
    "output",
    "model.device",
    "model.precision",
    "model.trust_remote_code",
    "reward.timeout_s",
    "reward.workers",
    "reward.max_failure_rate",
    "episode.timeout_s",
    "episode.concurrency",
    "rollout.cache_tokens",
    "rollout.cuda_graphs",
    "rollout.engine",
    "rollout.workers",
    "ttrl.early_stop",
    "train.micro_batch_tokens",
    "train.activation_checkpointing",
    "train.max_logprob_gap",
    "train.offload",
    "train.reuse_tokens",
    "train.workers",
    "cluster.",
    "vllm.",
)
_PLACEMENT_KWARGS = {"judge": ("url", "api_key_env", "retries", "request_timeout_s"), "reward_model": ("device",)}
_LOGGING = ("version", "data.eval", "eval.", "checkpoint.", "log.")


def may_change(key: str) -> bool:
    # The training data may move: it is compared by content.
    return key == "data.train" or key.startswith(_RUN_LENGTH + _PLACEMENT + _LOGGING)


def experiment(config: Config) -> dict[str, Any]:
    """A function's file may move. A change to its code gets a notice."""

    def by_name(value: Any) -> Any:
        if isinstance(value, dict):
            return value | {"function": by_name(value["function"])}
        return list(map(by_name, value)) if isinstance(value, list) else value and value.rpartition("/")[2]

    return {key: by_name(value) if key in FUNCTION_KEYS else value for key, value in _fixed(config).items()}


def _fixed(config: Config) -> dict[str, Any]:
    settings = {key: value for key, value in without_secrets(config.flat()).items() if not may_change(key)}
    settings["train.prompts_per_update"] = config.train.prompts_per_update or config.train.prompts_per_step
    settings["algorithm.importance"] = config.importance
    if lora := settings["model.lora"]:  # an adapter may move, since the checkpoint knows its weights
        del lora["merge"]
        lora["adapter"] = lora["adapter"] is not None
    settings["ttrl"] = config.ttrl is not None
    for entry in settings["reward.functions"]:
        del entry["name"], entry["concurrency"]
        for key in _PLACEMENT_KWARGS.get(entry["function"], ()):
            entry["kwargs"].pop(key, None)
    return settings


def differences(saved: Mapping[str, Any], config: Config) -> list[str]:
    """A key that is newer than the saved run had its default there."""
    model, data = ModelConfig(path=config.model.path), DataConfig(train=config.data.train)
    base = Config.model_construct(model=model, data=data, reward=config.reward, ttrl=config.ttrl)
    before = experiment(base) | dict(saved)
    was = Path(before["model.path"])
    if was.is_absolute() and was.name == Path(config.model.path).name and not os.path.lexists(was):
        before["model.path"] = config.model.path  # it has moved, and the checkpoint will check its weights
    return [
        f"{key} was {excerpt(before[key])} and is now {excerpt(value)}"
        for key, value in experiment(config).items()
        if before[key] != value
    ]


def default_output(config: Config, contents: object) -> Path:
    """A new folder under runs/. A requeued SLURM job gets its earlier one, and so resumes.

    `contents` tells apart the runs of one job whose objects have the same names in the config.
    """
    if job := os.environ.get("SLURM_JOB_ID"):
        digest = hashlib.sha256(json.dumps([_fixed(config), contents], sort_keys=True).encode())
        return Path("runs") / f"slurm-{job}-{digest.hexdigest()[:8]}"
    return Path("runs") / fresh_name()


def fresh_name() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
