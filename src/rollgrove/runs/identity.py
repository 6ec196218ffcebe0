"""The settings that identify a run's experiment, and so may not change on resume.

These settings are stored in run.json. They are also hashed, into the folder name of a SLURM job and into
`eval/test_id` (the id that says whether two evaluations are comparable).

The stored settings and both hashes must stay the same when a later release adds a config key. So a key that the first
release did not have is left out while it has its default. A new key needs no change here, unless it may change on
resume.
"""

import hashlib
import json
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollgrove.config import Config
from rollgrove.config.algorithm import AlgorithmConfig
from rollgrove.config.base import Section
from rollgrove.config.keys import FUNCTION_KEYS
from rollgrove.config.tasks import is_task_key, key_within_task
from rollgrove.utils.redaction import without_secrets
from rollgrove.utils.text import excerpt

# The settings that may change on resume, as prefixes of dotted keys.
_RUN_LENGTH = ("train.epochs", "train.steps")
# Placement settings decide where and how fast the work is done, but not what is learned.
_EXECUTION_SETTINGS = (
    "output",
    "model.device",
    "model.export_dtype",
    "model.image_cache_gb",
    "model.precision",
    "model.trust_remote_code",
    "data.fetch_image_urls",
    "reward.timeout_s",
    "reward.workers",
    "reward.max_failure_rate",
    "reward.max_memory_gb",
    "episode.timeout_s",
    "episode.concurrency",
    "sandbox.concurrency",
    "sandbox.read_only",
    "sandbox.unsafe",
    "sandbox.url",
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
# The kwargs of built-in rewards that may change on resume.
_PLACEMENT_KWARGS = {
    "judge": ("url", "api_key_env", "retries", "request_timeout_s"),
    "reward_model": ("device", "trust_remote_code"),
}
# The keys of an MCP server that may change on resume. Its tools can't, since the prompts describe them.
_SERVER_PLACEMENT_KEYS = ("url", "headers", "api_key_env", "api_key_header", "pass_env", "start_timeout_s")
_MODEL_KEYS = ("model.path", "teacher.path", "algorithm.kl_reference", "critic.path")
_LOGGING = ("version", "data.eval", "eval.", "checkpoint.", "log.")
# The training data may move, and these keys may change, as long as the data's fingerprint stays the same.
_COMPARED_BY_CONTENT = ("data.train", "data.encoding", "data.chat_columns", "data.bad_rows", "data.max_image_pixels")

# The keys that the first release stored or hashed even at their defaults, by section. Never change this table:
# adding or removing a name changes the hashes of existing runs.
_ORIGINAL_KEYS = {
    "": "seed model data reward rollout episode algorithm critic ttrl train eval",
    "model": "path lora overrides",
    "model.lora": "rank alpha targets adapter quantize",
    "data": (
        "prompt_column answer_column prompt_template system_prompt chat_template chat_template_kwargs "
        "max_prompt_tokens overlong shuffle drop_last"
    ),
    "reward": "functions",
    "reward.functions": "function kwargs weight arguments",
    "rollout": "samples_per_prompt max_new_tokens temperature top_p top_k stop max_staleness",
    "episode": "tools environment max_turns max_turn_tokens max_observation_tokens",
    "episode.environment": "function kwargs",
    "algorithm": (
        "name advantage advantage_scale advantage_eps gamma lam loss clip_low clip_high dual_clip aggregation "
        "entropy_coef mask_truncated max_resamples resample_by kl_coef kl_estimator kl_in kl_target kl_horizon "
        "importance importance_level importance_min importance_max"
    ),
    "critic": "lr clip warmup_steps",
    "ttrl": "votes_per_prompt extractor",
    "ttrl.extractor": "function kwargs",
    "train": (
        "prompts_per_step prompts_per_update passes lr schedule schedule_by warmup_steps min_lr_ratio betas "
        "weight_decay max_grad_norm"
    ),
    "eval": "samples_per_prompt temperature top_p top_k",
}


def may_change(key: str) -> bool:
    """Return whether the setting with this dotted key may change on resume."""
    key = key_within_task(key)
    return key in _COMPARED_BY_CONTENT or key.startswith(_RUN_LENGTH + _EXECUTION_SETTINGS + _LOGGING)


def experiment(config: Config) -> dict[str, Any]:
    """Return the settings that may not change on resume, by dotted key, as run.json stores them.

    A function is named without its folder, so its file may move. If its code changes, the user is only informed.
    """
    settings = _fixed_settings(config)
    for key, value in settings.items():
        if value and key_within_task(key) in FUNCTION_KEYS:
            settings[key] = _without_folder(value)
    return settings


def eval_sampling(config: Config) -> dict[str, Any]:
    """Return the settings of the `eval` section that affect the scores, as `eval/test_id` hashes them."""
    settings = _stable_dump(config)["eval"]
    return {key: value for key, value in settings.items() if key not in ("every", "at_start")}


def differences(saved: Mapping[str, Any], config: Config) -> list[str]:
    """Return a phrase for each setting in which `config` differs from `saved`, the `experiment` of a stored run."""
    return list(differences_by_key(saved, config).values())


def differences_by_key(saved: Mapping[str, Any], config: Config) -> dict[str, str]:
    """Return the phrases of `differences`, each under the dotted key of its setting."""
    before = {key: value for key, value in saved.items() if not may_change(key)}
    now = experiment(config)
    for key in _MODEL_KEYS:
        if before.get(key) and now.get(key) and _has_moved(Path(before[key]), Path(now[key])):
            before[key] = now[key]  # resuming will verify the model's weights

    def describe(settings: Mapping[str, Any], key: str) -> str:
        return excerpt(settings[key]) if key in settings else "at its default"

    phrases = {}
    for key in now | before:
        if _is_switched_on(key, before) != _is_switched_on(key, now):
            continue  # the whole section or task was turned on or off, which has its own phrase
        if key not in before or key not in now or before[key] != now[key]:
            phrases[key] = f"{key} was {describe(before, key)} and is now {describe(now, key)}"
    return phrases


def _is_switched_on(key: str, settings: Mapping[str, Any]) -> bool:
    """Return whether `settings` has the optional section or the task that `key` is a part of."""
    section, _, rest = key.partition(".")
    if section == "tasks" and rest:
        return rest.partition(".")[0] in settings.get("tasks", ())
    return bool(rest and settings.get(section))


def _has_moved(saved: Path, now: Path) -> bool:
    return saved.is_absolute() and saved.name == now.name and not os.path.lexists(saved)


def _without_folder(function: Any) -> Any:
    """Shorten `folder/file.py:name` to `file.py:name`, in a string, a config entry or a list of these."""
    if isinstance(function, list):
        return [_without_folder(item) for item in function]
    if isinstance(function, dict):
        return function | {"function": _without_folder(function["function"])}
    return function.rpartition("/")[2]


def _fixed_settings(config: Config) -> dict[str, Any]:
    """Return the settings that may not change on resume, by dotted key, with the full paths of functions."""
    flat = {}
    for name, value in _stable_dump(config).items():
        if not isinstance(value, dict):
            flat[name] = value
            continue
        flat |= {f"{name}.{key}": item for key, item in value.items()}
        is_optional = type(config).model_fields[name].default is None
        if is_optional and not may_change(f"{name}."):
            flat[name] = True  # turning a section on is a change, even if all of its keys have their defaults

    settings = {key: value for key, value in without_secrets(flat).items() if not may_change(key)}
    settings["train.prompts_per_update"] = config.train.prompts_per_update or config.train.prompts_per_step
    settings["algorithm.importance"] = config.importance
    settings["ttrl"] = config.ttrl is not None
    lora = settings["model.lora"]
    if lora:
        lora.pop("merge", None)
        lora["adapter"] = lora["adapter"] is not None  # an adapter may move, since resuming verifies its weights
    for entry in settings["reward.functions"]:
        entry.pop("name", None)
        entry.pop("concurrency", None)
        for key in _PLACEMENT_KWARGS.get(entry["function"], ()):
            entry["kwargs"].pop(key, None)
    for server in settings.get("episode.mcp_servers", ()):
        for key in _SERVER_PLACEMENT_KEYS:
            server.pop(key, None)
        if "command" in server:  # its files may move, like those of functions
            server["command"] = [Path(word).name if word.startswith("/") else word for word in server["command"]]
    if config.tasks:
        return {key: value for key, value in settings.items() if not is_task_key(key)} | _task_settings(config)
    return settings


def _task_settings(config: Config) -> dict[str, Any]:
    """Return the values that each task ends up with, under `tasks.NAME.KEY`, wherever in the config they were set."""
    settings: dict[str, Any] = {"tasks": config.task_names}
    for task in config.tasks:
        settings[f"tasks.{task.name}.weight"] = task.weight
        for key, value in _fixed_settings(config.for_task(task.name)).items():
            if is_task_key(key):
                settings[f"tasks.{task.name}.{key}"] = value
    return settings


def _stable_dump(section: Section, path: str = "") -> dict[str, Any]:
    """Return a section as JSON. Keys that are not in _ORIGINAL_KEYS are left out if they have their defaults.

    `path` is the section's dotted key, and is empty for the whole config.
    """
    original = _ORIGINAL_KEYS.get(path, "").split()
    dump: dict[str, Any] = {}
    for name, dumped in section.model_dump(mode="json").items():
        value = getattr(section, name)
        if name not in original and value == _default(section, name):
            continue
        key = f"{path}.{name}" if path else name
        if isinstance(value, Section):
            dump[name] = _stable_dump(value, key)
        elif isinstance(value, tuple) and all(isinstance(entry, Section) for entry in value):
            dump[name] = [_stable_dump(entry, key) for entry in value]
        else:
            dump[name] = dumped
    return dump


def _default(section: Section, name: str) -> Any:
    """Return the value that a key has if the user leaves it out. In the `algorithm` section, the preset decides."""
    if isinstance(section, AlgorithmConfig):
        return getattr(type(section)(name=section.name), name)
    return type(section).model_fields[name].get_default(call_default_factory=True)


def default_output(config: Config, contents: object) -> Path:
    """Return a new folder name under runs/. A requeued SLURM job gets its earlier folder, and so resumes.

    `contents` is JSON that describes the actual inputs. It distinguishes runs of one job that have equal configs but
    were passed different Python objects.
    """
    job = os.environ.get("SLURM_JOB_ID")
    if job:
        digest = hashlib.sha256(json.dumps([_fixed_settings(config), contents], sort_keys=True).encode())
        return Path("runs") / f"slurm-{job}-{digest.hexdigest()[:8]}"
    return Path("runs") / new_run_name()


def new_run_name() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
