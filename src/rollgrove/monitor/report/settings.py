"""Reading the settings and the plan of a run, for its report."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rollgrove.config import Config
from rollgrove.config.tasks import is_task_key, key_within_task
from rollgrove.config.yaml_text import parse_yaml
from rollgrove.errors import InputError
from rollgrove.runs.folder import RunFolder
from rollgrove.utils.redaction import without_secrets


def read_plan(folder: RunFolder) -> dict[str, Any]:
    """Return the entry of run.json that describes the run."""
    plan = (folder.read_run_info() or {}).get("plan")
    return plan if isinstance(plan, dict) else {}


def read_settings(folder: RunFolder) -> dict[str, Any]:
    """Return the run's config by dotted key, without secrets.

    In a mix, `tasks` has the names, and `tasks.NAME.KEY` has each value that a task ends up with.
    """
    path = folder.path / "config.yaml"
    try:
        config = parse_yaml(path.read_text("utf-8-sig"), str(path))
    except (OSError, UnicodeError):
        config = None
    settings = dict(_flatten(config)) if isinstance(config, dict) else {}
    mix = read_config(folder.path) if settings.get("tasks") else None
    if mix:
        settings = {key: value for key, value in settings.items() if not is_task_key(key)} | _task_settings(mix)
    # config.yaml leaves out the values that the algorithm's preset fills in. The plan has them.
    settings.update(_flatten({"algorithm": read_plan(folder).get("algorithm", {})}))
    return dict(without_secrets(settings))


def read_config(folder: Path) -> Config | None:
    """Return the saved config, or None if it can't be read. Unlike `load_config`, this accepts hidden secrets."""
    path = folder / "config.yaml"
    try:
        return Config.model_validate(parse_yaml(path.read_text("utf-8-sig"), str(path)))
    except (OSError, UnicodeError, InputError, ValidationError):
        return None


def task_names(settings: Mapping[str, Any]) -> list[str]:
    """Return the tasks in the result of `read_settings`."""
    return [key.split(".")[1] for key in settings if key.startswith("tasks.") and key_within_task(key) == "data.train"]


def _task_settings(config: Config) -> dict[str, Any]:
    settings: dict[str, Any] = {"tasks": config.task_names}
    for task in config.tasks:
        settings[f"tasks.{task.name}.weight"] = task.weight
        of_task = _flatten(config.for_task(task.name).model_dump(mode="json"))
        settings |= {f"tasks.{task.name}.{key}": value for key, value in of_task if is_task_key(key)}
    return settings


def _flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
