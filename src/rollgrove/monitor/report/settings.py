"""Reading the settings and the plan of a run, for its report."""

from collections.abc import Iterator, Mapping
from typing import Any

from rollgrove.config.yaml_text import parse_yaml
from rollgrove.runs.folder import RunFolder
from rollgrove.utils.redaction import without_secrets


def read_plan(folder: RunFolder) -> dict[str, Any]:
    """Return the entry of run.json that describes the run."""
    plan = (folder.read_run_info() or {}).get("plan")
    return plan if isinstance(plan, dict) else {}


def read_settings(folder: RunFolder) -> dict[str, Any]:
    """Return the run's config by dotted key, without secrets."""
    path = folder.path / "config.yaml"
    try:
        config = parse_yaml(path.read_text("utf-8-sig"), str(path))
    except (OSError, UnicodeError):
        config = None
    settings = dict(_flatten(config)) if isinstance(config, dict) else {}
    # config.yaml leaves out the values that the algorithm's preset fills in. The plan has them.
    settings.update(_flatten({"algorithm": read_plan(folder).get("algorithm", {})}))
    return dict(without_secrets(settings))


def _flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
